"""When the pool looks at the catalog, what it learns there, and what that costs its callers."""

import pytest
import trio

from trio_pgpool import open_listener, open_lock, open_pool
from trio_pgpool._config import replace_dsn
from trio_pgpool._prepared import catalog, statements
from trio_pgpool._session import execution, session
from trio_pgpool._supervisor import worker
from trio_pgpool.testing import open_fault_proxy, temporary_server

from ..support import all_idle, until
from .test_round_trips import warm_trips

LOOK = b"pg_inherits"  # which only a look at the catalog names
TELLS = "returns bool language plpgsql as $$ begin notify news; return true; end $$"
FOREIGN = """
    create extension file_fdw; create server files foreign data wrapper file_fdw;
    create foreign table remote (n int) server files options (filename '/dev/null');
"""


async def trips(pool, proxy, sql):
    return await warm_trips(pool, proxy, lambda: pool.fetch(sql))


async def test_only_reads_that_can_reach_a_side_effect_take_a_second_trip(proxy, other):
    await other(f"""{FOREIGN}
        create function tell() {TELLS};
        create view calls as select tell();
        create view on_a_view as table calls;
        create function on_the_view() returns bool stable language sql as 'table on_a_view';
        create view on_the_function as select on_the_view();
        create view built_in as select pg_notify('news', '')::text;
        create table guarded (); create policy p on guarded using (exists (table built_in));
        create table parent (n int); alter table remote inherit parent;
        create extension pgcrypto;
        create aggregate in_c(*) (sfunc = gen_salt, stype = text, initcond = 'md5');
        create function step(bool) {TELLS};
        create function count_up(int8) returns int8 strict return tell()::int;
        create aggregate telling(*) (sfunc = step, stype = bool);
        create aggregate moving(*) (sfunc = int8inc, stype = int8, initcond = 0,
            msfunc = count_up, minvfunc = count_up, mstype = int8, minitcond = 0);

        create function helper() returns text return current_setting('app.tenant', true);
        alter policy own on secrets using (tenant = helper());
        create view harmless as select random(), clock_timestamp(), helper();
        create function notifies() returns trigger language plpgsql
            as $$ begin notify news; return null; end $$;
        create trigger notifies after insert on items execute function notifies();
    """)
    two = ["calls", "on_a_view", "on_the_function", "built_in", "guarded", "remote", "parent"]
    expected = {f"table {name}": 2 for name in two} | {"select telling(*)": 2}
    expected |= {f"table {name}": 1 for name in ("secrets", "harmless", "items")}
    expected |= {"select in_c(*)": 1, "select moving(*)": 2}
    expected |= {"select schema_to_xml('pg_toast', true, true, '')": 2}
    async with open_pool(proxy.dsn, size=1) as pool:
        assert {sql: await trips(pool, proxy, sql) for sql in expected} == expected


@pytest.mark.parametrize(
    ("hidden", "expected"),
    [
        ("create operator ### (function = tell, rightarg = int)", 2),
        ("create cast (int as point) with function to_point", 2),
        ("create domain told as int check (tell(value))", 2),
        ("create domain told as int check (pg_notify('news', '') is null)", 2),
        ("create domain positive as int check (value > 0); create extension citext", 1),
    ],
)
async def test_what_needs_no_name_in_the_sql_counts_for_every_read(
    pg_proxy, other, hidden, expected
):
    await other(f"""create function tell(int) {TELLS};
        create function to_point(int) returns point return point(tell($1)::int, 0); {hidden}""")
    async with open_pool(pg_proxy.dsn, size=1) as pool:
        assert await trips(pool, pg_proxy, "select 1") == expected


async def test_honest_functions_cost_no_plan(trusting, pg_dsn, other):
    await other("""
        create function tenant_id() returns int stable return current_setting('app.id')::int;
        create function shard_of(tenant_id int) returns int immutable language plpgsql
            as $$ begin return tenant_id % 16; end $$""")
    sql = "select shard_of(17)"
    async with open_pool(pg_dsn, size=1) as pool:
        for _ in range(10):
            async with pool.transaction() as tx:
                await tx.execute("select set_config('app.id', $1, true)", "1")
                assert await tx.fetchval(sql) == 1
                plans = await tx.fetchval(
                    "select generic_plans from pg_prepared_statements where statement = $1", sql
                )
    assert plans == 10


async def test_a_new_view_is_found_by_the_next_look_and_not_forgotten(
    pg_dsn, other, looks, monkeypatch
):
    async def two_more_looks():
        enough = len(looks) + 3
        await until(lambda: len(looks) >= enough)

    monkeypatch.setattr(catalog, "SHARE_OF_A_CORE", 1)
    monkeypatch.setattr(catalog, "LOOK_INTERVAL", 0.02)
    async with open_fault_proxy(pg_dsn) as proxy, open_pool(proxy.dsn, size=1) as pool:
        await other("create view news as select pg_notify('news', '')::text")
        await two_more_looks()
        await other("alter view news rename to renamed")
        await two_more_looks()
        monkeypatch.setattr(catalog, "LOOK_INTERVAL", 3600)
        await pool.execute("create table unrelated ()")  # for one last look
        assert [await trips(pool, proxy, sql) for sql in ("table renamed", "select 1")] == [2, 1]


