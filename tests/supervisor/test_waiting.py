"""The line for a connection: order, time limit, overload and deadlock."""

import dataclasses

import pytest
import trio
import trio.testing

from trio_pgpool import PoolDeadlock, PoolOverloaded, PoolTimeout, open_pool

from ..support import all_idle, held, meanwhile, until


async def test_waiters_are_served_oldest_first(pg_dsn):
    served, scopes = [], [trio.CancelScope() for _ in range(200)]

    async def wait(number):
        with scopes[number]:
            async with pool.transaction():
                served.append(number)

    async with open_pool(pg_dsn, size=1) as pool, trio.open_nursery() as nursery, held(pool):
        for number in range(200):
            nursery.start_soon(wait, number)
            await trio.testing.wait_all_tasks_blocked()
        for scope in scopes[::3]:
            scope.cancel()
    assert served == [number for number in range(200) if number % 3]


async def test_a_timeout_names_the_holders(pg_dsn, steady_catalog):
    async with open_pool(pg_dsn, size=1, wait_timeout=0.05) as pool:
        async with held(pool):
            for _ in range(2):
                with pytest.raises(
                    PoolTimeout, match=r"(?s)All 1 are busy.*'holder' for \d"
                ) as caught:
                    await pool.execute("select")
        assert caught.value.retryable
        assert (pool.statistics().timeouts, pool.statistics().tasks_waiting) == (2, 0)


async def test_a_timeout_says_why_the_server_is_out_of_reach(pg_proxy):
    pg_proxy.refuse()
    async with open_pool(pg_proxy.dsn, wait_timeout=0.05, require_server=False) as pool:
        await until(lambda: pool.statistics().failed_logins)
        with pytest.raises(PoolTimeout, match=f"unreachable for 4 of 4.*{pg_proxy.port}: the"):
            await pool.execute("select")


async def test_each_waiter_gets_its_whole_time_and_no_more(pg_proxy, mock_clock):
    failed = []

    async def wait(number):
        with pytest.raises(PoolTimeout):
            await pool.execute("select")
        failed.append(number)

    pg_proxy.refuse()
    async with (
        open_pool(pg_proxy.dsn, require_server=False) as pool,
        trio.open_nursery() as nursery,
    ):
        for number, expected in enumerate([[], [], [0], [0, 1]]):
            if number < 2:
                nursery.start_soon(wait, number)
            await trio.testing.wait_all_tasks_blocked()
            assert failed == expected
            mock_clock.jump(16)


async def test_waiters_past_the_limit_are_refused_at_once(pg_dsn):
    async with open_pool(pg_dsn, size=1, max_waiting=1) as pool:
        async with trio.open_nursery() as nursery, held(pool):
            nursery.start_soon(pool.execute, "select")
            await trio.testing.wait_all_tasks_blocked()
            with pytest.raises(PoolOverloaded, match="max_waiting"):
                await pool.execute("select")
        assert pool.statistics().overloads == 1


async def test_a_connection_that_is_only_being_reset_is_no_overload(pg_dsn):
    async with open_pool(pg_dsn, size=1, max_waiting=0) as pool:
        assert [await pool.fetchval("select $1::int", n) for n in range(50)] == list(range(50))


async def test_holders_that_all_wait_for_another_connection_are_a_deadlock(pg_dsn):
    async def nest():
        async with pool.transaction():
            assert await pool.fetchval("select 1") == 1

    async with open_pool(pg_dsn, size=2) as pool, trio.open_nursery() as nursery:
        await nest()  # fine while there is room
        await all_idle(pool)
        with pytest.raises(PoolDeadlock) as caught:
            async with pool.transaction():
                nursery.start_soon(nest)
                await until(lambda: pool.statistics().tasks_waiting)
                await pool.execute("select")
        assert caught.value.retryable


async def test_nesting_waits_while_another_holder_can_still_finish(pg_dsn):
    async def leave_when_needed():
        async with pool.transaction():
            await until(lambda: pool.statistics().tasks_waiting)

    async with open_pool(pg_dsn, size=2) as pool, meanwhile(leave_when_needed), pool.transaction():
        await until(lambda: pool.statistics().busy == 2)
        assert await pool.fetchval("select 1") == 1


async def test_statistics_are_frozen_and_add_up(pg_dsn):
    async with open_pool(pg_dsn, size=3) as pool, held(pool):
        now = pool.statistics()
    assert (now.size, now.idle, now.busy, now.connecting, now.closed) == (3, 2, 1, 0, 0)
    assert (now.logins, now.transactions, now.servers[0].busy) == (3, 1, 1)
    assert pool.statistics().closed == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        now.idle = 0
