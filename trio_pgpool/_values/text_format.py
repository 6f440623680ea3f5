"""Takes apart what asyncpg has encoded, to put other values into it.

asyncpg fixes each parameter's format once for a statement, and ours depends on the value.
"""

import struct
from collections.abc import Mapping

TEXT_FORMAT = 0


def take_apart(parameters: bytes) -> tuple[list[int], list[bytes], bytes]:
    """For all that follows a Bind's two names: formats, values with their lengths, and the rest."""
    (given,) = struct.unpack_from("!H", parameters)
    *formats, count = struct.unpack_from(f"!{given + 1}H", parameters, 2)
    formats *= count // given  # a single format stands for all
    at, values = 2 * given + 4, []
    for _ in range(count):
        end = at + 4 + max(0, int.from_bytes(parameters[at : at + 4], signed=True))
        values.append(parameters[at:end])
        at = end
    return formats, values, parameters[at:]


def head_of(formats: list[int]) -> bytes:
    """What comes before the values."""
    return struct.pack(f"!{len(formats) + 2}H", len(formats), *formats, len(formats))


def with_texts(parameters: bytes, texts: Mapping[int, str]) -> bytes:
    """Replaces some values with ones in text format."""
    formats, values, rest = take_apart(parameters)
    for position, text in texts.items():
        data = text.encode()
        formats[position], values[position] = TEXT_FORMAT, len(data).to_bytes(4) + data
    return b"".join([head_of(formats), *values, rest])
