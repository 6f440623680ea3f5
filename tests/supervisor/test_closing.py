"""Promise 8 (the pool outlives its block's clean-up), Ctrl-C, and bugs of our own."""

import contextvars
import signal
import subprocess
import sys

import psutil
import pytest
import trio
import trio.testing

from trio_pgpool import CommitUnknown, PoolClosed, open_pool
from trio_pgpool._protocol import ReplyReader
from trio_pgpool._supervisor.worker import Worker

from ..support import (
    COMMIT,
    FOREVER,
    OTHERS,
    cancelled_at,
    meanwhile,
    quiet,
    stored,
    until,
    waiting_for,
)


def all_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return [task, *(found for child in children for found in all_tasks(child))]


async def test_shielded_clean_up_in_a_cancelled_block_can_use_the_pool(dsn, admin):
    with trio.CancelScope() as scope:
        async with open_pool(dsn, size=1) as pool:
            try:
                scope.cancel()
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    pool.recycle()  # even to log in
                    await pool.execute("insert into items values (1)")
    assert scope.cancelled_caught
    assert await stored(admin) == [1]


async def test_no_task_socket_or_session_remains(pg_dsn, admin):
    tasks, descriptors = all_tasks(), psutil.Process().num_fds()
    async with open_pool(pg_dsn, size=3) as pool:
        names = [task.name for task in all_tasks() if task not in tasks]
        assert sorted(name[-2:] for name in names if "#" in name) == ["#1", "#2", "#3"]
        assert all(name.startswith("trio_pgpool ") for name in names)
        async with cancelled_at(waiting_for, admin):
            await pool.execute(FOREVER)
    assert await admin.fetchval(f"select count(*) {OTHERS}") == 0
    assert (set(all_tasks()), psutil.Process().num_fds()) == (set(tasks), descriptors)
    for late in (lambda: pool.execute("select"), pool.wait_ready, lambda: pool.submit([])):
        with pytest.raises(PoolClosed) as caught:
            await late()
        assert isinstance(caught.value, trio.ClosedResourceError)


@pytest.mark.parametrize("stage", [b"user\0", b"SCRAM", b"pg_backend_pid"])
async def test_cancelled_while_logging_in_leaves_nothing(pg_proxy, stage):
    hold = pg_proxy.hold_reply(stage)
    async with cancelled_at(hold.reached) as scope, open_pool(pg_proxy.dsn, size=1):
        pytest.fail("the block must not start")
    assert scope.cancelled_caught
    assert not [task for task in all_tasks() if task.name.startswith("trio_pgpool pool")]
    hold.release()
    await until(lambda: not pg_proxy.sessions)


async def test_cancelled_at_any_turn_of_opening_does_not_hang(pg_dsn):
    async def after(turns):
        for _ in range(turns):
            await trio.lowlevel.checkpoint()

    descriptors = psutil.Process().num_fds()
    for turns in range(0, 120, 2):
        async with cancelled_at(after, turns) as scope, open_pool(pg_dsn, size=2):
            await trio.sleep_forever()
        assert scope.cancelled_caught
    assert psutil.Process().num_fds() == descriptors


async def test_an_outside_holder_may_finish_while_outside_waiters_are_refused(dsn, admin):
    closing = trio.Event()

    async def holder(task_status):
        async with pool.transaction() as tx:
            task_status.started()
            await closing.wait()
            await tx.execute("insert into items values (1)")

    async def waiter():
        with pytest.raises(PoolClosed):
            await pool.execute("insert into items values (2)")
        closing.set()

    async with trio.open_nursery() as outside, open_pool(dsn, size=1, grace=30) as pool:
        await outside.start(holder)
        contextvars.Context().run(outside.start_soon, waiter)  # inherits nothing from the opener
        await until(lambda: pool.statistics().tasks_waiting)
    assert await stored(admin) == [1]


