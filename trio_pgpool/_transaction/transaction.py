"""The handle that users hold."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload

import asyncpg
from trio.lowlevel import enable_ki_protection

from .._config import BeginOptions, Settings, VirtualSession, check_count, check_no_timeout
from .._mistakes import TRANSACTION_METHODS, explaining
from .._protocol import Notices
from .._session import Portal
from .._sql import Sql, resolve
from .._steps import run_steps
from .._supervisor import Supervisor
from . import calls
from .batch import Result, Statement, check_statements
from .copy import CopyMethods
from .cursor import Cursor
from .into import check_into
from .savepoint import Savepoint
from .state import JoinedState, TransactionState

T = TypeVar("T")


class Transaction(CopyMethods):
    """One transaction on a connection of the pool, from :meth:`Pool.transaction`.

    The methods take asyncpg's arguments; for a ``timeout``, use a cancel scope. A call that fails
    on the server or is cancelled aborts the transaction, unless a :meth:`savepoint` around it is
    rolled back. SQL that would end the transaction raises :exc:`ValueError` before it is sent.

    Any task may use it, one at a time (:exc:`trio.BusyResourceError`), until its block ends
    (:exc:`trio.ClosedResourceError`).
    """

    __slots__ = ("_notices",)

    def __init__(self, supervisor: Supervisor, options: BeginOptions) -> None:
        self._notices = Notices()
        self._state = TransactionState(supervisor, options, self._notices)

    if not TYPE_CHECKING:
        __getattr__ = explaining(TRANSACTION_METHODS)

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        await self._state.__aenter__()
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._state.__aexit__(kind, error, traceback)

    def _mark_dropped(self) -> None:
        """For trio_pgpool.sqlalchemy's finalizers, in any thread: a rollback is on its way."""
        if self._state.is_open:
            self._state.checkout.mark_dropped()

    def _for_session(self, virtual: VirtualSession, of_engine: BeginOptions) -> "Transaction":
        """For trio_pgpool.sqlalchemy's `within=`: a view whose calls count as that session's."""
        # An engine on a `with_options` handle must not lose these two unseen.
        options = self._state.options
        if of_engine.fence not in (None, options.fence):
            raise TypeError("fence: with within=, give it to that transaction")
        if options.replica and of_engine.after not in (None, options.after):
            raise TypeError("after: with within=, give it to that transaction")
        view = copy.copy(self)
        view._state = cast(TransactionState, JoinedState(self._state, virtual))
        return view

    def _replace_abort_cause(self, summarize: Callable[[BaseException], BaseException]) -> None:
        """For trio_pgpool.sqlalchemy, which must not keep the frames of that exception alive."""
        if (cause := self._state.abort_cause) is not None:
            self._state.replace_abort_cause(summarize(cause))

    @property
    def notices(self) -> list[asyncpg.PostgresLogMessage]:
        """The server's last 10,000 notices and warnings, oldest first. Kept after the block."""
        return self._notices

    @property
    def notices_dropped(self) -> int:
        """How many earlier ones :attr:`notices` no longer holds."""
        return self._notices.dropped

    @overload
    async def fetch(
        self,
        sql: Sql,
        /,
        *args: Any,
        record_class: type[asyncpg.Record] | None = None,
        into: None = None,
        timeout: None = None,
    ) -> list[asyncpg.Record]: ...
    @overload
    async def fetch(
        self, sql: Sql, /, *args: Any, into: Callable[..., T], timeout: None = None
    ) -> list[T]: ...
    async def fetch(
        self,
        sql: Sql,
        /,
        *args: Any,
        record_class: type[asyncpg.Record] | None = None,
        into: Callable[..., Any] | None = None,
        timeout: None = None,
    ) -> list[Any]:
        """Run a statement and return all its rows, each as ``into(**row)`` if that is given."""
        if timeout is not None:
            check_no_timeout(timeout)
        return await calls.fetch(self._state, "fetch", sql, args, record_class, into)

    @overload
    async def fetchrow(
        self,
        sql: Sql,
        /,
        *args: Any,
        record_class: type[asyncpg.Record] | None = None,
        into: None = None,
        timeout: None = None,
    ) -> asyncpg.Record | None: ...
    @overload
    async def fetchrow(
        self, sql: Sql, /, *args: Any, into: Callable[..., T], timeout: None = None
    ) -> T | None: ...
    async def fetchrow(
        self,
        sql: Sql,
        /,
        *args: Any,
        record_class: type[asyncpg.Record] | None = None,
        into: Callable[..., Any] | None = None,
        timeout: None = None,
    ) -> Any:
        """Run a statement and return its first row, or ``None``."""
        if timeout is not None:
            check_no_timeout(timeout)
        rows = await calls.fetch(self._state, "fetchrow", sql, args, record_class, into)
        return rows[0] if rows else None

    async def fetchval(self, sql: Sql, /, *args: Any, column: int = 0, timeout: None = None) -> Any:
        """Run a statement and return one value of its first row, or ``None``."""
        if timeout is not None:
            check_no_timeout(timeout)
        rows = (await self._state.execute("fetchval", sql, args))[0][0]
        return rows[0][column] if rows else None

    async def execute(self, sql: Sql, /, *args: Any, timeout: None = None) -> str:
        """Run a statement, or a script without arguments. Returns the last command's tag."""
        if timeout is not None:
            check_no_timeout(timeout)
        return await calls.execute(self._state, sql, args)

    async def executemany(
        self, sql: Sql, /, args: Iterable[Sequence[Any]], *, timeout: None = None
    ) -> None:
        """Run a statement once for each list of arguments, many to a round trip."""
        check_no_timeout(timeout)
        await calls.repeat(self._state, "executemany", sql, args, None)

    async def fetchmany(
        self,
        sql: Sql,
        /,
        args: Iterable[Sequence[Any]],
        *,
        record_class: type[asyncpg.Record] | None = None,
        timeout: None = None,
    ) -> list[asyncpg.Record]:
        """Like :meth:`executemany`, and return the rows of all the executions."""
        check_no_timeout(timeout)
        return await calls.repeat(self._state, "fetchmany", sql, args, record_class)

    async def batch(self, statements: Iterable[Statement], /) -> list[Result]:
        """:meth:`Pool.batch`, inside this transaction. If one of several fails, that aborts it."""
        state, checked = self._state, await run_steps(check_statements(statements))
        state.check_usable(aborted_too=True)
        try:
            return await calls.batch(state, checked)
        except Exception as error:
            # Whether those before it were sent depends on what the pool remembers.
            if len(checked) > 1:
                state.abort(error)
            raise

    @overload
    def cursor(
        self,
        sql: Sql,
        /,
        *args: Any,
        prefetch: int = 500,
        record_class: type[asyncpg.Record] | None = None,
        into: None = None,
        timeout: None = None,
    ) -> Cursor[asyncpg.Record]: ...
    @overload
    def cursor(
        self,
        sql: Sql,
        /,
        *args: Any,
        prefetch: int = 500,
        into: Callable[..., T],
        timeout: None = None,
    ) -> Cursor[T]: ...
    def cursor(
        self,
        sql: Sql,
        /,
        *args: Any,
        prefetch: int = 500,
        record_class: type[asyncpg.Record] | None = None,
        into: Callable[..., Any] | None = None,
        timeout: None = None,
    ) -> Cursor[Any]:
        """Iterate over a statement's rows with ``async for``, holding ``prefetch`` at a time."""
        check_no_timeout(timeout)
        check_count("prefetch", prefetch)
        if into is not None:
            check_into(into)
        self._state.check_open()
        text, values = resolve(sql, args)
        portal = Portal(self._state.new_name(), text, values, record_class)
        return Cursor(self._state, text, portal, prefetch, into)

    def savepoint(
        self, *, settings: Settings | None = None, role: str | None = None
    ) -> AbstractAsyncContextManager[None]:
        """A block whose work is undone if it raises or is cancelled, while the rest goes on.

        Catch the error, or place the cancel scope, *outside* the block. If the block itself
        swallows a failure, it is undone too and raises :exc:`TransactionAborted`.

        Args:
            settings: As for :meth:`Pool.transaction`. They apply inside the block, on top of the
                transaction's, and the earlier values apply again after it. Meanwhile, a call from
                a task outside the block raises :exc:`trio.BusyResourceError`. Afterwards, a call
                from a task that was started in the block raises :exc:`RuntimeError`.
            role: Likewise.
        """
        return Savepoint(self._state, settings, role)
