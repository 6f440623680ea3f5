import contextlib

import asyncpg
import pytest
import trio

from trio_pgpool import ConnectionLost, TransactionAborted

from ..support import FOREVER, cancelled_at, stored, until, waiting_for

INSERT = "insert into items values ($1)"


async def test_a_rolled_back_savepoint_lets_the_transaction_go_on_with_its_settings(pool):
    async with pool.transaction(settings={"app.tenant": "a"}, role="member") as tx:
        with pytest.raises(asyncpg.UniqueViolationError):
            async with tx.savepoint():  # the first thing in the block
                await tx.execute(INSERT, 1)
                await tx.execute(INSERT, 1)
        async with tx.savepoint():
            await tx.execute(INSERT, 2)
        assert await tx.fetch("select secret from secrets") == [("of a",)]
    assert await stored(pool) == [2]


async def test_savepoints_nest(pool):
    async with pool.transaction() as tx, tx.savepoint():
        await tx.execute(INSERT, 1)
        with pytest.raises(KeyError):
            async with tx.savepoint():
                async with tx.savepoint():
                    await tx.execute(INSERT, 2)
                raise KeyError
        await tx.execute("insert into items values (3); select")
    assert await stored(pool) == [1, 3]


async def test_a_timeout_around_a_savepoint_undoes_only_the_savepoint(pool, proxy, admin):
    async with pool.transaction() as tx:
        await tx.execute(INSERT, 1)
        async with cancelled_at(waiting_for, admin), tx.savepoint(), tx.savepoint():
            await tx.execute(INSERT, 2)
            await tx.execute(FOREVER)
        await tx.execute(INSERT, 3)
    assert (await stored(pool), proxy.logins) == ([1, 3], 1)


async def test_a_second_timeout_may_interrupt_the_wait_for_the_first(pool, proxy, admin):
    async with pool.transaction() as tx:
        cancels = proxy.hold_cancels()
        async with cancelled_at(waiting_for, admin), tx.savepoint():
            await tx.execute(FOREVER)
        async with cancelled_at(cancels.reached), tx.savepoint():
            pytest.fail("the block must not start")
        cancels.release()
        await tx.execute(INSERT, 1)
    assert await stored(pool) == [1]


async def test_a_link_that_breaks_in_a_cancelled_savepoint_is_a_lost_connection(pool, proxy):
    with pytest.raises(ConnectionLost):
        async with pool.transaction() as tx:
            with trio.CancelScope() as scope:
                async with tx.savepoint():
                    proxy.cut()
                    await until(lambda: pool.statistics().connections_lost)
                    scope.cancel()
                    await tx.execute(INSERT, 1)


async def test_commit_waits_for_the_undoing_of_a_cancelled_savepoint(pool):
    async with pool.transaction() as tx:
        await tx.execute(INSERT, 1)
        with trio.CancelScope() as scope:
            async with tx.savepoint():
                await tx.execute(INSERT, 2)
                scope.cancel()
        assert scope.cancelled_caught
    assert await stored(pool) == [1]


async def test_a_timeout_while_a_savepoint_is_made_leaves_the_transaction_whole(pool, proxy):
    async with pool.transaction() as tx:
        await tx.execute(INSERT, 1)
        hold = proxy.hold_request(b"SAVEPOINT")
        async with cancelled_at(hold.reached), tx.savepoint():
            pytest.fail("the block must not start")
        hold.release()
        await tx.execute(INSERT, 2)
    assert (await stored(pool), proxy.cancels) == ([1, 2], 0)


async def test_a_savepoint_that_swallows_an_error_is_undone_and_says_so(pool):
    async with pool.transaction() as tx:
        with pytest.raises(TransactionAborted):
            async with tx.savepoint():
                await tx.execute(INSERT, 1)
                with pytest.raises(asyncpg.UniqueViolationError):
                    await tx.execute(INSERT, 1)
        await tx.execute(INSERT, 2)
    assert await stored(pool) == [2]