async def test_reads_take_two_trips_while_a_look_is_overdue(pg_proxy, monkeypatch):
    async with open_pool(pg_proxy.dsn, size=2) as pool:
        assert await trips(pool, pg_proxy, "select 1") == 1
        held, real = pg_proxy.hold_request(LOOK), catalog.monotonic
        for module in (catalog, statements, session, execution):
            monkeypatch.setattr(module, "monotonic", lambda: real() + 4000)
        await pool.fetch("select 1")
        await held.reached()
        before = pg_proxy.round_trips
        await pool.fetch("select 1")
        assert pg_proxy.round_trips - before == 2
        held.release()


async def test_no_deadline_cancels_a_look_and_no_caller_waits_for_it(pg_proxy, other):
    async with open_pool(pg_proxy.dsn, size=2) as pool:
        held = pg_proxy.hold_reply(LOOK)
        with trio.CancelScope() as scope:
            await pool.execute("create view news as select")
            await held.reached()
            assert [await pool.fetchval("select 1") for _ in range(3)] == [1] * 3
            scope.cancel()
        held.release()
        await all_idle(pool)
        assert await trips(pool, pg_proxy, "select 1") == 1
        assert (pg_proxy.cancels, pg_proxy.logins) == (0, 2)


async def test_a_saturated_pool_still_looks(pg_dsn, looks, monkeypatch):
    async def read():
        while len(looks) < 6:
            await pool.fetchval("select 1")

    monkeypatch.setattr(catalog, "SHARE_OF_A_CORE", 1)
    monkeypatch.setattr(catalog, "LOOK_INTERVAL", 0.02)
    with trio.fail_after(30):
        async with open_pool(pg_dsn, size=1) as pool, trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(read)


async def test_an_idle_pool_stops_looking_and_wakes_without_reading_it_all_again(
    pg_dsn, looks, monkeypatch
):
    monkeypatch.setattr(catalog, "SHARE_OF_A_CORE", 1)
    monkeypatch.setattr(catalog, "LOOK_INTERVAL", 0.02)
    monkeypatch.setattr(worker, "_LOOKS_AFTER_USE", 0.1)
    async with open_pool(pg_dsn, size=1, idle_timeout=0.5) as pool:
        used_at = catalog.monotonic()
        await until(lambda: not pool.statistics().idle)
        assert looks[-1].started_at < used_at + 0.1
        looks.clear()
        await pool.fetchval("select 1")
        await until(lambda: looks)
        assert b"'built-in'" not in looks[0].request


async def test_a_migration_of_many_schemas_takes_few_looks(pg_dsn, looks, monkeypatch):
    monkeypatch.setattr(catalog, "SHARE_OF_A_CORE", 1e-6)  # as if the catalog were huge
    async with open_pool(pg_dsn, size=2) as pool:
        for n in range(50):
            await pool.execute(f"create schema s{n}; create function s{n}.f() returns int return 1")
            assert await pool.fetchval(f"select s{n}.f()") == 1
    assert len(looks) < 10


async def test_a_look_that_fails_costs_speed_and_a_warning(pg_proxy, other, role, caplog):
    async def is_fast():
        return await trips(pool, pg_proxy, "select 1") == 1

    await other("revoke select on pg_proc from public")
    async with open_pool(replace_dsn(pg_proxy.dsn, user=role, password="first"), size=1) as pool:
        assert not await is_fast()
        assert "could not read the catalog (" in caplog.text
        await other("grant select on pg_proc to public")
        await until(is_fast)
        assert pool.statistics().logins == 1


async def test_a_look_that_waits_for_a_lock_gives_up(pg_dsn, admin, caplog):
    async with admin.transaction() as tx:
        await tx.execute("lock pg_foreign_table")
        async with open_pool(pg_dsn, size=1, grace=0.5) as pool:
            assert await pool.fetchval("select 1") == 1
            assert "statement timeout" in caplog.text


async def test_locks_and_listeners_ask_the_catalog_nothing(logged_server):
    async with open_lock(logged_server.dsn, 1), open_listener(logged_server.dsn, "news"):
        log = logged_server.log_path.read_text()
    assert "pg_try_advisory_lock" in log
    assert "pg_proc" not in log
    assert "pg_depend" not in log
    assert "to_regproc" not in log  # the probe for changed routines


async def test_a_standby_reads_in_one_trip_and_notices_a_new_label(trusting):
    with temporary_server() as primary:
        primary.sql("""create function tenant() returns text stable language plpgsql
            as $$ begin return current_setting('app.tenant'); end $$""")
        with primary.standby() as standby:
            async with open_fault_proxy(standby.dsn) as proxy, open_pool(proxy.dsn, size=1) as pool:

                async def is_fast():
                    return await trips(pool, proxy, "select 1") == 1

                await until(is_fast)
                primary.sql("alter function tenant immutable")
                label = "select provolatile = 'i' from pg_proc where proname = 'tenant'"
                await until(lambda: standby.sql(label) == "t")
                for name in "abab":
                    found = await pool.fetchval("select tenant()", settings={"app.tenant": name})
                    assert found == name
