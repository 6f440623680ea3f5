"""Encodes a large argument, or decodes a large array, a part at a time. Other tasks run between."""

import math
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint
from typing import Any

import asyncpg

from .._protocol import PIECE_SIZE, Pieces, messages
from .._steps import Steps
from .binary import NULL
from .converter import Converter
from .plain import is_collection, items_of

LARGE = 256 * 1024  # bytes
BYTES_PER_ELEMENT = 12  # at least, since an element takes longer to encode than its bytes would

_SAMPLED = 8  # of a list's elements
_TEXT_PREFIXES = {"text": b"", "varchar": b"", "bpchar": b"", "json": b"", "jsonb": b"\1"}
_OUTER_LENGTH = slice(12, 16)  # in an array's header, behind its dimensions, flags and type
_read_length = struct.Struct("!i").unpack_from
_value_of = asyncpg.Record.__getitem__  # whatever a `record_class` has made of that


class LargeArguments(Exception):
    """They must be encoded in steps."""


def is_array(type_name: str | None) -> bool:
    return type_name is not None and type_name.endswith("[]")


def can_be_split(type_name: str | None, converter: Converter, kind: type) -> bool:
    if is_array(type_name):
        return hasattr(kind, "__len__")
    if type_name == "bytea":
        return kind in (bytes, bytearray, memoryview)
    # With the pool's `json=`, a str is a value to dump, and not a document's text.
    return type_name in _TEXT_PREFIXES and kind is str and str in converter.ready


def is_large(value: Any) -> bool:
    return _size(value) > LARGE


def _size(value: Any, depth: int = 0) -> int:
    """Roughly, in bytes. The elements of a list are taken to be like a few of them."""
    if isinstance(value, str | bytes | bytearray | memoryview):
        return len(value)
    each = 0
    if type(value) in (list, tuple) and value and depth < 6:  # a list may hold itself
        sample = value[:: len(value) // _SAMPLED + 1]
        each = max(_size(value[0], depth + 1), sum(map(length_hint, sample)) // len(sample))
    return length_hint(value) * max(BYTES_PER_ELEMENT, each)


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


def is_large_row(piece: bytes) -> bool:
    """Whether these DataRows are a single large one."""
    return len(piece) > PIECE_SIZE and _read_length(piece, 1)[0] == len(piece) - 1


def decode_row(
    row: bytes, arrays: Sequence[int], decode: Callable[[list[bytes]], Steps[list[Any]]]
) -> Steps[Any]:
    """Its large arrays are decoded as empty ones, and then grow. `arrays` are their columns."""
    values = messages.read_row(row)
    large = {at: value for at in arrays if (value := values[at]) and len(value) > LARGE}
    if large:
        empty = bytes(_OUTER_LENGTH.start)
        row = _row_of(empty if at in large else value for at, value in enumerate(values))
    (record,) = yield from decode([row])
    for at, array in large.items():
        for part in _shorter_arrays(array):
            yield
            row = _row_of(part if other == at else None for other in range(len(values)))
            (more,) = yield from decode([row])
            _value_of(record, at).extend(_value_of(more, at))
    return record


def _row_of(values: Iterable[bytes | None]) -> bytes:
    fields = [NULL if value is None else messages.int32(len(value)) + value for value in values]
    return messages.message(b"D", b"".join([len(fields).to_bytes(2), *fields]))


def _shorter_arrays(array: bytes) -> Iterator[bytes]:
    """It is cut along its outermost dimension."""
    start = end = _OUTER_LENGTH.start + 8 * int.from_bytes(array[:4])
    before, after = array[: _OUTER_LENGTH.start], array[_OUTER_LENGTH.stop : end]
    _, *inner = (length for (length,) in struct.iter_unpack("!i4x", array[len(before) : end]))
    elements = range(math.prod(inner))
    while start < len(array):
        count, enough = 0, min(len(array), start + LARGE // 4)
        while end < enough:
            for _ in elements:
                end += 4 + max(0, _read_length(array, end)[0])
            count += 1
        yield before + messages.int32(count) + after + array[start:end]
        start = end
