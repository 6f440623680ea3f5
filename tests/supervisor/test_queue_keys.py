"""Fair turns, deadlines and `max_per_key`, on a real pool."""

import pytest
import trio
import trio.testing

from trio_pgpool import PoolDeadlock, PoolOverloaded, PoolTimeout, Server, Statement, open_pool

from ..support import all_idle, held, until

LOUD = {"settings": {"app.tenant": "hush-hush", "app.user": 1}}
QUIET = {"settings": {"app.tenant": "quiet"}}


class Callers:
    """Tasks that ask for a connection one after another, and note what became of them."""

    def __init__(self, pool, nursery):
        self.pool, self.nursery, self.served, self.refused = pool, nursery, [], []

    async def add(self, name, within=float("inf"), **options):
        async def call():
            try:
                with trio.move_on_after(within):
                    async with self.pool.transaction(**options):
                        self.served.append(name)
            except PoolOverloaded:
                self.refused.append(name)

        self.nursery.start_soon(call)
        await trio.testing.wait_all_tasks_blocked()


@pytest.mark.parametrize(
    ("holder", "same", "other"),
    [
        (LOUD, {"settings": {"APP.USER": "1", "app.tenant": "hush-hush"}}, QUIET),
        ({"role": "member"}, {"role": "member"}, {}),
        ({}, {"settings": {}}, {"role": "member"}),
        ({"queue_key": 0, **LOUD}, {"queue_key": 0, **QUIET}, LOUD),
    ],
)
async def test_a_free_connection_goes_to_the_key_that_holds_fewest(pg_dsn, holder, same, other):
    async with (
        open_pool(pg_dsn, size=2, settings={"work_mem": "5MB"}) as pool,
        held(pool, **holder),
    ):
        async with trio.open_nursery() as nursery, held(pool, **holder):
            callers = Callers(pool, nursery)
            await callers.add("same", **same)
            await callers.add("other", **other)
        assert callers.served == ["other", "same"]


async def test_a_task_that_holds_a_connection_goes_first(pg_dsn):
    async def nest():
        async with pool.transaction(**LOUD):
            await callers.add("older", **QUIET)
            async with pool.transaction(**LOUD):
                callers.served.append("nested")

    async with open_pool(pg_dsn, size=2) as pool, trio.open_nursery() as nursery, held(pool):
        callers = Callers(pool, nursery)
        nursery.start_soon(nest)
        await until(lambda: pool.statistics().tasks_waiting == 2)
    assert callers.served == ["nested", "older"]


@pytest.mark.parametrize(("first_has", "order"), [(20, [1, 2, 3]), (5, [3, 2, 1])])
async def test_the_newest_go_first_once_the_oldest_is_too_late(
    pg_dsn, mock_clock, first_has, order
):
    async with open_pool(pg_dsn, size=1, health_interval=600) as pool:
        async with pool.transaction():
            mock_clock.jump(10)
        async with trio.open_nursery() as nursery, held(pool):
            callers = Callers(pool, nursery)
            for name, within in [(1, first_has), (2, 20), (3, 20)]:
                await callers.add(name, within)
    assert callers.served == order


async def test_the_longest_queue_is_refused_and_not_the_last_to_come(pg_dsn):
    async with open_pool(pg_dsn, size=1, max_waiting=3) as pool:
        async with trio.open_nursery() as nursery, held(pool):
            callers = Callers(pool, nursery)
            for number in range(3):
                await callers.add(number, **LOUD)
            await callers.add("quiet", **QUIET)
            await callers.add("cancelled", within=0, queue_key="other")
            await callers.add(3, **LOUD)
        assert (callers.served, callers.refused) == ([0, 1, "quiet"], [2, 3])
        assert pool.statistics().overloads == 2


async def test_a_key_at_its_limit_waits_while_others_are_served(pg_dsn):
    servers = pg_dsn, Server(pg_dsn, replica=True)
    async with open_pool(*servers, size=3, max_per_key=1) as pool:
        async with trio.open_nursery() as nursery, held(pool, **LOUD):
            callers = Callers(pool, nursery)
            await callers.add("write", **LOUD)
            await callers.add("read", replica=True, **LOUD)
            await callers.add("quiet", **QUIET)
            assert callers.served == ["quiet"]
        assert sorted(callers.served) == ["quiet", "read", "write"]
        await all_idle(pool)


