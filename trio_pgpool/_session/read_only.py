"""What a session shows of whether its server takes writes."""

import asyncpg

from .session import Session

# Where PostgreSQL refuses a write of its own accord. A trigger or a foreign table that gives the
# same SQLSTATE does so from elsewhere.
_READ_ONLY_CHECKS = ("PreventCommandIfReadOnly", "PreventCommandDuringRecovery")


def refused_as_read_only(session: Session, error: asyncpg.PostgresError) -> bool:
    """Could this 25006 be the server's doing, rather than the caller's or the schema's?"""
    if session.current.options.read_only or session.current.access_changed:
        return False
    source = getattr(error, "server_source_function", None)
    return source is None or source in _READ_ONLY_CHECKS


def says_read_only(session: Session, was_standby: bool) -> bool:
    """By the parameters that a server reports unasked, with its next reply after they change.

    Behind a pooler, that reply may have gone to another client.
    """
    reported = session.reported
    if reported.get("default_transaction_read_only") == "on":
        return True
    return was_standby and reported.get("in_hot_standby", "on") == "on"
