"""Puts parameters in text format into what asyncpg has encoded.

asyncpg fixes each parameter's format once for a statement, and ours depends on the value.
"""

import struct
from collections.abc import Mapping


def with_texts(parameters: bytes, texts: Mapping[int, str]) -> bytes:
    """Replaces some values of a Bind, of which `parameters` is all that follows the two names."""
    (given,) = struct.unpack_from("!H", parameters)
    *formats, count = struct.unpack_from(f"!{given + 1}H", parameters, 2)
    formats *= count // given  # a single format stands for all
    at, values = 2 * given + 4, []
    for position in range(count):
        end = at + 4 + max(0, int.from_bytes(parameters[at : at + 4], signed=True))
        if position in texts:
            data, formats[position] = texts[position].encode(), 0
            values += [len(data).to_bytes(4), data]
        else:
            values.append(parameters[at:end])
        at = end
    head = struct.pack(f"!{count + 2}H", count, *formats, count)
    return b"".join([head, *values, parameters[at:]])
