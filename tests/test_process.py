"""Promise 13: the garbage collector, memory and the other tasks' turns are left alone."""

import gc
import io
import itertools
import json

import pytest
import trio

from trio_pgpool import Statement, open_lanes, open_pool
from trio_pgpool._prepared.routines import RoutineCatalog
from trio_pgpool._sql import NO_EFFECT, traits

from .support import all_idle, until


class Turns(trio.abc.Instrument):
    """Counts the most units of work that one step of one task has done."""

    def __init__(self):
        self.now = self.most = 0

    def count(self, value):
        self.now += 1
        self.most = max(self.most, self.now)
        return value

    def after_task_step(self, task):
        self.now = 0


@pytest.fixture
async def turns():
    trio.lowlevel.add_instrument(turns := Turns())
    return turns


def counting_json(turns):
    async def setup(types):
        await types.set_type_codec(
            "json", schema="pg_catalog", encoder=json.dumps, decoder=turns.count
        )

    return setup


MANY = 200_000
ROWS = f"select to_json(generate_series(1, {MANY}))"


async def test_a_large_read_leaves_the_collector_on(pg_dsn):
    async def setup(types):
        await types.set_type_codec(
            "json", schema="pg_catalog", encoder=str, decoder=lambda _: gc.isenabled()
        )

    async with open_pool(pg_dsn, size=1, setup=setup) as pool:
        assert all(row[0] for row in await pool.fetch(ROWS))


@pytest.mark.parametrize("call", ["fetch", "batch", "fetchmany", "cursor"])
async def test_a_large_result_is_read_over_many_turns(pg_dsn, turns, call):
    async with open_pool(pg_dsn, size=1, setup=counting_json(turns)) as pool:
        if call == "batch":
            rows = (await pool.batch([Statement(ROWS)]))[0].rows
        else:
            async with pool.transaction() as tx:
                if call == "cursor":
                    rows = [turns.count(row) async for row in tx.cursor(ROWS, prefetch=MANY)]
                else:
                    rows = await (tx.fetch(ROWS) if call == "fetch" else tx.fetchmany(ROWS, [()]))
    assert [int(row[0]) for row in rows] == list(range(1, MANY + 1))
    assert turns.most < MANY / 10


async def test_many_small_results_are_read_over_many_turns(pg_dsn, turns):
    async with open_pool(pg_dsn, size=1, setup=counting_json(turns)) as pool:
        rows = await pool.fetchmany("select to_json(generate_series(1, 400))", [()] * 500)
    assert (len(rows), turns.most < MANY / 10) == (MANY, True)


async def test_many_long_routines_are_read_over_many_turns(pg_pool, turns, monkeypatch):
    monkeypatch.setattr(traits, "body_effects", lambda _: turns.count(NO_EFFECT))
    await pg_pool.execute(f"do $$ begin /* {'x' * 20_000} */ end $$;" * 100)
    assert 0 < turns.most < 5


async def test_a_large_catalog_is_read_while_the_pool_serves(pg_dsn, admin, monkeypatch, caplog):
    def read_late(*args):
        while not served:
            yield
        return (yield from read(*args))

    await admin.execute("""create function tenant() returns text immutable language plpgsql
        as $$ begin return current_setting('app.tenant'); end $$;
        create function litter() returns void language plpgsql
        as $$ begin execute 'prepare mine as select'; end $$""")
    await all_idle(admin)
    served, read = [], RoutineCatalog.read
    caplog.clear()
    monkeypatch.setattr(RoutineCatalog, "read", read_late)
    async with open_pool(pg_dsn, size=1) as pool:
        await pool.execute("select litter()")
        assert not await pool.fetch("select from pg_prepared_statements where from_sql")
        tenants = [{"app.tenant": name} for name in "abab"]
        served = [await pool.fetchval("select tenant()", settings=one) for one in tenants]
        assert (served, caplog.text) == (list("abab"), "")
        await until(lambda: "marked IMMUTABLE" in caplog.text)


async def test_many_statements_and_rows_are_taken_in_over_many_turns(pg_dsn, pg_pool, turns):
    with pytest.raises(TypeError, match="must hold Statement"):
        statements = map(turns.count, itertools.repeat(Statement("select"), MANY))
        await pg_pool.batch(itertools.chain(statements, [None]))
    async with open_lanes(pg_dsn, "items", ["id"]) as lanes:
        await lanes.send_many(turns.count((n,)) for n in range(MANY))
    assert await pg_pool.fetchval("select count(*) from items") == MANY
    assert turns.most <= MANY / 10


@pytest.mark.parametrize("call", ["execute", "copy"])
async def test_long_sql_is_read_over_many_turns(pg_pool, turns, call):
    class Sql(str):
        def __getitem__(self, part):
            return turns.count(str.__getitem__(self, part))

    async with pg_pool.transaction() as tx:
        if call == "execute":
            assert await tx.execute(Sql("select 1;" * 20_000)) == "SELECT 1"
        else:
            sql = Sql("values " + "(1), " * 20_000 + "(1)")
            assert await tx.copy_from_query(sql, output=io.BytesIO()) == "COPY 20001"
    assert 0 < turns.most < 5000


async def test_no_sql_is_kept_after_the_pool_has_closed(pg_dsn):
    class Sql(str):
        pass

    async with open_pool(pg_dsn, size=1) as pool:
        await pool.execute(Sql("select 1"))
        async with pool.transaction() as tx:
            await tx.fetch(Sql("select 2"))
    gc.collect()
    assert not [found for found in gc.get_objects() if type(found) is Sql]
