"""The same pool for threads. Trio runs in a thread of its own, and each call crosses to it.

The calls are those of the Trio classes of the same names, and they block. Each that Trio would
await also takes ``timeout``, in seconds, and raises :exc:`TimeoutError` when that runs out.
"""

# The methods come from `_bridge/handles.py`, so most of this file only declares their types.
# mypy: disable-error-code="override"

from __future__ import annotations

import functools
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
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

from . import _bridge, _config, _lanes, _listener, _lock, _pool
from ._bridge import CopyIn, CopyOut, TransactionOptions
from ._config import Settings
from ._lanes import Key
from ._listener import Gap, Notification
from ._sql import Sql
from ._transaction import CopyInOptions, CopyOutOptions, Result, Statement

__all__ = [
    "Cursor",
    "HeldLock",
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
_Output: TypeAlias = _File | Callable[[bytes], object]
_Source: TypeAlias = _File | bytes | bytearray | memoryview | Iterable[bytes]
_Rows: TypeAlias = Iterable[Sequence[Any]]


class Cursor(_bridge.CursorHandle, Generic[T]):
    """As :class:`trio_pgpool.Cursor`."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._needs_rows():
            self._bridge.run(self._read, self._deadline)
        if not self._rows:
            raise StopIteration
        row: T = self._rows.popleft()
        return row

    def close(self) -> None:
        """As :meth:`trio_pgpool.Cursor.aclose`."""
        self._bridge.run(self._close)


class Transaction(_bridge.TransactionHandle):
    """As :class:`trio_pgpool.Transaction`."""

    _cursor_class = Cursor

    # fmt: off
    if TYPE_CHECKING:
        @overload
        def fetch(self, sql: Sql, /, *args: Any, record_class: type[Record] | None = None,
            into: None = None, timeout: float | None = None) -> list[Record]: ...
        @overload
        def fetch(self, sql: Sql, /, *args: Any, into: Callable[..., T],
            timeout: float | None = None) -> list[T]: ...
        def fetch(self, *args: Any, **options: Any) -> Any: ...
        @overload
        def fetchrow(self, sql: Sql, /, *args: Any, record_class: type[Record] | None = None,
            into: None = None, timeout: float | None = None) -> Record | None: ...
        @overload
        def fetchrow(self, sql: Sql, /, *args: Any, into: Callable[..., T],
            timeout: float | None = None) -> T | None: ...
        def fetchrow(self, *args: Any, **options: Any) -> Any: ...
        def fetchval(self, sql: Sql, /, *args: Any, column: int = 0,
            timeout: float | None = None) -> Any: ...
        def execute(self, sql: Sql, /, *args: Any, timeout: float | None = None) -> str: ...
        def executemany(self, sql: Sql, /, args: _Rows, *,
            timeout: float | None = None) -> None: ...
        def fetchmany(self, sql: Sql, /, args: _Rows, *,
            record_class: type[Record] | None = None,
            timeout: float | None = None) -> list[Record]: ...
        def batch(self, statements: Iterable[Statement], /, *,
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
            role: str | None = None) -> AbstractContextManager[None]: ...
        def copy_from_table(self, table_name: str, *, output: _Output,
            columns: Iterable[str] | None = None, schema_name: str | None = None,
            timeout: float | None = None, **options: Unpack[CopyOutOptions]) -> str: ...
        def copy_from_query(self, sql: Sql, /, *args: Any, output: _Output,
            timeout: float | None = None, **options: Unpack[CopyOutOptions]) -> str: ...
        def copy_to_table(self, table_name: str, *, source: _Source,
            columns: Iterable[str] | None = None, schema_name: str | None = None,
            where: Sql | None = None, timeout: float | None = None,
            **options: Unpack[CopyInOptions]) -> str: ...
        def copy_records_to_table(self, table_name: str, *, records: _Rows,
            columns: Iterable[str] | None = None, schema_name: str | None = None,
            where: Sql | None = None, timeout: float | None = None) -> str: ...
    # fmt: on


class Ticket(_bridge.TicketHandle):
    """As :class:`trio_pgpool.Ticket`."""

    if TYPE_CHECKING:

        def result(self, *, timeout: float | None = None) -> list[Result]: ...


class Pool(_bridge.PoolHandle):
    """As :class:`trio_pgpool.Pool`. Any number of threads may share it."""

    _transaction_class = Transaction
    _ticket_class = Ticket

    # fmt: off
    if TYPE_CHECKING:
        def with_options(self, **options: Unpack[TransactionOptions]) -> Self: ...
        def transaction(self,
            **options: Unpack[TransactionOptions]) -> AbstractContextManager[Transaction]: ...
        def run_transaction(self, fn: Callable[[Transaction, *Args], T], /,
            *args: *Args, attempts: int = 5, **options: Unpack[TransactionOptions]) -> T: ...
        @overload
        def fetch(self, sql: Sql, /, *args: Any, record_class: type[Record] | None = None,
            into: None = None, autocommit: bool = False,
            **options: Unpack[TransactionOptions]) -> list[Record]: ...
        @overload
        def fetch(self, sql: Sql, /, *args: Any, into: Callable[..., T],
            autocommit: bool = False, **options: Unpack[TransactionOptions]) -> list[T]: ...
        def fetch(self, *args: Any, **options: Any) -> Any: ...
        @overload
        def fetchrow(self, sql: Sql, /, *args: Any, record_class: type[Record] | None = None,
            into: None = None, autocommit: bool = False,
            **options: Unpack[TransactionOptions]) -> Record | None: ...
        @overload
        def fetchrow(self, sql: Sql, /, *args: Any, into: Callable[..., T],
            autocommit: bool = False, **options: Unpack[TransactionOptions]) -> T | None: ...
        def fetchrow(self, *args: Any, **options: Any) -> Any: ...
        def fetchval(self, sql: Sql, /, *args: Any, column: int = 0, autocommit: bool = False,
            **options: Unpack[TransactionOptions]) -> Any: ...
        def execute(self, sql: Sql, /, *args: Any, autocommit: bool = False,
            **options: Unpack[TransactionOptions]) -> str: ...
        def executemany(self, sql: Sql, /, args: _Rows,
            **options: Unpack[TransactionOptions]) -> None: ...
        def fetchmany(self, sql: Sql, /, args: _Rows, *,
            record_class: type[Record] | None = None,
            **options: Unpack[TransactionOptions]) -> list[Record]: ...
        def batch(self, statements: Iterable[Statement], /,
            **options: Unpack[TransactionOptions]) -> list[Result]: ...
        def submit(self, statements: Iterable[Statement], /,
            **options: Unpack[TransactionOptions]) -> Ticket: ...
        def copy_from_table(self, table_name: str, *, output: _Output,
            columns: Sequence[str] | None = None, schema_name: str | None = None,
            **options: Unpack[CopyOut]) -> str: ...
        def copy_from_query(self, sql: Sql, /, *args: Any, output: _Output,
            **options: Unpack[CopyOut]) -> str: ...
        def copy_to_table(self, table_name: str, *, source: _Source,
            columns: Sequence[str] | None = None, schema_name: str | None = None,
            where: str | None = None, **options: Unpack[CopyIn]) -> str: ...
        def copy_records_to_table(self, table_name: str, *, records: _Rows,
            columns: Sequence[str] | None = None, schema_name: str | None = None,
            where: str | None = None, **options: Unpack[TransactionOptions]) -> str: ...
        def position(self, *, timeout: float | None = None) -> str: ...
        def wait_ready(self, *, timeout: float | None = None) -> None: ...
    # fmt: on


class Lanes(_bridge.LanesHandle):
    """As :class:`trio_pgpool.Lanes`."""

    # fmt: off
    if TYPE_CHECKING:
        def send(self, row: Sequence[Any], *, key: Key | None = None,
            timeout: float | None = None) -> None: ...
        def send_many(self, rows: _Rows, *, key: Key | None = None,
            timeout: float | None = None) -> None: ...
        def flush(self, *, timeout: float | None = None) -> None: ...
    # fmt: on


class Listener(_bridge.ListenerHandle):
    """What :func:`open_listener` gives. Iterate over it, or call ``receive``."""

    if TYPE_CHECKING:

        def receive(self, *, timeout: float | None = None) -> Notification | Gap: ...

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Notification | Gap:
        return self.receive()


def _opener(
    function: Callable[P, AbstractAsyncContextManager[Any]], wrap: Callable[[Any, Any], T]
) -> Callable[P, AbstractContextManager[T]]:
    return _bridge.opener(_bridge.ThreadBridge, function, wrap, __name__)


class HeldLock(_config.HeldLock):
    """What :func:`open_lock` gives. As :class:`trio_pgpool.HeldLock`, with one addition."""

    lost: threading.Event
    """Set as soon as the lock is no longer held. A thread cannot be cancelled, so it must look."""

    def __init__(self, lock: _config.HeldLock) -> None:
        super().__init__(lock._fence, lock._token)
        self.lost = threading.Event()


def _with_event(
    function: Callable[P, AbstractAsyncContextManager[_config.HeldLock]],
) -> Callable[P, AbstractAsyncContextManager[HeldLock]]:
    @functools.wraps(function)
    @asynccontextmanager
    async def open_lock(*args: P.args, **options: P.kwargs) -> AsyncIterator[HeldLock]:
        async with function(*args, **options) as held:
            lock = HeldLock(held)
            try:
                yield lock
            finally:
                lock.lost.set()

    return open_lock


def _lock_itself(lock: HeldLock, _: object) -> HeldLock:
    return lock


open_pool = _opener(_pool.open_pool, Pool)
open_lanes = _opener(_lanes.open_lanes, Lanes)
open_listener = _opener(_listener.open_listener, Listener)
open_lock = _opener(_with_event(_lock.open_lock), _lock_itself)


def attach(pool: _pool.Pool, /) -> Pool:
    """A pool that Trio code has opened, for that program's other threads.

    It needs no closing, and works for as long as that pool is open.
    """
    return _bridge.attached(_bridge.ThreadBridge, pool, Pool)
