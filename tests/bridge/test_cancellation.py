"""Cancelled means not committed, and frees the connection, however and whenever it is done."""

import asyncio
import contextlib
import gc
import random
import signal
import sys
import threading
import time

import anyio
import pytest
import trio

import trio_pgpool.asyncio
import trio_pgpool.sync
from trio_pgpool import CommitUnknown, TransactionAborted
from trio_pgpool._bridge import from_threads

from ..support import COMMIT, FOREVER, quiet, until, waiting_for
from .callers import (
    WAYS,
    Asyncio,
    by_asyncio_timeout,
    by_task_cancel,
    by_task_group,
    by_timeout_option,
    through_both,
)

INSERT = "insert into items values ($1)"
each_way = pytest.mark.parametrize(
    ("api", "way"), [(kind(), way) for kind, way in WAYS.values()], ids=WAYS
)


async def in_a_block(pool, number, **options):
    async with pool.transaction(**options) as tx:
        await tx.execute(INSERT, number)


async def in_a_call(pool, number, **options):
    await pool.execute(INSERT, number, **options)


def at(portal, moment, *args, then=None):
    """For a way's `arm`: cancel once `await moment(*args)` has returned."""

    async def watch(cancel):
        await moment(*args)
        await trio.to_thread.run_sync(cancel)
        if then is not None:
            await trio.sleep(0.05)  # if the cancellation is slower, the test only proves less
            then()

    return lambda cancel: portal.start_task_soon(watch, cancel)


async def assert_whole(pool):
    """Its one connection is free, and is still the first."""
    assert await pool.fetchval("select 1", timeout=20) == 1
    assert pool.statistics().logins == 1


@each_way
@through_both
async def test_a_cancelled_statement_stops_and_stores_nothing(api, way, portal, admin, pg_dsn, ids):
    async def work(**options):
        async with pool.transaction(**options) as tx:
            await tx.execute(INSERT, 1)
            async with tx.savepoint():
                await tx.execute(FOREVER)

    async with api.module.open_pool(pg_dsn, size=1) as pool:
        assert await way(work, at(portal, waiting_for, admin))
        await assert_whole(pool)
    assert ids() == []


@each_way
@through_both
async def test_a_cancelled_waiter_leaves_the_queue(api, way, portal, pg_dsn, ids):
    async def hold():
        async with pool.transaction():
            await api.until(lambda: is_over)

    async with api.module.open_pool(pg_dsn, size=1) as pool:
        is_over = False  # before a thread can read it
        holder = api.start(hold)
        await api.until(lambda: pool.statistics().busy)
        moment = at(portal, until, lambda: is_over or pool.statistics().tasks_waiting)
        assert await way(lambda **options: in_a_block(pool, 1, **options), moment)
        assert pool.statistics().tasks_waiting == 0
        is_over = True
        await api.result(holder)
        await assert_whole(pool)
    assert ids() == []


@each_way
@pytest.mark.parametrize("write", [in_a_block, in_a_call])
@through_both
async def test_once_commit_has_left_the_caller_learns_its_outcome(
    api, way, write, portal, proxy, ids
):
    async def work(**options):
        await write(pool, 1, **options)
        reported.append(1)
        if way is not by_timeout_option:
            await api.sleep(60)  # the cancellation is not lost

    async with api.module.open_pool(proxy.dsn, size=1, grace=30) as pool:
        await write(pool, 0)
        await assert_whole(pool)
        reported, hold = [], portal.call(proxy.hold_reply, COMMIT)
        was_cancelled = await way(work, at(portal, hold.reached, then=hold.release))
        assert was_cancelled == (way is not by_timeout_option)
        assert (reported, ids()) == ([1], [0, 1])
        await assert_whole(pool)


@each_way
@through_both
async def test_a_cancellation_that_came_too_late_stops_the_next_write(api, way, portal, proxy, ids):
    async def work(**options):
        await in_a_block(pool, 1, **options)
        await in_a_call(pool, 2, **dict.fromkeys(options, 0))

    handler = signal.getsignal(signal.SIGINT)
    async with api.module.open_pool(proxy.dsn, size=1, grace=30) as pool:
        await in_a_call(pool, 0)
        await assert_whole(pool)
        hold = portal.call(proxy.hold_reply, COMMIT)
        assert await way(work, at(portal, hold.reached, then=hold.release))
        await assert_whole(pool)
    assert ids() == [0, 1]
    assert signal.getsignal(signal.SIGINT) is handler


