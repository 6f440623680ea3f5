"""asyncpg's protocol object, used as an encoder and decoder with no socket and no event loop.

asyncpg writes a request to its transport, then awaits a future from its loop. We supply both. The
transport only collects bytes, and the future does not wait. To encode, we take the bytes. To
decode, we feed it rows that have already arrived. So no asyncio code is on a statement's path.
"""

from __future__ import annotations

import gc
import re
import struct
from collections import deque
from collections.abc import Awaitable, Generator, Iterable, Sequence
from typing import Any

import asyncpg
from asyncpg.protocol import protocol as asyncpg_protocol

from .._protocol import Column, messages
from .._steps import BYTES_PER_STEP, Steps
from .type_table import TypeTable

COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
COPY_TRAILER = b"\xff\xff"
_COPY_REPLY = messages.message(b"G") + messages.command_complete("COPY") + messages.READY
_COPY_OUT_START = messages.message(b"H")
_COPY_OUT_END = messages.COPY_DONE + messages.command_complete("COPY") + messages.READY
_FINISHED = None, True, b""  # ends the loop of `copy_out`. No other caller looks at what it awaited
_NO_TIMEOUT = asyncpg_protocol.NO_TIMEOUT
_BIND_BODY = 7  # where it starts: after the kind, the length, and two empty names


class UnknownType(Exception):
    """An anonymous record holds a value of a type that must be looked up. Has its OID."""


class _Future:
    """The part of `asyncio.Future` that asyncpg uses. Awaiting it returns at once."""

    is_done = False
    failure: BaseException | None = None
    _value: Any = None

    def __await__(self) -> Generator[Any, None, Any]:
        yield from ()
        return _FINISHED

    def result(self) -> Any:
        if self.failure is not None:
            raise self.failure
        value, self._value = self._value, None  # or the rows would live until the next statement
        return value

    def set_result(self, value: object) -> None:
        self.is_done, self._value = True, value

    def set_exception(self, failure: BaseException) -> None:
        self.is_done, self.failure = True, failure

    def done(self) -> bool:
        return self.is_done

    def cancelled(self) -> bool:
        return False

    def add_done_callback(self, callback: object) -> None:
        """Its callbacks serve only asyncpg's own timeouts and cancellation."""


