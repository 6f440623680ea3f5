"""Finds the end of a run of like messages, such as the rows of a result.

A loop in Python spends a third as long on a short row as it then takes to decode it. A regular
expression cannot skip as many bytes as a length says, but it can list the likely lengths, each
with the bytes to skip. Any other row is left to the loop.
"""

import functools
import re
import struct

from .messages import BIND_COMPLETE

_header = struct.Struct("!Bi").unpack_from
_ROW = ord("D")
_HEADER_SIZE = 5
_SPREAD = 32  # a pattern lists the lengths that are this near to the first row's
_FEWEST_BYTES = 1024  # that are worth a pattern


def end_of_run(data: bytes, position: int, kind: int) -> int:
    """Where the whole messages of this kind that start here end."""
    size = len(data)
    has_like_lengths = size - position > _FEWEST_BYTES
    try:
        while True:
            found, length = _header(data, position)
            if found != kind or not 0 < length < size - position:
                return position
            position += 1 + length
            if has_like_lengths and length < 256:
                start, position = position, _end(_run(kind, length // 8), data, position)
                has_like_lengths = position - start > 4 * length
    except struct.error:
        return position


def skip_executions(data: bytes, position: int, most: int) -> tuple[int, int]:
    """Passes over whole replies to a Bind and its Execute. Gives where they end, and how many."""
    start = position + len(BIND_COMPLETE)
    first = data[start : start + _HEADER_SIZE]
    eighths = first[-1] // 8 if first.startswith(b"D") else 0
    left = most
    for count in (32, 1):
        match = _executions(eighths, count).match
        while left >= count and (found := match(data, position)):
            position, left = found.end(), left - count
    return position, most - left


def _end(pattern: re.Pattern[bytes], data: bytes, position: int) -> int:
    found = pattern.match(data, position)
    return found.end() if found else position


def _message(kind: int, eighths: int) -> bytes:
    """Matches a message with a length of about eight times `eighths`. The nearest come first."""
    middle = 8 * eighths + 4
    lengths = range(max(4, middle - _SPREAD), min(256, middle + _SPREAD))
    bodies = (rb"\x%02x.{%d}" % (n, n - 4) for n in sorted(lengths, key=lambda n: abs(n - middle)))
    return rb"%c\0\0\0(?:%b)" % (kind, b"|".join(bodies))


@functools.cache
def _run(kind: int, eighths: int) -> re.Pattern[bytes]:
    return re.compile(rb"(?>%b)*+" % _message(kind, eighths), re.DOTALL)


@functools.cache
def _executions(eighths: int, count: int) -> re.Pattern[bytes]:
    rows, tag = _message(_ROW, eighths), rb"C\0\0\0.[^\0]*+\0"
    return re.compile(rb"(?>%b(?>%b)*+%b){%d}+" % (BIND_COMPLETE, rows, tag, count), re.DOTALL)
