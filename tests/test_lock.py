"""One holder at a time, and a holder that loses the lock hears of it first."""

import math
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import pytest
import trio

from trio_pgpool import ConnectError, LockLost, open_pool
from trio_pgpool._lock import open_lock
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer, temporary_server

from .support import OTHERS, cancelled_at, database_of, kill_sessions, meanwhile, until
from .testing.client import client_of

QUICK = {"health_interval": 0.05, "grace": 0.7}
LOCKS = """
    select count(*) from pg_locks where locktype = 'advisory' and objsubid = 1
    and database = (select oid from pg_database where datname = current_database())
"""
HOLDER = """
import os, sys, trio, trio_pgpool
from trio_pgpool._lock import open_lock

async def main():
    try:
        async with open_lock(sys.stdin.readline(), "job", health_interval=0.05, grace=0.7):
            os.write(1, b"held")
            await trio.sleep_forever()
    except trio_pgpool.LockLost:
        os.write(1, b"lost")

trio.run(main)
"""


@asynccontextmanager
async def another_process_holding(dsn):
    command = [sys.executable, "-c", HOLDER]
    process = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        async with process.stdin, process.stdout:
            await process.stdin.send_all(f"{dsn}\n".encode())
            assert (await process.stdout.receive_some()).startswith(b"held")
            yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


async def was_refused_twice(proxy):
    for _ in range(3):
        await proxy.watch(b"pg_try_advisory_lock").reached()


async def test_holders_take_turns(pg_dsn, admin):
    events = []

    async def work():
        async with open_lock(pg_dsn, "job", health_interval=0.02):
            events.append("in")
            await admin.execute("select pg_sleep(0.05)")
            events.append("out")

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(work)
    assert events == ["in", "out"] * 4
    assert await admin.fetchval(f"select count(*) {OTHERS}") == 0


async def test_a_key_is_the_servers_own_number(pg_dsn, admin):
    named = "('x' || left(encode(sha256(convert_to('é', 'UTF8')), 'hex'), 16))::bit(64)::bigint"
    for key, sql in [("é", named), (-(2**63), "'-9223372036854775808'::bigint"), (7, "7")]:
        async with open_lock(pg_dsn, key):
            assert not await admin.fetchval(f"select pg_try_advisory_xact_lock({sql})")
        assert await admin.fetchval(f"select pg_try_advisory_xact_lock({sql})")


@pytest.mark.parametrize(
    "options",
    [{"key": key} for key in (2**63, True, 1.0, b"a", "", "\ud800")]
    + [{"key": 1, "health_interval": math.inf}, {"key": 1, "grace": 0}],
)
async def test_bad_arguments_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
        async with open_lock("host=/nowhere", **options):
            pass


async def test_the_blocks_exception_comes_out_as_it_went_in(pg_dsn, admin):
    for error in KeyError("mine"), ExceptionGroup("mine", [KeyError()]):
        with pytest.raises(type(error)) as caught:
            async with open_lock(pg_dsn, 1):
                raise error
        assert caught.value is error
        assert await admin.fetchval(LOCKS) == 0
    with pytest.raises(KeyError):
        async with open_lock(pg_dsn, 1):
            try:
                with trio.CancelScope(shield=True):
                    await kill_sessions(admin)
                await trio.sleep_forever()
            finally:
                raise KeyError("while unwinding")


async def test_a_killed_holder_frees_the_lock(pg_dsn, pg_proxy):
    async def kill():
        await was_refused_twice(pg_proxy)
        killed.append(holder.kill())

    killed = []
    async with another_process_holding(pg_dsn) as holder, meanwhile(kill):
        async with open_lock(pg_proxy.dsn, "job", **QUICK):
            assert killed


async def test_a_frozen_holder_loses_the_lock_and_learns_so(pg_dsn):
    async with another_process_holding(pg_dsn) as holder:
        holder.send_signal(signal.SIGSTOP)
        async with open_lock(pg_dsn, "job", health_interval=0.05):
            holder.send_signal(signal.SIGCONT)
            assert (await holder.stdout.receive_some()).startswith(b"lost")


