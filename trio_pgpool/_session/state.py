"""The states of a session. Only `Session` keeps one, and only this table changes it.

Two kinds of event move it. Each flight has one, which tells what we ask of the server. And when
the server has answered all that we sent, its ReadyForQuery tells what came of that: the session
is `idle`, `in transaction` or `in failed transaction`. From any state, a session can break.

    clean -> open <-> failed, copying -> ending -> clean
"""

from typing import Literal, TypeAlias

State: TypeAlias = Literal[
    "clean", "asking", "open", "failed", "copying", "over", "reading", "ending", "broken"
]
Event: TypeAlias = Literal[
    "ask",  # a question of our own, outside any of the user's transactions
    "prepare",  # a step inside the transaction that runs none of the user's SQL
    "execute",  # the user's SQL, which may write
    "read",  # SQL that writes nothing, as far as we know
    "read and test",  # likewise, and the server tells if the transaction's COMMIT would matter
    "start copy",
    "copy data",
    "stop copy",
    "read and end",  # a whole transaction that stores nothing, with its reset
    "execute and end",  # an autocommit statement, with the reset behind it
    "end",  # COMMIT or ROLLBACK, likewise
    "idle",
    "in transaction",
    "in failed transaction",
    "break",
]

_ANSWERS: dict[Event, State] = {
    "idle": "over",
    "in transaction": "open",
    "in failed transaction": "failed",
    "break": "broken",
}
_WORK: dict[Event, State] = {
    "prepare": "open",
    "execute": "open",
    "read": "open",
    "read and test": "open",
    "start copy": "copying",
    "execute and end": "ending",
    "end": "ending",
}

TRANSITIONS: dict[State, dict[Event, State]] = {
    # As at login. BEGIN travels in front of a transaction's first flight.
    "clean": {**_WORK, "ask": "asking", "read and end": "reading", "break": "broken"},
    # A login or a ping. It may open a transaction of its own, and must end it.
    "asking": {
        "ask": "asking",
        "in transaction": "asking",
        "in failed transaction": "asking",
        "idle": "clean",
        "break": "broken",
    },
    # A whole read may follow a question that has kept its transaction open.
    "open": {**_WORK, **_ANSWERS, "read and end": "reading"},
    # The server refuses all but a rollback, to a savepoint or of everything.
    "failed": {**_WORK, **_ANSWERS},
    # The server takes nothing but COPY's data, and its end.
    "copying": {**_ANSWERS, "copy data": "copying", "stop copy": "open"},
    # No transaction is open, yet the session is not reset. SQL would run without its settings.
    "over": {**_ANSWERS, "execute and end": "ending", "end": "ending"},
    # If anything in that flight fails, the rest is skipped, and the transaction stays open.
    "reading": {**_ANSWERS, "idle": "clean"},
    # The reset is on its way. If a cancel request hits it, it is sent again.
    "ending": {**_ANSWERS, "idle": "clean"},
    "broken": {},
}
