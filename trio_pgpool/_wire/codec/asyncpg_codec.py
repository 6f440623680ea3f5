"""asyncpg as an encoder and decoder that owns no socket and no event loop.

asyncpg writes a request to its transport, then awaits a future from its loop. We supply both.
The transport only collects bytes, and the future does not wait. We then send the bytes with our
own around them, or feed asyncpg a made-up reply when all that we wanted was the encoding. So no
asyncio code is on the path of a statement.

This package is the only one that uses asyncpg's private names.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import asyncpg
from asyncpg.protocol import protocol as asyncpg_protocol

from ..._protocol import Column, PendingReply, messages
from ..._steps import BYTES_PER_STEP, Steps
from . import fields
from .coder import Coder
from .plain import items_of
from .registry import AS_TEXT, TypeRegistry
from .text_format import request_with_texts
from .type_info import TypeInfo

Notice: TypeAlias = asyncpg.PostgresLogMessage
Row: TypeAlias = tuple[Any, ...]

COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
COPY_TRAILER = b"\xff\xff"
_COPY_REPLY = messages.message(b"G") + messages.command_complete("COPY") + messages.READY
_NO_TIMEOUT = asyncpg_protocol.NO_TIMEOUT


class UnknownType(Exception):
    """An anonymous record holds a value of a type that must be looked up. Has its OID."""


class RowsReply(PendingReply):
    """The part of a future that asyncpg uses, and the reply that will complete it."""

    for_asyncpg = interruptible = True
    value: Any = None
    failure: BaseException | None = None

    def result(self) -> Any:
        if self.failure is not None:
            raise self.failure
        value, self.value = self.value, None  # or the rows would live until the next statement
        return value

    def set_result(self, value: object) -> None:
        self.finished, self.value = True, value

    def set_exception(self, failure: BaseException) -> None:
        self.finished, self.failure = True, failure

    # Built-ins do nothing, or answer False, without a Python frame. asyncpg asks only before it
    # sets a result, and its callbacks only serve its own timeouts and cancellation.
    __await__: Callable[[], Iterator[Any]] = ().__iter__
    done = cancelled = bool
    add_done_callback = id


class _Connection(asyncpg.Connection):
    """Hands notices and notifications straight over, without a turn of an event loop."""

    _loop: AsyncpgCodec

    def _process_log_message(self, fields: dict[str, str], last_query: str | None) -> None:
        if (on_notice := self._loop.on_notice) is not None:
            on_notice(cast(Notice, Notice.new(fields, query=last_query)))

    def _process_notification(self, pid: int, channel: str, payload: str) -> None:
        self._loop.on_notification(channel, payload)

    def __del__(self) -> None:
        """The socket is not asyncpg's to close or warn about."""


