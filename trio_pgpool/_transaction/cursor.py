"""Reads a result page by page."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import asyncpg
import trio
from trio.lowlevel import checkpoint_if_cancelled

from .._protocol import Column
from .._session import Portal, Session
from .._steps import ITEMS_PER_STEP
from .state import TransactionState

if TYPE_CHECKING:
    import typing_extensions

    T = typing_extensions.TypeVar("T", default=asyncpg.Record)
else:
    T = TypeVar("T")


class Cursor(Generic[T]):
    """The async iterator that :meth:`Transaction.cursor` returns.

    It is safe to abandon: the transaction's end closes it. Every step checks for cancellation,
    and other tasks get to run at each page. Once fetching a page has failed or been cancelled, it
    raises :exc:`trio.BrokenResourceError`.
    """

    def __init__(
        self,
        state: TransactionState,
        sql: str,
        portal: Portal,
        prefetch: int,
        into: Callable[..., T] | None,
    ) -> None:
        self._state = state
        self._settings_scope = state.settings_scope
        self._sql = sql
        self._portal = portal
        self._prefetch = prefetch
        self._into = into
        self._page: list[Any] = []  # in reverse
        self._finished = False

    @property
    def columns(self) -> tuple[Column, ...]:
        """As :attr:`Result.columns`, once the first page is fetched."""
        return self._portal.columns

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not self._state.is_open:
            self._state.check_open()
        if len(self._page) % ITEMS_PER_STEP:
            await checkpoint_if_cancelled()
        elif self._page or self._finished:
            await trio.lowlevel.checkpoint()
        else:
            self._page = await self._state.run("cursor", self._sql, self._next_page)
            self._page.reverse()
            if len(self._page) < self._prefetch:
                self._finish()
        if not self._page:
            raise StopAsyncIteration
        row: T = self._page.pop() if self._into is None else self._into(**self._page.pop())
        return row

    async def aclose(self) -> None:
        """Close it early, as you must before you alter its table in the same transaction."""
        self._page.clear()
        self._finish()
        await trio.lowlevel.checkpoint()

    def _finish(self) -> None:
        if not self._finished and self._state.is_open:
            self._portal.close(self._state.checkout.session)
        self._finished = True

    async def _next_page(self, session: Session) -> list[Any]:
        if self._portal.lost_a_page:  # a savepoint's rollback does not rewind a cursor
            raise trio.BrokenResourceError("this cursor was interrupted, and would skip rows")
        if self._state.settings_scope is not self._settings_scope:
            raise RuntimeError(
                "a savepoint has changed the settings or the role since this cursor was made, so "
                "its next rows could be another tenant's; read it where it was made"
            )
        return await self._portal.next_page(session, self._prefetch)
