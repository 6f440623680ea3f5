"""Promises 2 (cancelled means not committed) and 3 (a cancel hits nobody else), phase by phase."""

import functools
import itertools
import math

import asyncpg
import psutil
import pytest
import trio
import trio.testing

from trio_pgpool import CommitUnknown, ConnectionLost, open_pool

from ..support import (
    COMMIT,
    FOREVER,
    OTHERS,
    all_idle,
    cancelled_at,
    cancelled_scope,
    held,
    kill_sessions,
    meanwhile,
    quiet,
    stored,
    until,
    waiting_for,
)

INSERT = "insert into items values (1)"
SLOW_COMMIT = """
    create function stall() returns trigger language plpgsql as
        $$ begin perform pg_sleep(600); return null; end $$;
    create constraint trigger stall after insert on items initially deferred
        for each row execute function stall()
"""


async def test_cancelled_before_entry_takes_no_connection(pool, proxy):
    before = proxy.round_trips
    with cancelled_scope():
        async with pool.transaction():
            pytest.fail("the block must not start")
    await all_idle(pool)
    assert (pool.statistics().transactions, proxy.round_trips) == (0, before)
    assert await stored(pool) == []


async def test_cancelled_while_waiting_withdraws_the_request(pool):
    async with held(pool):
        async with cancelled_at(until, lambda: pool.statistics().tasks_waiting):
            await pool.execute(INSERT)
        assert pool.statistics().tasks_waiting == 0
    assert await stored(pool) == []


@pytest.mark.parametrize("from_idle", [False, True])
async def test_cancelled_at_any_turn_of_the_handover_loses_no_connection(pool, proxy, from_idle):
    async def wait_for_one(scope):
        with scope:
            async with pool.transaction() as tx:
                await tx.execute(INSERT)
                await trio.sleep_forever()

    for turns in list(range(8)) * 8:  # Trio shuffles each turn's tasks
        scope = trio.CancelScope()
        await all_idle(pool)
        async with trio.open_nursery() as nursery:
            if from_idle:
                nursery.start_soon(wait_for_one, scope)
            else:
                async with pool.transaction():
                    nursery.start_soon(wait_for_one, scope)
                    await trio.testing.wait_all_tasks_blocked()
            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            scope.cancel()
    assert (await stored(pool), proxy.logins) == ([], 1)


@pytest.mark.parametrize("hold", ["hold_request", "hold_reply"])
@pytest.mark.parametrize("sql", [INSERT, "select; " + INSERT])
async def test_cancelled_during_begin_commits_nothing(pool, proxy, hold, sql):
    begin = getattr(proxy, hold)(b"app.tenant")
    async with cancelled_at(begin.reached) as scope:
        await pool.execute(sql, settings={"app.tenant": "a"})
    assert scope.cancelled_caught
    begin.release()
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_cancelled_while_a_statement_is_prepared_leaves_the_connection_usable(
    pool, proxy, admin
):
    async with admin.transaction() as locker:
        await locker.execute("lock items")
        async with cancelled_at(waiting_for, admin, "relation"):
            await stored(pool)
        assert await pool.fetchval("select 1") == 1
    assert (await stored(pool), proxy.logins) == ([], 1)


@pytest.mark.parametrize("call", ["execute", "fetch"])
async def test_cancelled_mid_statement_stops_the_query_and_keeps_the_connection(
    pool, proxy, admin, call
):
    async with cancelled_at(waiting_for, admin) as scope, pool.transaction() as tx:
        await tx.execute(INSERT)
        await getattr(tx, call)(FOREVER)
    assert scope.cancelled_caught
    await quiet(admin)
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_cancelled_mid_result_keeps_the_connection(pool, proxy):
    flowing = proxy.hold_reply(b"\0\0\0\x04flow")
    async with cancelled_at(flowing.reached, then=flowing.release):
        await pool.fetch("select generate_series(1, 1e12), $1::text", "flow")
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_cancelled_in_an_endless_executemany_commits_nothing(pool, proxy):
    under_way = proxy.watch(b"row 3000")
    rows = ((n, f"row {n}") for n in itertools.count())
    async with cancelled_at(under_way.reached):
        await pool.executemany("insert into items values ($1, $2)", rows)
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_cancelled_with_half_a_request_written_keeps_the_connection(pool, proxy):
    hold = proxy.hold_request(b"xxxxxxxx")
    async with cancelled_at(hold.reached, then=hold.release):
        await pool.execute("insert into items values (1, $1)", "x" * 30_000_000)
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_cancelled_after_the_last_statement_sends_no_commit(pool):
    with trio.CancelScope() as scope:
        async with pool.transaction() as tx:
            await tx.execute(INSERT)
            scope.cancel()
    assert scope.cancelled_caught
    assert await stored(pool) == []


