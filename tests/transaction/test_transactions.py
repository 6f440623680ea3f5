"""Statements, options, and promises 1 (a normal exit has committed) and 7 (exceptions)."""

import datetime
import enum
import uuid
from unittest.mock import create_autospec

import asyncpg
import pytest
import trio
import trio.testing

from trio_pgpool import Statement, Transaction, TransactionAborted, is_retryable, open_pool

from ..support import (
    FOREVER,
    all_idle,
    cancelled_at,
    cancelled_scope,
    meanwhile,
    stored,
    waiting_for,
)


class Mine(Exception):
    pass


class Named(asyncpg.Record):
    def __getattr__(self, name):
        return self[name]


async def test_the_calls_give_what_asyncpg_gives(pool):
    async with pool.transaction() as tx:
        assert await tx.execute("insert into items values ($1, $2)", 1, "é") == "INSERT 0 1"
        assert await tx.execute("insert into items values (2); select 1, 2") == "SELECT 1"
        assert await tx.execute("  -- nothing") == ""
        assert await tx.executemany("insert into items values ($1)", [(3,), [4]]) is None
        rows = await tx.fetchmany("select id from items where id > $1 order by 1", [(2,), (3,)])
        assert [row["id"] for row in rows] == [3, 4, 4]
        assert await tx.fetch("select * from items where id = 1") == [(1, "é")]
        assert await tx.fetch("select where false") == []
        assert await tx.fetchrow("select where false") is None
        assert await tx.fetchval("select where false") is None
        assert await tx.fetchval("select 1, 2", column=1) == 2
        assert type(await tx.fetchrow("select 1 as n")) is asyncpg.Record
        assert (await tx.fetchrow("select 1 as n", record_class=Named)).n == 1
    assert await stored(pool) == [1, 2, 3, 4]


async def test_one_statement_calls_commit(pool, admin):
    assert await pool.execute("insert into items values (1); insert into items values (2)")
    await pool.executemany("insert into items values ($1)", [(3,), (4,)])
    assert await pool.fetchval("insert into items values (5), (6) returning id") == 5
    assert await pool.fetchrow("insert into items values ($1) returning id", 7) == (7,)
    assert await pool.fetch("insert into items values (8) returning id") == [(8,)]
    assert await stored(admin) == [1, 2, 3, 4, 5, 6, 7, 8]


async def test_types_that_asyncpg_must_look_up(pool):
    await pool.execute("create type mood as enum ('ok'); create type pair as (m mood, n int[])")
    for _ in range(2):
        assert await pool.fetchval("select $1::pair[]", [("ok", [1])]) == [("ok", [1])]
    assert await pool.fetchval("show jit") == "on"


async def test_large_values_pass_both_ways(pool):
    # Full of what looks like the end of a reply.
    blob = b"Z\0\0\0\x05I" * 2_000_000
    assert await pool.fetchval("select $1::bytea", blob) == blob
    rows = await pool.fetch("select n, $1::bytea from generate_series(1, 50000) n", blob[:13])
    assert rows == [(n, blob[:13]) for n in range(1, 50001)]


async def test_executemany_is_all_or_nothing_and_takes_a_generator(pool):
    await pool.executemany("insert into items values ($1, $2)", ((n, "x") for n in range(5000)))
    with pytest.raises(asyncpg.UniqueViolationError):
        await pool.executemany("insert into items values ($1)", [(n,) for n in range(9000, 0, -1)])
    assert await stored(pool) == list(range(5000))


async def test_executemany_that_stops_half_way_dooms_the_transaction(pool):
    with pytest.raises(TransactionAborted):
        async with pool.transaction() as tx:
            with pytest.raises(asyncpg.DataError, match="item 2000"):
                await tx.executemany("insert into items values ($1)", [*zip(range(2000)), ("x",)])
    assert await stored(pool) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("read committed", "off", "off")),
        ({"isolation": "repeatable_read"}, ("repeatable read", "off", "off")),
        ({"replica": True}, ("read committed", "on", "off")),
        (
            {"isolation": "serializable", "read_only": True, "deferrable": True},
            ("serializable", "on", "on"),
        ),
    ],
)
async def test_modes_apply(pool, options, expected):
    modes = """select current_setting('transaction_isolation'),
        current_setting('transaction_read_only'), current_setting('transaction_deferrable')"""
    assert await pool.fetchrow(modes, **options) == expected


