"""Turns what users give to COPY (paths, files, iterables, callbacks) into Trio streams of data."""

from __future__ import annotations

import inspect
import io
import itertools
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager
from operator import countOf
from typing import IO, Any, TypeAlias, TypedDict

import asyncpg
import trio

from .._bulk import Take
from .._errors import PoolError
from .._values import BadRow, Row, refuse_table
from .rows import as_tuples, freeze_row, is_immutable, take_unchanging

Path: TypeAlias = str | os.PathLike[str]
Output: TypeAlias = Path | IO[bytes] | Callable[[bytes], Awaitable[object]]
Source: TypeAlias = Path | IO[bytes] | AsyncIterable[bytes] | bytes | bytearray | memoryview
Records: TypeAlias = Iterable[Sequence[Any]] | AsyncIterable[Sequence[Any]]

_READ_SIZE = 256 * 1024
_FEWEST_BY_COLUMN = 4  # fewer rows are quicker to encode one by one


class CopyOutOptions(TypedDict, total=False):
    format: str | None
    oids: bool | None
    delimiter: str | None
    null: str | None
    header: bool | str | None
    quote: str | None
    escape: str | None
    force_quote: bool | Sequence[str] | None
    encoding: str | None


class CopyInOptions(CopyOutOptions, total=False):
    freeze: bool | None
    force_not_null: bool | Sequence[str] | None
    force_null: bool | Sequence[str] | None


def _as_async(method: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    """A method of a Trio file as it is; one of an ordinary file in a thread."""
    if inspect.iscoroutinefunction(method):
        return method
    return lambda argument: trio.to_thread.run_sync(method, argument, abandon_on_cancel=True)


@asynccontextmanager
async def writing(output: Output) -> AsyncIterator[Callable[[bytes], Awaitable[object]]]:
    if isinstance(output, str | os.PathLike):
        async with await trio.open_file(output, "wb") as file:
            yield file.write
    elif hasattr(output, "write"):
        yield _as_async(output.write)
    elif callable(output):

        async def call(data: bytes) -> None:
            if not inspect.isawaitable(result := output(data)):
                raise TypeError("a function given as output must be async")
            await result

        yield call
    else:
        raise TypeError(
            f"output must be a path, a file or an async function, not {type(output).__name__}"
        )


@asynccontextmanager
async def reading(source: Source) -> AsyncIterator[AsyncIterator[Any]]:
    if isinstance(source, str | os.PathLike):
        async with await trio.open_file(source, "rb") as file:
            yield _Reader(file.read)
    elif isinstance(source, io.TextIOBase):
        raise TypeError('source is a text file; open it with mode "rb"')
    elif hasattr(source, "read"):
        yield _Reader(_as_async(source.read))
    elif isinstance(source, AsyncIterable):
        yield aiter(source)
    else:
        raise TypeError(
            "source must be a path, a binary file, an async iterable of bytes, or bytes, "
            f"not {type(source).__name__}"
        )


class _Reader:
    """Not a generator, so it needs no closing when a COPY stops early."""

    def __init__(self, read: Callable[[int], Awaitable[Any]]) -> None:
        self._read = read

    def __aiter__(self) -> _Reader:
        return self

    async def __anext__(self) -> Any:
        if data := await self._read(_READ_SIZE):
            return data
        raise StopAsyncIteration


def row_taker(records: Records, width: int, encode: Callable[[Iterable[Row]], bytes]) -> Take:
    """Each row is encoded before its source can change a value that it has yielded."""
    encoded = 0

    @contextmanager
    def at_record() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            position = encoded + error.position if isinstance(error, BadRow) else encoded
            place = f"at record {position} of the COPY, counting from 0"
            if isinstance(error, BadRow):
                raise asyncpg.DataError(f"{error.error}, {place}") from error.error.__cause__
            if not isinstance(error, PoolError):
                error.add_note(place)
            raise

    def encode_all(rows: list[Sequence[Any]]) -> bytes:
        nonlocal encoded
        tuples = as_tuples(rows) if len(rows) >= _FEWEST_BY_COLUMN else None
        if tuples is None or countOf(map(len, tuples), width) != len(tuples):
            return encode_each(rows)
        with at_record():
            data = encode(tuples)
        encoded += len(rows)
        return data

    def encode_each(rows: Iterable[Sequence[Any]]) -> bytes:
        failures = []

        def supplied() -> Iterator[Sequence[Any]]:
            nonlocal encoded
            try:
                for row in rows:
                    yield row
                    encoded += 1
            except Exception as error:  # the source's; asyncpg would take a timeout for its own
                failures.append(error)

        with at_record():
            data = encode(freeze_row(row, width) for row in supplied())
        if failures:
            raise failures.pop()
        return data

    if not isinstance(records, AsyncIterable):
        refuse_table(records)
        ready = iter(records)

        async def take_ready(count: int) -> tuple[bytes, int]:
            before = encoded
            rows: list[Sequence[Any]] = []
            if type(records) in (list, tuple):
                return encode_all(list(itertools.islice(ready, count))), encoded - before
            if take_unchanging(ready, rows, count):
                return encode_all(rows), len(rows)
            data = encode_all(rows) + encode_each(itertools.islice(ready, count - len(rows)))
            return data, encoded - before

        return take_ready
    coming = aiter(records)

    async def take(count: int) -> tuple[bytes, int]:
        data, taken = bytearray(), 0
        rows: list[Sequence[Any]] = []
        async for row in coming:
            if isinstance(row, tuple | list | asyncpg.Record) and is_immutable(row):
                rows.append(tuple(row))
            else:
                data += encode_all([*rows, row])
                rows.clear()
            if (taken := taken + 1) == count:
                break
        return bytes(data) + encode_all(rows), taken

    return take
