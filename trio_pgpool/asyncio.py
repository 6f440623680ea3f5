"""The same pool for asyncio. Trio runs in a thread of its own, and each call crosses to it.

The calls are those of the Trio classes of the same names. Each that is awaited also takes
``timeout``, in seconds, and raises :exc:`TimeoutError` when that runs out.
"""

# The methods come from `_bridge/handles.py`, so most of this file only declares their types.
# mypy: disable-error-code="override"
# ruff: noqa: ASYNC109

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from os import PathLike
from typing import (
    IO,
    TYPE_CHECKING,
    Any,
    Generic,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
    Unpack,
    overload,
)

from asyncpg import Record

from . import _bridge, _lanes, _listener, _lock, _pool
from ._bridge import CopyIn, CopyOut, TransactionOptions
from ._config import HeldLock, Settings
from ._lanes import Key
from ._listener import Gap, Notification
from ._sql import Sql
from ._transaction import CopyInOptions, CopyOutOptions, Result, Statement

__all__ = [
    "Cursor",
    "Lanes",
    "Listener",
    "Pool",
    "Ticket",
    "Transaction",
    "TransactionOptions",
    "attach",
    "open_lanes",
    "open_listener",
    "open_lock",
    "open_pool",
]

T = TypeVar("T")
P = ParamSpec("P")
Args = TypeVarTuple("Args")

_File: TypeAlias = str | PathLike[str] | IO[bytes]
_Output: TypeAlias = _File | Callable[[bytes], Awaitable[object]]
_Source: TypeAlias = _File | bytes | bytearray | memoryview | Iterable[bytes] | AsyncIterable[bytes]
_Rows: TypeAlias = Iterable[Sequence[Any]]
_Records: TypeAlias = _Rows | AsyncIterable[Sequence[Any]]