async def test_a_write_under_the_callers_own_read_only_is_a_plain_error(pool, proxy):
    with pytest.raises(asyncpg.ReadOnlySQLTransactionError) as caught:
        await pool.execute("insert into items values (1)", read_only=True)
    assert not is_retryable(caught.value)
    with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
        await pool.execute("set transaction read only; insert into items values (1)")
    await pool.execute("select")
    assert proxy.logins == 1


async def test_a_transactions_settings_win_over_the_pools(dsn):
    tenant = uuid.uuid4()
    async with open_pool(dsn, size=1, settings={"app.a": 1, "App.B": "pool"}) as pool:
        read = "select current_setting('app.a'), current_setting('app.b')"
        assert await pool.fetchrow(read, settings={"app.b": tenant}) == ("1", str(tenant))
        assert await pool.fetchrow(read, settings={"APP.A": True}) == ("true", "pool")
        assert await pool.fetchrow(read) == ("1", "pool")


async def test_statement_timeout_covers_the_statement_that_it_travels_with(pool):
    with pytest.raises(asyncpg.QueryCanceledError, match="statement timeout"):
        await pool.execute(FOREVER, settings={"statement_timeout": 200})


async def test_notices_are_kept_in_order_for_their_own_transaction(pool):
    await pool.execute("""
        create function say() returns trigger language plpgsql as
            $$ begin raise warning 'at commit'; return null; end $$;
        create constraint trigger late after insert on items initially deferred
            for each row execute function say()
    """)
    async with pool.transaction() as tx:
        await tx.execute("do $$ begin raise notice 'one'; end $$")
        await tx.fetch("do $$ begin raise notice 'two'; end $$")
        await tx.execute("insert into items values (1)")
    async with pool.transaction() as later:
        await later.execute("do $$ begin raise notice 'three'; end $$")
    assert [notice.message for notice in tx.notices] == ["one", "two", "at commit"]
    assert [notice.message for notice in later.notices] == ["three"]


async def test_a_batch_keeps_only_the_last_notices_of_a_noisy_statement(pool):
    noisy = "do $$ begin for n in 1..10050 loop raise notice '%', n; end loop; end $$"
    (result,) = await pool.batch([Statement(noisy)])
    assert [int(notice.message) for notice in result.notices] == [*range(51, 10_051)]


async def test_a_caught_sql_error_dooms_the_transaction(pool):
    with pytest.raises(TransactionAborted) as caught:
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (1)")
            with pytest.raises(asyncpg.DivisionByZeroError):
                await tx.fetchval("select 1 / $1", 0)
            with pytest.raises(TransactionAborted):
                await tx.execute("insert into items values (2)")
    assert isinstance(caught.value.__cause__, asyncpg.DivisionByZeroError)
    assert not caught.value.retryable
    assert await stored(pool) == []


async def test_an_inner_timeout_dooms_the_transaction(pool, admin):
    with pytest.raises(TransactionAborted, match="cancelled"):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (1)")
            async with cancelled_at(waiting_for, admin):
                await tx.execute(FOREVER)
    assert await stored(pool) == []


async def test_a_timeout_dooms_it_even_if_the_statement_was_never_sent(pool):
    with pytest.raises(TransactionAborted):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (1)")
            with trio.move_on_after(0):
                await tx.execute("insert into items values (2)")
    assert await stored(pool) == []


@pytest.mark.parametrize("cached", [False, True])
async def test_an_argument_refused_before_sending_leaves_the_transaction_whole(pool, cached):
    insert = "insert into items values ($1, current_setting('app.tenant'))"
    if cached:
        await pool.execute(insert, 0, settings={"app.tenant": "earlier"})
    async with pool.transaction(settings={"app.tenant": "mine"}) as tx:
        with pytest.raises(asyncpg.InterfaceError, match="expects 1 argument"):
            await tx.execute(insert, 1, 2)
        with pytest.raises(asyncpg.DataError):
            await tx.execute(insert, "not a number")
        await tx.execute(insert, 1)
    assert await pool.fetchval("select note from items where id = 1") == "mine"


async def test_a_begin_that_was_never_sent_does_not_reach_the_next_transaction(pool):
    await pool.fetch("select $1::int", 1)
    with pytest.raises(asyncpg.InterfaceError):
        await pool.fetch("select $1::int", settings={"app.tenant": "a"}, role="member")
    assert await pool.fetchval("select count(*) from secrets") == 2


