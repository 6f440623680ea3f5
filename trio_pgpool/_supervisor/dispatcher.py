"""Gives each request a session, or refuses it."""

from collections import Counter
from math import inf
from operator import attrgetter
from threading import get_ident
from typing import NoReturn

import trio
from trio import current_effective_deadline
from trio.lowlevel import (
    checkpoint,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
)

from .._config import Limits
from .._fork import inherited_by_fork, tell_of_forks
from . import refusals
from .abandoned import AbandonedWaits
from .caller import Caller
from .channel import Receiver, RequestChannel, channel_of, pool_closed
from .checkout import Borrower, Checkout
from .server_state import ServerState

_TIMEOUTS_PER_TURN = 100


class Dispatcher:
    def __init__(self, limits: Limits) -> None:
        holders: dict[Caller, int] = {}
        self._channels: list[RequestChannel] = []
        self.writes = RequestChannel(limits, holders, self._channels)
        self.reads = RequestChannel(limits, holders, self._channels)  # for replicas
        self._channels += [self.writes, self.reads]
        self.writes.queue.share_limits(self.reads.queue)
        self.closing = False
        self.timeouts = self.overloads = 0
        self.abandoned = AbandonedWaits()
        self.lent = Counter[ServerState]()  # how often a connection to each server was
        self._is_closed = False  # also to submitted work
        self._limits = limits
        # It runs no other `trio.run` until the pool has closed. A child process has none.
        self._thread: int | None = get_ident()
        self.token = trio.lowlevel.current_trio_token()
        tell_of_forks(self)
        self._now = trio.lowlevel.current_clock().current_time

    @property
    def tasks_waiting(self) -> int:
        return len(self.writes.queue.waiters) + len(self.reads.queue.waiters)

    @property
    def _refusable(self) -> int:
        return self.writes.queue.refusable + self.reads.queue.refusable

    def forked(self) -> None:
        self._thread = None

    @property
    def thread(self) -> int:
        if self._thread is None:
            raise inherited_by_fork()
        return self._thread

    def check_thread(self) -> None:
        if get_ident() != self.thread:
            raise RuntimeError(
                "a pool serves one trio.run; from a thread, use trio_pgpool.sync.attach(pool) or "
                "trio.from_thread"
            )

    async def check_out(self, borrower: Borrower, *, on_primary: bool = False) -> Checkout:
        """It checks for cancellation, but lets other tasks run only if it has to wait."""
        if self.closing and (self._is_closed or not borrower.background):
            raise pool_closed()
        if get_ident() != self._thread:
            self.check_thread()
        channel = self.writes
        if borrower.options.replica and not on_primary:
            self.reads.note_demand(self._now())
            if self.reads.is_available:
                channel = self.reads
        deadline = current_effective_deadline()
        if deadline == -inf:  # a cancelled task must take nobody's place
            await checkpoint_if_cancelled()
        now = self._now()
        request = Checkout(channel, current_task(), borrower, now, deadline)
        channel.queue.add(request)
        if channel.parked or channel.resting:
            self.lend(channel, now)
        if not request.is_answered:
            request.caller.custom_sleep_data = request  # for `is_deadlocked`
            if refusals.is_deadlocked(request, channel):
                request.refuse(refusals.deadlock(request))
            elif self._refusable > self._limits.max_waiting and not request.background:
                self._shed(request)
            if request.is_answered:
                request.caller.custom_sleep_data = None
                await checkpoint()  # or a caller that tries again at once would starve the others
            else:
                if not channel.timer_is_set:
                    channel.set_timer(request)
                try:
                    await request.answered()
                except trio.Cancelled:
                    self.abandoned.note(request)
                    raise
                finally:
                    request.caller.custom_sleep_data = None
        if request.refusal is not None:
            raise request.take_refusal()
        return request

    def lend(self, channel: RequestChannel, now: float, checked: Receiver | None = None) -> None:
        """Serve those who wait with the free workers, and have more log in if they are too few.

        `checked` is a worker that has just made sure of its own session.
        """
        queue, parked = channel.queue, channel.parked
        while parked and queue.waiters:
            if self._limits.idle_timeout is None:
                worker = next(iter(parked))
            else:  # were they to take turns, a trickle of requests would keep them all logged in
                worker = max(parked, key=attrgetter("used_at"))
            if worker is not checked and not (
                worker.session.is_ready() and now < worker.replace_at
            ):
                worker.wake()  # to see to what is in the way
                continue
            if (request := queue.pop(now)) is None:
                return
            del parked[worker]
            self.lent[worker.server] += 1
            worker.serve(request, now)
        if channel.resting and queue.waiters:
            channel.wake_resting()

    def _shed(self, newcomer: Checkout) -> None:
        """Refuse a request of the key with the longest queue, unless room is about to be made.

        Submitted work is neither counted nor refused. It has been accepted, and at most `size` of
        it waits here.
        """
        channel, key = channel_of(newcomer), newcomer.key
        coming = [w for w in channel.workers if w.is_nearly_free]
        if channel.queue.room(newcomer.group) <= 0:
            coming = [w for w in coming if w.checkout and w.checkout.key == key]
        if self._refusable - len(coming) <= self._limits.max_waiting:
            return
        queue, group = channel.queue, newcomer.group
        for other in self._channels:
            longest = other.queue.longest()
            if longest is not None and other.queue.length(longest) > queue.length(group):
                queue, group = other.queue, longest
        self.overloads += 1
        waiting = self._refusable
        error = refusals.overloaded(waiting - 1, blames_key=queue.length(group) < waiting)
        queue.least_missed(group, newcomer.arrived_at).refuse(error)

    @enable_ki_protection
    async def time_out(self, channel: RequestChannel) -> NoReturn:
        while True:
            for _ in range(_TIMEOUTS_PER_TURN):
                self._expire(await channel.next_expired())
            await checkpoint()

    def _expire(self, request: Checkout) -> None:
        self.timeouts += 1
        request.refuse(refusals.timeout(self._limits.wait_timeout, request))

    def review(self) -> None:
        """A worker has come, gone or been freed, which may change the lot of those who wait."""
        if not (self.writes.queue.waiters or self.reads.queue.waiters):
            return
        if self.reads.queue.waiters and not self.reads.is_available:
            self.writes.take_over(self.reads)
        for channel in self._channels:
            self.lend(channel, self._now())
            for request in reversed(list(channel.queue.nested)):
                if refusals.is_deadlocked(request, channel):
                    request.refuse(refusals.deadlock(request))

    def close(self, *, background_too: bool) -> None:
        """Refuse the requests that wait, and all later ones."""
        self.closing = True
        self._is_closed |= background_too
        for channel in self._channels:
            for request in list(channel.queue.waiters):
                if self._is_closed or not request.background:
                    request.refuse(pool_closed())