async def test_a_savepoint_cannot_revive_a_doomed_transaction(pool):
    with pytest.raises(TransactionAborted):
        async with pool.transaction() as tx:
            await tx.execute(INSERT, 1)
            with trio.move_on_after(0):
                await tx.execute(INSERT, 2)
            with pytest.raises(TransactionAborted):
                async with tx.savepoint():
                    pass
    assert await stored(pool) == []


async def test_savepoints_written_in_sql_work_too(pool):
    async with pool.transaction() as tx:
        await tx.execute("insert into items values (1); savepoint mine")
        with pytest.raises(asyncpg.UniqueViolationError):
            await tx.execute(INSERT, 1)
        await tx.execute("rollback to savepoint mine")
    assert await stored(pool) == [1]


@pytest.mark.parametrize("count", [0, 1, 7, 14, 15])
async def test_a_cursor_gives_every_row(pool, count):
    async with pool.transaction() as tx:
        cursor = tx.cursor("select generate_series(1, $1::int);", count, prefetch=7)
        assert [row[0] async for row in cursor] == list(range(1, count + 1))
        assert await tx.fetchval("select count(*) from pg_cursors where name <> ''") == 0


async def test_a_cursor_fetches_only_what_is_asked_for_and_may_be_abandoned(pool):
    fails_late = "select 10 / (11 - n) from generate_series(1, 20) n"
    async with pool.transaction() as tx:
        cursor = tx.cursor(fails_late, prefetch=10)
        assert await anext(cursor) == (1,)
        await tx.execute(INSERT, 1)
    with pytest.raises(trio.ClosedResourceError):
        await anext(cursor)
    assert await stored(pool) == [1]


async def test_cursors_of_one_name_keep_their_own_columns(pool):
    for sql, value in [("select 1", 1), ("select 'one'", "one"), ("select 1.5::float4", 1.5)]:
        async with pool.transaction() as tx:
            assert [row[0] async for row in tx.cursor(sql)] == [value]


async def test_cursors_and_statements_interleave(pool):
    async with pool.transaction() as tx:
        letters = tx.cursor("select chr(96 + generate_series(1, 5))", prefetch=2)
        async for (n,) in tx.cursor("select generate_series(1, 5)", prefetch=3):
            await tx.execute("insert into items values ($1, $2)", n, (await anext(letters))[0])
    assert await pool.fetchval("select string_agg(id || note, '') from items") == "1a2b3c4d5e"


async def test_a_closed_cursor_lets_go_of_its_table(pool):
    await pool.executemany(INSERT, [(1,), (2,)])
    async with pool.transaction() as tx:
        cursor = tx.cursor("select * from items", prefetch=1)
        await anext(cursor)
        await cursor.aclose()
        assert await tx.execute("drop table items") == "DROP TABLE"


async def test_an_interrupted_cursor_does_not_skip_a_page(pool, proxy):
    async with pool.transaction() as tx:
        cursor = tx.cursor("select generate_series(1, 9)", prefetch=1)
        await anext(cursor)
        reply = proxy.hold_reply(b"trio_pgpool_1\0\0\0\0\1")  # Execute, for one row of that portal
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


@pytest.mark.parametrize(
    ("name", "spelling"), [("a", "A"), ('"A b"', '"A b"'), ("É", '"É"'), ("x" * 70, "x" * 63)]
)
async def test_a_rollback_in_sql_that_undoes_another_tasks_write_aborts(pool, name, spelling):
    with pytest.raises(TransactionAborted, match="another task"):
        async with pool.transaction() as tx:
            await tx.execute(f"savepoint {name}")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tx.execute, "insert into items values (1)")
            await tx.execute("savepoint b; insert into items values (2)")
            await tx.execute(f"rollback to savepoint {spelling}")
    async with pool.transaction() as tx:
        await tx.execute(f"savepoint {name}")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tx.execute, "insert into items values (3)")
        await tx.execute(f"savepoint {name}; insert into items values (4)")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(tx.fetch, "select * from items")
        await tx.execute(f"rollback to {name}")
    assert await stored(pool) == [3]
