"""A flight, and how the server's bytes are dealt out to the flights that they answer.

A flight is a request that ends in one Sync, or is one Query, so its reply ends in one
ReadyForQuery. It has three parts, and the server skips all that follows an error:

    before    commands of our own, such as BEGIN and the settings
    steps     the user's statements, each of which gives one result
    after     more of our own, such as the reset

Reading a reply message by message in Python costs more than the server spends on a small query.
But nearly all of a reply is known in advance: only the rows and the tags are not. So each part is
first compared with its usual bytes, and is walked only if it differs, as after an error or a
notice. Both ways give the same results.
"""

from __future__ import annotations

import re
import struct
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeAlias

from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from .._wake import NOTHING
from . import messages
from .commands import NO_COMMANDS, UNKNOWN_REPLY, Commands
from .notices import BatchNotices, Notice
from .pieces import PIECE_SIZE, Data
from .runs import end_of_run, skip_executions

_header = struct.Struct("!Bi").unpack_from
_HEADER_SIZE = 5
_READ_SIZE = 64 * 1024  # and one read a turn, so that a large result holds up nobody
_ROW, _COMPLETE, _SUSPENDED, _EMPTY, _COPY_DATA = b"DCsId"
_ERROR, _NOTICE, _READY, _PARAMETER, _NOTIFICATION = b"ENZSA"
_BOUND = ord("2")
_ACKNOWLEDGEMENTS = frozenset(b"123")
_DESCRIPTIONS = frozenset(b"tTn")
_STREAMED = frozenset(b"RKG")  # a login's messages, and the start of a COPY


class Step(NamedTuple):
    """What comes in front of one statement's rows."""

    reply: bytes  # as it usually is
    own_commands: int = 0  # how many of ours complete within that


class OwnStep(Step):
    """A last step for a query of our own, whose row differs each time and is always kept."""


class RepeatedStep(Step):
    """Executions of one statement that share a result. All but the last count as `own_commands`.

    Between the rows of that result, the other messages of those executions may remain.
    """


# A statement's DataRows, many to a piece, and the message that completed it.
RawResult: TypeAlias = tuple[list[bytes], bytes]


class Details:
    """What walking a reply has found, besides the statements' results."""

    def __init__(self) -> None:
        self.rows: list[bytes] = []  # of our own commands
        self.tags: deque[bytes] = deque(maxlen=32)  # likewise, the last ones
        self.streamed: list[bytes] = []  # a login's or a COPY's messages, for the waiter to take
        # By the number of the step. That after the last is for what came behind the steps.
        self.descriptions: dict[int, list[bytes]] = {}
        self.notices: dict[int, list[Notice]] = {}
        self.unfinished_rows: list[bytes] = []


