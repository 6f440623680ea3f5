"""The converters of the built-in types, but for dates and times."""

import ipaddress
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from uuid import UUID

import asyncpg

from .._asyncpg import DecodedUUID
from .converter import Converter, expected, taking
from .numeric import DOUBLE, INTEGER, NUMERIC, REAL, to_double, to_integer
from .plain import fields_of, in_order, is_numpy_bool, items_of, to_mapping, to_str

_ADDRESSES = (ipaddress.IPv4Address, ipaddress.IPv6Address)
_NETWORKS = (ipaddress.IPv4Network, ipaddress.IPv6Network)
_INTERFACES = (ipaddress.IPv4Interface, ipaddress.IPv6Interface)


def quoted(text: str) -> str:
    """As an element of an array, a field of a row or a bound of a range."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _to_xml(value: object) -> str:
    """We send UTF-8, which the server would read in whatever encoding the text declares."""
    text = to_str(value)
    declared = re.match(r"""<\?xml[^>]*?\sencoding\s*=\s*["']([^"']*)""", text)
    if declared and not text.isascii() and declared[1].lower() not in ("utf-8", "utf8"):
        raise ValueError(f"it declares the encoding {declared[1]}: take that out of it")
    return text


def _to_json_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(
            f"{expected('str', value)}. To store Python values as JSON, pass "
            "json=json to open_pool or open_lanes; or give json.dumps(value)"
        )
    return to_str(value)


def _to_bool(value: object) -> bool:
    if not (isinstance(value, bool) or is_numpy_bool(value)):
        raise TypeError(f"a boolean is required (got type {type(value).__name__})")
    return bool(value)


def to_bytes(value: Any) -> bytes:
    if isinstance(value, bytes):
        return bytes.__bytes__(value)
    if isinstance(value, bytearray):
        return bytes(bytearray.copy(value))
    # NumPy's strings and numbers offer their memory too.
    if isinstance(value, str) or not (view := memoryview(value)).ndim:
        raise TypeError(f"a bytes-like object is required, not {type(value).__name__!r}")
    # Such items are addresses. A record's format has its fields' names between colons.
    if not set("OPz&").isdisjoint("".join(view.format.split(":")[::2])):
        raise TypeError("a bytes-like object is required, not an array of Python objects")
    return view.tobytes()


def _to_char(value: Any) -> bytes:
    if len(data := to_bytes(value)) != 1:
        raise ValueError('a "char" is one byte')
    return data


def _to_bits(value: Any) -> asyncpg.BitString:
    if isinstance(value, asyncpg.BitString):
        (data,) = fields_of(asyncpg.BitString, value, "bytes")
        return asyncpg.BitString.frombytes(data, asyncpg.BitString.__len__(value))
    data = to_bytes(value)
    return asyncpg.BitString.frombytes(data, 8 * len(data))


def _to_uuid(value: Any) -> UUID:
    if isinstance(value, str):
        return DecodedUUID(to_str(value))
    if type(value) is DecodedUUID:
        return value
    if issubclass(type(value), UUID):
        return UUID(int=fields_of(UUID, value, "int")[0])
    if not isinstance(getattr(value, "bytes", None), bytes):
        raise expected("a UUID or a str", value)
    return UUID(bytes=value.bytes)


def _to_address(value: object) -> object:
    kinds: tuple[Any, ...] = (str, *_INTERFACES, *_ADDRESSES, *_NETWORKS)
    base = next((kind for kind in kinds if isinstance(value, kind)), None)
    if base is None:
        raise expected("an address, a network or a str", value)
    if base in _NETWORKS:
        text = f"{vars(value)['network_address']}/{fields_of(base, value, 'prefixlen')[0]}"
    else:
        text = base.__str__(value)
    if "%" in text:
        raise ValueError("PostgreSQL keeps no scope of an IPv6 address")
    return text


def _shape(*parts: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    """asyncpg ignores any items after those that it needs."""
    return lambda value: tuple(
        part(item) for part, item in zip(parts, in_order(value, len(parts)), strict=True)
    )


def _unsigned(bits: int) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if not 0 <= (number := to_integer(value)) < 2**bits:
            raise OverflowError(f"value out of uint{bits} range")
        return number

    return convert


_point = _shape(to_double, to_double)


def _points(value: Any) -> tuple[Any, ...]:
    return tuple(map(_point, in_order(value)))


class _OpenPath:
    """asyncpg closes a tuple, and inside an array takes anything iterable for a dimension."""

    def __init__(self, points: tuple[Any, ...]) -> None:
        self.points = points

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> Any:
        return self.points[index]


def _to_path(value: Any) -> object:
    closed = isinstance(value, tuple)
    if isinstance(value, asyncpg.Path):
        (closed,) = fields_of(asyncpg.Path, value, "is_closed")
    return _points(value) if closed else _OpenPath(_points(value))


def _nested_text(value: Any) -> str:
    if isinstance(value, _OpenPath):
        return f"[{_nested_text(value.points)[1:-1]}]"
    return f"({','.join(map(_nested_text, value))})" if isinstance(value, tuple) else str(value)


def _to_hstore(value: Any) -> dict[str, str | None]:
    pairs: Iterator[Any] = (
        iter(to_mapping(value).items())
        if hasattr(value, "items")
        else (in_order(pair, 2) for pair in items_of(value))
    )
    found: dict[str, str | None] = {}
    for key, item in pairs:
        found.setdefault(to_str(key), None if item is None else to_str(item))
    return found


def _hstore_text(value: dict[str, str | None]) -> str:
    return ",".join(f"{quoted(k)}=>{'NULL' if v is None else quoted(v)}" for k, v in value.items())


TEXT = taking((str,), to_str)
TEXT_ONLY = replace(TEXT, binary=False)
HSTORE = Converter(_to_hstore, _hstore_text, (dict,))
UNCHECKED = Converter(lambda value: value, None)
LSN = Converter(
    lambda value: _unsigned(64)(value).to_bytes(8),
    lambda data: f"{data[:4].hex()}/{data[4:].hex()}",
    (int,),
)
_BITS = taking((asyncpg.BitString,), _to_bits, lambda bits: bits.as_string().replace(" ", ""))
_SNAPSHOT = Converter(
    _shape(to_integer, to_integer, lambda running: tuple(map(to_integer, in_order(running)))),
    lambda parts: f"{parts[0]}:{parts[1]}:{','.join(map(str, parts[2]))}",
    (tuple,),
)

BUILT_IN: dict[str, Converter] = {
    **dict.fromkeys(["int2", "int4", "int8", "oid", "xid", "cid", "xid8", "oid8"], INTEGER),
    **dict.fromkeys(["text", "varchar", "bpchar", "name", "cstring"], TEXT),
    "xml": replace(TEXT, convert=_to_xml, ready=frozenset({type(None)})),
    **dict.fromkeys(["json", "jsonb"], replace(TEXT, convert=_to_json_text)),
    **dict.fromkeys(["jsonpath", "unknown"], TEXT),
    "float4": REAL,
    "float8": DOUBLE,
    "numeric": NUMERIC,
    "bool": taking((bool,), _to_bool),
    "bytea": taking((bytes,), to_bytes, lambda data: "\\x" + data.hex()),
    "char": Converter(_to_char, lambda data: data.decode("ascii").strip("\0"), (bytes,)),
    "bit": _BITS,
    "varbit": _BITS,
    "uuid": taking((UUID, DecodedUUID), _to_uuid),
    "inet": Converter(_to_address, str, _ADDRESSES + _INTERFACES),
    "cidr": Converter(_to_address, str, _NETWORKS),
    "tid": Converter(_shape(_unsigned(32), _unsigned(16)), _nested_text, (tuple,)),
    "txid_snapshot": _SNAPSHOT,
    "pg_snapshot": _SNAPSHOT,
    "point": Converter(_point, _nested_text),
    "box": Converter(_shape(_point, _point), _nested_text),
    "lseg": Converter(_shape(_point, _point), _nested_text),
    "line": Converter(_shape(*[to_double] * 3), lambda abc: f"{{{_nested_text(abc)[1:-1]}}}"),
    "circle": Converter(_shape(_point, to_double), _nested_text),
    "path": Converter(_to_path, _nested_text, takes_lists=True),
    "polygon": Converter(_points, _nested_text, takes_lists=True),
}
