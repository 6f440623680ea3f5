"""Values as their built-in class holds them. A subclass may override any field or method.

pendulum's `Duration`, for one, has a `seconds` that is negative where a timedelta's never is.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from datetime import date, datetime, time, timedelta
from typing import Any

import asyncpg

from .converter import expected

_COLLECTIONS: tuple[Any, ...] = (list, tuple, set, frozenset, deque, asyncpg.Record)


def fields_of(base: type, value: object, *names: str) -> list[Any]:
    return [getattr(base, name).__get__(value) for name in names]


def to_str(value: object) -> str:
    if not isinstance(value, str):
        raise expected("str", value)
    return str.__str__(value)


def is_numpy_bool(value: object) -> bool:
    return type(value).__module__ == "numpy" and type(value).__name__ in ("bool", "bool_")


# Dates and times.


def _refuse_nanoseconds(value: object) -> None:
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
        raise ValueError("PostgreSQL keeps no nanoseconds. Round it to microseconds")


def to_datetime(value: Any) -> datetime:
    if not isinstance(value, date) or type(value).__name__ == "NaTType":
        raise expected("a datetime.date or datetime.datetime instance, or a str", value)
    if not isinstance(value, datetime):
        return datetime.combine(value, time())
    _refuse_nanoseconds(value)
    if hasattr(value, "to_pydatetime"):  # pandas may leave a stand-in for the year in the base
        value = value.to_pydatetime()
    return datetime.combine(value, datetime.timetz(value))


def to_time(value: object) -> time:
    if type(value) is time:
        return value
    if not isinstance(value, time):
        raise expected("a datetime.time instance or a str", value)
    _refuse_nanoseconds(value)
    return datetime.combine(date.min, value).timetz()


def to_timedelta(value: Any) -> timedelta:
    if type(value) is timedelta:
        return value
    if not isinstance(value, timedelta):
        raise expected("a datetime.timedelta instance or a str", value)
    _refuse_nanoseconds(value)
    # The time between two given moments is exact, even if it can also be told in months.
    is_exact = hasattr(value, "start") and hasattr(value, "end")
    if not is_exact and any(getattr(value, unit, 0) for unit in ("years", "months")):
        raise ValueError("a timedelta holds no months or years. Give text, such as '1 month'")
    if hasattr(value, "to_pytimedelta"):  # pandas may leave zero in the base
        value = value.to_pytimedelta()
    held = timedelta(*fields_of(timedelta, value, "days", "seconds", "microseconds"))
    if held.days < 0 < value.total_seconds():  # as pendulum's distance between two times does
        raise ValueError("it prints as positive, but holds a negative timedelta. Give a plain one")
    return held


# Containers.


def is_collection(value: object) -> bool:
    return type(value) is list or (
        isinstance(value, Iterable)
        and isinstance(value, Sized)
        and not isinstance(value, str | bytes | bytearray | memoryview | Mapping)
    )


def items_of(value: Any) -> Sequence[Any]:
    """What a collection holds. Raises if iterating over it would give something else."""
    kind = type(value)
    if kind is list or kind is tuple:
        return value  # type: ignore[no-any-return]
    for base in _COLLECTIONS:
        if issubclass(kind, base):
            items = list(base.__iter__(value))
            if not items and any(True for _ in value):
                raise TypeError(f"a {kind.__name__} keeps its items elsewhere. Give list() of it")
            return items
    if isinstance(value, asyncpg.Path):
        return fields_of(asyncpg.Path, value, "points")[0]  # type: ignore[no-any-return]
    refuse_table(value)
    if hasattr(kind, "keys") and not (hasattr(kind, "__array__") or isinstance(value, Sequence)):
        raise TypeError(
            f"iterating over a {kind.__name__} gives its keys, not its values. Give those in a list"
        )
    return list(value)


def refuse_table(value: object) -> None:
    """For what is about to be iterated over, as rows or as an array's elements."""
    kind = type(value)
    if hasattr(kind, "columns") and hasattr(kind, "shape"):
        raise TypeError(
            f"iterating over a {kind.__name__} gives its columns, not its values. Give those in a "
            "list, or its rows, as from itertuples(index=False)"
        )


def in_order(value: Any, count: int | None = None) -> tuple[Any, ...]:
    """The items of a value whose parts are told by their position."""
    if isinstance(value, str | bytes | bytearray | memoryview | Mapping | Set) or not hasattr(
        value, "__len__"
    ):
        raise expected("a sequence", value)
    items = tuple(items_of(value))
    if count is not None and len(items) != count:
        raise ValueError(f"expected {count} items, got {len(items)}")
    return items


def to_mapping(value: Any) -> Any:
    if not issubclass(type(value), dict):
        return value
    if not dict.__len__(value) and any(True for _ in value):
        raise TypeError(f"a {type(value).__name__} keeps its items elsewhere. Give a plain dict")
    return dict(dict.items(value))
