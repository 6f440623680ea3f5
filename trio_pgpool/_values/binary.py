"""The binary format of the commonest types, for a few values at a time.

One call into asyncpg costs as much as about ten values do here. So these encode a statement's
arguments and decode a single short row, and asyncpg does the rest.
"""

from collections.abc import Callable
from functools import partial
from struct import Struct
from typing import Any, TypeAlias
from uuid import UUID

from .._asyncpg import BUILT_IN_OIDS, DecodedUUID

# Takes what its type's converter gave, and gives the value with its length in front.
Packer: TypeAlias = Callable[[Any], bytes]

NULL = b"\xff\xff\xff\xff"
FIXED_WIDTH = {"bool": "?", "int2": "h", "int4": "i", "int8": "q", "float4": "f", "float8": "d"}

_length = Struct("!i").pack
_UUID_LENGTH = _length(16)


def _fixed(codes: str) -> Callable[..., bytes]:
    return partial(Struct(f"!i{codes}").pack, Struct(f"!{codes}").size)


def _from_parts(codes: str) -> Packer:
    pack = _fixed(codes)
    return lambda parts: pack(*parts)


def _pack_bytes(data: bytes) -> bytes:
    return _length(len(data)) + data


def _pack_text(text: str) -> bytes:
    data = text.encode()
    return _length(len(data)) + data


def _pack_uuid(value: UUID) -> bytes:
    return _UUID_LENGTH + value.bytes


def _json(prefix: bytes) -> Packer:
    """With the pool's `json=`, the converter has made the bytes already."""
    return lambda value: _pack_bytes(value if type(value) is bytes else prefix + value.encode())


def pack_null(value: None) -> bytes:
    return NULL


PACKERS: dict[str | None, Packer] = {
    **{name: _fixed(code) for name, code in FIXED_WIDTH.items()},
    **dict.fromkeys(["text", "varchar", "bpchar", "name"], _pack_text),
    **dict.fromkeys(["time", "timestamp", "timestamptz"], _from_parts("q")),
    "date": _from_parts("i"),
    "bytea": _pack_bytes,
    "uuid": _pack_uuid,
    "json": _json(b""),
    "jsonb": _json(b"\1"),
}


def _array(element: str) -> Packer:
    """It raises at a NULL or a second dimension, which are then left to asyncpg."""
    pack, header = PACKERS[element], Struct("!iiIii").pack

    def pack_array(items: tuple[Any, ...]) -> bytes:
        start = header(1, 0, BUILT_IN_OIDS[element], len(items), 1)
        return _pack_bytes(start + b"".join(map(pack, items)))

    return pack_array


PACKERS |= {
    f"{name}[]": _array(name) for name in ("int2", "int4", "int8", "float8", "text", "uuid")
}


def _unpacker(code: str) -> Callable[[bytes], Any]:
    unpack = Struct(f"!{code}").unpack
    return lambda data: unpack(data)[0]


UNPACKERS: dict[str | None, Callable[[bytes], Any]] = {
    **{name: _unpacker(code) for name, code in FIXED_WIDTH.items()},
    **dict.fromkeys(["text", "varchar", "bpchar", "name"], bytes.decode),
    "bytea": bytes,
    "uuid": DecodedUUID,
}
