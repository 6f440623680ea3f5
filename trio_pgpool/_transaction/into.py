"""`into=`: rows as objects of the user's."""

import sys
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, TypeVar

import asyncpg
import trio

from .._steps import ITEMS_PER_STEP

T = TypeVar("T")

_FEWEST_AS_DICTS = 4


def check_into(into: object) -> None:
    if not callable(into):
        raise TypeError(f"into must be a class or a function, not {type(into).__name__}")


async def convert(rows: list[Any], into: Callable[..., T]) -> list[T]:
    """In place, so that each record is freed as we go."""
    for start in range(0, len(rows), ITEMS_PER_STEP):
        if start:
            await trio.lowlevel.checkpoint()
        end = start + ITEMS_PER_STEP
        rows[start:end] = [into(**row) for row in _as_mappings(rows[start:end])]
    return rows


def _as_mappings(rows: list[Any]) -> Iterable[Any]:
    """A dict is far quicker to pass as keywords than a record, above all with interned keys."""
    if len(rows) < _FEWEST_AS_DICTS or type(rows[0]) is not asyncpg.Record:
        return rows
    names = list(map(sys.intern, rows[0].keys()))
    if len(set(names)) < len(rows[0]):
        return rows
    return map(dict, map(zip, repeat(names), rows))
