"""The queue's policy by itself, on a simulated clock."""

import gc
import heapq
import itertools
import random
import sys
import weakref
from collections import Counter
from math import inf
from statistics import median

import pytest

from trio_pgpool._supervisor.wait_queue import Waiter, WaitQueue, patience


def waiter(queue, key=None, at=0.0, deadline=inf, nested=False, background=False):
    one = Waiter()
    one.key, one.arrived_at, one.deadline, one.nested = key, at, deadline, nested
    one.background = background
    queue.add(one)
    return one


def trained(holding_time, max_per_key=None):
    queue = WaitQueue(max_per_key)
    for _ in range(40):
        waiter(queue)
        queue.release(queue.pop(0), holding_time)
    return queue


def assert_empty(queue):
    assert not (queue.waiters or queue.nested or queue.groups or queue._changed)
    assert not any(ranking._heap or ranking._changed for ranking in queue._rankings)


def by_the_rules(waiting, holding, now, most, needed):
    """Who is next, worked out the slow and obvious way. `waiting` is oldest first."""
    held = Counter(one.key for one in holding)
    eligible = [one for one in waiting if held[one.key] < (most or inf)]
    if not eligible:
        return None
    if nested := [one for one in eligible if one.nested]:
        return nested[0]
    fewest = min(held[one.key] for one in eligible)
    level = [one for one in eligible if held[one.key] == fewest]
    if level[0].deadline - now > needed:
        return level[0]
    if level[-1].deadline < inf:
        return level[-1]
    return next(one for one in level if one.key == level[-1].key and one.deadline == inf)


@pytest.mark.parametrize("seed", range(12))
def test_each_choice_is_the_one_that_the_rules_name(seed):
    rng = random.Random(seed)
    most, keys = rng.choice([None, None, 1, 3]), rng.choice([1, 2, 5, 30, 10**9])
    queue, waiting, holding, now = trained(0.08, most), [], [], 0.0
    for step in range(1500):
        now += 0.001  # in all too short for any key's patience to run out
        for one in [one for one in waiting if one.deadline <= now or rng.random() < 0.002]:
            waiting.remove(one)
            queue.discard(one)
        action = rng.random()
        if action < (0.5 if step % 500 < 300 else 0.1):
            deadline = rng.choice([inf, now + rng.uniform(0.01, 0.3)])
            nested, background = rng.random() < 0.03, rng.random() < 0.2
            waiting.append(waiter(queue, rng.randrange(keys), now, deadline, nested, background))
        elif len(holding) < 6 and action < 0.85:
            expected = by_the_rules(waiting, holding, now, most, needed=0.1)
            assert queue.could_serve(1) == (expected is not None)
            assert queue.pop(now) is expected
            if expected is not None:
                waiting.remove(expected)
                holding.append(expected)
        elif holding:
            one = holding.pop(rng.randrange(len(holding)))
            one.served_at = now - 0.08  # so that the estimate stays as it is
            queue.release(one, now)
        if waiting and rng.random() < 0.1:
            lengths = Counter(one.key for one in waiting if not one.background)
            assert queue.refusable == lengths.total()
            if lengths:
                assert lengths[queue.longest().key] == max(lengths.values())
                assert not queue.least_missed(queue.longest(), now).background
            else:
                assert queue.longest() is None
        assert set(queue.groups) == {one.key for one in waiting + holding}
    for one in waiting:
        queue.discard(one)
    for one in holding:
        queue.release(one, now)
    assert_empty(queue)


def simulate(arrivals, size=4, max_per_key=None):
    """Runs (time, key, seconds of work, time limit) through a pool.

    Gives each one's (start, end), where that is None if the limit came first.
    """
    queue, order, free = WaitQueue(max_per_key), itertools.count(), size
    events = [(at, next(order), "come", index) for index, (at, *_) in enumerate(arrivals)]
    heapq.heapify(events)
    indexes, outcomes = {}, [(None, None)] * len(arrivals)
    while events:
        now, _, event, what = heapq.heappop(events)
        if event == "come":
            _, key, _, limit = arrivals[what]
            indexes[one := waiter(queue, key, now, now + limit)] = what
            if limit < inf:
                heapq.heappush(events, (one.deadline, next(order), "cancel", one))
        elif event == "end":
            queue.release(what, now)
            free += 1
        elif what in queue.waiters:
            queue.discard(what)
        while free and (one := queue.pop(now)):
            free -= 1
            end = now + arrivals[indexes[one]][2]
            outcomes[indexes[one]] = now, end if end <= one.deadline else None
            heapq.heappush(events, (min(end, one.deadline), next(order), "end", one))
        if free:
            assert all(
                group.held == max_per_key for group in queue.groups.values() if group.waiting
            )
    assert_empty(queue)
    return outcomes


def at_random(rng, rate, seconds):
    now = 0.0
    while (now := now + rng.expovariate(rate)) < seconds:
        yield now


@pytest.mark.parametrize("keys", [1, 8, 10**9])
@pytest.mark.parametrize("load", [2, 5])
def test_overload_costs_only_the_excess(load, keys):
    rng, capacity = random.Random(load), 4 / 0.03
    times = list(at_random(rng, load * capacity, 6))
    outcomes = simulate([(at, rng.randrange(keys), rng.uniform(0.02, 0.04), 0.4) for at in times])
    latencies = [end - at for at, (_, end) in zip(times, outcomes, strict=True) if end and at > 1]
    assert len(latencies) > 0.95 * 5 * capacity
    assert median(latencies) < 0.3 * 0.4