async def test_an_outside_holder_that_overstays_is_stopped_and_reported(dsn, admin, caplog):
    async def overstay():
        with pytest.raises(PoolClosed):
            async with pool.transaction() as tx:
                await tx.execute("insert into items values (1)")
                await tx.execute(FOREVER)

    async with trio.open_nursery() as outside, open_pool(dsn, size=1, grace=0.5) as pool:
        outside.start_soon(overstay, name="overstayer")
        await waiting_for(admin)
    await quiet(admin)
    assert await stored(admin) == []
    assert "unfinished transactions. Held by:\n  'overstayer'" in caplog.text


async def test_closing_over_an_unanswered_commit_tells_its_caller(proxy):
    async def commit():
        with pytest.raises(CommitUnknown, match="pool has closed"):
            await pool.execute("insert into items values (1)")

    async with trio.open_nursery() as outside, open_pool(proxy.dsn, size=1, grace=0.2) as pool:
        hold = proxy.hold_reply(COMMIT)
        outside.start_soon(commit)
        await hold.reached()


async def test_closing_ends_on_a_dead_network(proxy):
    async with open_pool(proxy.dsn, grace=0.2) as pool:
        proxy.freeze()
    assert pool.statistics().closed == 4


@pytest.mark.parametrize(("owner", "method"), [(ReplyReader, "feed"), (Worker, "_sleep_until")])
async def test_a_bug_of_ours_comes_out_of_open_pool_and_no_caller_hangs(
    pg_dsn, monkeypatch, owner, method
):
    outcomes = []

    def bug(*args):
        raise ZeroDivisionError

    async def caller():
        with pytest.raises((PoolClosed, CommitUnknown)):  # by where its call had got to
            while True:
                await pool.execute("select")
        outcomes.append("failed")

    async with trio.open_nursery() as outside:
        with pytest.raises(ZeroDivisionError):
            async with open_pool(pg_dsn, size=1, grace=0.2) as pool:
                for _ in range(3):
                    outside.start_soon(caller)
                monkeypatch.setattr(owner, method, bug)
                await trio.sleep_forever()
    monkeypatch.undo()
    assert outcomes == ["failed"] * 3


PROGRAM = """
import sys, trio, trio_pgpool

async def work(pool, sql):
    while True:
        await pool.execute(sql)
        if sql == "select 'log in'":
            pool.recycle()

async def main(dsn, sql):
    async with trio_pgpool.open_pool(dsn, size=3, grace=600) as pool:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, pool, sql)
            print("ready", flush=True)
            await work(pool, sql)

try:
    trio.run(main, input(), sys.argv[1])
except* KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("doing", ["select", "select 'log in'", FOREVER, "dead network"])
async def test_ctrl_c_ends_the_program_without_waiting_for_grace(pg_proxy, admin, doing):
    sql = FOREVER if doing == "dead network" else doing
    process = await trio.lowlevel.open_process(
        [sys.executable, "-c", PROGRAM, sql], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        async with process.stdin, process.stdout:
            await process.stdin.send_all(f"{pg_proxy.dsn}\n".encode())
            assert (await process.stdout.receive_some()).startswith(b"ready")
            if sql == FOREVER:
                await waiting_for(admin)
            else:
                await until(lambda: pg_proxy.round_trips > 100)
            if doing == "dead network":
                pg_proxy.freeze()
            process.send_signal(signal.SIGINT)
            with trio.fail_after(60):
                assert await process.wait() == 0
            assert b"interrupted" in await process.stdout.receive_some()
    finally:
        process.kill()


async def test_exit_waits_until_the_server_has_ended_the_session(pg_proxy, admin):
    async def deliver_late():
        await goodbye.reached()
        await trio.testing.wait_all_tasks_blocked()
        goodbye.release()

    goodbye = pg_proxy.hold_request(b"X\0\0\0\x04")
    async with meanwhile(deliver_late):
        async with open_pool(pg_proxy.dsn, size=1, grace=30):
            pass
        assert pg_proxy.sessions == 0
    assert await admin.fetchval(f"select count(*) {OTHERS}") == 0
