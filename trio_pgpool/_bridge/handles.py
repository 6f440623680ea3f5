"""What callers outside Trio hold. Each method hands its arguments to the Trio object's own.

A method returns what its bridge's `run` does: the result for a thread, and an awaitable for
asyncio. The Trio class's async methods are all forwarded, unless they are written out here.
"""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

import trio

from .._config import check_seconds
from .._lanes import Key, Lanes, LaneStatistics
from .._mistakes import POOL_METHODS, TRANSACTION_METHODS, explaining
from .._pool import Pool, Ticket
from .._protocol import Column
from .._steps import ITEMS_PER_STEP
from .._supervisor import Holder, PoolStatistics
from .._transaction import Cursor, Transaction
from .bridge import Bridge
from .call import Call
from .data import copy_settings, with_caller_data
from .from_threads import ThreadCall

if TYPE_CHECKING:
    import asyncpg

_SECONDS_TO_UNWIND = 0.1


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return inf
    if not (isinstance(timeout, int | float) and timeout < 0):  # what is left of a budget may be
        check_seconds("timeout", timeout, zero=True)
    return monotonic() + timeout


async def hold(
    block: AbstractAsyncContextManager[Any], body: Callable[[Any], Awaitable[Any]]
) -> None:
    """`async with block`, around a `body` that returns the caller's exception, or None."""
    value = await block.__aenter__()
    try:
        error = await body(value)
    except BaseException as cancelled:
        await block.__aexit__(type(cancelled), cancelled, cancelled.__traceback__)
        raise
    if error is None:
        await block.__aexit__(None, None, None)
    else:
        await block.__aexit__(type(error), error, error.__traceback__)


class Handle:
    _timeout: float | None = None  # of each call that names none
    _deadline = inf

    def __init__(self, target: Any, bridge: Bridge) -> None:
        self._target = target
        self._bridge = bridge

    def __init_subclass__(cls, of: type | None = None) -> None:
        for name, method in inspect.getmembers(of, inspect.iscoroutinefunction):
            if not (name.startswith("_") or name in vars(cls)):
                setattr(cls, name, _forwarding(name, method))

    def _deadline_for(self, timeout: float | None) -> float:
        if timeout is None and self._timeout is None:
            return self._deadline
        return min(self._deadline, deadline_after(self._timeout if timeout is None else timeout))

    def _now(self, function: Callable[[], Any]) -> Any:
        """For a method that is not async, and so holds up even an asyncio task only briefly."""

        async def run(_: Call) -> Any:
            return function()

        return function() if self._bridge.is_here else ThreadCall(self._bridge, run, inf).run()


def _forwarding(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Handle, /, *args: Any, timeout: float | None = None, **options: Any) -> Any:
        function = with_caller_data(name, getattr(self._target, name), args, options)
        return self._bridge.run(function, self._deadline_for(timeout))

    forward.__name__ = forward.__qualname__ = name
    forward.__doc__ = method.__doc__
    return forward


class CursorHandle(Handle):
    """It takes up to a page of rows across at a time."""

    _target: Cursor[Any]

    def __init__(self, target: Cursor[Any], bridge: Bridge, deadline: float) -> None:
        super().__init__(target, bridge)
        self._deadline = deadline
        self._rows: deque[Any] = deque()

    @property
    def columns(self) -> tuple[Column, ...]:
        """As :attr:`trio_pgpool.Cursor.columns`."""
        return self._target.columns

    def _needs_rows(self) -> bool:
        return not (self._rows and self._target._state.is_open)

    async def _read(self, _: Call) -> None:
        async for row in self._target:
            self._rows.append(row)
            # The next page is fetched only when it is asked for, as in Trio.
            if not len(self._target._page) % ITEMS_PER_STEP:
                break

    async def _close(self, _: Call) -> None:
        self._rows.clear()
        await self._target.aclose()


class TransactionHandle(Handle, of=Transaction):
    _target: Transaction
    _cursor_class: type[CursorHandle]

    if not TYPE_CHECKING:
        __getattr__ = explaining(TRANSACTION_METHODS)

    def __init__(self, target: Transaction, bridge: Bridge, deadline: float) -> None:
        super().__init__(target, bridge)
        self._deadline = deadline

    @property
    def notices(self) -> list[asyncpg.PostgresLogMessage]:
        """As :attr:`trio_pgpool.Transaction.notices`."""
        return self._target.notices

    @property
    def notices_dropped(self) -> int:
        """As :attr:`trio_pgpool.Transaction.notices_dropped`."""
        return self._target.notices_dropped

    def cursor(self, /, *args: Any, timeout: float | None = None, **options: Any) -> Any:
        cursor = self._target.cursor(*args, **options)  # which sends nothing yet
        return self._cursor_class(cursor, self._bridge, self._deadline_for(timeout))

    def savepoint(self, **options: Any) -> Any:
        savepoint = self._target.savepoint(**options)

        async def run(call: Call) -> None:
            async def body(_: None) -> Any:
                # At the deadline, the whole transaction ends. Only then may its savepoints.
                scope = call.scope
                assert scope is not None
                deadline, scope.deadline = scope.deadline, inf
                try:
                    return await call.ask(None)
                finally:
                    scope.deadline = deadline

            await hold(savepoint, body)

        return self._bridge.block(lambda: self._bridge.call(run, self._deadline), sets_context=True)


