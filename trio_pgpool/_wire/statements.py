"""One session's prepared statements, and how to tell that one has gone stale. No I/O."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

import asyncpg

from .._sql import Verdict
from . import messages
from .engine import Prepared

_CAPACITY = 256

# The server parses a statement again after a migration, but keeps its parameter types. If a
# column's type has changed, that shows as a type error in a statement that used to work.
_TYPE_ERRORS = (
    asyncpg.AmbiguousFunctionError,
    asyncpg.CannotCoerceError,
    asyncpg.DatatypeMismatchError,
    asyncpg.UndefinedFunctionError,
)


class Cached(NamedTuple):
    statement: Prepared
    verdict: Verdict


class Statements:
    """Least recently used goes first."""

    def __init__(self) -> None:
        self._cached: OrderedDict[Hashable, Cached] = OrderedDict()
        self._unwanted: list[str] = []
        self._named = 0

    def get(self, key: Hashable) -> Cached | None:
        cached = self._cached.get(key)
        if cached is not None:
            self._cached.move_to_end(key)
        return cached

    def new_name(self) -> str:
        self._named += 1
        return f"trio_pgpool_statement_{self._named}"

    def put(self, key: Hashable, cached: Cached) -> None:
        if key in self._cached:
            self.discard(self._cached[key].statement.name)
        self._cached[key] = cached
        if len(self._cached) > _CAPACITY:
            self.discard(self._cached.popitem(last=False)[1].statement.name)

    def discard(self, name: str) -> None:
        self._unwanted.append(name)

    def clear(self) -> None:
        self._unwanted += (cached.statement.name for cached in self._cached.values())
        self._cached.clear()

    def take_closes(self) -> bytes:
        """Messages that free unwanted statements. They cannot fail, whatever the state."""
        closes = b"".join(map(messages.close_statement, self._unwanted))
        self._unwanted.clear()
        return closes


def raise_if_stale(error: BaseException) -> None:
    """For an error from a statement that was prepared earlier: name it stale, if it may be."""
    inside_a_function = getattr(error, "context", None) is not None
    if (isinstance(error, _TYPE_ERRORS) and not inside_a_function) or (
        isinstance(error, asyncpg.InternalServerError) and "cache lookup failed" in error.args[0]
    ):
        raise asyncpg.InvalidCachedStatementError(
            f"a cached statement no longer fits the schema: {error.args[0]}"
        ) from error
