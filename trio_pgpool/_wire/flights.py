"""Every request that a session sends, as a value. No I/O.

A flight is what goes out in one write: the messages, the replies to expect, and the event that
moves the session's state. A `preamble` is what had to wait for the next flight: BEGIN and the
settings, or the release of a savepoint. No Sync follows it, so if it fails the server skips the
rest of the flight.
"""

from typing import TypeAlias

from .._protocol import PendingReply, messages, walked_reply
from . import commands
from .codec import RowsReply
from .state import Event

SYNC = messages.SYNC
_DESCRIPTION = b"tTn"
_RESULT = b"DCIsN"


# The bytes, the event and the replies. A plain tuple, since each statement makes one.
Flight: TypeAlias = tuple[bytes, Event, tuple[PendingReply, ...]]


def start_login(data: bytes) -> Flight:
    return data, "ask", (walked_reply(keep=b"RKS", wake_early=True),)


def go_on_with_login(data: bytes) -> Flight:
    return data, "ask", ()


def question(sql: str, *values: str) -> Flight:
    """SQL of our own, whose rows come as text. Without values, it may be a script."""
    data = messages.command(sql, *values) + SYNC if values else messages.query(sql)
    return data, "ask", (walked_reply(keep=b"D"),)


def questions(data: bytes) -> Flight:
    """Like `question`, for the messages of several statements."""
    return data + SYNC, "ask", (walked_reply(keep=b"D"),)


def prepare_commands(ours: commands.Commands) -> Flight:
    return ours.preparation + SYNC, "ask", (walked_reply(),)


def look_up(sql: str) -> Flight:
    """Like `question`, on the way to a statement of the user's."""
    return messages.query(sql), "prepare", (walked_reply(keep=b"D", interruptible=True),)


def preamble_alone(preamble: bytes) -> Flight:
    """Before a simple query, which the server would run even after a failure."""
    return preamble + SYNC, "prepare", (walked_reply(interruptible=True),)


def describe(preamble: bytes, sql: str, name: str) -> Flight:
    return probe(preamble + messages.describe(sql, name))


def probe(questions: bytes) -> Flight:
    return questions + SYNC, "prepare", (walked_reply(keep=_DESCRIPTION, interruptible=True),)


def execution(before: bytes, bound: memoryview, reply: RowsReply, ending: bytes) -> Flight:
    """What asyncpg wrote for one statement. It reads the reply too.

    With an `ending`, which is only for a read, this is the whole transaction.
    """
    if ending:
        return before + bound[: -len(SYNC)] + ending, "read and end", (reply,)
    return before + bound, "execute", (reply,)


def keep_messages(reply: RowsReply, unless_described_as: bytes) -> None:
    """Have us, and not asyncpg, read an execution's reply."""
    reply.for_asyncpg, reply.description = False, unless_described_as
    reply.keep, reply.kept = _DESCRIPTION + _RESULT, []


def executions(preamble: bytes, bound: bytes, with_rows: bool, ending: bytes = b"") -> Flight:
    """Many that share one Sync, so that the server skips all those after a failed one."""
    reply = walked_reply(keep=_DESCRIPTION + (_RESULT if with_rows else b"CI"), interruptible=True)
    event: Event = "read and end" if ending else "execute"
    return preamble + bound + (ending or SYNC), event, (reply,)


def statement(preamble: bytes, sql: str) -> Flight:
    """One without arguments, whose rows nobody reads."""
    data = preamble + messages.command(sql) + SYNC
    return data, "execute", (walked_reply(interruptible=True),)


def script(sql: str) -> Flight:
    return messages.query(sql), "execute", (walked_reply(interruptible=True),)


def savepoint(preamble: bytes, name: str) -> Flight:
    """Never interrupted: a failed SAVEPOINT would leave nothing to roll back to."""
    data = preamble + messages.command(f"SAVEPOINT {name}") + SYNC
    return data, "execute", (walked_reply(),)


def undo_savepoint(name: str) -> Flight:
    data = messages.query(f"ROLLBACK TO {name}; RELEASE {name}")
    return data, "prepare", (walked_reply(),)


def copy_out(sql: str) -> Flight:
    reply = walked_reply(keep=b"d", interruptible=True, wake_early=True)
    return messages.query(sql), "execute", (reply,)


def copy_in(sql: str) -> Flight:
    reply = walked_reply(keep=b"G", interruptible=True, wake_early=True)
    return messages.query(sql), "start copy", (reply,)


def described_copy_in(preamble: bytes, select: str, sql: str) -> Flight:
    """With its columns described first. Send no data unless the first reply is as expected."""
    (question, _, answers), (start, event, replies) = describe(preamble, select, ""), copy_in(sql)
    return question + start, event, answers + replies


def copy_data(data: bytes, is_last: bool = False) -> Flight:
    if is_last:
        return messages.message(b"d", data) + messages.COPY_DONE, "stop copy", ()
    return messages.message(b"d", data), "copy data", ()


COPY_FAIL: Flight = (messages.COPY_FAIL, "stop copy", ())


def ending(end: bytes, reset: bytes, usual_outcome: bytes, usual_reset: bytes) -> Flight:
    """One write: given a gap before the reset, a pooler could lend the session as it is."""
    outcome, after = PendingReply(), PendingReply()
    outcome.usual, after.usual = usual_outcome, usual_reset
    after.keep, after.kept = b"ND", []  # its notices, so that they do not reach the user
    return end + reset, "end", (outcome, after)


def autocommit(request: bytes, reset: bytes, *, with_rows: bool) -> Flight:
    """A request outside any transaction block, and behind it a reset that has two replies."""
    reply = walked_reply(keep=_DESCRIPTION + b"DN" if with_rows else b"", interruptible=True)
    return request + reset, "end", (reply, walked_reply(), walked_reply(keep=b"ND"))