class TicketHandle(Handle, of=Ticket):
    _target: Ticket

    @property
    def done(self) -> bool:
        """Whether the batch has committed or failed."""
        return self._target.done


class PoolHandle(Handle, of=Pool):
    _target: Pool
    _transaction_class: type[TransactionHandle]
    _ticket_class: type[TicketHandle]

    if not TYPE_CHECKING:
        __getattr__ = explaining(POOL_METHODS)

    def __init__(self, target: Pool, bridge: Bridge, timeout: float | None = None) -> None:
        super().__init__(target, bridge)
        self._timeout = timeout

    def __repr__(self) -> str:
        return repr(self._target).replace("trio_pgpool", type(self).__module__, 1)

    def with_options(self, *, timeout: float | None = None, **options: Any) -> Self:
        deadline_after(timeout)
        timeout = self._timeout if timeout is None else timeout
        return type(self)(self._target.with_options(**options), self._bridge, timeout)

    def transaction(self, *, timeout: float | None = None, **options: Any) -> Any:
        transaction = self._target.transaction(**options)

        def run(call: Call) -> Awaitable[None]:
            return hold(transaction, functools.partial(self._lend, call, None))

        return self._bridge.block(lambda: self._bridge.call(run, self._deadline_for(timeout)))

    def run_transaction(
        self, fn: Any, /, *args: Any, timeout: float | None = None, **options: Any
    ) -> Any:
        def run(call: Call) -> Awaitable[Any]:
            attempt = functools.partial(self._lend, call, lambda tx: fn(tx, *args))
            return self._target.run_transaction(attempt, **options)

        copy_settings(options)
        if not self._bridge.is_async and inspect.iscoroutinefunction(fn):
            raise TypeError("fn must not be async here; for asyncio, use trio_pgpool.asyncio")
        return self._bridge.run(run, self._deadline_for(timeout))

    async def _lend(
        self, call: Call, function: Callable[[Any], Any] | None, tx: Transaction
    ) -> Any:
        """Give the caller the transaction: for its `with` block, or to call `function` with."""
        handle = self._transaction_class(tx, self._bridge, call.deadline)
        # A finalizer cannot wait for the rollback, and its thread's next call is no deadlock.
        call.on_cancel(tx._mark_dropped)
        try:
            return await call.ask(handle if function is None else lambda: function(handle))
        except trio.Cancelled:
            # The same deadline cancels a statement, in another task. To leave the block before
            # that task has left its call would cost the connection.
            with trio.move_on_after(_SECONDS_TO_UNWIND, shield=True):
                while tx._state.busy:  # noqa: ASYNC110 (it takes a turn or two)
                    await trio.sleep(0.001)
            raise

    def submit(self, /, *args: Any, timeout: float | None = None, **options: Any) -> Any:
        submit = with_caller_data("submit", self._target.submit, args, options)

        async def run(call: Call) -> TicketHandle:
            return self._ticket_class(await submit(call), self._bridge)

        return self._bridge.run(run, self._deadline_for(timeout))

    def statistics(self) -> PoolStatistics:
        """As :meth:`trio_pgpool.Pool.statistics`."""
        return self._target.statistics()  # which is safe in any thread

    def holders(self) -> list[Holder]:
        """As :meth:`trio_pgpool.Pool.holders`, with the name of each task or thread."""
        holders: list[Holder] = self._now(self._target.holders)
        return holders

    def resize(self, size: int) -> None:
        """As :meth:`trio_pgpool.Pool.resize`."""
        self._now(lambda: self._target.resize(size))

    def recycle(self) -> None:
        """As :meth:`trio_pgpool.Pool.recycle`."""
        self._now(self._target.recycle)


class LanesHandle(Handle, of=Lanes):
    _target: Lanes

    def send_nowait(self, row: Sequence[Any], *, key: Key | None = None) -> None:
        """As :meth:`trio_pgpool.Lanes.send_nowait`."""
        self._now(lambda: self._target.send_nowait(row, key=key))

    def statistics(self) -> LaneStatistics:
        """As :meth:`trio_pgpool.Lanes.statistics`."""
        return self._target.statistics()


class ListenerHandle(Handle):
    def receive(self, *, timeout: float | None = None) -> Any:
        return self._bridge.run(lambda _: self._target.receive(), self._deadline_for(timeout))
