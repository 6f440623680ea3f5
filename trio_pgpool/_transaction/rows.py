"""Rows on their way into a COPY, and copies of values that are sent later."""

import copy
import datetime
import itertools
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set
from decimal import Decimal
from operator import countOf
from types import MappingProxyType, NoneType
from typing import Any
from uuid import UUID

import asyncpg

from .._values import Row, items_of

_IMMUTABLE = frozenset(
    {NoneType, bool, int, float, Decimal, str, bytes, UUID}
    | {datetime.date, datetime.time, datetime.datetime, datetime.timedelta}
)
_PLAIN_ROWS = frozenset({tuple, list, asyncpg.Record})
_IMMUTABLE_BASES = tuple(_IMMUTABLE)


def freeze_row(row: Sequence[Any], width: int) -> Row:
    """The row as a tuple of `width` values, which the caller's later changes do not reach."""
    if type(row) is not tuple:
        if type(row) is not list and (
            isinstance(row, str | bytes | bytearray | Mapping | Set) or not hasattr(row, "__len__")
        ):
            raise TypeError(f"a row must be a sequence of values, not {type(row).__name__}")
        row = tuple(items_of(row))
    if len(row) != width:
        raise ValueError(f"a row has {len(row)} values for {width} columns")
    return row


def freeze_rows(rows: Iterable[Sequence[Any]], width: int) -> list[Row]:
    return [
        row if type(row) is tuple and len(row) == width else freeze_row(row, width) for row in rows
    ]


def as_tuples(rows: Sequence[Any]) -> list[Row] | None:
    """If all are of the usual classes for a row."""
    if countOf(map(type, rows), tuple) == len(rows):
        return list(rows)
    return list(map(tuple, rows)) if _PLAIN_ROWS.issuperset(map(type, rows)) else None


def take_unchanging(source: Iterator[Any], taken: list[Any], count: int) -> bool:
    """Append up to `count` rows. False if it stopped at one that the source may yet change.

    That row is the last, and must be encoded before another is taken.
    """
    for row in itertools.islice(source, count):
        if type(row) not in _PLAIN_ROWS or not _IMMUTABLE.issuperset(map(type, row)):
            taken.append(row)
            return False
        taken.append(tuple(row))
    return True


def is_immutable(row: Iterable[object]) -> bool:
    return _IMMUTABLE.issuperset(map(type, row))


def detached(row: Row, positions: Iterable[int]) -> Row:
    """The row with the values at these positions copied, all the way down."""
    values = list(row)
    for position in positions:
        values[position] = _copied(values[position])
    return tuple(values)


def _copied(value: Any) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is list or isinstance(value, MappingView):
        return list(map(_copied, value))
    if kind is tuple or isinstance(value, asyncpg.Record):
        return tuple(map(_copied, value))
    if kind in (dict, MappingProxyType):
        return {key: _copied(item) for key, item in value.items()}
    if kind is memoryview:
        return bytes(value)
    if any(base.__module__.startswith("asyncpg.") for base in kind.__mro__):
        return value  # it is immutable, and some break `deepcopy`
    # A subclass is copied by methods of its own, which need not keep what its base class holds.
    if isinstance(value, _IMMUTABLE_BASES):
        return value
    for base in list, tuple:
        if isinstance(value, base) and kind.__iter__ is not base.__iter__:
            return base(map(_copied, items_of(value)))
    try:
        return copy.deepcopy(value)
    except TypeError as error:
        raise TypeError(f"cannot copy a {kind.__name__}, as is needed to send it later") from error