@each_way
@through_both
async def test_an_unknown_commit_is_not_reported_as_cancelled(api, way, portal, proxy):
    async def work(**options):
        with pytest.raises(CommitUnknown):
            await in_a_block(pool, 1, **options)
        reported.append(1)
        if way is not by_timeout_option:
            await api.sleep(60)

    async with api.module.open_pool(proxy.dsn, size=1, grace=0.3) as pool:
        await in_a_call(pool, 0)
        await assert_whole(pool)
        reported, hold = [], portal.call(proxy.hold_request, COMMIT)
        portal.call(proxy.refuse)
        await way(work, at(portal, hold.reached))
        assert reported
        portal.call(proxy.cut)


def test_a_timeout_that_was_left_does_not_cancel_what_follows(portal, proxy, ids):
    async def main():
        async with trio_pgpool.asyncio.open_pool(proxy.dsn, size=1, grace=30) as pool:
            await assert_whole(pool)
            hold = portal.call(proxy.hold_reply, b"COMMIT")
            arm = at(portal, hold.reached, then=hold.release)
            assert not await by_asyncio_timeout(lambda: in_a_block(pool, 1), arm)
            await asyncio.sleep(0.01)
            await in_a_call(pool, 2)

    asyncio.run(main())
    assert ids() == [1, 2]


def cancelled_by_anyio_in_commit(portal, proxy, work, *, task_too=False):
    """Gives the task in which `work(pool, scope)` has run."""

    async def main():
        async with trio_pgpool.asyncio.open_pool(proxy.dsn, size=1, grace=30) as pool:
            await in_a_call(pool, 0)
            await assert_whole(pool)
            hold, scope = portal.call(proxy.hold_reply, COMMIT), anyio.CancelScope()
            task = asyncio.create_task(work(pool, scope))
            await asyncio.to_thread(portal.call, hold.reached)
            scope.cancel()
            if task_too:
                task.cancel()
            portal.call(hold.release)
            await asyncio.wait([task])
            return task

    return asyncio.run(main())


def test_a_late_cancellation_from_anyio_spares_what_it_shields(portal, proxy, ids):
    async def work(pool, scope):
        with scope:
            await in_a_block(pool, 1)
            with anyio.CancelScope(shield=True):
                await in_a_call(pool, 2)
            await anyio.sleep_forever()
        return scope.cancelled_caught

    assert cancelled_by_anyio_in_commit(portal, proxy, work).result()
    assert ids() == [0, 1, 2]


def test_a_tasks_cancellation_is_not_lost_among_those_of_anyio(portal, proxy, ids):
    async def work(pool, scope):
        with scope:
            await in_a_block(pool, 1)
        await asyncio.sleep(0)

    assert cancelled_by_anyio_in_commit(portal, proxy, work, task_too=True).cancelled()
    assert ids() == [0, 1]


async def race(api, way, pool):
    """Writes that are cancelled at random moments. Gives those that were reported as stored."""

    async def work(**options):
        await write(pool, number, **options)
        reported.append(number)

    reported, rng, seconds = [], random.Random(0), 0.002
    for number in range(200):
        write, delay = rng.choice([in_a_block, in_a_call]), rng.uniform(0, 2 * seconds)
        if way is None:
            with contextlib.suppress(TimeoutError):
                await work(timeout=delay)
        else:
            timers = []
            await way(work, lambda cancel, d=delay, t=timers: t.append(_later(d, cancel)))
            timers[0].cancel()
        seconds *= 0.9 if reported[-1:] == [number] else 1.1  # so that about half get through
        await pool.fetchval("select 1")
    assert 0 < len(reported) < 200
    return reported


def _later(delay, function):
    return asyncio.get_running_loop().call_later(delay, function)


@through_both
async def test_deadlines_at_any_moment(api, dsn, ids):
    async with api.module.open_pool(dsn, size=1) as pool:
        assert await race(api, None, pool) == ids()


@pytest.mark.parametrize("way", [by_asyncio_timeout, by_task_cancel, by_task_group])
@pytest.mark.parametrize("api", [Asyncio()], ids=["asyncio"])
@through_both
async def test_asyncio_cancellations_at_any_moment(api, way, pg_dsn, ids):
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        assert await race(api, way, pool) == ids()


def blocking_block(pool, number):
    with pool.transaction() as tx:
        with tx.savepoint():
            tx.execute(INSERT, number)


