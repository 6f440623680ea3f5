"""The workers of the writable servers, or of the replicas, and the requests that wait for them."""

from __future__ import annotations

import math
from typing import Protocol

import trio

from .._config import Limits
from .._errors import PoolClosed
from .._session import Session
from .caller import Caller
from .checkout import Checkout
from .server_state import ServerState
from .wait_queue import WaitQueue
from .worker_states import DORMANT, FAILING, UP, State


class Receiver(Protocol):
    """What a channel and the dispatcher know of a worker."""

    server: ServerState
    state: State
    checkout: Checkout | None
    session: Session
    used_at: float
    replace_at: float

    @property
    def is_late(self) -> bool: ...
    @property
    def is_nearly_free(self) -> bool: ...
    def serve(self, checkout: Checkout, now: float) -> None: ...
    def wake(self) -> None: ...


class RequestChannel:
    """Requests wait in the queue rather than in a memory channel's `send`.

    So the order is ours to choose, and one timer serves them all: a cancel scope for each would
    slow every transaction.
    """

    def __init__(
        self, limits: Limits, holders: dict[Caller, int], siblings: list[RequestChannel]
    ) -> None:
        self.queue: WaitQueue[Checkout] = WaitQueue(limits.max_per_key)
        self.holders = holders  # how many of the pool's connections each caller holds
        self.siblings = siblings  # all the pool's channels
        self.workers: list[Receiver] = []
        self.parked: dict[Receiver, None] = {}  # those that are logged in and free
        self.resting: dict[Receiver, None] = {}  # those that have logged out, unused
        self.timer_is_set = False
        self.wanted_at = -math.inf  # when a transaction last asked for a replica
        self._limits = limits
        self._timer = trio.CancelScope()

    @property
    def is_up(self) -> bool:
        return any(worker.state in UP for worker in self.workers)

    @property
    def is_available(self) -> bool:
        """Can a worker serve, or is there reason to think that one can log in when asked?"""
        if any(worker.state in UP and not worker.is_late for worker in self.workers):
            return True
        failing = self._failing_servers()
        return any(w.state in DORMANT and w.server not in failing for w in self.workers)

    def note_demand(self, now: float) -> None:
        self.wanted_at = now

    def wake_resting(self) -> None:
        """Have more workers log in, if those that are about to be free are too few."""
        coming = sum(worker.is_nearly_free for worker in self.workers)
        while self.resting and self.queue.could_serve(coming + 1):
            self._wake_one()
            coming += 1

    def ensure_awake(self) -> None:
        """Have a resting worker log in, unless one is on its way."""
        if self.resting and not any(worker.is_nearly_free for worker in self.workers):
            self._wake_one()

    def _wake_one(self) -> None:
        failing = self._failing_servers()
        min(self.resting, key=lambda worker: worker.server in failing).wake()

    def _failing_servers(self) -> set[ServerState]:
        return {worker.server for worker in self.workers if worker.state in FAILING}

    def take_over(self, other: RequestChannel) -> None:
        for request in other.queue.waiters:
            request.move_to(self)
        self.queue.take_over(other.queue)
        self._timer.cancel()

    def set_timer(self, request: Checkout) -> None:
        """For the first request to wait since the timer last found the queue empty."""
        self.timer_is_set = True
        self._timer.deadline = request.arrived_at + self._limits.wait_timeout

    async def next_expired(self) -> Checkout:
        """A request that has waited its time. It is still in the queue."""
        while True:
            oldest = next(iter(self.queue.waiters), None)
            expires_at = oldest.arrived_at + self._limits.wait_timeout if oldest else math.inf
            if oldest and expires_at <= trio.current_time():
                return oldest
            self.timer_is_set = oldest is not None
            del oldest  # which would keep its task and its key alive
            with trio.CancelScope(deadline=expires_at) as self._timer:
                await trio.sleep_forever()


def channel_of(request: Checkout) -> RequestChannel:
    assert isinstance(request.channel, RequestChannel)
    return request.channel


def pool_closed() -> PoolClosed:
    return PoolClosed("the pool has closed: use it only while its `async with` block runs")
