"""How many connections are logged in: `resize`, `idle_timeout`, and how they are counted."""

import contextlib
import math
import random

import asyncpg
import pytest
import trio
import trio.testing

from trio_pgpool import PoolClosed, PoolDeadlock, PoolTimeout, Server, open_pool
from trio_pgpool._supervisor.connection import Connection

from ..support import OTHERS, all_idle, held, meanwhile, stored, until


def counts(pool):
    now = pool.statistics()
    assert now.idle + now.busy + now.connecting + now.closed == now.size
    return now.idle, now.busy, now.connecting, now.closed


async def sessions(admin, count):
    await until(lambda: admin.fetchval(f"select count(*) = $1 {OTHERS}", count))


async def all_logged_out(pool):
    await until(lambda: pool.statistics().closed == pool.statistics().size)


def worker_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return task.name.startswith("trio_pgpool pool ") * ("#" in task.name) + sum(
        map(worker_tasks, children)
    )


async def test_a_connection_is_not_busy_once_its_block_has_returned(pool):
    for _ in range(100):
        async with pool.transaction() as tx:
            await tx.execute("select")
            assert counts(pool) == (0, 1, 0, 0)
        assert counts(pool) == (1, 0, 0, 0)


async def test_growing_serves_those_who_wait(pg_dsn):
    async def grow():
        await until(lambda: pool.statistics().tasks_waiting)
        pool.resize(3)

    async with open_pool(pg_dsn, size=1) as pool, held(pool), meanwhile(grow):
        assert await pool.fetchval("select 1") == 1
        await until(lambda: counts(pool) == (2, 1, 0, 0))
        assert worker_tasks() == 3


async def test_shrinking_ends_free_connections_first_and_no_transaction(pg_dsn, admin):
    async with open_pool(pg_dsn, size=4) as pool:
        async with pool.transaction() as first, pool.transaction() as second:
            await first.execute("insert into items values (1)")
            pool.resize(1)
            await until(lambda: counts(pool) == (0, 2, 0, 0))
            await second.execute("insert into items values (2)")
        await until(lambda: counts(pool) == (1, 0, 0, 0))
        await sessions(admin, 1)
        assert await stored(pool) == [1, 2]
        assert (pool.statistics().logins, pool.statistics().connections_lost) == (4, 0)
        assert worker_tasks() == 1 + 2  # with the admin's


async def test_growing_again_keeps_a_connection_that_was_to_go(pg_dsn):
    async with open_pool(pg_dsn, size=2) as pool:
        async with held(pool), held(pool):
            for size in (1, 2, 9, 2):
                pool.resize(size)
        await until(lambda: counts(pool) == (2, 0, 0, 0))
        assert pool.statistics().logins == 2


async def test_resizing_leaves_a_server_with_its_own_size_alone(pg_dsn):
    servers = pg_dsn, Server(pg_dsn, size=1), Server(pg_dsn, replica=True)
    async with open_pool(*servers, size=1) as pool:
        pool.resize(2)
        await all_idle(pool)
        assert [server.idle for server in pool.statistics().servers] == [2, 1, 2]
        for size, error in [(0, ValueError), (1.5, TypeError)]:
            with pytest.raises(error, match="size"):
                pool.resize(size)
    with pytest.raises(PoolClosed):
        pool.resize(3)


async def test_shrinking_during_an_outage(pg_proxy):
    pg_proxy.refuse()
    async with open_pool(pg_proxy.dsn, require_server=False, reconnect_delay=(600, 600)) as pool:
        await all_logged_out(pool)
        pool.resize(1)
        await until(lambda: pool.statistics().size == 1)


async def test_shrinking_can_make_a_deadlock_which_is_then_reported(pg_dsn):
    async def other():
        async with pool.transaction():
            await until(lambda: pool.statistics().tasks_waiting)
            pool.resize(1)

    async with open_pool(pg_dsn, size=1) as pool, pool.transaction(), meanwhile(other):
        pool.resize(2)  # of two that are busy, the later one is the one to go
        await until(lambda: pool.statistics().busy == 2)
        with pytest.raises(PoolDeadlock):
            await pool.execute("select")


async def test_unused_connections_log_out_despite_pings_and_come_back_as_needed(pg_dsn, admin):
    options = {"idle_timeout": 0.1, "health_interval": 0.01, "max_waiting": 0}
    async with open_pool(pg_dsn, size=3, **options) as pool:
        await all_logged_out(pool)
        await sessions(admin, 0)
        assert worker_tasks() == 3 + 2  # with the admin's
        async with pool.transaction() as tx:
            assert await tx.fetchval("select 1") == 1
            assert counts(pool) == (0, 1, 0, 2)
            async with held(pool), held(pool):
                assert counts(pool) == (0, 3, 0, 0)
        now = pool.statistics()
        assert (now.logins, now.failed_logins, now.connections_lost) == (6, 0, 0)


