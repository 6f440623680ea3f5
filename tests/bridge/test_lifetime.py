"""Attaching to a Trio program's pool, closing, and forking."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import time

import pytest
import trio
import trustme

import trio_pgpool.asyncio
import trio_pgpool.sync
from trio_pgpool import PoolClosed, PoolDeadlock, open_pool
from trio_pgpool.testing import temporary_server

from ..support import OTHERS
from .callers import Asyncio, through_both


def run_program(source, dsn, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", dsn)
    command = [sys.executable, "-W", "error", "-c", source]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout.splitlines()


async def test_other_threads_share_a_trio_programs_pool(api, pg_dsn):
    async def handle(number):
        shared = api.module.attach(pool.with_options(settings={"app.tenant": "ab"[number % 2]}))
        handles.append(shared)
        async with shared.transaction(role="member") as tx:
            assert await tx.fetchval("select secret from secrets") == f"of {'ab'[number % 2]}"
            await tx.execute("insert into items values ($1)", number)
            with pytest.raises(PoolDeadlock):
                await shared.fetch("select")

    async def use_late():
        with pytest.raises(PoolClosed):
            await handles[0].fetch("select")

    handles, tasks = [], trio.lowlevel.current_statistics().tasks_living
    async with open_pool(pg_dsn, size=1) as pool:
        async with trio.open_nursery() as nursery:
            for number in range(6):
                nursery.start_soon(trio.to_thread.run_sync, api.run, handle(number))
        assert await pool.fetchval("select count(*) from items") == 6
        with pytest.raises(RuntimeError, match="would block the thread that runs the pool"):
            trio_pgpool.sync.attach(pool).fetch("select")
        with pytest.raises(RuntimeError, match="is for asyncio tasks"):
            await trio_pgpool.asyncio.attach(pool).fetch("select")
    await trio.to_thread.run_sync(api.run, use_late())
    assert trio.lowlevel.current_statistics().tasks_living == tasks


UNDER_TRIO_ASYNCIO = """
import asyncio, os, trio, trio_asyncio, trio_pgpool.asyncio

async def library(pool):
    async def write(number):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values ($1)", number)
            await tx.execute("select pg_sleep($1)", 600 * (number == 0))
    stalled = asyncio.create_task(write(0))
    await asyncio.gather(*map(write, range(1, 6)))
    print(len(pool.holders()))
    stalled.cancel()
    await asyncio.wait([stalled])
    print(stalled.cancelled())

async def main():
    async with trio_pgpool.open_pool(os.environ["DATABASE_URL"], size=2) as pool:
        async with trio_asyncio.open_loop():
            await trio_asyncio.aio_as_trio(library)(trio_pgpool.asyncio.attach(pool))
        print(await pool.fetchval("select count(*) from items"))

trio.run(main)
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="trio-asyncio cannot be imported there")
def test_an_asyncio_library_under_trio_asyncio_shares_it_too(pg_dsn, monkeypatch):
    assert run_program(UNDER_TRIO_ASYNCIO, pg_dsn, monkeypatch) == ["1", "True", "5"]


@through_both
async def test_closing_leaves_no_thread_task_or_session(api, pg_dsn, portal, admin):
    async def outsider():
        with pytest.raises(PoolClosed):
            await pool.execute("select pg_sleep(600)")

    before = set(threading.enumerate())
    async with api.module.open_pool(pg_dsn.replace("127.0.0.1", "localhost"), grace=0.3) as pool:
        job = api.start(outsider, name="outsider")
        await api.until(lambda: pool.statistics().busy)
    await api.result(job)
    assert {thread.name for thread in set(threading.enumerate()) - before} <= {"outsider"}
    assert not isinstance(api, Asyncio) or asyncio.all_tasks() == {asyncio.current_task()}
    await api.until(lambda: not portal.call(admin.fetchval, f"select count(*) {OTHERS}"))


ABANDONING = """
import contextlib, gc, os, trio_pgpool.sync

def write(pool):
    with pool.transaction() as tx, tx.savepoint():
        try:
            yield tx.execute("insert into items values (1)")
        finally:
            with contextlib.suppress(RuntimeError):
                tx.execute("select")

def abandon(generator):
    next(generator)
    cycle = [generator]
    cycle.append(cycle)

def never_close():
    with trio_pgpool.sync.open_pool(os.environ["DATABASE_URL"], size=2) as pool:
        abandon(write(pool))
        pool.fetch("select 1 as one", into=lambda one: gc.collect())  # in Trio's thread
        print(pool.execute("insert into items values (1)"))
        pool.execute("delete from items")
        yield from write(pool)

gc.disable()
abandon(never_close())  # until Python shuts down
"""


def test_a_block_in_an_abandoned_generator_ends_wherever_it_is_collected(pg_dsn, monkeypatch, ids):
    assert run_program(ABANDONING, pg_dsn, monkeypatch) == ["INSERT 0 1"]
    assert ids() == []