class Flight:
    """The defaults are the class's, so that making one costs little."""

    keeps_rows = True
    notices: BatchNotices | None = None  # keeps each step's, besides the session's listener
    is_silent = False  # its notices are not the user's
    on_settled: Callable[[Flight], object] | None = None

    settled = False  # the reply is in, or will never come
    status = 0  # from ReadyForQuery; stays 0 if that never came
    error = b""  # the ErrorResponse
    details: Details | None = None  # None while the reply has been as usual
    _waiter: Task | None = None
    own_commands_left: int | None = None  # in the current step; None if that has not been walked

    def __init__(
        self,
        request: Data,
        before: Commands = NO_COMMANDS,
        steps: Sequence[Step] = (),
        usual_end: bytes = UNKNOWN_REPLY,
        *,
        interruptible: bool = False,
    ) -> None:
        """`request` has all the bytes. `usual_end` is the usual reply to those after the steps."""
        self.request = request
        self.results: list[RawResult] = []
        self.interruptible = interruptible  # worth a cancel request once nobody waits for it
        self._before = before
        self._steps = steps
        self._usual_end = usual_end

    @classmethod
    def of(cls, ours: Commands, *, is_silent: bool = False) -> Flight:
        """One that has no steps. The commands include their Sync."""
        flight = cls(ours.request, NO_COMMANDS, (), ours.reply)
        flight.is_silent = is_silent
        return flight

    def configure(
        self,
        *,
        keeps_rows: bool = True,
        notices: BatchNotices | None = None,
        is_silent: bool = False,
        on_settled: Callable[[Flight], object] | None = None,
    ) -> Flight:
        self.keeps_rows, self.notices = keeps_rows, notices
        self.is_silent, self.on_settled = is_silent, on_settled
        return self

    @property
    def walked(self) -> Details:
        if self.details is None:
            self.details = Details()
        return self.details

    @property
    def text_rows(self) -> list[list[str]]:
        return messages.read_text_rows(b"".join(self.walked.rows))

    @property
    def last_tag(self) -> str:
        return messages.read_tag(self.walked.tags[-1]) if self.walked.tags else ""

    def take_own_result(self) -> list[bytes]:
        """Remove the result of an `OwnStep`, if one has come, and give its rows."""
        steps = self._steps
        if steps and len(self.results) == len(steps) and type(steps[-1]) is OwnStep:
            return self.results.pop()[0]
        return []

    def wait(self) -> Awaitable[object]:
        """Until the reply is in or will never come, or a message of a login or a COPY has come.

        A cancellation only stops the waiting.
        """
        if self.settled:
            return _at_once()
        self._waiter = current_task()
        return wait_task_rescheduled(self._stop_waiting)  # noqa: ASYNC105 (the caller awaits it)

    def _stop_waiting(self, _: object) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED

    def _settle(self) -> None:
        self.settled = True
        if self.on_settled is not None:
            self.on_settled(self)
        if (waiter := self._waiter) is not None:
            self._waiter = None
            reschedule(waiter, NOTHING)

    def _stream(self, data: bytes) -> None:
        self.walked.streamed.append(data)
        if (waiter := self._waiter) is not None:
            self._waiter = None
            reschedule(waiter, NOTHING)

    def _read_usual(self, data: bytes, position: int) -> int:
        """Take in the parts that are whole and as usual. Gives the position after them."""
        before, results = self._before, self.results
        if before is not NO_COMMANDS:
            if not data.startswith(before.reply, position):
                return position
            position += len(before.reply)
            self._before = NO_COMMANDS
        try:
            for usual, _ in self._steps[len(results) :] if results else self._steps:
                if not data.startswith(usual, position):
                    return position
                start = end = position + len(usual)
                kind, length = _header(data, end)
                if kind == _ROW and length > 0:
                    end += 1 + length
                    kind, length = _header(data, end)
                    if kind == _ROW:
                        end = end_of_run(data, end, _ROW)
                        kind, length = _header(data, end)
                after = end + 1 + length
                if (kind != _COMPLETE and kind != _SUSPENDED) or not end < after <= len(data):
                    return position
                results.append(([data[start:end]] if end > start else [], data[end:after]))
                position = after
        except struct.error:  # the rest has yet to come
            return position
        if data.startswith(self._usual_end, position):
            position += len(self._usual_end)
            self.status = data[position - 1]
        return position

    def _start_walking(self) -> None:
        steps, number = self._steps, len(self.results)
        own = steps[number].own_commands if number < len(steps) else 0
        self.own_commands_left, self._before = self._before.count + own, NO_COMMANDS

    def _is_in_statement(self) -> bool:
        return not self.own_commands_left and len(self.results) < len(self._steps)

    def _is_repeating(self) -> bool:
        steps, number = self._steps, len(self.results)
        return number < len(steps) and type(steps[number]) is RepeatedStep

    def _take_executions(self, data: bytes, position: int) -> int:
        """Those of a `RepeatedStep` that are whole and as usual. Gives the position after them."""
        left = self.own_commands_left or 0
        end, count = skip_executions(data, position, left)
        if count:
            self.own_commands_left = left - count
            self._take_rows(data[position:end])
        return end

    def _take_rows(self, rows: bytes) -> None:
        if not (self._is_in_statement() or self._is_repeating()):
            if self.keeps_rows:
                self.walked.rows.append(rows)
        elif self.keeps_rows or type(self._steps[len(self.results)]) is OwnStep:
            self.walked.unfinished_rows.append(rows)

    def _take_tag(self, tag: bytes) -> None:
        walked = self.walked
        if self._is_in_statement():
            self.results.append((walked.unfinished_rows, tag))
            walked.unfinished_rows, self.own_commands_left = [], None
        else:
            walked.tags.append(tag)
            self.own_commands_left = max(0, (self.own_commands_left or 0) - 1)


async def _at_once() -> None:
    pass


class Unexpected(Exception):
    """The server ended the session, or said something that no request asked for."""

    def __init__(self, message: bytes) -> None:
        super().__init__(f"unexpected protocol message {message[:1]!r}")
        self.message = message


class Listener:
    """Is told what the server says unasked, and when it has answered all that was asked."""

    def wants_notices(self) -> bool:
        return False

    def on_notice(self, notice: Notice) -> None: ...
    def on_notification(self, channel: str, payload: str) -> None: ...
    def on_parameter(self, name: str) -> None: ...
    def on_answered(self, last: Flight) -> None: ...


