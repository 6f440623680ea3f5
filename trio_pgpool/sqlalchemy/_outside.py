"""The way into Trio for an engine on a pool of `trio_pgpool.asyncio` or `trio_pgpool.sync`."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from sqlalchemy.util import await_only
from sqlalchemy.util.concurrency import in_greenlet

from trio_pgpool import Transaction

from .._bridge import PoolHandle, TransactionHandle, with_caller_data
from ._waiter import Waiter, is_cleaning_up

T = TypeVar("T")


class OutsideWaiter(Waiter):
    """The driver's coroutines run in Trio's thread, so each crosses once, whatever it does."""

    def __init__(self, handle: object) -> None:
        if not isinstance(handle, PoolHandle):
            kind = type(handle).__name__
            raise TypeError(f"create_engine takes what open_pool gives, not {kind}")
        super().__init__(handle._target)
        self._handle, self._bridge = handle, handle._bridge
        self.is_async = self._bridge.is_async

    @property
    def can_wait(self) -> bool:
        return in_greenlet() or not self.is_async

    @property
    def is_usable(self) -> bool:
        return self._bridge.is_usable

    def transaction_of(self, within: Any) -> Transaction:
        if not isinstance(within, TransactionHandle) or (
            within._bridge.token is not self._bridge.token
        ):
            raise TypeError("within must be a transaction of this engine's pool")
        return within._target

    def deadline(self, within: Any) -> float:
        return (self._handle if within is None else within)._deadline_for(None)

    def _wait(self, call: Coroutine[Any, Any, T], deadline: float) -> T:
        if is_cleaning_up.get():
            return await_only(call)
        try:
            result: Any = self._bridge.run(lambda _: call, deadline, sets_context=True)
            return await_only(result) if self.is_async else result  # type: ignore[no-any-return]
        except BaseException:
            if inspect.getcoroutinestate(call) == inspect.CORO_CREATED:
                call.close()
            raise

    def copy(
        self, copy: Callable[..., Awaitable[str]], deadline: float, args: Any, options: Any
    ) -> Any:
        return self._bridge.run(with_caller_data("copy_", copy, args, options), deadline)

    def run_async(self, result: Any) -> Any:
        if self.is_async:
            return Waiter(self.pool).run_async(result)  # it is asyncio's, and so stays here
        if not inspect.isawaitable(result):
            return result
        raise TypeError("on trio_pgpool.sync, the COPY methods block: call them directly")