async def test_the_caller_leaves_at_once_on_a_dead_network(proxy, admin):
    async def freeze():
        await waiting_for(admin)
        proxy.freeze()

    async with open_pool(proxy.dsn, size=1, grace=math.inf) as pool:
        async with cancelled_at(freeze), pool.transaction() as tx:
            await tx.execute(INSERT)
            await tx.execute(FOREVER)
        assert pool.statistics().busy == 1
        proxy.thaw()
        assert (await stored(pool), proxy.logins) == ([], 1)


async def test_cancelled_during_commit_waits_and_exits_normally(pool, proxy):
    commit = proxy.hold_reply(COMMIT)
    async with cancelled_at(commit.reached, then=commit.release) as scope:
        async with pool.transaction() as tx:
            await tx.execute(INSERT)
        exited_normally = True
        await trio.lowlevel.checkpoint()
    assert exited_normally
    assert scope.cancelled_caught
    assert (await stored(pool), proxy.cancels) == ([1], 0)


async def test_cancelled_during_a_commit_that_fails_raises_its_error(pool, proxy):
    await pool.execute("create table once (n int unique deferrable initially deferred)")
    commit = proxy.hold_reply(COMMIT)
    with pytest.raises(asyncpg.UniqueViolationError):
        async with cancelled_at(commit.reached, then=commit.release):
            await pool.execute("insert into once values (1), (1)")


async def test_cancelled_during_a_commit_on_a_dead_network_is_unknown(proxy, admin):
    async with open_pool(proxy.dsn, size=1, grace=0.3) as pool:
        commit = proxy.hold_reply(COMMIT)
        with pytest.raises(CommitUnknown):
            async with cancelled_at(commit.reached, then=proxy.freeze):
                await pool.execute(INSERT)
        proxy.thaw()
        assert await stored(pool) == [1]


async def test_a_fatal_in_answer_to_commit_is_settled(pool, admin):
    async def kill_it():
        await waiting_for(admin)
        await kill_sessions(admin)

    await pool.execute(SLOW_COMMIT)
    with pytest.raises(ConnectionLost, match="rolled it back") as caught:
        async with meanwhile(kill_it):
            await pool.execute(INSERT)
    assert isinstance(caught.value.__cause__, asyncpg.PostgresError)


async def test_a_lost_commit_reply_of_a_read_only_transaction_is_retryable(pool, proxy):
    proxy.lose_reply(COMMIT)
    with pytest.raises(ConnectionLost):
        await pool.execute("select", read_only=True)


async def test_a_death_before_commit_is_a_lost_connection_not_an_unknown_commit(pg_pool, pg_server):
    with pytest.raises(ConnectionLost, match="administrator command"):
        async with pg_pool.transaction() as tx:
            pid = await tx.fetchval(INSERT + " returning pg_backend_pid()")
            # Blocks the event loop, so the FATAL is still unread when the block ends.
            pg_server.sql(f"select pg_terminate_backend({pid}, 10000)")
    assert await stored(pg_pool) == []


async def test_a_slow_reset_neither_holds_the_caller_nor_lends_the_connection(pool, proxy):
    reset = proxy.hold_reply(COMMIT, after=1)
    await pool.execute(INSERT)
    await reset.reached()
    async with cancelled_at(trio.testing.wait_all_tasks_blocked), pool.transaction():
        pytest.fail("lent before it was reset")
    reset.release()
    assert (await stored(pool), proxy.logins) == ([1], 1)


async def test_a_reset_that_never_answers_costs_only_the_connection(proxy):
    async with open_pool(proxy.dsn, size=1, grace=0.3) as pool:
        proxy.hold_reply(COMMIT, after=1)
        await pool.execute(INSERT)
        assert (await stored(pool), proxy.logins) == ([1], 2)


async def cancel_on_its_way(pool, proxy):
    """Cancel a query. Gives the holds on the cancel request and on the query's reply."""
    cancels, reply = proxy.hold_cancels(), proxy.hold_reply(b"first")
    async with cancelled_at(reply.reached):
        await pool.execute("select 'first'")
    await cancels.reached()
    return cancels, reply


