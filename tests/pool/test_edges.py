"""Corners where a value or a promise could be lost without an error."""

import contextlib
import enum
import subprocess
import sys

import asyncpg
import pytest
import trio

from trio_pgpool import ConnectError, Statement, open_pool
from trio_pgpool._wire import statements

from .support import cancelled_at

INSERT = "insert into t values ($1) returning x"


async def by_fetch(tx, value):
    return await tx.fetchval(INSERT, value)


async def by_fetchmany(tx, value):
    return (await tx.fetchmany(INSERT, [(value,), (value,)]))[1][0]


@pytest.mark.parametrize("insert", [by_fetch, by_fetchmany])
@pytest.mark.parametrize("former", ["real", "int"])
async def test_a_former_parameter_type_does_not_round_a_value(
    pg_proxy, admin, monkeypatch, insert, former
):
    monkeypatch.setattr(statements, "TRUSTED_SECONDS", 0)
    await admin.execute(f"create table t (x {former})")
    async with open_pool(pg_proxy.dsn, size=1) as pool:
        await pool.run_transaction(insert, 1)
        before = pg_proxy.round_trips
        assert await pool.run_transaction(insert, 2, attempts=1, settings={"a.b": 1}) == 2
        assert pg_proxy.round_trips - before == 2  # the check costs none
        await admin.execute("truncate t; alter table t alter x type float8")
        assert await pool.run_transaction(insert, 0.1) == 0.1
    assert {row["x"] for row in await admin.fetch("table t")} == {0.1}


async def test_errors_come_out_as_usual_while_types_are_checked(pg_dsn, admin, monkeypatch):
    monkeypatch.setattr(statements, "TRUSTED_SECONDS", 0)
    await admin.execute("create table t (x int primary key)")
    async with open_pool(pg_dsn, size=1) as pool:
        await pool.execute(INSERT, 1)
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.execute(INSERT, 1)
        with pytest.raises(asyncpg.InvalidParameterValueError):
            await pool.execute(INSERT, 2, settings={"work_mem": "plenty"})
        results = await pool.batch([Statement(INSERT, [n]) for n in (3, 4)])
        assert [result.rows[0][0] for result in results] == [3, 4]
        await admin.execute("drop table t")
        with pytest.raises(asyncpg.UndefinedTableError):
            await pool.execute(INSERT, 5)
        assert pool.statistics().logins == 1


async def test_a_missing_password_is_named_as_the_cause(pg_server, role, monkeypatch, tmp_path):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "none"))
    with pytest.raises(ConnectError, match="no password was given"):
        async with open_pool(f"postgresql://{role}@{pg_server.host}:{pg_server.port}/postgres"):
            pass


@pytest.mark.parametrize("is_async", [False, True])
async def test_copy_encodes_a_value_before_its_source_changes_it(pool, is_async):
    def rows():
        value = [0]
        for value[0] in range(100):
            yield (value,)

    async def async_rows():
        for row in rows():
            yield row

    async with pool.transaction() as tx:
        await tx.execute("create table t (x int[])")
        await tx.copy_records_to_table("t", records=async_rows() if is_async else rows())
        assert await tx.fetch("table t") == [([n],) for n in range(100)]


async def test_an_interrupted_cursor_does_not_skip_a_page(pool, proxy):
    async with pool.transaction() as tx:
        cursor = tx.cursor("select generate_series(1, 9)", prefetch=1)
        await anext(cursor)
        reply = proxy.hold_reply(b"FETCH")
        async with cancelled_at(reply.reached, then=reply.release), tx.savepoint():
            await anext(cursor)
        with pytest.raises(trio.BrokenResourceError):
            await anext(cursor)


async def test_a_cursor_closed_in_a_failing_savepoint_is_closed(pool):
    async with pool.transaction() as tx:
        await tx.execute("insert into items values (1), (2)")
        cursor = tx.cursor("table items", prefetch=1)
        await anext(cursor)
        with pytest.raises(asyncpg.DivisionByZeroError):
            async with tx.savepoint(), contextlib.aclosing(cursor):
                await tx.execute("select 1 / 0")
        assert await tx.execute("truncate items") == "TRUNCATE TABLE"


async def test_executemany_takes_a_later_value_that_fits_only_the_new_type(pool, admin):
    await admin.execute("create table t (x int)")
    await pool.executemany("insert into t values ($1)", [(1,)])
    await admin.execute("alter table t alter x type bigint")
    await pool.run_transaction(
        lambda tx: tx.executemany("insert into t values ($1)", [(2,), (2**40,)])
    )
    assert await admin.fetch("table t") == [(1,), (2,), (2**40,)]


async def by_copy(tx, value):
    await tx.copy_records_to_table("t", records=[(value,)])


@pytest.mark.parametrize("insert", [by_fetch, by_fetchmany, by_copy])
@pytest.mark.parametrize("value", [(1, 2), {"a": 1}])
async def test_a_changed_composite_type_fails_once_in_the_pool(dsn, admin, insert, value):
    await admin.execute("create type pair as (a int); create table t (x pair)")
    async with open_pool(dsn, size=2) as pool:
        for _ in range(2):
            await pool.run_transaction(insert, (1,))
        await admin.execute("alter type pair add attribute b int")
        with pytest.raises((asyncpg.PostgresError, IndexError)):
            await pool.run_transaction(insert, value, attempts=1)
        for _ in range(2):
            await pool.run_transaction(insert, value, attempts=1)


async def test_a_bad_value_is_not_taken_for_a_stale_statement(pool):
    await pool.execute("select $1::text::regproc", "now")
    with pytest.raises(asyncpg.UndefinedFunctionError):
        await pool.execute("select $1::text::regproc", "nothing")


async def test_sql_may_be_a_member_of_an_enum(pool):
    sql = enum.Enum("Sql", {"ONE": "select 1"}, type=str).ONE
    for _ in range(2):
        assert await pool.execute(sql) == await pool.execute(sql, autocommit=True) == "SELECT 1"
        async with pool.transaction() as tx:
            assert await tx.fetch(sql) == [row async for row in tx.cursor(sql)] == [(1,)]
        assert (await pool.batch([Statement(sql)]))[0].rows == [(1,)]


async def test_a_notice_in_another_encoding_does_not_harm_the_next_transaction(pool):
    await pool.execute(
        "set client_encoding = latin1; do $$ begin raise notice '%', chr(233); end $$"
    )
    assert await pool.fetchval("select $1::text", "é") == "é"


def test_the_programs_asyncio_keeps_its_own_loop_after_a_login(pg_dsn):
    program = """
import asyncio, trio, trio_pgpool

async def plain():
    server = await asyncio.start_server(lambda reader, writer: writer.close(), "127.0.0.1")
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    await reader.read()
    await (await asyncio.create_subprocess_exec("true")).wait()
    return type(asyncio.get_running_loop())

async def main(dsn):
    async with trio_pgpool.open_pool(dsn, size=1):
        assert await trio.to_thread.run_sync(asyncio.run, plain()) is before

before = asyncio.run(plain())
trio.run(main, input())
assert asyncio.run(plain()) is before
"""
    subprocess.run([sys.executable, "-c", program], input=pg_dsn, text=True, check=True, timeout=60)