async def test_an_error_at_commit_is_raised(pool, proxy):
    await pool.execute("create table once (n int unique deferrable initially deferred)")
    with pytest.raises(asyncpg.UniqueViolationError):
        await pool.execute("insert into once values (1), (1)")
    assert await pool.fetchval("select count(*) from once") == 0
    assert proxy.logins == 1


async def test_a_commit_that_the_server_turns_into_a_rollback_is_not_success(pool):
    with pytest.raises(TransactionAborted, match="server rolled it back"):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (1); savepoint outer_one")
            with pytest.raises(Mine):
                async with tx.savepoint():
                    await tx.execute("release outer_one")  # ours goes with it
                    raise Mine
    assert await stored(pool) == []


@pytest.mark.parametrize("error", [Mine(), ExceptionGroup("mine", [Mine()]), SystemExit(3)])
async def test_an_exception_leaves_the_transaction_and_the_pool_as_it_went_in(dsn, admin, error):
    with pytest.raises(BaseException) as caught:
        async with open_pool(dsn, size=1) as pool, pool.transaction() as tx:
            await tx.execute("insert into items values (1)")
            raise error
    assert caught.value is error
    assert error.__context__ is None
    assert await stored(admin) == []


async def test_a_failing_rollback_does_not_hide_the_error(pool, proxy):
    proxy.lose_reply(b"ROLLBACK")
    with pytest.raises(Mine):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (1)")
            raise Mine
    assert await stored(pool) == []
    assert proxy.logins == 2


async def test_a_cancellation_during_the_rollback_does_not_hide_the_error(pool, proxy):
    rollback = proxy.hold_request(b"ROLLBACK")
    with pytest.raises(Mine):
        async with cancelled_at(rollback.reached), pool.transaction() as tx:
            await tx.execute("select")
            raise Mine
    rollback.release()


async def test_locks_are_free_by_the_time_that_the_error_is_caught(pool, proxy):
    with pytest.raises(Mine):
        async with pool.transaction() as tx:
            await tx.execute("lock items")
            before = proxy.round_trips
            raise Mine
    assert (proxy.round_trips, pool.statistics().busy) == (before + 1, 0)


async def test_a_handle_is_closed_outside_its_block(pool):
    tx = pool.transaction()
    with pytest.raises(trio.ClosedResourceError):
        await tx.execute("select")
    async with tx:
        pass
    with pytest.raises(trio.ClosedResourceError):
        await tx.execute("select")
    with pytest.raises(RuntimeError, match="entered once"):
        async with tx:
            pass


async def test_a_handle_refuses_a_second_task_and_stays_whole(pool, proxy):
    hold = proxy.hold_reply(b"insert")

    async def intrude():
        await hold.reached()
        with pytest.raises(trio.BusyResourceError):
            await tx.execute("select")
        hold.release()

    async with pool.transaction() as tx, meanwhile(intrude):
        await tx.execute("insert into items values (1)")
    assert await stored(pool) == [1]


async def test_leaving_while_another_task_copies_cannot_reach_the_next_transaction(pool):
    paused, resume = trio.Event(), trio.Event()

    async def source():
        yield b"1\tfirst\n"
        paused.set()
        await resume.wait()
        yield b"2\tsecond\n"

    async def straggle():
        data = source()
        with pytest.raises(trio.ClosedResourceError):
            await tx.copy_to_table("items", source=data)
        await data.aclose()

    async with trio.open_nursery() as nursery:
        with pytest.raises(trio.BusyResourceError):
            async with pool.transaction() as tx:
                nursery.start_soon(straggle)
                await paused.wait()
        async with pool.transaction() as later:
            await later.execute("insert into items values (3)")
            resume.set()
            await trio.testing.wait_all_tasks_blocked()
    assert await stored(pool) == [3]


async def test_another_task_may_use_and_exit_a_transaction(pool):
    async def finish(tx):
        await tx.execute("insert into items values (1)")
        await tx.__aexit__(None, None, None)

    async with meanwhile(finish, await pool.transaction().__aenter__()):
        pass
    assert await stored(pool) == [1]


