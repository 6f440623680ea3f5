"""A child process never harms the connections of a Trio pool that it has inherited."""

import sys

import trio

PROGRAM = """
import os, sys, warnings
import trio, trio_pgpool

warnings.simplefilter("ignore", DeprecationWarning)  # about a fork in a process with threads
WAITING = "select count(*) from pg_locks where not granted and pid = $1"

async def main(dsn):
    async with trio_pgpool.open_pool(dsn, size=3) as pool, trio.open_nursery() as nursery:

        async def wait_for_the_lock(task_status):
            async with pool.transaction() as tx:
                task_status.started(await tx.fetchval("select pg_backend_pid()"))
                await tx.execute("select pg_advisory_xact_lock(1)")
                await tx.execute("insert into items values (2)")

        async with pool.transaction() as tx:
            await tx.execute("insert into items values (1); select pg_advisory_xact_lock(1)")
            pid = await nursery.start(wait_for_the_lock)
            while not await pool.fetchval(WAITING, pid):
                pass
            if not (child := os.fork()):
                try:
                    await pool.fetchval("select 1")
                except RuntimeError as error:
                    print(error, flush=True)
                sys.exit(7)  # which leaves a transaction, cancels a query, and closes the pool
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            assert await pool.fetchval(WAITING, pid)
        while nursery.child_tasks:
            await pool.fetchval("select 1")
        now = pool.statistics()
        print(await pool.fetchval("select count(*) from items"), now.logins, now.connections_lost)

async def until_exit():
    try:
        await main(os.environ["DATABASE_URL"])
    except* SystemExit:
        os._exit(7)  # the end of a child's `trio.run` hangs its parent's, with or without a pool

trio.run(until_exit)
"""


async def test_a_child_that_leaves_the_block_leaves_the_parents_sessions_alone(dsn, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", dsn)
    with trio.fail_after(40):
        finished = await trio.run_process([sys.executable, "-c", PROGRAM], capture_stdout=True)
    error, status, counts = finished.stdout.decode().splitlines()
    assert "opened before the process forked" in error
    assert (status, counts) == ("7", "2 3 0")