class Protocol:
    """Drives one asyncpg connection, and stands in for that connection's loop and transport."""

    types: TypeTable

    def __init__(self) -> None:
        self._future = _Future()
        self._output: list[memoryview] = []
        self._connection: object = None  # asyncpg's protocol refers to it only weakly

    # What asyncpg asks of a loop and a transport.

    def create_future(self) -> _Future:
        self._future = _Future()
        return self._future

    def get_debug(self) -> bool:
        return False

    def get_extra_info(self, name: str) -> None:
        return None

    def write(self, data: memoryview) -> None:
        self._output.append(data)

    def abort(self) -> None:
        """The socket is not asyncpg's to close or to pause."""

    close = pause_reading = resume_reading = abort

    # The login.

    def attach(self, protocol: Any) -> None:
        self._protocol = protocol
        protocol._request_cancel = lambda: None
        self.types = TypeTable(protocol.get_settings())
        protocol.connection_made(self)

    def answer(self, message: bytes) -> bytes | None:
        """Its answer to a message of the server's login. None once it has ended the login."""
        self._protocol.data_received(message)
        output = b"".join(self._output)
        self._output.clear()
        return None if self._future.is_done else output

    def logged_in(self, server_version: str) -> None:
        """It is told no later change of a parameter, so its text is always UTF-8."""
        for name, value in ("server_version", server_version), ("client_encoding", "UTF8"):
            self.answer(messages.message(b"S", f"{name}\0{value}\0".encode()))
        self.answer(messages.READY)

    def end_login(self) -> None:
        if not self._future.is_done:
            self._future.set_exception(ConnectionAbortedError())

    def keep(self, connection: object) -> None:
        self._connection = connection

    # Statements.

    def statement(
        self, oids: Sequence[int], columns: Sequence[Column], record_class: type | None = None
    ) -> Any:
        """asyncpg's codecs for these parameters and columns, to pass to the calls below."""
        if record_class is not None:
            asyncpg.connection._check_record_class(record_class)  # type: ignore[attr-defined]
        kind = record_class or asyncpg.Record
        future = self._start(self._protocol.prepare("", "", _NO_TIMEOUT, record_class=kind))
        self._output.clear()
        fields = b"".join(label.encode() + struct.pack("!7xI8x", oid) for label, oid in columns)
        self._protocol.data_received(
            messages.message(b"t", struct.pack(f"!H{len(oids)}I", len(oids), *oids))
            + messages.message(b"T", len(columns).to_bytes(2) + fields)
        )
        statement = future.result()
        statement._init_codecs()
        return statement

    def encode(self, statement: Any, args: Sequence[Any]) -> bytes:
        """What follows the two names in a Bind: formats, values, and the result's formats."""
        self._start(self._protocol.bind_execute(statement, args, "", 0, False, _NO_TIMEOUT))
        bind = self._output.pop()
        self._protocol.data_received(messages.READY)
        return bytes(bind[_BIND_BODY : 1 + int.from_bytes(bind[1:5])])

    def decode(self, statement: Any, pieces: Iterable[bytes]) -> Steps[list[Any]]:
        """Each piece is a run of whole DataRows."""
        future = self._start(self._protocol.execute(statement, "", 0, False, _NO_TIMEOUT))
        self._output.clear()
        fed = 0
        for piece in pieces:
            if fed >= 4 * BYTES_PER_STEP:
                fed = 0
                yield
            self._protocol.data_received(piece)
            fed += len(piece)
        self._protocol.data_received(messages.READY)
        if not future.is_done:  # memory ran out while it put a huge row together
            raise MemoryError
        if isinstance(future.failure, asyncpg.InternalClientError) and (
            unknown := re.search(r"no decoder for composite .* OID (\d+)", str(future.failure))
        ):
            raise UnknownType(int(unknown[1]))
        return future.result()  # type: ignore[no-any-return]

    def encode_copy(self, statement: Any, rows: Iterable[Sequence[Any]]) -> bytes:
        """Rows for the statement's columns, in COPY's binary format."""
        try:
            self._start(self._protocol.copy_in("", None, None, rows, statement, _NO_TIMEOUT))
            data = b"".join(copy_data[5:] for copy_data in self._output[1:-1])
        finally:
            self._output.clear()
            if not self._future.is_done:
                self._protocol.data_received(_COPY_REPLY)
        return data[len(COPY_HEADER) : -len(COPY_TRAILER)]

    def unframe_copy(self, pieces: Iterable[bytes]) -> bytes:
        """What these runs of whole CopyData messages hold."""
        future = self._start(self._protocol.copy_out("", None, _NO_TIMEOUT))
        self._output.clear()
        self._protocol.data_received(b"".join([_COPY_OUT_START, *pieces, _COPY_OUT_END]))
        if not future.is_done:
            raise MemoryError
        return bytes(future.result()[0])

    def free_input(self) -> None:
        """After a `MemoryError`, drop its rows so far and its unread bytes. Never use it again.

        These are fields of a C class, which only the garbage collector's view shows.
        """
        fields = gc.get_referents(self._protocol)
        buffers = [field for field in fields if type(field).__name__ == "ReadBuffer"]
        for field in fields + gc.get_referents(*buffers):
            if type(field) in (list, deque):
                field.clear()

    def _start(self, operation: Awaitable[object]) -> _Future:
        """Run an operation whose last step is to await its future."""
        if not self._future.is_done:  # the task that was decoding has been cancelled
            self._protocol.data_received(messages.READY)
            self._output.clear()
        for _ in operation.__await__():
            raise AssertionError("asyncpg waited for something other than its future")
        if self._future.failure is not None:
            raise self._future.failure
        return self._future
