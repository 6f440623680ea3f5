"""The few protocol messages that we build and read ourselves. No I/O."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import asyncpg

int32 = struct.Struct("!i").pack
_read_length = struct.Struct("!i").unpack_from
_read_count = struct.Struct("!5xH").unpack_from  # of a DataRow's values


def message(kind: bytes, body: bytes = b"") -> bytes:
    return kind + int32(len(body) + 4) + body


SYNC = message(b"S")
EXECUTE = message(b"E", b"\0" + int32(0))
COPY_DONE = message(b"c")
COPY_FAIL = message(b"f", b"the client gave up\0")
TERMINATE = message(b"X")
SSL_REQUEST = int32(8) + int32(80877103)

PARSE_COMPLETE = message(b"1")
BIND_COMPLETE = message(b"2")
CLOSE_COMPLETE = message(b"3")
READY = message(b"Z", b"I")

# The status in ReadyForQuery.
IDLE, IN_TRANSACTION, FAILED = b"ITE"


def query(sql: str) -> bytes:
    return message(b"Q", sql.encode() + b"\0")


def parse(sql: str, name: str = "", types: Sequence[int] = ()) -> bytes:
    """The server infers the types of the parameters, unless they are given."""
    given = struct.pack(f"!H{len(types)}I", len(types), *types)
    return message(b"P", b"%b\0%b\0%b" % (name.encode(), sql.encode(), given))


def bind(name: str, *values: str, portal: str = "") -> bytes:
    """Bind text values to a prepared statement, and execute it."""
    body = f"{portal}\0{name}\0\0\0".encode() + len(values).to_bytes(2)
    for value in map(str.encode, values):
        body += int32(len(value)) + value
    return message(b"B", body + b"\0\0") + execute(portal, 0)


def bind_for_binary_rows(name: str) -> bytes:
    """Like `bind`, for a statement without parameters."""
    return message(b"B", f"\0{name}\0".encode() + struct.pack("!4H", 0, 0, 1, 1)) + EXECUTE


def binder(name: str, sql: str) -> Callable[[str, str], bytes]:
    """A quick `bind` for two parameters, of which the first seldom varies.

    It also parses an unnamed statement.
    """
    end = b"\0\0" + EXECUTE

    @functools.lru_cache(maxsize=256)
    def start(first: str, length: int) -> bytes:
        """All up to the second value."""
        one = first.encode()
        body = f"\0{name}\0\0\0\0\2".encode() + int32(len(one)) + one + int32(length)
        return (b"" if name else parse(sql)) + b"B" + int32(len(body) + length + 6) + body

    def bind_two(first: str, second: str) -> bytes:
        two = second.encode()
        return start(first, len(two)) + two + end

    return bind_two


def command(sql: str, *values: str) -> bytes:
    """Run one unnamed statement. After an error the server skips all up to the next Sync."""
    return parse(sql) + bind("", *values)


def describe(sql: str, name: str = "", types: Sequence[int] = ()) -> bytes:
    """Parse a statement, and ask for the types of its parameters and its columns."""
    return parse(sql, name, types) + message(b"D", f"S{name}\0".encode())


def describe_row_type(oid: int) -> bytes:
    """Its fields come as columns. This runs no query, so it sees past the snapshot."""
    return describe("SELECT ($1).*", "", [oid])


def execute(portal: str, limit: int) -> bytes:
    return message(b"E", portal.encode() + b"\0" + int32(limit))


def close_statement(name: str) -> bytes:
    return message(b"C", f"S{name}\0".encode())


def close_portal(name: str) -> bytes:
    return message(b"C", f"P{name}\0".encode())


def cancel_request(key: bytes) -> bytes:
    return int32(len(key) + 8) + int32(80877102) + key


def command_complete(tag: str) -> bytes:
    return message(b"C", tag.encode() + b"\0")


def read_tag(whole: bytes) -> str:
    """The tag of a CommandComplete; an EmptyQueryResponse has an empty one."""
    return whole[5:-1].decode()


def read_error(whole: bytes, sql: str | None = None) -> asyncpg.PostgresError:
    return asyncpg.PostgresError.new(_read_fields(whole), query=sql)


def read_notice(whole: bytes) -> asyncpg.PostgresLogMessage:
    return cast(asyncpg.PostgresLogMessage, asyncpg.PostgresLogMessage.new(_read_fields(whole)))


def _read_fields(whole: bytes) -> dict[str, str]:
    # Before login the server answers in its own encoding.
    parts = whole[5:].decode(errors="replace").split("\0")
    return {part[0]: part[1:] for part in parts if part}


def read_text_rows(data: bytes) -> list[list[str]]:
    """The values of consecutive DataRows in text format; NULL reads as empty."""
    rows, position = [], 0
    while position < len(data):
        values, (count,) = [], _read_count(data, position)
        position += 7
        for _ in range(count):
            start = position + 4
            (length,) = _read_length(data, position)
            position = start + length if length > 0 else start
            values.append(data[start:position].decode())
        rows.append(values)
    return rows


def read_row(whole: bytes) -> list[bytes | None]:
    """The values of one DataRow, as they are."""
    values: list[bytes | None] = []
    position = 7
    while position < len(whole):
        length = int.from_bytes(whole[position : position + 4], signed=True)
        position += 4 + max(0, length)
        values.append(None if length < 0 else whole[position - length : position])
    return values


class Column(NamedTuple):
    """One column of a :class:`Result`."""

    name: str
    """As in the rows."""
    type_oid: int
    """Its type's ``pg_type.oid``. For a domain, that of the base type."""


class Description(NamedTuple):
    """What decides how a statement's values are encoded and decoded."""

    parameters: tuple[int, ...]  # their types
    columns: tuple[Column, ...]


def read_description(data: bytes) -> Description:
    """From a ParameterDescription, and the RowDescription or NoData behind it."""
    count = int.from_bytes(data[5:7])
    parameters = struct.unpack_from(f"!{count}I", data, 7)
    position = 7 + 4 * count
    count = int.from_bytes(data[position + 5 : position + 7]) * data.startswith(b"T", position)
    columns, position = [], position + 7
    for _ in range(count):
        end = data.index(0, position)
        columns.append(
            Column(data[position:end].decode(), int.from_bytes(data[end + 7 : end + 11]))
        )
        position = end + 19
    return Description(parameters, tuple(columns))
