"""Encodes a large argument a part at a time, so that other tasks run meanwhile."""

from collections.abc import Callable
from operator import length_hint
from typing import Any

from .._protocol import PIECE_SIZE, Pieces, messages
from .._steps import Steps
from .plain import is_collection, items_of

LARGE = 256 * 1024  # bytes
BYTES_PER_ELEMENT = 12  # at least, since an element takes longer to encode than its bytes would

_TEXT_PREFIXES = {"text": b"", "varchar": b"", "bpchar": b"", "json": b"", "jsonb": b"\1"}
_OUTER_LENGTH = slice(12, 16)  # in an array's header, behind its dimensions, flags and type


class LargeArguments(Exception):
    """They must be encoded in steps."""


def is_array(type_name: str | None) -> bool:
    return type_name is not None and type_name.endswith("[]")


def can_be_split(type_name: str | None, kind: type) -> bool:
    if is_array(type_name):
        return hasattr(kind, "__len__")
    if type_name == "bytea":
        return kind in (bytes, bytearray, memoryview)
    return type_name in _TEXT_PREFIXES and kind is str


def is_large(value: Any) -> bool:
    return _size(value) > LARGE


def _size(value: Any, depth: int = 0) -> int:
    """Roughly, in bytes. The elements of a list are taken to be like its first."""
    if isinstance(value, str | bytes | bytearray | memoryview):
        return len(value)
    first = 0
    if type(value) in (list, tuple) and value and depth < 6:  # a list may hold itself
        first = _size(value[0], depth + 1)
    return length_hint(value) * max(BYTES_PER_ELEMENT, first)


def split(
    type_name: str | None, value: Any, encode: Callable[[list[Any]], bytes | None]
) -> Steps[Pieces | None]:
    """The value in binary format, or None if it must be encoded whole.

    `encode` gives a shorter array in that format, or None if it needs text format.
    """
    if is_array(type_name):
        return (yield from _split_array(value, encode))
    if type(value) is bytes:
        return Pieces([value])
    parts = [_TEXT_PREFIXES.get(str(type_name), b"")]
    for at in range(0, len(value), PIECE_SIZE):
        part = value[at : at + PIECE_SIZE]
        parts.append(part.encode() if type(part) is str else bytes(part))
        yield
    return Pieces(parts)


def _split_array(value: Any, encode: Callable[[list[Any]], bytes | None]) -> Steps[Pieces | None]:
    if not is_collection(value):
        return None
    items = list(items_of(value))
    count = max(1, len(items) * LARGE // (4 * _size(items)))
    shapes, parts = set(), []
    for at in range(0, len(items), count):
        data = encode(items[at : at + count])
        if data is None or not (dimensions := int.from_bytes(data[:4])):
            return None
        end = _OUTER_LENGTH.start + 8 * dimensions
        shapes.add((data[: _OUTER_LENGTH.start], data[_OUTER_LENGTH.stop : end]))
        parts.append(data[end:])
        yield
    if len(shapes) > 1:
        return None
    before, after = shapes.pop()
    return Pieces([before, messages.int32(len(items)), after, *parts])
