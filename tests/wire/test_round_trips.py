"""The fast path, counted at the proxy."""

import functools

import pytest
import trio

from trio_pgpool import Statement, open_pool

from ..support import all_idle

TENANT = {"settings": {"app.tenant": "a", "statement_timeout": "9s"}, "role": "member"}


async def warm_trips(pool, proxy, work):
    for _ in range(2):
        await all_idle(pool)
        before = proxy.round_trips
        await work()
        await all_idle(pool)
    return proxy.round_trips - before


@pytest.mark.parametrize("count", [0, 1, 2, 5])
async def test_n_statements_with_settings_cost_n_plus_one(pool, proxy, count):
    async def work():
        async with pool.transaction(isolation="serializable", **TENANT) as tx:
            for n in range(count):
                assert await tx.fetchval("select secret || $1::int from secrets", n) == f"of a{n}"

    assert await warm_trips(pool, proxy, work) == (count and count + 1)


@pytest.mark.parametrize(("sql", "trips"), [("select", 2), ("select; select", 3)])
async def test_only_a_script_needs_begin_sent_ahead(pool, proxy, sql, trips):
    assert await warm_trips(pool, proxy, lambda: pool.execute(sql, **TENANT)) == trips


READS = [Statement(f"select note, {n} from items where id = $1", (n,)) for n in range(10)]
WRITE = Statement("update items set note = $1", ("x",))
CALLS = {
    "fetch": (1, lambda pool, **o: pool.fetch("select * from secrets where secret > $1", "", **o)),
    "fetchrow": (1, lambda pool, **o: pool.fetchrow("select now(), count(*) from items", **o)),
    "fetchval": (1, lambda pool, **o: pool.fetchval("select $1::numeric", 1.5, **o)),
    "write": (2, lambda pool, **o: pool.execute(WRITE.sql, *WRITE.args, **o)),
    "ten reads": (1, lambda pool, **o: pool.batch(READS, **o)),
    "ten reads and a write": (2, lambda pool, **o: pool.batch([*READS, WRITE], **o)),
    "executemany": (2, lambda pool, **o: pool.executemany(WRITE.sql, [WRITE.args] * 100, **o)),
}


# What people write: a helper with no STABLE, and English that has SQL's words in it.
EVERYDAY = """
    create function tenant() returns text language plpgsql as $$ begin
        if current_setting('app.tenant', true) = 'x' then raise 'set the tenant first'; end if;
        return current_setting('app.tenant', true);
    end $$;
    alter policy own on secrets using (tenant = tenant());
    create function audit() returns trigger language plpgsql as $$ begin
        -- create an audit row, and prepare it
        if false then raise 'cannot create that'; update log
            set role = 1; end if;
        return new;
    end $$;
    create trigger audit before update on items for each row execute function audit()
"""
ZONED = {"settings": {"TimeZone": "Asia/Tokyo", "DateStyle": "ISO, DMY"}}


@pytest.mark.parametrize("options", [{}, TENANT, ZONED], ids=["plain", "tenant", "zone"])
async def test_single_calls_cost_the_least_possible(pool, proxy, options):
    await pool.execute(EVERYDAY)
    counted = {
        name: await warm_trips(pool, proxy, functools.partial(call, pool, **options))
        for name, (_, call) in CALLS.items()
    }
    assert counted == {name: trips for name, (trips, _) in CALLS.items()}


async def test_a_statement_is_known_to_every_connection_at_once(pg_proxy):
    """Only directly: behind a pooler, a connection's first use of each session costs a reset."""
    proxy = pg_proxy
    async with open_pool(proxy.dsn, size=2) as pool:
        await all_idle(pool)
        await pool.fetchval("select $1::int", 1)
        await all_idle(pool)
        before = proxy.round_trips
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(pool.fetchval, "select $1::int", 1)
        assert proxy.round_trips - before == 2


async def test_the_server_keeps_a_bounded_number_of_statements(pg_dsn):
    async with open_pool(pg_dsn, size=1) as pool, pool.transaction() as tx:
        for n in range(600):
            assert await tx.fetchval(f"select {n}") == n
        assert 256 <= await tx.fetchval("select count(*) from pg_prepared_statements") < 280


async def test_a_small_copy_goes_out_with_begin_on_a_direct_connection(pool, proxy, route):
    async def discard(data):
        pass

    await pool.execute("create table copied (n int)")
    calls = [
        lambda: pool.copy_to_table("copied", source=b"1\n"),
        lambda: pool.copy_from_table("copied", output=discard),
        lambda: pool.copy_records_to_table("copied", records=[(1,)], columns=["n"]),
    ]
    trips = [await warm_trips(pool, proxy, call) for call in calls]
    assert await pool.fetchval("select count(*) from copied") == 4
    if route == "direct":
        assert trips == [2, 2, 2]