def test_asyncio_run_closes_the_blocks_of_abandoned_generators(pg_dsn, ids, caplog):
    async def write(number):
        async with trio_pgpool.asyncio.open_pool(pg_dsn, size=1) as pool:
            async with pool.transaction(timeout=60) as tx:
                yield await tx.execute("insert into items values ($1)", number)

    async def main():
        for generator in generators:
            await anext(generator)

    # asyncio closes them in no fixed order, so one would prove little.
    before, generators = set(threading.enumerate()), [*map(write, range(5))]
    asyncio.run(main())
    assert (set(threading.enumerate()) - before, caplog.records, ids()) == (set(), [], [])


def test_a_block_can_be_left_in_a_later_event_loop(pg_dsn, ids):
    opened, block = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()
    pool = asyncio.run(opened.enter_async_context(trio_pgpool.asyncio.open_pool(pg_dsn, size=1)))
    tx = asyncio.run(block.enter_async_context(pool.transaction()))
    asyncio.run(tx.execute("insert into items values (1)"))
    asyncio.run(block.aclose())
    assert ids() == [1]

    with pytest.raises(TimeoutError):  # its deadline passes while there is no loop to tell
        asyncio.run(block.enter_async_context(pool.transaction(timeout=0.2)))
        while pool.statistics().busy:
            time.sleep(0.002)
        asyncio.run(block.aclose())
    asyncio.run(opened.aclose())
    with pytest.raises(PoolClosed):
        asyncio.run(pool.fetch("select"))


CRASHING = """
import contextlib, os, threading, time, trio, trio_pgpool, trio_pgpool.sync

def crash(*_):
    raise MemoryError

def call():
    try:
        pool.execute("select pg_sleep(600)")
    except trio_pgpool.CommitUnknown:
        print("told")

try:
    with trio_pgpool.sync.open_pool(os.environ["DATABASE_URL"], size=1) as pool:
        (thread := threading.Thread(target=call)).start()
        while not pool.holders():
            time.sleep(0.001)
        trio._core._run.Deadlines.expire = crash
        with contextlib.suppress(trio_pgpool.PoolError):
            pool.recycle()  # which wakes it
        thread.join()
except trio.TrioInternalError:
    print("raised", flush=True)
    os._exit(0)  # the abandoned tasks would complain
"""


def test_no_caller_hangs_if_trio_itself_crashes(pg_dsn, monkeypatch):
    assert run_program(CRASHING, pg_dsn, monkeypatch) == ["told", "raised"]


def test_tls_leaves_no_thread_either():
    issued = trustme.CA().issue_cert("localhost")
    tls = issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()
    program = "import os, threading, trio_pgpool.sync as s\n"
    program += "with s.open_pool(os.environ['DATABASE_URL'] + '?sslmode=require'): pass\n"
    with temporary_server(tls=tls) as server, pytest.MonkeyPatch.context() as monkeypatch:
        counts = run_program(program + "print(threading.active_count())", server.dsn, monkeypatch)
    assert counts == ["1"]


FORKING = """
import os, sys, warnings, trio_pgpool.sync
from sqlalchemy import text
from trio_pgpool.sqlalchemy import create_engine

warnings.simplefilter("ignore", DeprecationWarning)  # about a fork in a process with threads
dsn = os.environ["DATABASE_URL"].replace("127.0.0.1", "localhost")
with trio_pgpool.sync.open_pool(dsn, size=2) as pool, create_engine(pool).begin() as connection:
    connection.execute(text("insert into items values (0)"))
    with pool.transaction() as tx:
        tx.execute("insert into items values (1)")
        if not (child := os.fork()):
            for inherited in pool, tx:
                try:
                    inherited.fetch("select")
                except RuntimeError as error:
                    print("before the process forked" in str(error))
            with trio_pgpool.sync.open_pool(dsn, size=1) as own:
                own.execute("insert into items values (2)")
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    print(pool.statistics().logins, pool.statistics().connections_lost)
"""

FORKING_IN_ASYNCIO = """
import asyncio, os, sys, warnings, trio_pgpool.asyncio

warnings.simplefilter("ignore", DeprecationWarning)
dsn = os.environ["DATABASE_URL"]

async def in_child(pool):
    try:
        await pool.fetch("select")
    except RuntimeError as error:
        print("before the process forked" in str(error))
    async with trio_pgpool.asyncio.open_pool(dsn, size=1) as own:
        await own.execute("insert into items values (2)")

def fork(pool):
    if not (child := os.fork()):
        asyncio.run(in_child(pool))
        sys.stdout.flush()
        os._exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

async def main():
    async with trio_pgpool.asyncio.open_pool(dsn, size=2) as pool:
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (0), (1)")
            await asyncio.to_thread(fork, pool)
        print(pool.statistics().logins, pool.statistics().connections_lost)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("program", "errors"), [(FORKING, 2), (FORKING_IN_ASYNCIO, 1)], ids=["threads", "asyncio"]
)
def test_a_child_is_refused_the_parents_pool_and_opens_its_own(
    program, errors, pg_dsn, monkeypatch, ids
):
    assert run_program(program, pg_dsn, monkeypatch) == [*["True"] * errors, "7", "2 0"]
    assert ids() == [0, 1, 2]
