"""Rows on their way into a binary COPY."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

Row: TypeAlias = tuple[Any, ...]


def freeze_row(row: Sequence[Any], width: int) -> Row:
    """The row as a tuple of `width` values, which the caller's later changes do not reach."""
    if type(row) is not tuple:
        if type(row) is not list and (
            isinstance(row, str | bytes | bytearray | Mapping | Set) or not hasattr(row, "__len__")
        ):
            raise TypeError(f"a row must be a sequence of values, not {type(row).__name__}")
        row = tuple(row)
    if len(row) != width:
        raise ValueError(f"a row has {len(row)} values for {width} columns")
    return row


def freeze_rows(rows: Iterable[Sequence[Any]], width: int) -> list[Row]:
    return [
        row if type(row) is tuple and len(row) == width else freeze_row(row, width) for row in rows
    ]