class ReplyReader:
    """The flights that one session has yet to answer, oldest first."""

    def __init__(self, listener: Listener) -> None:
        self.owed: deque[Flight] = deque()
        self.parameters: dict[str, str] = {}  # as the server last reported them
        self._listener = listener
        self._held: list[bytes] = []  # the start of a message
        self._missing = 0
        self.read_size = _READ_SIZE  # or more, within a large message

    def feed(self, data: bytes) -> None:
        if self.read_size > _READ_SIZE and len(data) >= self._missing:
            # A large message is taken in by itself, since cutting it out would copy it again.
            self.read_size, last, data = _READ_SIZE, data[: self._missing], data[self._missing :]
            self.feed(last)
        if self._held:
            self._held.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return
            data = b"".join(self._held)
            self._held.clear()
        owed, answered = self.owed, None
        position, size = 0, len(data)
        while position < size:
            flight = owed[0] if owed else None
            if flight is not None and flight.own_commands_left is None:
                position = flight._read_usual(data, position)
            if position < size and not (flight and flight.status):
                position = self._walk(data, position, flight)
            if flight is not None and flight.status:
                answered = owed.popleft()
                answered._settle()
        # Only now, since the news that the server has ended the session may follow a reply.
        if answered is not None and not owed:
            self._listener.on_answered(answered)

    def abandon(self) -> None:
        """No more bytes will come: settle every flight, without a status."""
        while self.owed:
            self.owed.popleft()._settle()

    def drop_rows(self) -> None:
        """Memory has run out. Whoever waits for a reply gets nothing of it."""
        self._held.clear()
        self.read_size = _READ_SIZE
        for flight in self.owed:
            flight.results.clear()
            flight.details = None

    def _walk(self, data: bytes, position: int, flight: Flight | None) -> int:
        """Take in one message, or a run of rows. Gives the position after it."""
        if len(data) - position < _HEADER_SIZE:
            return self._hold(data, position, _HEADER_SIZE)
        kind, length = _header(data, position)
        end: int = position + 1 + length
        if length < 4:
            raise Unexpected(data[position:])
        if end > len(data):
            return self._hold(data, position, 1 + length)
        if kind in (_NOTICE, _PARAMETER, _NOTIFICATION):  # these can come at any time
            self._take_news(kind, data[position:end], flight)
            return end
        if flight is None or (kind == _ERROR and _is_fatal(data[position:end])):
            raise Unexpected(data[position:end])
        if flight.own_commands_left is None:
            flight._start_walking()
        if kind == _ROW:
            end = end_of_run(data, end, _ROW)
            flight._take_rows(data[position:end])
        elif kind == _COPY_DATA:
            end = end_of_run(data, end, _COPY_DATA)
            if flight.keeps_rows:
                flight._stream(data[position:end])
        elif kind == _BOUND and flight._is_repeating():
            end = max(end, flight._take_executions(data, position))
        elif kind not in _ACKNOWLEDGEMENTS:
            self._take(kind, data[position:end], flight)
        return end

    def _take(self, kind: int, whole: bytes, flight: Flight) -> None:
        walked = flight.walked
        if kind in (_COMPLETE, _SUSPENDED, _EMPTY):
            flight._take_tag(whole)
        elif kind in _DESCRIPTIONS:
            if flight.keeps_rows or flight._steps:
                walked.descriptions.setdefault(len(flight.results), []).append(whole)
        elif kind == _READY:
            flight.status = whole[-1]
        elif kind == _ERROR:
            flight.error = whole
            walked.unfinished_rows = []
        elif kind in _STREAMED:
            flight._stream(whole)

    def _take_news(self, kind: int, whole: bytes, flight: Flight | None) -> None:
        listener = self._listener
        if kind == _PARAMETER:
            name, _, value = whole[5:-1].decode(errors="replace").partition("\0")
            self.parameters[name] = value
            listener.on_parameter(name)
        elif kind == _NOTIFICATION:
            channel, _, payload = whole[9:-1].decode(errors="replace").partition("\0")
            listener.on_notification(channel, payload)
        elif flight is not None and not flight.is_silent:
            if flight.notices is not None or listener.wants_notices():
                listener.on_notice(notice := messages.read_notice(whole))
            if flight.notices is not None:
                of_step = flight.walked.notices.setdefault(len(flight.results), [])
                flight.notices.add(of_step, notice)

    def _hold(self, data: bytes, position: int, needed: int) -> int:
        self._held.append(data[position:])
        self._missing = needed - (len(data) - position)
        if self._missing > 2 * _READ_SIZE:
            self.read_size = PIECE_SIZE
        return len(data)


def _is_fatal(error: bytes) -> bool:
    # V is never translated. PgBouncer sends only S.
    return re.search(rb"\0[SV](?:FATAL|PANIC)\0", b"\0" + error[5:]) is not None