async def test_a_late_cancel_request_never_hits_the_next_transaction(pool, proxy, admin):
    cancels, reply = await cancel_on_its_way(pool, proxy)
    reply.release()  # the query has finished by itself, with the cancel still on its way
    trips = proxy.round_trips

    async def deliver_late():
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert proxy.round_trips == trips  # nothing is written meanwhile
        cancels.release()

    async with meanwhile(deliver_late):
        assert await pool.execute("select pg_sleep(0.3)") == "SELECT 1"
    assert proxy.logins == 1


async def test_a_cancel_request_of_unknown_fate_costs_the_connection(pg_proxy):
    async with open_pool(pg_proxy.dsn, size=1, grace=30) as pool:
        cancels, reply = await cancel_on_its_way(pool, pg_proxy)
        reply.release()
        cancels.cut()
        assert (await stored(pool), pg_proxy.logins) == ([], 2)


async def test_a_cancel_request_that_comes_too_early_is_repeated(pool, proxy, admin):
    request = proxy.hold_request(b"pg_sleep")
    async with cancelled_at(request.reached):
        await pool.execute(FOREVER)
    await until(lambda: proxy.cancels >= 2)
    request.release()
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_a_query_that_cannot_be_stopped_does_not_outlive_its_connection(pg_proxy, admin):
    async with open_pool(pg_proxy.dsn, size=1, grace=0.3) as pool:
        pg_proxy.hold_cancels()
        async with cancelled_at(waiting_for, admin), pool.transaction() as tx:
            await tx.execute(INSERT)
            await tx.execute(FOREVER)
        await pool.execute(INSERT)  # would wait for the old session's lock
        await until(lambda: admin.fetchval(f"select count(*) = 1 {OTHERS}"))


async def test_a_storm_of_cancellations_opens_no_session(proxy, admin):
    async def impatient(seed):
        for step in range(15):
            with trio.move_on_after((seed * 7 + step) % 13 / 1000):
                async with pool.transaction() as tx:
                    await tx.execute("insert into items values ($1)", seed * 100 + step)
                    await tx.execute(FOREVER)

    async with open_pool(proxy.dsn, size=3, grace=30) as pool:
        async with trio.open_nursery() as nursery:
            for seed in range(12):
                nursery.start_soon(impatient, seed)
        await all_idle(pool)
        assert proxy.cancels > 0
        assert (await stored(pool), proxy.logins) == ([], 3)


async def test_a_cancel_request_stays_open_after_its_connection_is_given_up(pg_proxy):
    """Hanging up on one can crash PgBouncer 1.18, but too rarely for a test to rely on."""
    async with open_pool(pg_proxy.dsn, size=1, grace=0.3) as pool:
        cancels, _ = await cancel_on_its_way(pool, pg_proxy)
        await until(lambda: pool.statistics().logins == 2)
        sockets = [s for s in psutil.Process().net_connections() if s.status == "ESTABLISHED"]
        assert sum(s.raddr.port == pg_proxy.port for s in sockets) == 1 + pg_proxy.cancels
        cancels.release()


async def test_a_lost_commit_reply_is_settled_once_read_only_was_switched_off(pool, proxy):
    proxy.lose_reply(COMMIT)
    await pool.execute(f"set transaction read write; {INSERT}", read_only=True)
    assert await stored(pool) == [1]


async def test_a_connection_error_in_answer_to_commit_is_unknown(pool):
    await pool.execute(SLOW_COMMIT.replace("perform pg_sleep(600)", "raise connection_failure"))
    with pytest.raises(CommitUnknown) as caught:
        await pool.execute(INSERT)
    assert isinstance(caught.value.__cause__, asyncpg.ConnectionFailureError)


async def test_a_cancel_that_lands_on_the_reset_does_not_cost_the_connection(pool, proxy, admin):
    script = "create temp table litter (); commit; select pg_advisory_lock(1)"
    blocked_since = f"select max(xact_start) {OTHERS} and wait_event = 'relation'"

    async def is_blocked_anew():
        return await admin.fetchval(blocked_since) not in (None, first)

    async with admin.transaction() as locker:
        await locker.execute("select pg_advisory_lock(1)")
        async with meanwhile(functools.partial(pool.execute, script, autocommit=True)):
            await waiting_for(admin, "advisory")
            litter = "select oid::regclass::text from pg_class where relname = 'litter'"
            table = await admin.fetchval(litter)
            await locker.execute(f"lock {table}; select pg_advisory_unlock(1)")
        await waiting_for(admin, "relation")
        first = await admin.fetchval(blocked_since)
        await admin.execute(f"select pg_cancel_backend(pid) {OTHERS} and wait_event = 'relation'")
        await until(is_blocked_anew)
    assert (await pool.fetchval(litter), proxy.logins) == (None, 1)
