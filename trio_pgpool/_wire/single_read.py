"""When a read may go out with its COMMIT, so that its whole transaction is one round trip."""

import asyncpg

from .._prepared import PreparedStatement, ReadNotCommitted
from . import commands
from .session import Session


def is_pure(statement: PreparedStatement) -> bool:
    # The guard sees a write, but not a NOTIFY or a foreign table's: those only the catalog tells.
    return statement.is_read and not (statement.shared.wrote or statement.has_records)


def ending_for_read(session: Session) -> bytes:
    """What follows pure statements that are all of their transaction. Nothing, if it cannot."""
    statements = session.statements
    # Such a flight frees a pooler's session by itself, so a cancel request that the pooler
    # forwards late could reach another client.
    if (
        session.has_begun
        or session.current.effects
        or not (statements.knows_reads() and session.stream.orders_cancels)
    ):
        return b""
    return session.commands.after_read(statements.watched_schema, statements.reset_discards_plans)


def raise_if_not_committed(
    error: asyncpg.PostgresError, statements: list[PreparedStatement]
) -> None:
    """For the error of a flight with such an ending: was it the guard's?"""
    if (news := commands.news_in(error)) is None:
        return
    if news == commands.WROTE:
        for statement in statements:
            statement.shared.wrote = True
    raise ReadNotCommitted("the schema has changed under a read, which was rolled back")