async def test_a_trickle_keeps_only_one_logged_in(pg_dsn):
    async def only_one_is_left():
        await pool.execute("select")
        return pool.statistics().closed == 3

    async with open_pool(pg_dsn, idle_timeout=0.3) as pool:
        await until(only_one_is_left)


async def test_a_replacement_is_no_use(pg_dsn):
    async with open_pool(pg_dsn, size=1, idle_timeout=0.2, max_lifetime=0.02) as pool:
        await until(lambda: pool._supervisor.dispatcher.writes.resting)


async def test_a_request_at_its_key_s_limit_has_nobody_log_in(pg_dsn):
    async with open_pool(pg_dsn, size=2, idle_timeout=0.02, max_per_key=1) as pool:
        await all_logged_out(pool)
        async with trio.open_nursery() as nursery, held(pool):
            nursery.start_soon(pool.execute, "select")
            await trio.testing.wait_all_tasks_blocked()
            assert counts(pool) == (0, 1, 0, 1)


async def test_wait_ready_has_one_log_in(pg_dsn):
    async with open_pool(pg_dsn, size=3, idle_timeout=0.02) as pool:
        await all_logged_out(pool)
        await pool.wait_ready()
        assert pool.statistics().logins == 4


@pytest.fixture
def prompt_entry(steady_catalog, monkeypatch):
    """Connections that log out at once may leave the first look at the catalog unfinished."""
    monkeypatch.setattr("trio_pgpool._supervisor.supervisor._SECONDS_FOR_CATALOG", 0)


async def test_a_resting_replica_is_used_and_a_dead_one_is_not(pg_dsn, pg_proxy, prompt_entry):
    def transactions():
        return [server.transactions for server in pool.statistics().servers]

    async with open_pool(pg_dsn, Server(pg_proxy.dsn, replica=True), idle_timeout=0.02) as pool:
        await all_logged_out(pool)
        await pool.execute("select", replica=True)
        assert transactions() == [0, 1]
        await all_logged_out(pool)
        pg_proxy.refuse()
        await pool.execute("select", replica=True)
        assert transactions() == [1, 1]


async def test_a_timeout_does_not_take_resting_connections_for_an_outage(pg_proxy, prompt_entry):
    # The holder's login must fit into `wait_timeout` too.
    async with open_pool(pg_proxy.dsn, idle_timeout=0.02, wait_timeout=3, max_per_key=1) as pool:
        await all_logged_out(pool)
        async with held(pool):
            with pytest.raises(PoolTimeout, match="max_per_key") as caught:
                await pool.execute("select")
        assert "unreachable" not in str(caught.value)
        await all_logged_out(pool)
        pg_proxy.refuse()
        with pytest.raises(PoolTimeout, match=f"unreachable.*{pg_proxy.port}"):
            await pool.execute("select")


@pytest.mark.parametrize("seed", range(4))
async def test_nobody_is_forgotten_while_connections_come_and_go(pg_dsn, seed):
    rng = random.Random(seed)
    options = {"max_per_key": [None, 1, 2][seed % 3], "idle_timeout": [0.01, None][seed % 2]}

    async def call():
        await trio.sleep(rng.uniform(0, 0.03))
        within = rng.choice([math.inf, rng.uniform(0, 0.01)])
        with trio.move_on_after(within), contextlib.suppress(asyncpg.DivisionByZeroError):
            sql = rng.choice(["select 1", "select 1 / 0", "select pg_sleep(0.003)"])
            await pool.execute(sql, queue_key=rng.randrange(3), replica=rng.random() < 0.3)

    async def disturb():
        await trio.sleep(rng.uniform(0, 0.03))
        pool.recycle() if rng.random() < 0.2 else pool.resize(rng.randint(1, 4))

    async with open_pool(pg_dsn, Server(pg_dsn, replica=True), size=2, **options) as pool:
        # In waves, since a later request would wake a pool that had forgotten an earlier one.
        for _ in range(8):
            async with trio.open_nursery() as nursery:
                for task in [call] * rng.randint(1, 12) + [disturb] * 2:
                    nursery.start_soon(task)
        pool.resize(2)
        await until(lambda: pool.statistics().size == 4 and not pool.statistics().busy)
        assert pool.statistics().connections_lost == 0
    for channel in pool._supervisor.dispatcher.writes.siblings:
        assert not (channel.queue.groups or channel.holders or channel.parked or channel.resting)


async def test_a_connection_that_is_retired_as_its_ping_ends_is_not_lent(pg_dsn, monkeypatch):
    real_ping, has_shrunk = Connection.ping, trio.Event()

    async def ping(connection):
        await real_ping(connection)
        if pool.statistics().busy and not has_shrunk.is_set():
            nursery.start_soon(pool.execute, "select pg_sleep(0.1)")
            await until(lambda: pool.statistics().tasks_waiting)
            pool.resize(1)
            has_shrunk.set()

    async with open_pool(pg_dsn, size=2, health_interval=0.05) as pool:
        async with trio.open_nursery() as nursery, pool.transaction():
            monkeypatch.setattr(Connection, "ping", ping)
            await has_shrunk.wait()
