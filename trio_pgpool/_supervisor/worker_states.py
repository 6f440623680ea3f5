"""The states of a worker. Only `Worker` keeps one, and only as this table allows."""

from typing import Literal, TypeAlias

State: TypeAlias = Literal[
    "starting",
    "connecting",
    "retrying",
    "waking",
    "idle",
    "pinging",
    "busy",
    "resetting",
    "cleaning",
    "draining",
    "closed",
    "failed",
    "expiring",
    "resting",
    "retired",
]

_AFTER_LOGIN: tuple[State, ...] = ("idle", "failed", "retired")
_WITH_CHECKOUT: tuple[State, ...] = ("idle", "cleaning", "draining", "closed")

TRANSITIONS: dict[State, tuple[State, ...]] = {
    # It logs in: for the first time, to replace a session, after a failure, or after a rest.
    "starting": _AFTER_LOGIN,
    "connecting": _AFTER_LOGIN,
    "retrying": _AFTER_LOGIN,
    "waking": _AFTER_LOGIN,
    "idle": ("busy", "pinging", "closed", "expiring", "retired"),
    "pinging": ("idle", "closed", "retired"),
    # A transaction's own task uses the session, while ours sleeps.
    "busy": ("resetting", *_WITH_CHECKOUT),
    # The transaction is over, and only the reset's reply is owed.
    "resetting": _WITH_CHECKOUT,
    # The transaction has left a query running, or nothing but a rollback can end it.
    "cleaning": ("idle", "draining", "closed"),
    # The pool has shrunk, so it retires once its checkout has ended, unless the pool grows again.
    "draining": ("busy", "cleaning", "retired"),
    # It logs out and backs off: after losing or replacing a session, or after a failed login.
    "closed": ("connecting", "retired"),
    "failed": ("retrying", "retired"),
    # It logs out after `idle_timeout`, and then waits until a request needs it.
    "expiring": ("resting", "retired"),
    "resting": ("waking", "retired"),
    "retired": (),
}

LOGGING_IN = frozenset[State]({"starting", "connecting", "retrying", "waking"})
UP = frozenset[State]({"idle", "pinging", "busy", "resetting", "cleaning", "draining"})
FAILING = frozenset[State]({"failed", "retrying"})  # its last login failed
DORMANT = frozenset[State]({"expiring", "resting", "waking"})  # it logged out for lack of use
RETIRING = frozenset[State]({"draining", "retired"})
