"""What real poolers do that a client may not expect, and the messages that imitate it. No I/O."""

import re
from collections.abc import Iterable
from typing import Literal, TypeAlias, get_args

from ._framing import error, login_of, query, unnamed_parse

Quirk: TypeAlias = Literal[
    "caches_statements",
    "defers_notifications",
    "drops_cancels",
    "drops_tls_cancels",
    "hides_missing_database",
    "late_cancels",
    "pins_failed_copy",
    "refuses_long_nonce",
    "reuses_sessions",
]

_LONGEST_NONCE = 24
# A real cancel request cannot be timed to hit a statement that takes microseconds. So the server
# gets this syntax error in its place, which aborts the transaction just as the request would.
_STAND_IN = b"imitated_late_cancel_request"
_CANCELLED = error(b"ERROR", b"57014", b"canceling statement due to user request")


def check_quirks(quirks: Iterable[Quirk]) -> frozenset[Quirk]:
    if isinstance(quirks, str):
        raise TypeError(f"quirks must be a list of names, such as [{quirks!r}]")
    names = frozenset(quirks)
    if unknown := names.difference(known := get_args(Quirk)):
        raise ValueError(f"quirks: {min(unknown, key=repr)!r} is not one of {', '.join(known)}")
    return names


def has_long_nonce(answer: bytes) -> bool:
    """Whether a client's answer to an authentication request begins SCRAM with a long nonce."""
    found = re.search(rb",n=[^,]*,r=([^,]*)", answer)
    return found is not None and len(found[1]) > _LONGEST_NONCE


def hide_missing_database(reply: bytes, opening: bytes) -> bytes:
    """PgCat's error has the SQLSTATE of a system error, which reads as one that may pass."""
    if not (reply.startswith(b"E") and b"\0C3D000\0" in reply):
        return reply
    user, database = (name or b"" for name in login_of(opening))
    text = b'No pool configured for database: "%b", user: "%b"' % (database, user)
    return error(b"FATAL", b"58000", text)


def fail_first_statement(requests: list[bytes]) -> list[bytes] | None:
    """These messages with the stand-in for a cancel request, or None if they run nothing."""
    for index, request in enumerate(requests):
        if request.startswith(b"Q"):
            return [*requests[:index], query(_STAND_IN), *requests[index + 1 :]]
        if request.startswith((b"P", b"B", b"E")):
            return [*requests[:index], unnamed_parse(_STAND_IN), *requests[index:]]
    return None


def report_as_cancelled(reply: bytes) -> bytes:
    return _CANCELLED if reply.startswith(b"E") and _STAND_IN in reply else reply