async def test_a_generator_may_yield_inside_a_transaction(pool):
    async def numbers():
        async with pool.transaction() as tx:
            for n in range(3):
                yield await tx.fetchval("insert into items values ($1) returning id", n)

    abandoned = numbers()
    with trio.CancelScope():
        assert await anext(abandoned) == 0
    await abandoned.aclose()
    assert await stored(pool) == []
    assert [n async for n in numbers()] == await stored(pool) == [0, 1, 2]


async def test_every_call_is_a_checkpoint(pool):
    await all_idle(pool)
    tx = pool.transaction()
    with cancelled_scope() as scope:
        await pool.transaction().__aenter__()
    assert scope.cancelled_caught
    await tx.__aenter__()
    with trio.testing.assert_checkpoints():
        await tx.__aexit__(None, None, None)
    with trio.testing.assert_checkpoints():
        await pool.wait_ready()
    async with pool.transaction() as tx:
        with trio.testing.assert_checkpoints():
            await tx.executemany("select $1::int", [])
        with trio.testing.assert_checkpoints():
            await tx.batch([])


async def test_now_in_a_literal_is_not_frozen_by_the_cache(pool):
    for _ in range(3):
        gap = await pool.fetchval("select now() - 'now'::timestamptz")
        assert gap == datetime.timedelta(0)


async def test_no_connection_or_password_is_reachable_by_public_names(pool, pg_server):
    async with pool.transaction() as tx:
        for handle in (pool, tx, tx.cursor("select"), pool.statistics()):
            public = [getattr(handle, name) for name in dir(handle) if not name.startswith("_")]
            assert not any(isinstance(value, asyncpg.Connection) for value in public)
            assert pg_server.password not in repr([handle, public])
    assert not hasattr(pool, "acquire")


async def test_sql_may_be_a_member_of_an_enum(pool):
    sql = enum.Enum("Sql", {"ONE": "select 1"}, type=str).ONE
    for _ in range(2):
        assert await pool.execute(sql) == await pool.execute(sql, autocommit=True) == "SELECT 1"
        async with pool.transaction() as tx:
            assert await tx.fetch(sql) == [row async for row in tx.cursor(sql)] == [(1,)]
        assert (await pool.batch([Statement(sql)]))[0].rows == [(1,)]


@pytest.mark.parametrize(
    "change",
    [
        "set client_encoding = latin1",
        "set names 'latin1'",
        "select set_config('client_encoding', 'latin1', true)",
    ],
)
async def test_a_change_of_client_encoding_garbles_no_text(pool, change):
    insert = "insert into items values ($1, $2)"
    await pool.execute(insert, 1, "é")
    with pytest.raises(ValueError, match="client_encoding is LATIN1"):
        await pool.batch([Statement(change), Statement(insert, (2, "é"))])
    async with pool.transaction() as tx:
        await tx.execute(change)
        for call in (
            lambda: tx.execute("insert into items values (2, 'é')"),
            lambda: tx.execute("set app.x = 'é'"),
            lambda: tx.execute("set jit = off; insert into items values (2, chr(233))"),
            lambda: tx.copy_to_table("items", source="2\té".encode()),
        ):
            with pytest.raises(ValueError, match="client_encoding is LATIN1"):
                await call()
        await tx.execute("set client_encoding = 'UTF8'")
        await tx.execute(insert, 2, "é")
    await pool.execute(f"{change}; insert into items values (4, 'é')")
    async with pool.transaction() as tx:
        await tx.execute("set client_encoding = 'UNICODE'")  # UTF8's old name
        await tx.execute("insert into items values (5, 'é')")
    assert await pool.fetchval("select string_agg(note, '') from items") == "éééé"


@pytest.mark.parametrize("call", ["execute", "fetch", "fetchrow", "fetchval"])
async def test_a_one_statement_call_keeps_no_notices(pool, monkeypatch, call):
    """Its caller cannot read them, and a noisy function would fill the memory."""
    made, make = [], asyncpg.PostgresLogMessage.new
    monkeypatch.setattr(
        asyncpg.PostgresLogMessage, "new", lambda *args, **kw: made.append(make(*args, **kw))
    )
    noisy = "do $$ begin raise notice 'hello'; end $$"
    await getattr(pool, call)(noisy)
    async with pool.transaction() as tx:
        await getattr(tx, call)(noisy)
    assert len(made) == 1


async def test_a_mock_of_a_transaction_can_be_entered():
    block = create_autospec(Transaction, instance=True)
    async with block:
        pass
    block.__aexit__.assert_awaited_once_with(None, None, None)