def test_it_learns_from_transactions_that_their_deadlines_cut_short():
    """Work gets a hundred times as slow behind a stall, so that at first none finishes."""
    rng = random.Random(0)
    quick = [(n / 1000, None, 0.0003, 0.4) for n in range(100)]
    stall = [(0.1, None, 1, inf)] * 4
    slow = [(0.2 + at, None, 0.03, 0.4) for at in at_random(rng, 600, 4)]
    ends = [end for _, end in simulate(quick + stall + slow) if end and 2 < end < 4]
    assert len(ends) > 0.9 * 2 * 4 / 0.03


def test_quick_queries_of_one_key_do_not_hide_how_long_anothers_take():
    slow = [(at, "slow", 0.09, 0.4) for at in at_random(random.Random(0), 90, 5)]
    quick = [(n / 2000, "quick", 0.0002, inf) for n in range(10_000)]
    started = [end for start, end in simulate(slow + quick)[: len(slow)] if start and start > 1]
    assert started.count(None) < len(started) / 20


def test_after_a_stall_long_reports_do_not_keep_quick_queries_looking_too_late():
    queue = trained(1)
    for _ in range(10):  # seconds, in each of which two connections serve reports and two the rest
        for seconds in [1, 1, *[0.005] * 400]:
            waiter(queue, deadline=0.5)
            queue.release(queue.pop(0), seconds)
    first, _ = waiter(queue, "a", deadline=0.5), waiter(queue, "b", deadline=0.5)
    assert queue.pop(0) is first


def test_a_burst_that_fits_its_deadline_is_served_whole():
    assert all(end for _, end in simulate([(n / 5000, None, 0.03, 0.4) for n in range(52)]))


@pytest.mark.parametrize("seed", range(4))
def test_nobody_without_a_deadline_starves_or_is_overtaken_by_its_like(seed):
    rng = random.Random(seed)
    keys, most = rng.choice([1, 3, 50]), rng.choice([None, 2])
    arrivals = [
        (at, rng.randrange(keys), rng.uniform(0.01, 0.05), inf if rng.random() < 0.03 else 0.4)
        for at in at_random(rng, 400, 8)
    ]
    last_start = {}
    for (at, key, _, limit), (start, _) in zip(arrivals, simulate(arrivals, 4, most), strict=True):
        if limit == inf:
            assert last_start.get(key, 0) <= start < at + 1
            last_start[key] = start


def test_a_key_that_keeps_a_connection_is_passed_over_only_for_a_while():
    swarm = [(n / 500, n, 0.01, 0.4) for n in range(1, 4000)]
    [_, (start, _), *_] = simulate([(0, "long", 60, inf), (1, "long", 0.01, inf), *swarm])
    assert 1 + patience(1) <= start < 1 + patience(1) + 1


def test_waiting_while_nobody_is_served_is_not_being_passed_over():
    loud = [(0, "loud", 20 + n, inf) for n in range(10)]
    *_, (start, _) = simulate([*loud, (19, "quiet", 0.01, inf)], size=2)
    assert start == 20


def test_a_deadline_that_was_moved_does_not_turn_the_queue_round_for_ever():
    queue = trained(0.01)
    first, *_ = (waiter(queue, deadline=deadline) for deadline in (1, 9, 9))
    assert queue.pop(2) is first


def test_the_limit_can_span_two_queues():
    writes, reads = WaitQueue(1), WaitQueue(1)
    writes.share_limits(reads)
    first, second = waiter(writes, "a"), waiter(reads, "a")
    assert (writes.pop(0), reads.pop(0)) == (first, None)
    writes.release(first, 1)
    assert reads.pop(1) is second


@pytest.mark.parametrize("seed", range(4))
def test_a_key_s_length_spans_two_queues(seed):
    rng, queues = random.Random(seed), (WaitQueue(), WaitQueue())
    queues[0].share_limits(queues[1])
    for _ in range(2000):
        queue, action = rng.choice(queues), rng.random()
        if action < 0.5:
            waiter(queue, rng.randrange(6), background=rng.random() < 0.2)
        elif queue.waiters and action < 0.75:
            queue.discard(rng.choice(list(queue.waiters)))
        elif queue.waiters:
            queue.release(queue.pop(0), 0.01)
        lengths = Counter(one.key for each in queues for one in each.waiters if not one.background)
        found = [lengths[group.key] for each in queues if (group := each.longest())]
        assert max(found, default=0) == max(lengths.values(), default=0)


def test_a_key_is_let_go_with_its_last_transaction():
    class Key:
        pass

    queue, key = WaitQueue(), Key()
    waiter(queue, "other")
    waiter(queue, key)
    queue.longest()
    queue.pop(0)
    queue.release(queue.pop(0), 1)
    key = weakref.ref(key)
    gc.collect()
    assert key() is None


@pytest.mark.parametrize("keys", [2, 10**9])
def test_a_step_runs_no_more_code_among_10_000_waiters_than_among_100(keys):
    def lines_per_step(count):
        rng, queue, lines = random.Random(0), trained(1), 0

        def step():
            waiter(queue, rng.randrange(keys), deadline=0.5)  # too late, which is the slow way
            queue.longest()
            queue.release(queue.pop(0), 1)

        def trace(frame, event, _):
            nonlocal lines
            lines += 1
            return trace

        for _ in range(count):
            waiter(queue, rng.randrange(keys), deadline=0.5)
        step()
        before = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(300):
                step()
        finally:
            sys.settrace(before)
        return lines

    assert lines_per_step(10_000) < 1.5 * lines_per_step(100)
