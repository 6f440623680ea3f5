"""Deals the server's bytes out to the requests that they answer.

A request that we send ends in a Sync or is one Query, so its reply ends in one ReadyForQuery. A
`PendingReply` stands for that reply, and they finish in the order sent.

Walking a reply message by message in Python costs more than the server spends on a small query.
So a reply is read in one of three ways, fastest first:

- It equals the `usual` bytes, as a clean COMMIT's or reset's does. That is one comparison.
- It holds rows for asyncpg, and goes there unparsed. asyncpg walks messages in C, and passes over
  the replies to our own commands in front. But then we do not know where messages begin, and must
  not feed it the next reply too. So we search for the header of a ReadyForQuery, and stop
  feeding after each find. It may be part of a value: only if asyncpg now has its result was
  it the reply's end. Where the statement is described again, its rows go this way only if the
  description is, byte for byte, the one that we remember.
- Otherwise we walk it, and keep the kinds of message that were asked for.

Notices, notifications and parameter changes can come at any time, and go to asyncpg.
"""

import re
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

from trio.lowlevel import Abort, reschedule

from .._wake import NOTHING
from . import messages

_READY_HEADER = messages.READY[:-1]
# ParseComplete, BindComplete, CloseComplete, and the tags of our own commands.
_acknowledged = re.compile(rb"(?:[123]\0\0\0\x04|C\0\0\0.[A-Z 0-9]+\0)*+", re.DOTALL).match
_header = struct.Struct("!Bi").unpack_from
_ASYNCHRONOUS = b"NSA"
_ORDINARY = frozenset(b"123CDITnst")  # the kinds that at most need keeping
_HUGE = 1 << 20
_TAGS = frozenset(b"CI")
_ERROR, _NOTICE, _READY, _ROW = b"ENZD"


class PendingReply:
    """The reply to one request. The defaults are the class's, so that making one costs little."""

    usual = b""
    keep = b""  # the kinds of message to collect in `kept`; rows come joined, many to an item
    kept: list[bytes]
    interruptible = False  # worth a cancel request once nobody waits for it
    wake_early = False  # wake the waiter also for a message of a login or a COPY that is kept
    for_asyncpg = False
    description = b""  # it becomes so after these bytes, if only acknowledgements come first

    on_settled: Callable[["PendingReply"], object] | None = None  # before its waiter is woken

    waiter: Any = None
    finished = False  # asyncpg has its result
    failure: BaseException | None = None  # or this error
    settled = False  # the reply is in, or will never come
    status = 0  # from ReadyForQuery; stays 0 if that never came
    tag = b""  # the last CommandComplete or EmptyQueryResponse, where we walked the reply
    error = b""  # likewise, the ErrorResponse
    fed = 0  # the bytes that asyncpg has had, if they came in several reads

    def stop_waiting(self, _: object) -> Abort:
        self.waiter = None
        return Abort.SUCCEEDED


def walked_reply(
    keep: bytes = b"", interruptible: bool = False, wake_early: bool = False
) -> PendingReply:
    reply = PendingReply()
    reply.keep, reply.kept = keep, []
    reply.interruptible, reply.wake_early = interruptible, wake_early
    return reply


class Unexpected(Exception):
    """The server ended the session, or said something that no request asked for."""

    def __init__(self, message: bytes) -> None:
        super().__init__(f"unexpected protocol message {message[:1]!r}")
        self.message = message


