"""A semaphore that shares its places among keys as the pool shares its connections."""

from collections.abc import Callable, Hashable
from math import inf

import trio

from .wait_queue import Waiter, WaitQueue


class _Turn(Waiter):
    __slots__ = ("begun",)

    def __init__(self, key: Hashable) -> None:
        self.key, self.arrived_at, self.deadline = key, trio.current_time(), inf
        self.nested = self.background = False
        self.begun = trio.Event()


class Turns:
    def __init__(self, places: int, max_per_key: int | None) -> None:
        self._queue: WaitQueue[_Turn] = WaitQueue(max_per_key)
        self._places = places
        self._taken = 0

    def resize(self, places: int) -> None:
        self._places = places
        self._admit()

    async def acquire(self, key: Hashable) -> Callable[[], None]:
        """Gives the function that frees the place."""
        turn = _Turn(key)
        self._queue.add(turn)
        self._admit()
        try:
            await turn.begun.wait()
        except BaseException:
            self._release(turn)
            raise
        return lambda: self._release(turn)

    def _release(self, turn: _Turn) -> None:
        if turn.begun.is_set():
            self._taken -= 1
            self._queue.release(turn, trio.current_time())
            self._admit()
        else:
            self._queue.discard(turn)

    def _admit(self) -> None:
        while self._taken < self._places and (turn := self._queue.pop(trio.current_time())):
            self._taken += 1
            turn.begun.set()