async def test_no_key_passes_its_limit_whatever_ends_its_transactions(pg_dsn):
    holding, most = [0] * 3, [0] * 3

    async def work(number):
        key = number % 3
        with trio.CancelScope() as scope:
            async with pool.transaction(queue_key=key) as tx:
                holding[key] += 1
                most[key] = max(most[key], holding[key])
                await tx.execute("select")
                holding[key] -= 1
                if number % 7 == 0:
                    scope.cancel()
                if number % 50 == 0:
                    pool.recycle()

    async with open_pool(pg_dsn, size=8, max_per_key=2) as pool, trio.open_nursery() as nursery:
        for number in range(150):
            nursery.start_soon(work, number)
    assert most == [2, 2, 2]


async def test_a_nested_wait_at_the_limit_is_a_deadlock(pg_dsn):
    async with open_pool(pg_dsn, size=4, max_per_key=1) as pool, pool.transaction(**LOUD):
        with pytest.raises(PoolDeadlock, match="max_per_key"):
            await pool.execute("select", **LOUD)
        assert await pool.fetchval("select 1", **QUIET) == 1


async def test_so_are_two_keys_that_wait_for_each_other(pg_dsn):
    async def cross():
        async with pool.transaction(queue_key="b"):
            await pool.execute("select", queue_key="a")

    async with open_pool(pg_dsn, size=4, max_per_key=1) as pool, trio.open_nursery() as nursery:
        async with pool.transaction(queue_key="a"):
            nursery.start_soon(cross)
            await until(lambda: pool.statistics().tasks_waiting)
            with pytest.raises(PoolDeadlock):
                await pool.execute("select", queue_key="b")


async def test_and_two_pools_that_wait_for_each_other(pg_dsn):
    async def cross():
        async with second.transaction():
            await first.execute("select")

    async with open_pool(pg_dsn, size=1) as first, open_pool(pg_dsn, size=1) as second:
        async with trio.open_nursery() as nursery, first.transaction():
            nursery.start_soon(cross)
            await until(lambda: first.statistics().tasks_waiting)
            with pytest.raises(PoolDeadlock):
                await second.execute("select")


@pytest.mark.parametrize(
    ("second", "asking", "limit", "says"),
    [
        (LOUD, QUIET, None, "One queue_key holds all .* not this transaction's"),
        (LOUD, LOUD, None, "One queue_key holds all .* this transaction's own"),
        (QUIET, LOUD, None, "2 queue_keys share"),
        (QUIET, LOUD, 1, "already holds 1, which is max_per_key"),
    ],
)
async def test_a_timeout_says_whether_one_key_holds_the_pool(
    pg_dsn, steady_catalog, second, asking, limit, says
):
    async with open_pool(pg_dsn, size=2, wait_timeout=0.02, max_per_key=limit) as pool:
        async with held(pool, **LOUD), held(pool, **second):
            with pytest.raises(PoolTimeout, match=says) as caught:
                await pool.execute("select", **asking)
    assert "hush" not in str(caught.value)


async def test_10_000_waiters_with_a_key_each_are_all_served_or_leave_nothing(pg_dsn):
    served, scopes = [], [trio.CancelScope() for _ in range(10_000)]

    async def wait(number):
        with scopes[number]:
            async with pool.transaction(settings={"app.request": number}):
                served.append(number)

    async with open_pool(pg_dsn, size=1) as pool:
        async with trio.open_nursery() as nursery, held(pool):
            for number in range(10_000):
                nursery.start_soon(wait, number)
            await trio.testing.wait_all_tasks_blocked()
            assert pool.statistics().tasks_waiting == 10_000
            for scope in scopes[::2]:
                scope.cancel()
        assert sorted(served) == list(range(1, 10_000, 2))
        await trio.testing.wait_all_tasks_blocked()
        channel = pool._supervisor.dispatcher.writes
        assert not (channel.queue.groups or channel.holders)


async def test_a_full_queue_refuses_no_batch_that_was_accepted(pg_dsn):
    async with open_pool(pg_dsn, size=1, max_waiting=0) as pool:
        async with held(pool):
            tickets = [await pool.submit([Statement("select 1")], **LOUD) for _ in range(3)]
            await until(lambda: pool.statistics().tasks_waiting or tickets[0].done)
            for options in (LOUD, QUIET):
                with pytest.raises(PoolOverloaded):
                    await pool.execute("select", **options)
        assert [(await ticket.result())[0].rows for ticket in tickets] == [[(1,)]] * 3


