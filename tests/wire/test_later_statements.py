"""After another client's migration, a statement that is not its block's first simply runs."""

from datetime import date, datetime
from decimal import Decimal

import asyncpg
import pytest

from trio_pgpool import Statement, TransactionAborted

from ..support import stored

INSERT = "insert into t values ($1, $2) returning *"


async def by_fetch(tx, sql, *args):
    return await tx.fetch(sql, *args)


async def by_batch(tx, sql, *args):
    results = await tx.batch([Statement("select 1"), Statement(sql, args), Statement("select 2")])
    assert [results[0].rows, results[2].rows] == [[(1,)], [(2,)]]
    return results[1].rows


async def by_fetchmany(tx, sql, *args):
    return await tx.fetchmany(sql, [args])


async def by_cursor(tx, sql, *args):
    return [row async for row in tx.cursor(sql, *args)]


WAYS = [by_fetch, by_batch, by_fetchmany, by_cursor]


async def as_second(pool, way, sql, *args):
    """In a block that has written already, and so cannot be started again."""
    async with pool.transaction() as tx:
        await tx.execute("insert into items select coalesce(max(id), 0) + $1 from items", 1)
        return [tuple(row) for row in await way(tx, sql, *args)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_trusted", [True, False])
async def test_it_gives_the_new_columns(expired, pool, other, way, is_trusted):
    if not is_trusted:
        expired()
    await other("create table t (n int, v varchar(5))")
    for migration, added in [
        ("select", ()),
        ("alter table t add more int default 7", (7,)),
        ("alter table t alter v type varchar(9), add mac macaddr", (7, None)),
        ("alter table t drop more, drop mac, alter v type text", ()),
    ]:
        await other(f"truncate t; {migration}")
        assert await as_second(pool, way, INSERT, 1, "a") == [(1, "a", *added)]
        assert await as_second(pool, way, "select * from t where n = $1", 1) == [(1, "a", *added)]
    assert await stored(pool) == list(range(1, 9))


@pytest.mark.parametrize("way", [by_fetch, by_batch])
@pytest.mark.parametrize("is_trusted", [True, False])
async def test_it_takes_a_wider_type(expired, pool, other, way, is_trusted):
    if not is_trusted:
        expired()
    noon = datetime(2031, 5, 4, 12)
    for narrow, wide, before, after in [
        ("int", "bigint", 1, 2),
        ("int", "bigint", 1, 2**40),
        ("int", "real", 1, 2),
        ("bigint", "numeric", 1, 2),
        ("int", "numeric", 1, Decimal("0.5")),
        ("real", "float8", 0.5, 0.1),
        ("real", "numeric", 0.5, Decimal("1234567.8901234567")),
        ("numeric(4, 1)", "numeric(9, 3)", Decimal(1), Decimal("1.125")),
        ("date", "timestamp", date(2031, 5, 4), noon),
        ("timestamp(0)", "timestamp", noon, noon.replace(microsecond=1)),
    ]:
        for sql in (INSERT, "insert into t values ($1, $2)"):
            await pool.execute(f"drop table if exists t; create table t (at numeric, v {narrow})")
            await as_second(pool, way, sql, Decimal(1), before)
            await other(f"truncate t; alter table t alter v type {wide}")
            await as_second(pool, way, sql, Decimal(2), after)
            assert await pool.fetch("select v from t") == [(after,)], (narrow, wide)


async def test_an_argument_that_does_not_fit_the_new_type_stores_nothing(trusting, pool, other):
    await other("create table t (n int, v numeric)")
    await as_second(pool, by_fetch, INSERT, 1, Decimal(1))
    await other("truncate t; alter table t alter v type int")
    with pytest.raises((asyncpg.DataError, asyncpg.InvalidCachedStatementError)):
        await as_second(pool, by_fetch, INSERT, 1, Decimal("1.5"))
    assert (await pool.fetch("table t"), await stored(pool)) == ([], [1])


async def test_an_error_while_binding_is_still_that_statements_error(pool, other):
    await other("create table t (n int, v text)")
    await as_second(pool, by_fetch, INSERT, 1, "a")
    with pytest.raises(TransactionAborted):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (9)")
            with pytest.raises(asyncpg.CharacterNotInRepertoireError):
                await tx.fetch(INSERT, 1, "\0")
    await other("drop table t")
    with pytest.raises(asyncpg.UndefinedTableError):
        await as_second(pool, by_fetch, INSERT, 1, "a")
    assert await stored(pool) == [1]


async def test_it_takes_no_transaction_id_of_its_own(pool):
    for number in (0, 10):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values ($1)", number)
            await tx.execute("insert into items values ($1, $2)", number + 1, "second")
    assert await pool.fetchval("select count(distinct xmin::text) from items") == 2


@pytest.mark.parametrize("is_trusted", [True, False])
async def test_it_takes_a_wider_integer_each_time_in_a_block(expired, pool, other, is_trusted):
    if not is_trusted:
        expired()
    insert = "insert into t values ($1)"
    for calls in ([[1], [2]], [[1, 2, 3]], [[1], [2**40]], [[*range(600), 2**40]]):
        await pool.execute("drop table if exists t; create table t (n int)")
        await as_second(pool, by_fetch, insert, 0)
        await other("truncate t; alter table t alter n type bigint")
        async with pool.transaction() as tx:
            await tx.execute("select 1")
            for numbers in calls:
                await tx.executemany(insert, [(number,) for number in numbers])
        assert await pool.fetchval("select sum(n) from t") == sum(map(sum, calls))


@pytest.mark.parametrize("way", WAYS)
async def test_a_write_with_a_composite_type_gives_the_new_columns(pool, other, way):
    await other("create type pair as (a int); create table t (n int, v pair)")
    await as_second(pool, way, INSERT, 1, (2,))
    await other("alter table t add more int default 7")
    assert await as_second(pool, way, INSERT, 1, (2,)) == [(1, (2,), 7)]
    update = "update t set n = $1 returning v"
    await as_second(pool, way, update, 3)
    await other("alter type pair add attribute b int")
    assert await as_second(pool, way, update, 4) == [((2, None),)] * 2
