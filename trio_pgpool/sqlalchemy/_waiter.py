"""How SQLAlchemy's blocking code waits for the driver's coroutines."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from math import inf
from typing import Any, TypeVar

import trio
from sqlalchemy.util import await_only, greenlet_spawn
from sqlalchemy.util.concurrency import in_greenlet

from trio_pgpool import Pool, Transaction

from ._dbapi import DRIVER_ERRORS, translated

T = TypeVar("T")

is_cleaning_up = ContextVar("trio_pgpool is rolling back a dropped session", default=False)


class Waiter:
    """For a Trio program: from SQLAlchemy's greenlet, the caller's own task awaits them."""

    is_async = True

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    @property
    def can_wait(self) -> bool:
        return in_greenlet()

    @property
    def is_usable(self) -> bool:
        """Can it still run a coroutine? If not, no transaction is left to roll back."""
        return True

    def transaction_of(self, within: Any) -> Transaction:
        if not isinstance(within, Transaction):
            raise TypeError("within must be a transaction of this engine's pool")
        return within

    def deadline(self, within: Any) -> float:
        """Of a transaction that begins now. In Trio, cancel scopes carry it instead."""
        return inf

    def wait(self, call: Coroutine[Any, Any, T], deadline: float) -> T:
        try:
            return self._wait(call, deadline)
        except DRIVER_ERRORS as error:
            raise translated(error) from error

    def _wait(self, call: Coroutine[Any, Any, T], deadline: float) -> T:
        return await_only(call)

    def copy(
        self, copy: Callable[..., Awaitable[str]], deadline: float, args: Any, options: Any
    ) -> Any:
        """What a COPY method of `driver_connection` returns."""
        return copy(*args, **options)

    def run_async(self, result: Any) -> Any:
        return self.wait(result, inf)

    def soon(self, clean_up: Callable[[], object]) -> None:
        """For finalizers, which may run in any thread, and between any two lines of the pool."""

        async def run() -> None:
            is_cleaning_up.set(True)
            try:
                await greenlet_spawn(clean_up)
            except Exception:  # from a system task, it would end the whole program
                logging.getLogger("trio_pgpool").exception("could not roll back a dropped session")

        if self.is_usable:
            with contextlib.suppress(trio.RunFinishedError):
                self.pool._supervisor.dispatcher.token.run_sync_soon(_spawn, run)


def _spawn(run: Callable[[], Awaitable[None]]) -> None:
    with contextlib.suppress(RuntimeError):  # Trio is ending, and the pool has closed
        trio.lowlevel.spawn_system_task(run, name="roll back a dropped session")
