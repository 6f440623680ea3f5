"""The caches of statements are bounded, on the client and on the server, yet hold many tenants."""

import gc

import pytest

from trio_pgpool import Statement, open_pool
from trio_pgpool._prepared import PreparedStatement, database

from ..support import all_idle

PREPARED = "select count(*) from pg_prepared_statements"
TEXTS = [f"select {n}" for n in range(300)]


async def by_single_calls(pool):
    return [await pool.fetchval(sql) for sql in TEXTS]


async def in_a_block(pool):
    async with pool.transaction() as tx:
        return [await tx.fetchval(sql) for sql in TEXTS]


async def in_a_batch(pool):
    return [result.rows[0][0] for result in await pool.batch(map(Statement, TEXTS))]


@pytest.mark.parametrize("run", [by_single_calls, in_a_block, in_a_batch])
async def test_evicted_statements_are_closed_on_the_server(trusting, pg_dsn, run):
    async with open_pool(pg_dsn, size=1) as pool:
        for _ in range(4):
            await pool.fetchval(PREPARED)  # known from now on, so no flight describes anything
            assert await run(pool) == list(range(300))
        assert 256 <= await pool.fetchval(PREPARED) < 280


async def test_long_statements_are_bounded_by_their_size(trusting, pg_dsn, monkeypatch):
    monkeypatch.setattr(database, "_DESCRIPTION_BYTES", 200_000)
    in_list = ", ".join(f"${n}" for n in range(1, 2001))

    async def run(numbers):
        for n in numbers:
            assert await pool.fetchval(f"select {n} in ({in_list})", *range(2000))

    monkeypatch.setattr(database, "_TEXT_BYTES", 200_000)
    async with open_pool(pg_dsn, size=1) as pool:
        await run(range(15))
        assert await pool.fetchval(f"{PREPARED} where length(statement) > 10000") < 15
        (session,) = pool._supervisor._servers[0].primary.members
        assert len(session.statements.database.descriptions.values()) < 15


@pytest.mark.parametrize(
    ("first", "texts", "most"),
    [
        ("select", TEXTS * 2, 260),
        ("create temporary table t ()", ["select 1"] * 20, 2),
        ("select", ["select 1" + " " * 20_000] * 20, 2),
    ],
    ids=["evicted", "after DDL", "too long to keep"],
)
async def test_a_long_block_does_not_pile_up_its_statements(pg_dsn, first, texts, most):
    def in_memory():
        gc.collect()
        return sum(type(one) is PreparedStatement for one in gc.get_objects())

    before = in_memory()
    async with open_pool(pg_dsn, size=1) as pool, pool.transaction() as tx:
        await tx.execute(first)
        for sql in texts:
            await tx.fetchval(sql)
        assert in_memory() - before <= most


async def test_a_batch_keeps_only_the_last_notices_of_all_its_statements(pg_dsn):
    noisy = "do $$ begin for n in 1..4000 loop raise notice '%', n; end loop; end $$"
    async with open_pool(pg_dsn, size=1) as pool:
        results = await pool.batch([Statement(noisy)] * 4)
    assert [len(result.notices) for result in results] == [1, 2002, 4000, 4000]
    assert [result.notices[-1].message for result in results] == ["4000"] * 4


async def test_a_tenants_read_takes_one_trip_among_thousands_of_others(pg_proxy, other):
    reads = [(f"select {n}", {"search_path": f"t{t}"}) for t in range(100) for n in range(20)]
    async with open_pool(pg_proxy.dsn, size=1) as pool:
        for _ in range(2):
            await all_idle(pool)
            before = pg_proxy.round_trips
            for sql, settings in reads:
                await pool.fetchval(sql, settings=settings)
        assert pg_proxy.round_trips - before == len(reads)