def blocking_call(pool, number):
    pool.execute(INSERT, number)


def blocking_function(pool, number):
    pool.run_transaction(lambda tx: tx.execute(INSERT, number))


@pytest.mark.parametrize("write", [blocking_block, blocking_call, blocking_function])
def test_ctrl_c_at_each_point_where_python_can_raise_it(write, pg_dsn, ids, request, monkeypatch):
    def interrupt(frame, event, _):
        nonlocal points
        is_ours = frame.f_code.co_filename != __file__
        if event in ("call", "c_return") and is_ours and not _is_finalizing(frame):
            points += 1
            if points > spared:
                raise KeyboardInterrupt

    # The next call is to raise a postponed Ctrl-C, however long this thread is held up before it.
    monkeypatch.setattr(from_threads, "_SECONDS_POSTPONED", 600)
    # A collection runs weak references' callbacks at any point, and Python ignores their errors.
    gc.disable()
    request.addfinalizer(gc.enable)
    reported, postponed, spared = [], 0, 0
    with trio_pgpool.sync.open_pool(pg_dsn, size=1) as pool:
        for number in range(10_000):
            points = 0
            try:
                sys.setprofile(interrupt)
                write(pool, number)
                sys.setprofile(None)
                reported.append(number)
                if points <= spared:
                    if postponed:
                        break
                    # A thread that finds its answers ready passes fewer points, so this write can
                    # have got through before the last points of a longer one were tried.
                    spared //= 2
                    continue
                postponed += 1
                pool.fetchval("select 1")
            except KeyboardInterrupt:
                spared += 1
            else:
                pytest.fail("Ctrl-C was lost")
            assert pool.fetchval("select 1", timeout=20) == 1
        assert pool.statistics().logins == 1
    assert reported == ids()
    assert number > postponed > 0


def _is_finalizing(frame):
    """Python ignores an exception from a finalizer."""
    while frame is not None and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame is not None


def test_another_signals_exception_is_treated_as_ctrl_c(portal, proxy, ids):
    class SoftTimeLimitExceeded(Exception):
        pass

    def handle(*_):
        raise SoftTimeLimitExceeded

    earlier = signal.signal(signal.SIGUSR1, handle)
    try:
        with trio_pgpool.sync.open_pool(proxy.dsn, size=1, grace=30) as pool:
            blocking_call(pool, 0)
            pool.fetchval("select 1")
            hold = portal.call(proxy.hold_reply, COMMIT)
            arm = at(portal, hold.reached, then=hold.release)
            arm(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1))
            blocking_block(pool, 1)
            with pytest.raises(SoftTimeLimitExceeded):
                time.sleep(60)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert ids() == [0, 1]


@through_both
async def test_a_block_that_is_stuck_in_its_own_code_loses_its_connection_at_the_deadline(
    api, pg_dsn, ids
):
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        with pytest.raises(TimeoutError):
            async with pool.transaction(timeout=0.3) as tx:
                await tx.execute(INSERT, 1)
                await api.until(lambda: not pool.statistics().busy)
                if isinstance(api, Asyncio):
                    await api.sleep(600)
                with pytest.raises(TimeoutError):
                    await tx.execute(INSERT, 2)
        await assert_whole(pool)
    assert ids() == []


@through_both
async def test_a_statements_timeout_aborts_its_transaction_or_its_savepoint(
    api, pg_dsn, portal, admin, ids
):
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        async with pool.transaction() as tx:
            await tx.execute(INSERT, 1)
            with pytest.raises(TimeoutError):
                async with tx.savepoint():
                    await tx.execute(INSERT, 2)
                    await tx.execute(FOREVER, timeout=0.02)
        with pytest.raises(TransactionAborted, match="was cancelled"):
            async with pool.transaction() as tx:
                await tx.execute(INSERT, 3)
                with pytest.raises(TimeoutError):
                    await tx.execute(FOREVER, timeout=0.02)
        portal.call(quiet, admin)
    assert ids() == [1]


@through_both
async def test_the_caller_leaves_at_once_on_a_dead_network(api, portal, proxy):
    async with api.module.open_pool(proxy.dsn, size=1, grace=600) as pool:
        portal.call(proxy.freeze)
        with pytest.raises(TimeoutError):
            await in_a_block(pool, 1, timeout=0.05)
        portal.call(proxy.thaw)
