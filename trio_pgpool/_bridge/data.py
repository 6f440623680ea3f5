"""Arguments that are the caller's code: iterators, and COPY's sources and outputs.

They may block, await asyncio, or use the pool, so they must not run in Trio's thread.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any

from .._steps import ITEMS_PER_STEP
from .._transaction import detached
from .._values import refuse_table
from .call import Call, Function

# The position and the name of the argument that these methods take as a whole.
_ITERABLES = {
    "executemany": (1, "args"),
    "fetchmany": (1, "args"),
    "send_many": (0, "rows"),
    "batch": (0, "statements"),
    "submit": (0, "statements"),
}
_READ_SIZE = 256 * 1024


def with_caller_data(
    name: str, method: Callable[..., Awaitable[Any]], args: tuple[Any, ...], options: dict[str, Any]
) -> Function:
    copy_settings(options)
    if name.startswith("copy_"):
        return lambda call: method(*args, **_for_copy(call, options))
    if name in _ITERABLES:
        position, keyword = _ITERABLES[name]
        if keyword in options:
            options[keyword] = _read_now(options[keyword])
        elif position < len(args):
            args = (*args[:position], _read_now(args[position]), *args[position + 1 :])
    return lambda _: method(*args, **options)


def copy_settings(options: dict[str, Any]) -> None:
    """Trio reads them later, by when another task may have put its own tenant in the same dict."""
    if isinstance(settings := options.get("settings"), Mapping):
        options["settings"] = {name: _kept(value) for name, value in settings.items()}


def _read_now(items: Any) -> Any:
    """What is not iterable is passed on, for the pool to refuse."""
    if isinstance(items, list | tuple | str | bytes) or not isinstance(items, Iterable):
        return items
    refuse_table(items)
    return list(map(_kept, items))


def _kept(item: Any) -> Any:
    """A copy, since an iterator may change what it has yielded, and yield it again."""
    return detached((item,), (0,))[0]


def _for_copy(call: Call, options: dict[str, Any]) -> dict[str, Any]:
    """Paths and bytes stay as they are, and so do ordinary files, which would block asyncio."""

    def is_callers(method: object) -> bool:
        return inspect.iscoroutinefunction(method) if call.is_async else callable(method)

    options = options.copy()
    if (output := options.get("output")) is not None:
        write = getattr(output, "write", output)
        if is_callers(write) or callable(output):
            give = write if call.is_async else functools.partial(_write_blocking, write)
            options["output"] = lambda data: call.ask(lambda: give(data))
    source = options.get("source")
    if source is not None and hasattr(source, "read"):
        if is_callers(source.read) and not hasattr(source, "encoding"):  # text is refused
            options["source"] = _Items(call, lambda: source.read(_READ_SIZE), is_one=True)
    elif not isinstance(source, str | bytes | bytearray | memoryview) and _iterates(source):
        options["source"] = _Items(call, _taker(call, source, 1))
    if not isinstance(records := options.get("records"), list | tuple) and _iterates(records):
        options["records"] = _Items(call, _taker(call, records, ITEMS_PER_STEP))
    return options


def _write_blocking(write: Callable[[bytes], object], data: bytes) -> None:
    if inspect.iscoroutine(result := write(data)):
        result.close()
        raise TypeError("trio_pgpool.sync cannot write to an async output")


def _iterates(value: object) -> bool:
    return isinstance(value, Iterable | AsyncIterable)


def _taker(call: Call, items: Any, count: int) -> Callable[[], Any]:
    """A function for the caller to run, which gives the next `count` items."""
    if isinstance(items, Iterable):
        refuse_table(items)

        def each() -> Iterator[Any]:
            yield from items

        remaining = each()
        return lambda: list(map(_kept, itertools.islice(remaining, count)))
    if not call.is_async:
        raise TypeError("trio_pgpool.sync cannot read an async iterable")
    coming = None

    async def take() -> list[Any]:
        nonlocal coming
        coming = aiter(items) if coming is None else coming
        taken: list[Any] = []
        while len(taken) < count and (item := await anext(coming, take)) is not take:
            taken.append(_kept(item))
        return taken

    return take


class _Items:
    """For Trio to iterate over. `take` gives a list of items, or just one; an empty one ends it."""

    def __init__(self, call: Call, take: Callable[[], Any], *, is_one: bool = False) -> None:
        self._call = call
        self._take = take
        self._is_one = is_one
        self._items: deque[Any] = deque()

    def __aiter__(self) -> _Items:
        return self

    async def __anext__(self) -> Any:
        if not self._items:
            if not (taken := await self._call.ask(self._take)):
                raise StopAsyncIteration
            self._items.extend([taken] if self._is_one else taken)
        return self._items.popleft()
