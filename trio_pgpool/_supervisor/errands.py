"""Questions of the pool's own, which the next free session asks between two transactions."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeAlias

from .member import Member

Errand: TypeAlias = Callable[[Member], Awaitable[object]]


class Errands:
    """They bypass the wait queue, and do not count as use of a connection."""

    def __init__(self, wake_a_worker: Callable[[], None]) -> None:
        self.waiting: list[Errand] = []
        self._wake_a_worker = wake_a_worker

    @contextlib.contextmanager
    def posted(self, errand: Errand) -> Iterator[None]:
        """If no worker has taken it by the end of the block, none will."""
        self.waiting.append(errand)
        self._wake_a_worker()
        try:
            yield
        finally:
            if errand in self.waiting:
                self.waiting.remove(errand)