async def test_a_loud_key_s_ticket_does_not_turn_the_refusal_to_a_quiet_key(pg_dsn):
    async with open_pool(pg_dsn, size=1, max_waiting=2) as pool:
        async with trio.open_nursery() as nursery, held(pool):
            callers = Callers(pool, nursery)
            await callers.add("first", **LOUD)
            await callers.add("second", **LOUD)
            ticket = await pool.submit([Statement("select 1")], **LOUD)
            await until(lambda: pool.statistics().tasks_waiting == 3)
            await callers.add("quiet", **QUIET)
        assert callers.refused == ["second"]
        assert (await ticket.result())[0].rows == [(1,)]


async def test_a_ticket_does_not_hide_a_waiter_who_is_too_late(pg_dsn, mock_clock):
    async with open_pool(pg_dsn, size=1, health_interval=600, max_waiting=2) as pool:
        async with pool.transaction():
            mock_clock.jump(10)
        async with trio.open_nursery() as nursery, held(pool):
            callers = Callers(pool, nursery)
            await pool.submit([Statement("select 1")])
            await trio.testing.wait_all_tasks_blocked()
            for name, within in [("too late", 5), ("older", 20), ("newer", 20)]:
                await callers.add(name, within)
    assert callers.refused == ["too late"]


async def test_a_key_s_waiters_for_the_primary_and_for_replicas_are_one_queue(pg_dsn):
    servers = pg_dsn, Server(pg_dsn, replica=True)
    async with open_pool(*servers, size=1, max_waiting=9) as pool:
        await all_idle(pool)
        async with trio.open_nursery() as nursery, held(pool), held(pool, replica=True):
            callers = Callers(pool, nursery)
            for key, replica, count in [
                ("loud", False, 2),
                ("loud", True, 2),
                ("writer", False, 3),
                ("reader", True, 3),
            ]:
                for _ in range(count):
                    await callers.add(key, queue_key=key, replica=replica)
    assert callers.refused == ["loud"]


@pytest.mark.parametrize("max_waiting", [1, 2, 3])
async def test_tickets_take_no_place_in_a_full_queue(pg_dsn, max_waiting):
    async with open_pool(pg_dsn, size=3, max_waiting=max_waiting) as pool:
        await all_idle(pool)
        async with trio.open_nursery() as nursery, held(pool), held(pool), held(pool):
            callers = Callers(pool, nursery)
            for _ in range(3):
                await pool.submit([Statement("select 1")], **LOUD)
            await until(lambda: pool.statistics().tasks_waiting == 3)
            for number in range(max_waiting + 1):
                await callers.add(number, **QUIET)
        assert (sorted(callers.served), callers.refused) == ([*range(max_waiting)], [max_waiting])


async def test_one_key_s_tickets_do_not_keep_another_s_waiting(pg_dsn):
    async with open_pool(pg_dsn, size=2, max_per_key=1) as pool:
        async with held(pool, **LOUD):
            loud = [await pool.submit([Statement("select")], **LOUD) for _ in range(5)]
            await trio.testing.wait_all_tasks_blocked()
            with trio.fail_after(10):
                await (await pool.submit([Statement("select")], **QUIET)).result()
            assert not any(ticket.done for ticket in loud)


async def test_timeout_none_is_taken_and_any_other_points_to_cancel_scopes(pg_dsn):
    async def one(tx):
        return await tx.fetchval("select 1")

    async with open_pool(pg_dsn, size=1) as pool:
        async with pool.transaction(timeout=None) as tx:
            assert await one(tx) == 1
        assert await pool.run_transaction(one, timeout=None) == 1
        for timeout in (0, 5):
            with pytest.raises(TypeError, match="cancel scope") as caught:
                await pool.run_transaction(one, timeout=timeout)
            assert "transaction(" not in str(caught.value)
        with pytest.raises(TypeError, match="queue_key must be hashable"):
            pool.transaction(queue_key=["a"])


@pytest.mark.parametrize("option", ["max_per_key", "idle_timeout"])
@pytest.mark.parametrize(("value", "error"), [(0, ValueError), ("1", TypeError), (True, TypeError)])
async def test_bad_limits_are_refused(option, value, error):
    with pytest.raises(error, match=option):
        async with open_pool("host=/nowhere", **{option: value}):
            pass
