import asyncpg
import pytest
import trio
import trio.testing

from trio_pgpool import (
    CommitUnknown,
    PoolClosed,
    PoolTimeout,
    RowCountError,
    Statement,
    open_pool,
)
from trio_pgpool._pool import tickets

from ..support import COMMIT, FOREVER, cancelled_at, held, meanwhile, stored, waiting_for


def insert(n):
    return Statement("insert into items values ($1)", (n,), one_row=True)


@pytest.mark.parametrize("conflict", ["serialization", "deadlock"])
async def test_a_conflict_is_repeated_until_both_commit(dsn, conflict):
    attempts, both_started = [], {1: trio.Event(), 2: trio.Event()}

    async def bump(tx, mine, other):
        attempts.append(mine)
        await tx.execute("select * from items")
        await tx.execute("update items set note = note || 'x' where id = $1", mine)
        both_started[mine].set()
        await both_started[other].wait()
        if conflict == "deadlock":
            await tx.execute("select from items where id = $1 for update", other)
        return mine

    async def run(mine, other):
        isolation = "serializable" if conflict == "serialization" else None
        assert (
            await pool.run_transaction(bump, mine, other, isolation=isolation, attempts=20) == mine
        )

    async with open_pool(dsn, size=2, settings={"deadlock_timeout": 20}) as pool:
        await pool.execute("insert into items values (1, ''), (2, '')")
        async with meanwhile(run, 1, 2):
            await run(2, 1)
        assert await pool.fetch("select note from items") == [("x",), ("x",)]
    assert len(attempts) > 2


async def test_a_lost_connection_is_repeated(pool, proxy):
    proxy.lose_reply(b"insert")
    await pool.run_transaction(lambda tx: tx.execute("insert into items values (1)"))
    assert (await stored(pool), proxy.logins) == ([1], 2)


async def test_a_stale_statement_is_repeated(pool, admin):
    read = lambda tx: tx.fetchrow("select * from secrets")  # noqa: E731
    await pool.run_transaction(read)
    await admin.execute("alter table secrets add extra int")
    assert len(await pool.run_transaction(read)) == 3


async def test_an_unknown_commit_is_never_repeated(pool, proxy):
    attempts = []

    async def notify(tx):
        attempts.append(await tx.execute("notify news"))

    proxy.lose_reply(COMMIT)
    with pytest.raises(CommitUnknown):
        await pool.run_transaction(notify)
    assert len(attempts) == 1


@pytest.mark.parametrize(("code", "expected"), [("40001", 3), ("23505", 1)])
async def test_only_a_retryable_error_is_repeated_and_only_so_often(pool, code, expected):
    attempts = []

    async def fail(tx):
        attempts.append(tx)
        await tx.execute(f"do $$ begin raise sqlstate '{code}'; end $$")

    with pytest.raises(asyncpg.PostgresError) as caught:
        await pool.run_transaction(fail, attempts=3)
    assert (caught.value.sqlstate, len(attempts)) == (code, expected)


async def test_a_pool_timeout_is_not_repeated(pg_dsn, steady_catalog):
    async with open_pool(pg_dsn, size=1, wait_timeout=0.05) as pool, held(pool):
        with pytest.raises(PoolTimeout):
            await pool.run_transaction(lambda tx: tx.execute("select"))
        assert pool.statistics().timeouts == 1


async def test_a_batch_gives_each_statements_rows_status_and_notices(pool):
    await pool.execute("""
        create function say(n int) returns int language plpgsql as
            $$ begin raise notice 'said %', n; return n; end $$
    """)
    statements = [
        Statement("select say($1)", [1]),
        Statement("update items set note = 'x'"),
        Statement(""),
        Statement("select say(n) from generate_series($1::int, 3) n", [2]),
    ]
    for _ in range(2):  # the second time they share a round trip
        results = await pool.batch(statements, settings={"app.tenant": "a"})
        assert [(r.rows, r.status, [n.message for n in r.notices]) for r in results] == [
            ([(1,)], "SELECT 1", ["said 1"]),
            ([], "UPDATE 0", []),
            ([], "", []),
            ([(2,), (3,)], "SELECT 2", ["said 2", "said 3"]),
        ]
    assert await pool.batch([]) == []


async def test_a_statement_of_a_batch_may_depend_on_those_before_it(pool):
    for literal, value in [("1", 1), ("'one'::text", "one")]:
        create = Statement(f"create temp table t as select {literal} v")
        assert (await pool.batch([create, Statement("select v from t")]))[1].rows == [(value,)]


@pytest.mark.parametrize(("sql", "count"), [("delete from items", 2), ("select where false", 0)])
async def test_another_row_count_rolls_the_batch_back(pool, sql, count):
    for _ in range(2):
        with pytest.raises(RowCountError, match=f"statement 2 .* gave {count} rows") as caught:
            await pool.batch([insert(1), insert(2), Statement(sql, one_row=True), insert(1)])
    assert not caught.value.retryable
    assert await stored(pool) == []