async def test_a_silent_holder_gives_up_before_the_server_frees_its_lock(pg_proxy, admin):
    with pytest.raises(LockLost, match="no ping was answered"):
        async with open_lock(pg_proxy.dsn, "job", **QUICK):
            for _ in range(20):  # longer than it would last without its pings
                await pg_proxy.watch(b"pg_backend_pid").reached()
            pg_proxy.freeze()
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    assert await admin.fetchval(LOCKS) == 1
    await until(lambda: admin.fetchval(f"select ({LOCKS}) = 0"))


async def test_a_block_that_held_up_the_loop_for_too_long_is_told(pg_dsn):
    with pytest.raises(LockLost):
        async with open_lock(pg_dsn, "job", **QUICK):
            time.sleep(0.8)  # noqa: ASYNC251 (a job that computes)


async def test_a_restart_cancels_the_holder_and_entry_waits_for_the_server():
    with temporary_server() as server:
        with pytest.raises(LockLost, match="administrator command"):
            async with open_lock(server.dsn, "job", health_interval=600):
                await trio.to_thread.run_sync(server.stop)
                await trio.sleep_forever()
        async with meanwhile(trio.to_thread.run_sync, server.start):
            async with open_lock(server.dsn, "job", **QUICK), open_pool(server.dsn, size=1) as pool:
                assert await pool.fetchval(LOCKS) == 1

        with server.standby() as standby:
            with pytest.raises(ConnectError, match="standby") as caught:
                async with open_lock(standby.dsn, "job"):
                    pass
            assert not caught.value.retryable
            both = f"{standby.url(database='')}postgres?host={standby.host}:{standby.port}"
            async with open_lock(f"{both},{server.host}:{server.port}", "job"):
                assert server.sql(LOCKS) == "1"


async def test_a_waiter_outlasts_its_connection_and_can_be_cancelled(pg_dsn, pg_proxy, admin):
    async def trouble():
        for fault in pg_proxy.cut, lambda: pg_proxy.freeze(new=False):
            await was_refused_twice(pg_proxy)
            fault()
        await was_refused_twice(pg_proxy)

    async with open_lock(pg_dsn, "job"), cancelled_at(trouble):
        async with open_lock(pg_proxy.dsn, "job", **QUICK):
            pytest.fail("two holders")
    assert await admin.fetchval(LOCKS) == 0


async def test_a_wrong_password_and_a_transaction_pooler_are_refused(pg_dsn, bouncer):
    for dsn, password, words in (pg_dsn, "wrong", "password"), (bouncer.dsn, None, "a pooler"):
        with pytest.raises(ConnectError, match=words):
            async with open_lock(dsn, "job", password=password):
                pass


async def test_a_session_pooler_is_left_with_a_clean_session(
    needs_pgbouncer, pg_server, pg_dsn, admin
):
    settings = {"pool_mode": "session", "server_reset_query": ""}
    with temporary_pgbouncer(pg_server, settings=settings) as bouncer:
        dsn = bouncer.url(database=database_of(pg_dsn))
        async with open_lock(dsn, "job", health_interval=0.001):
            assert await admin.fetchval(LOCKS) == 1
        assert await admin.fetchval(LOCKS) == 0
        async with client_of(dsn) as first, client_of(dsn) as second:
            for client in first, second:
                assert await client.values("show idle_session_timeout") == ["0"]


async def test_a_proxy_that_keeps_the_session_serves(pg_dsn, admin):
    async with open_fault_proxy(pg_dsn, imitate="proxy") as proxy:
        with pytest.raises(LockLost):
            async with open_lock(proxy.dsn, "job"):
                assert await admin.fetchval(LOCKS) == 1
                proxy.cut()
                await trio.sleep_forever()
