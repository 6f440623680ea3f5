"""Which lane a row belongs to."""

import math
import zlib
from collections.abc import Callable, Iterable
from operator import countOf, itemgetter
from typing import Any, TypeAlias
from uuid import UUID

from .._bulk import KeyColumn
from .._values import Row

Key: TypeAlias = str | bytes | int | UUID | tuple["Key", ...]


def stable_hash(key: Key) -> int:
    """The same in every process, unlike `hash`."""
    if isinstance(key, str):
        return zlib.crc32(key.encode(errors="surrogatepass"))
    if isinstance(key, int):
        return zlib.crc32(b"%d" % key)
    if isinstance(key, bytes):
        return zlib.crc32(key)
    if isinstance(key, UUID):
        return zlib.crc32(key.bytes)
    if isinstance(key, tuple):
        return zlib.crc32(b",".join(b"%d" % stable_hash(part) for part in key))
    raise TypeError(
        f"key must be a str, bytes, int, UUID or a tuple of them, not {type(key).__name__}"
    )


# For each type, what is the same in any two values that the server takes for equal, and the class
# whose values are that already.
_ESSENCE: dict[str, tuple[Callable[[Any], object], type | None]] = {
    **dict.fromkeys(["int2", "int4", "int8"], (int, int)),
    **dict.fromkeys(["varchar", "bpchar"], (lambda value: str.rstrip(value, " "), None)),
    "text": (str.__str__, str),
    "bytea": (bytes, bytes),
    "uuid": (lambda value: UUID(value).bytes if isinstance(value, str) else value.bytes, None),
    "numeric": (lambda value: float(value) if math.isfinite(float(value)) else None, None),
}


class KeySharder:
    """Gives rows of equal keys the same lane, also where Python has two ways to say a value.

    It leaves out a column for which only the server can tell, such as citext, one that rounds, or
    a date or time, which may come as text.
    """

    def __init__(self, key: Iterable[KeyColumn], lanes: int) -> None:
        self._lanes = lanes
        self._columns = [
            (itemgetter(position), *_ESSENCE[name])
            for position, name, has_modifier in key
            if name in _ESSENCE and (name.endswith("char") or not has_modifier)
        ]

    def split(self, rows: list[Row]) -> dict[int, list[Row]]:
        """The rows of each lane that gets any, by its number."""
        if self._lanes == 1 or not self._columns:
            return {0: rows}
        columns = []
        for get, essence, usual in self._columns:
            values = list(map(get, rows))
            if countOf(map(type, values), usual) != len(values):
                values = [_unless_bad(essence, value) for value in values]
            columns.append(values)
        count = self._lanes
        shares: list[list[Row]] = [[] for _ in range(count)]
        for hashed, row in zip(map(hash, zip(*columns, strict=True)), rows, strict=True):
            shares[hashed % count].append(row)
        return {number: share for number, share in enumerate(shares) if share}


def _unless_bad(essence: Callable[[Any], object], value: object) -> object:
    try:
        return essence(value)
    except Exception:  # NULL, or a value that its lane's encoder will refuse
        return None