class Cursor(_bridge.CursorHandle, Generic[T]):
    """As :class:`trio_pgpool.Cursor`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._needs_rows():
            await self._bridge.run(self._read, self._deadline)
        if not self._rows:
            raise StopAsyncIteration
        row: T = self._rows.popleft()
        return row

    async def aclose(self) -> None:
        """As :meth:`trio_pgpool.Cursor.aclose`."""
        await self._bridge.run(self._close)


class Transaction(_bridge.TransactionHandle):
    """As :class:`trio_pgpool.Transaction`."""

    _cursor_class = Cursor

    # fmt: off
    if TYPE_CHECKING:
        @overload
        async def fetch(self, sql: Sql, /, *args: Any, record_class: type[Record] | None = None,
            into: None = None, timeout: float | None = None) -> list[Record]: ...
        @overload
        async def fetch(self, sql: Sql, /, *args: Any, into: Callable[..., T],
            timeout: float | None = None) -> list[T]: ...
        async def fetch(self, *args: Any, **options: Any) -> Any: ...
        @overload
        async def fetchrow(self, sql: Sql, /, *args: Any, record_class: type[Record] | None = None,
            into: None = None, timeout: float | None = None) -> Record | None: ...
        @overload
        async def fetchrow(self, sql: Sql, /, *args: Any, into: Callable[..., T],
            timeout: float | None = None) -> T | None: ...
        async def fetchrow(self, *args: Any, **options: Any) -> Any: ...
        async def fetchval(self, sql: Sql, /, *args: Any, column: int = 0,
            timeout: float | None = None) -> Any: ...
        async def execute(self, sql: Sql, /, *args: Any, timeout: float | None = None) -> str: ...
        async def executemany(self, sql: Sql, /, args: _Rows, *,
            timeout: float | None = None) -> None: ...
        async def fetchmany(self, sql: Sql, /, args: _Rows, *,
            record_class: type[Record] | None = None,
            timeout: float | None = None) -> list[Record]: ...
        async def batch(self, statements: Iterable[Statement], /, *,
            timeout: float | None = None) -> list[Result]: ...
        @overload
        def cursor(self, sql: Sql, /, *args: Any, prefetch: int = 500,
            record_class: type[Record] | None = None, into: None = None,
            timeout: float | None = None) -> Cursor[Record]: ...
        @overload
        def cursor(self, sql: Sql, /, *args: Any, prefetch: int = 500, into: Callable[..., T],
            timeout: float | None = None) -> Cursor[T]: ...
        def cursor(self, *args: Any, **options: Any) -> Any: ...
        def savepoint(self, *, settings: Settings | None = None,
            role: str | None = None) -> AbstractAsyncContextManager[None]: ...
        async def copy_from_table(self, table_name: str, *, output: _Output,
            columns: Iterable[str] | None = None, schema_name: str | None = None,
            timeout: float | None = None, **options: Unpack[CopyOutOptions]) -> str: ...
        async def copy_from_query(self, sql: Sql, /, *args: Any, output: _Output,
            timeout: float | None = None, **options: Unpack[CopyOutOptions]) -> str: ...
        async def copy_to_table(self, table_name: str, *, source: _Source,
            columns: Iterable[str] | None = None, schema_name: str | None = None,
            where: Sql | None = None, timeout: float | None = None,
            **options: Unpack[CopyInOptions]) -> str: ...
        async def copy_records_to_table(self, table_name: str, *, records: _Records,
            columns: Iterable[str] | None = None, schema_name: str | None = None,
            where: Sql | None = None, timeout: float | None = None) -> str: ...
    # fmt: on


class Ticket(_bridge.TicketHandle):
    """As :class:`trio_pgpool.Ticket`."""

    if TYPE_CHECKING:

        async def result(self, *, timeout: float | None = None) -> list[Result]: ...


class Pool(_bridge.PoolHandle):
    """As :class:`trio_pgpool.Pool`. Any task of any event loop may use it."""

    _transaction_class = Transaction
    _ticket_class = Ticket

    # fmt: off
    if TYPE_CHECKING:
        def with_options(self, **options: Unpack[TransactionOptions]) -> Self: ...
        def transaction(self,
            **options: Unpack[TransactionOptions]) -> AbstractAsyncContextManager[Transaction]: ...
        async def run_transaction(self, fn: Callable[[Transaction, *Args], Awaitable[T]], /,
            *args: *Args, attempts: int = 5, **options: Unpack[TransactionOptions]) -> T: ...
        @overload
        async def fetch(self, sql: Sql, /, *args: Any, record_class: type[Record] | None = None,
            into: None = None, autocommit: bool = False,
            **options: Unpack[TransactionOptions]) -> list[Record]: ...
        @overload
        async def fetch(self, sql: Sql, /, *args: Any, into: Callable[..., T],
            autocommit: bool = False, **options: Unpack[TransactionOptions]) -> list[T]: ...
        async def fetch(self, *args: Any, **options: Any) -> Any: ...
        @overload
        async def fetchrow(self, sql: Sql, /, *args: Any, record_class: type[Record] | None = None,
            into: None = None, autocommit: bool = False,
            **options: Unpack[TransactionOptions]) -> Record | None: ...
        @overload
        async def fetchrow(self, sql: Sql, /, *args: Any, into: Callable[..., T],
            autocommit: bool = False, **options: Unpack[TransactionOptions]) -> T | None: ...
        async def fetchrow(self, *args: Any, **options: Any) -> Any: ...
        async def fetchval(self, sql: Sql, /, *args: Any, column: int = 0, autocommit: bool = False,
            **options: Unpack[TransactionOptions]) -> Any: ...
        async def execute(self, sql: Sql, /, *args: Any, autocommit: bool = False,
            **options: Unpack[TransactionOptions]) -> str: ...
        async def executemany(self, sql: Sql, /, args: _Rows,
            **options: Unpack[TransactionOptions]) -> None: ...
        async def fetchmany(self, sql: Sql, /, args: _Rows, *,
            record_class: type[Record] | None = None,
            **options: Unpack[TransactionOptions]) -> list[Record]: ...
        async def batch(self, statements: Iterable[Statement], /,
            **options: Unpack[TransactionOptions]) -> list[Result]: ...
        async def submit(self, statements: Iterable[Statement], /,
            **options: Unpack[TransactionOptions]) -> Ticket: ...
        async def copy_from_table(self, table_name: str, *, output: _Output,
            columns: Sequence[str] | None = None, schema_name: str | None = None,
            **options: Unpack[CopyOut]) -> str: ...
        async def copy_from_query(self, sql: Sql, /, *args: Any, output: _Output,
            **options: Unpack[CopyOut]) -> str: ...
        async def copy_to_table(self, table_name: str, *, source: _Source,
            columns: Sequence[str] | None = None, schema_name: str | None = None,
            where: str | None = None, **options: Unpack[CopyIn]) -> str: ...
        async def copy_records_to_table(self, table_name: str, *, records: _Records,
            columns: Sequence[str] | None = None, schema_name: str | None = None,
            where: str | None = None, **options: Unpack[TransactionOptions]) -> str: ...
        async def position(self, *, timeout: float | None = None) -> str: ...
        async def wait_ready(self, *, timeout: float | None = None) -> None: ...
    # fmt: on


class Lanes(_bridge.LanesHandle):
    """As :class:`trio_pgpool.Lanes`."""

    # fmt: off
    if TYPE_CHECKING:
        async def send(self, row: Sequence[Any], *, key: Key | None = None,
            timeout: float | None = None) -> None: ...
        async def send_many(self, rows: _Rows, *, key: Key | None = None,
            timeout: float | None = None) -> None: ...
        async def flush(self, *, timeout: float | None = None) -> None: ...
    # fmt: on


class Listener(_bridge.ListenerHandle):
    """What :func:`open_listener` gives. Iterate over it, or call ``receive``."""

    if TYPE_CHECKING:

        async def receive(self, *, timeout: float | None = None) -> Notification | Gap: ...

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Notification | Gap:
        return await self.receive()


def _opener(
    function: Callable[P, AbstractAsyncContextManager[Any]], wrap: Callable[[Any, Any], T]
) -> Callable[P, AbstractAsyncContextManager[T]]:
    return _bridge.opener(_bridge.AsyncioBridge, function, wrap, __name__)


def _lock_itself(lock: HeldLock, _: object) -> HeldLock:
    return lock


open_pool = _opener(_pool.open_pool, Pool)
open_lanes = _opener(_lanes.open_lanes, Lanes)
open_listener = _opener(_listener.open_listener, Listener)
open_lock = _opener(_lock.open_lock, _lock_itself)


def attach(pool: _pool.Pool, /) -> Pool:
    """A pool that Trio code has opened, for a library under trio-asyncio or another thread's loop.

    It needs no closing, and works for as long as that pool is open.
    """
    return _bridge.attached(_bridge.AsyncioBridge, pool, Pool)