async def test_a_failed_or_cancelled_batch_stores_nothing(pool, proxy, admin):
    with pytest.raises(asyncpg.UniqueViolationError) as caught:
        await pool.batch([*map(insert, range(600)), insert(0)])
    assert caught.value.query == insert(0).sql
    with pytest.raises(ValueError, match="COMMIT"):
        await pool.batch([insert(1), Statement("commit")])
    async with cancelled_at(waiting_for, admin):
        await pool.batch([insert(1), Statement(FOREVER), insert(2)])
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_a_ticket_survives_a_cancelled_wait(pool):
    async with held(pool):
        ticket = await pool.submit([insert(1)])
        async with cancelled_at(trio.testing.wait_all_tasks_blocked):
            await ticket.result()
        assert not ticket.done
    assert [result.status for result in await ticket.result()] == ["INSERT 0 1"]
    assert ticket.done


async def test_submit_waits_while_the_queue_is_full_and_exit_finishes_the_work(pg_dsn, admin):
    with trio.CancelScope() as scope:
        async with open_pool(pg_dsn, size=1, grace=60) as pool:
            async with held(pool):
                for n in range(1000):
                    await pool.submit([insert(n)])
                async with cancelled_at(trio.testing.wait_all_tasks_blocked) as waiting:
                    await pool.submit([insert(1000)])
                assert waiting.cancelled_caught
                assert pool.statistics().tasks_waiting == 1  # not a thousand ahead of others
            scope.cancel()
            await trio.sleep_forever()
    assert await stored(admin) == list(range(1000))


async def test_only_a_failure_that_nobody_read_is_raised_at_exit(dsn):
    with pytest.raises(asyncpg.UndefinedTableError, match="unread"):
        async with open_pool(dsn) as pool:
            await pool.submit([Statement("table unread")])
            with pytest.raises(asyncpg.UndefinedTableError):
                await (await pool.submit([Statement("table seen")])).result()


async def test_an_unread_failure_does_not_replace_the_blocks_own_error(pg_dsn, caplog):
    with pytest.raises(KeyError, match=r'1 submitted batches failed.*"unread"'):
        async with open_pool(pg_dsn) as pool:
            await pool.submit([Statement("table unread")])
            raise KeyError
    assert "the first: UndefinedTableError (42P01)" in caplog.text


async def test_submitted_work_that_overstays_is_reported_even_under_cancellation(dsn, admin):
    with pytest.RaisesGroup(PoolClosed, PoolClosed), trio.CancelScope() as scope:
        async with open_pool(dsn, size=1, grace=0.3) as pool:
            await pool.submit([insert(1), Statement(FOREVER)])
            await waiting_for(admin)
            await pool.submit([insert(2)])
            scope.cancel()
            await trio.sleep_forever()
    assert await stored(admin) == []


async def test_threads_reach_the_pool_through_from_thread(pool):
    token = trio.lowlevel.current_trio_token()

    def deliver(n):
        trio.from_thread.run(pool.batch, [insert(n)])
        ticket = trio.from_thread.run(pool.submit, [insert(n + 10)], trio_token=token)
        assert trio.from_thread.run(ticket.result, trio_token=token)[0].status == "INSERT 0 1"
        with pytest.raises(RuntimeError, match="from_thread"):
            trio.run(pool.execute, "select")
        with pytest.raises(RuntimeError, match="from_thread"):
            trio.run(pool.submit, [insert(n + 20)])

    async with trio.open_nursery() as nursery:
        for n in range(4):
            nursery.start_soon(trio.to_thread.run_sync, deliver, n)
    assert await stored(pool) == [0, 1, 2, 3, 10, 11, 12, 13]


async def test_a_group_is_repeated_only_if_all_of_it_is_retryable(pg_pool):
    conflict = asyncpg.SerializationError()
    groups = [[conflict, conflict], [conflict, CommitUnknown()], [conflict]]

    async def fail(tx):
        raise ExceptionGroup("from a nursery", groups.pop(0))

    with pytest.raises(ExceptionGroup):
        await pg_pool.run_transaction(fail, attempts=3)
    assert groups == [[conflict]]


async def test_room_for_tickets_is_shared_among_keys(pg_dsn, monkeypatch):
    monkeypatch.setattr(tickets, "MOST_UNFINISHED", 2)
    accepted = []

    async def submit(key):
        await pool.submit([Statement("select")], queue_key=key)
        accepted.append(key)

    async with open_pool(pg_dsn, size=1) as pool, trio.open_nursery() as nursery:
        async with pool.transaction():
            for key in ["loud"] * 6 + ["quiet"]:
                nursery.start_soon(submit, key)
                await trio.testing.wait_all_tasks_blocked()
    assert accepted.index("quiet") == 2