class ReplyReader:
    """The replies that one session still owes us. `on_ready` gets the one that leaves none."""

    def __init__(
        self,
        to_asyncpg: Callable[[bytes], object],
        on_ready: Callable[[PendingReply], object],
    ) -> None:
        self.owed: deque[PendingReply] = deque()
        self.to_asyncpg = to_asyncpg
        self._on_ready = on_ready
        self._held = bytearray()  # the start of a message
        self._needed = 0
        self.asyncpg_failed: Callable[[], bool] = bool

    def feed(self, data: bytes) -> None:
        if self._held:
            self._held += data
            if len(self._held) < self._needed:
                return None
            data = bytes(self._held)
            self._held.clear()
        owed = self.owed
        position, size = 0, len(data)
        while position < size:
            if not owed:
                position = self._walk(data, position, None)
            elif (reply := owed[0]).for_asyncpg:
                end = data.find(_READY_HEADER, position, -1) + 6
                if end == 5:  # not found, but the last bytes may be its start
                    end = max(position, size - 5)
                    reply.fed += end - position
                    self.to_asyncpg(data[position:end])
                    return self._hold(data[end:], 0)
                self.to_asyncpg(data[position:end])
                if reply.finished:
                    self._finish(data[end - 1])
                elif reply.fed > _HUGE and end == size and self.asyncpg_failed():
                    raise MemoryError  # so it has lost its place, and this was the end
                position = end
            elif reply.usual and data.startswith(reply.usual, position):
                position += len(reply.usual)
                self._finish(data[position - 1])
            elif reply.description and data.startswith(
                reply.description,
                end := _acknowledged(data, position).end(),  # type: ignore[union-attr]
            ):
                position = end + len(reply.description)
                reply.for_asyncpg = True
            else:
                reply.usual = reply.description = b""
                position = self._walk(data, position, reply)
        return None

    def _walk(self, data: bytes, position: int, reply: PendingReply | None) -> int:
        """Take in messages up to one that is not ordinary, and give the position after it."""
        size, needed = len(data), 5
        while size - position >= 5:
            kind, length = _header(data, position)
            end: int = position + 1 + length
            if length < 4:
                raise Unexpected(data[position:])
            if end > size:
                needed = 1 + length
                break
            if kind not in _ORDINARY or reply is None:
                self._deal(kind, data[position:end], reply)
                return end
            if kind in reply.keep:
                if kind == _ROW and data.startswith(b"D", end):
                    end = _end_of_rows(data, end)
                reply.kept.append(data[position:end])
            elif kind in _TAGS:
                reply.tag = data[position:end]
            position = end
        self._hold(data[position:], needed)
        return size

    def abandon(self) -> None:
        """No more bytes will come: finish every reply, without a status."""
        if self.owed and self.owed[0].for_asyncpg:
            self.to_asyncpg(bytes(self._held))  # the end of a FATAL, perhaps
        while self.owed:
            self._finish(0)

    def drop_rows(self) -> None:
        """Memory has run out. Whoever waits for a reply gets nothing of it."""
        self._held = bytearray()
        for reply in self.owed:
            reply.for_asyncpg, reply.kept = False, []

    def _hold(self, start: bytes, needed: int) -> None:
        self._held += start
        self._needed = needed

    def _deal(self, kind: int, whole: bytes, reply: PendingReply | None) -> None:
        if kind == _ERROR and (reply is None or _is_fatal(whole)):
            raise Unexpected(whole)
        if kind == _NOTICE:  # one that is not UTF-8 would leave asyncpg waiting for a reply's end
            whole = messages.message(b"N", whole[5:].decode(errors="replace").encode())
        if reply is not None and kind in reply.keep:
            reply.kept.append(whole)
            if reply.wake_early and (waiter := reply.waiter) is not None:
                reply.waiter = None
                reschedule(waiter, NOTHING)
        elif kind in _ASYNCHRONOUS:
            self.to_asyncpg(whole)
        elif reply is None:
            raise Unexpected(whole)
        elif kind == _ERROR:
            reply.error = whole
        elif kind == _READY:
            self._finish(whole[-1])

    def _finish(self, status: int) -> None:
        reply = self.owed.popleft()
        reply.status = status
        reply.settled = True
        if reply.on_settled is not None:
            reply.on_settled(reply)
        if not self.owed and status:
            self._on_ready(reply)
        if (waiter := reply.waiter) is not None:
            reply.waiter = None
            reschedule(waiter, NOTHING)


def _end_of_rows(data: bytes, position: int) -> int:
    """Where the whole DataRows that start here end."""
    last_header = len(data) - 5
    while position <= last_header:
        kind, length = _header(data, position)
        if kind != _ROW or length < 4 or position + length >= len(data):
            break
        position += 1 + length
    return position


def _is_fatal(error: bytes) -> bool:
    # V is never translated. PgBouncer sends only S.
    return re.search(rb"\0[SV](?:FATAL|PANIC)\0", b"\0" + error[5:]) is not None