class AsyncpgCodec:
    """One asyncpg connection. It is also that connection's loop and transport."""

    connection_class = _Connection

    def __init__(self) -> None:
        self.connection: Any = None
        self.reply: RowsReply = RowsReply()
        self.on_notice: Callable[[Notice], object] | None = None
        # The TimeZone under which the next statement will run.
        self.session_zone: Callable[[], str] = lambda: self.reported["TimeZone"]
        # Whether the last `bind` or `encode` had to convert a value for its parameter's type.
        self.converted = False
        # Decodes the json and jsonb that have no codec of the user's. With None, they stay text.
        self.json_loads: Callable[[str], Any] | None = None
        self.on_notification: Callable[[str, str], object] = lambda channel, payload: None
        self.on_abort: Callable[[], object] = lambda: None
        self.types: dict[int, TypeInfo] = {}  # those that were looked up
        self.kept_encoder: Any = None  # a lane's, for as long as these types are known
        self._output: list[memoryview] = []
        self.write = self._output.append
        self.take_bound = self._output.pop  # what `bind` has written

    # What asyncpg asks of a loop and a transport.

    def create_future(self) -> RowsReply:
        self.reply = RowsReply()
        return self.reply

    def get_debug(self) -> bool:
        return False

    def get_extra_info(self, name: str) -> None:
        return None

    def abort(self) -> None:
        self.on_abort()

    close = abort

    # The session.

    def attach(self, protocol: Any) -> None:
        self._protocol, self._settings = protocol, protocol.get_settings()
        protocol._request_cancel = lambda: None
        self.feed: Callable[[bytes], None] = protocol.data_received
        self.feed(messages.message(b"S", b"default_transaction_read_only\0off\0"))  # if untold
        # The parameters as the server last reported them. Each statement looks at several, and
        # asyncpg's own getter is ten times slower than the dictionary behind it.
        self.reported: Mapping[str, str] = fields.reported_parameters(self._settings)
        self.registry = TypeRegistry(self._settings, self, self.types)
        protocol.connection_made(self)

    def take_output(self) -> bytes:
        output = b"".join(self._output)
        self._output.clear()
        return output

    def fatal_error(self) -> BaseException | None:
        """The FATAL that asyncpg was fed just before the socket closed, if there was one."""
        if self.connection is None or self.reply.finished:
            return None
        self._protocol.connection_lost(None)
        return self.reply.failure and self.reply.failure.__cause__

    def has_failed(self) -> bool:
        return fields.has_failed(self._protocol)

    def free_input(self) -> None:
        fields.free_input(self._protocol)

    # Types.

    def unknown_types(self, oids: Iterable[int]) -> set[int]:
        return self.registry.unknown(oids)

    def learn_type(self, oid: int, found: Mapping[int, TypeInfo]) -> None:
        """Make the codec for a type, from what was found of it and of its parts."""
        self.registry.learn(oid, found)

    def forget_types(self) -> None:
        self.registry.forget()
        self.kept_encoder = None

    # Statements.

    def coder(self, sql: str, name: str, description: bytes, record_class: type | None) -> Coder:
        """For a statement with this description, whose types must be known."""
        if record_class is not None:
            asyncpg.connection._check_record_class(record_class)  # type: ignore[attr-defined]
        registry, (oids, columns) = self.registry, messages.read_description(description)
        parameters, converters = list(oids), [registry.converter(oid) for oid in oids]
        for at, converter in enumerate(converters):
            if not converter.binary:
                parameters[at], converters[at] = AS_TEXT, converter.as_text()
        read_as = [Column(label, registry.read_as(oid)) for label, oid in columns]
        state = self._state(sql, name, parameters, read_as, record_class)
        return Coder(state, converters, [f"query argument ${n + 1}" for n in range(len(oids))])

    def state_for_rows(self, oids: Iterable[int]) -> Any:
        """What `encode_copy` needs for columns of these types."""
        return self._state("", "", [], [Column("", oid) for oid in oids], None)

    def _state(
        self, sql: str, name: str, oids: list[int], columns: list[Column], record_class: type | None
    ) -> Any:
        """asyncpg's codecs for a statement, which it makes from the server's description."""
        sql = str.__str__(sql)  # asyncpg wants an exact str
        kind = record_class or asyncpg.Record
        reply = self._start(self._protocol.prepare(name, sql, _NO_TIMEOUT, record_class=kind))
        self._output.clear()
        fields = b"".join(label.encode() + struct.pack("!7xI8x", oid) for label, oid in columns)
        self.feed(
            messages.message(b"t", struct.pack(f"!H{len(oids)}I", len(oids), *oids))
            + messages.message(b"T", len(columns).to_bytes(2) + fields)
        )
        state = reply.result()
        state._init_codecs()
        return state

    def bind(self, coder: Coder, args: Sequence[Any], limit: int, portal: str = "") -> RowsReply:
        """Write Bind, Execute and Sync. The reply's result starts with the rows and the tag."""
        classes = tuple(map(type, args))
        self.converted, conversions = coder.plans.get(classes) or coder.plan(classes)
        texts = None
        if conversions:
            args = coder.convert(args, conversions)
            texts = coder.takes_text and coder.take_literals(args)
        reply = self._start(
            self._protocol.bind_execute(coder.state, args, portal, limit, True, _NO_TIMEOUT)
        )
        if texts:
            self.converted = True
            self.write(memoryview(request_with_texts(bytes(self.take_bound()), texts)))
        return reply

    def encode(self, coder: Coder, args: Sequence[Any]) -> memoryview:
        """A Bind and an Execute."""
        self.bind(coder, args if type(args) is tuple else items_of(args), 0)
        return self.take_bound()[: -len(messages.SYNC)]

    def decode(self, coder: Coder, pieces: list[bytes]) -> Steps[list[Any]]:
        """The rows in these DataRows. Notices among them are noted."""
        reply = self._start(self._protocol.execute(coder.state, "", 0, False, _NO_TIMEOUT))
        self._output.clear()
        fed = 0
        for piece in pieces:
            self.feed(piece)
            if (fed := fed + len(piece)) >= BYTES_PER_STEP:
                fed = 0
                yield
        self.feed(messages.READY)
        if isinstance(reply.failure, asyncpg.InternalClientError) and (
            unknown := re.search(r"no decoder for composite .* OID (\d+)", str(reply.failure))
        ):
            raise UnknownType(int(unknown[1]))
        return reply.result()  # type: ignore[no-any-return]

    def decode_few(self, coder: Coder, rows: bytes) -> list[Any]:
        reply = self._start(self._protocol.execute(coder.state, "", 0, False, _NO_TIMEOUT))
        self._output.clear()
        self.feed(rows + messages.READY)
        return reply.result()  # type: ignore[no-any-return]

    def encode_copy(self, state: Any, rows: Iterable[Sequence[Any]]) -> bytes:
        """Rows of converted values, in COPY's binary format."""
        try:
            self._start(self._protocol.copy_in("", None, None, rows, state, _NO_TIMEOUT))
            data = b"".join(copy_data[5:] for copy_data in self._output[1:-1])
        finally:
            self._output.clear()
            if not self.reply.finished:
                self.feed(_COPY_REPLY)
        return data[len(COPY_HEADER) : -len(COPY_TRAILER)]

    def _start(self, operation: Awaitable[object]) -> RowsReply:
        """Run an operation whose last step is to await its reply."""
        if not self.reply.finished:  # the last one's reply was never fed, or only in part
            self.feed(messages.READY)
            self._output.clear()
        for _ in operation.__await__():
            raise AssertionError("asyncpg waited for something other than its reply")
        if self.reply.failure is not None:
            raise self.reply.failure
        return self.reply
