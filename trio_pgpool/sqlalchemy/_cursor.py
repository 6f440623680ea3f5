"""DB-API cursors: one that holds a whole result, and one that reads it page by page."""

from __future__ import annotations

from collections import deque
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import trio

import trio_pgpool
from trio_pgpool import Column, Result, Statement, Transaction

from ._waiter import Waiter

T = TypeVar("T")
Row: TypeAlias = Sequence[Any]


class Runner(Protocol):
    """What a cursor needs of its connection."""

    waiter: Waiter

    def wait(self, call: Coroutine[Any, Any, T]) -> T: ...
    async def run_script(self, sql: str, args: Row) -> Result: ...
    async def run(self, statements: Iterable[Statement]) -> list[Result]: ...
    async def transaction(self) -> Transaction: ...


class Cursor:
    description: list[tuple[Any, ...]] | None = None
    rowcount = -1
    arraysize = 1
    server_side = False

    def __init__(self, connection: Runner) -> None:
        self.connection = connection
        self._rows: deque[Any] = deque()

    def __enter__(self) -> Cursor:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Row]:
        return iter(self.fetchone, None)

    def execute(self, sql: str, args: Row | None = None) -> None:
        result = self.connection.wait(self.connection.run_script(sql, args or ()))
        self._describe(result.columns)
        self._rows = deque(result.rows)
        self.rowcount = _count(result.status)

    def executemany(self, sql: str, argument_lists: Iterable[Row]) -> None:
        # A batch, because it tells each execution's count, by which the ORM finds stale rows.
        statements = (Statement(sql, args) for args in argument_lists)
        results = self.connection.wait(self.connection.run(statements))
        counts = [_count(result.status) for result in results]
        self.description = None
        self.rowcount = -1 if -1 in counts else sum(counts)

    def fetchone(self) -> Row | None:
        rows = self.fetchmany(1)
        return rows[0] if rows else None

    def fetchmany(self, size: int | None = None) -> list[Row]:
        count = min(self.arraysize if size is None else size, len(self._rows))
        return [self._rows.popleft() for _ in range(count)]

    def fetchall(self) -> list[Row]:
        rows = list(self._rows)
        self._rows.clear()
        return rows

    def close(self) -> None:
        self._rows.clear()

    async def _async_soft_close(self) -> None:
        """SQLAlchemy calls this before it hands out a buffered result. Nothing is open."""

    def _describe(self, columns: Sequence[Column]) -> None:
        self.description = [
            (column.name, column.type_oid, None, None, None, None, None) for column in columns
        ] or None


class StreamingCursor(Cursor):
    server_side = True
    _source: trio_pgpool.Cursor | None = None

    def __init__(self, connection: Runner, prefetch: int) -> None:
        super().__init__(connection)
        self._prefetch = prefetch

    def execute(self, sql: str, args: Row | None = None) -> None:
        self.connection.wait(self._open(sql, args or ()))

    def fetchmany(self, size: int | None = None) -> list[Row]:
        self.connection.wait(self._read(self.arraysize if size is None else size))
        return super().fetchmany(size)

    def fetchall(self) -> list[Row]:
        self.connection.wait(self._read(float("inf")))
        return super().fetchall()

    def close(self) -> None:
        super().close()
        source, self._source = self._source, None
        waiter = self.connection.waiter
        # Otherwise the transaction's end closes it.
        if source is not None and waiter.can_wait and waiter.is_usable:
            self.connection.wait(_close(source))

    async def _open(self, sql: str, args: Row) -> None:
        tx = await self.connection.transaction()
        self._source = tx.cursor(sql, *args, prefetch=self._prefetch)
        await self._read(1)
        self._describe(self._source.columns)

    async def _read(self, count: float) -> None:
        if self._source is None:  # SQLAlchemy has closed it after an error or a cancellation
            raise trio.BrokenResourceError("this stream was interrupted, and would skip rows")
        if len(self._rows) >= count:
            return
        async for row in self._source:
            self._rows.append(row)
            if len(self._rows) >= count:
                break


async def _close(source: trio_pgpool.Cursor) -> None:
    # It waits for no reply, and must not raise in the middle of SQLAlchemy's own clean-up.
    with trio.CancelScope(shield=True):
        await source.aclose()


def _count(status: str) -> int:
    tail = status.rpartition(" ")[2]
    return int(tail) if tail.isdigit() else -1
