"""How a session's transaction ends: COMMIT or ROLLBACK, with the reset in the same write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import asyncpg

from .._errors import CommitUnknown, TransactionAborted, describe
from .._terms import Terms
from . import control, messages
from .control import Control, Reset
from .framing import Exchange
from .messages import FAILED, IDLE, SYNC
from .session import Session, refuse_streams


async def autocommit(session: Session, sql: str, args: Sequence[Any]) -> Exchange:
    """Send SQL outside a transaction block, with the reset behind it. Does not wait for it."""
    verdict = session.judge(sql)
    refuse_streams(verdict)
    terms, session.terms = session.terms, Terms({})
    if terms.settings:
        if session.shared:
            raise ValueError(
                "autocommit=True cannot apply settings or a role behind a pooler, where they "
                "could reach other clients; use a direct connection. The call, the pool or the "
                f"connection string sets {', '.join(terms.settings)}"
            )
        session.begun = True
        await session.link.ask(Control.session_settings(terms) + SYNC, Exchange(interruptible=True))
    request = messages.query(sql)
    if args:
        session.begun = False  # look up types in a transaction, which a pooler keeps together
        statement = await session.engine.prepare(sql, "", None)
        request = b"".join(session.engine.encode(statement, args)) + SYNC
        await session.link.ask(control.ROLLBACK + SYNC, Exchange())
    session.note(verdict)
    if verdict.opens_transaction:  # and may leave it open
        request += control.ROLLBACK
    # BEGIN is answered by itself, so that a pooler sees an idle session only for a moment,
    # and a cancel request meant for the statement cannot skip the reset unnoticed.
    exchange = Exchange(interruptible=True)
    begin, rest = _fitting_reset(session)
    session.reset = Exchange()
    session.link.send(request + begin + SYNC + rest, exchange, Exchange(), session.reset)
    session.begun = session.ended = True
    return exchange


def autocommit_result(session: Session, exchange: Exchange, sql: str) -> str:
    _check_answered(session, exchange, "the statement")
    tag = messages.read_tag(session.link.check(exchange, sql).tag)
    if exchange.status != IDLE:
        raise TransactionAborted("the script left a transaction open, which was rolled back")
    return tag


def commit(session: Session) -> Exchange:
    """Send COMMIT, with the reset behind it. Does not wait for it."""
    session.link.refresh()  # if it died while the block ran, that is no unknown commit
    session.check_open()
    exchange = Exchange(session.control.usual_commit_reply)
    _end_with(session, session.control.commit, exchange)
    return exchange


def check_commit(session: Session, exchange: Exchange) -> None:
    """Raise unless the transaction is known to have committed."""
    if (exchange.status and exchange.usual) or exchange.tag == control.COMMITTED:
        return
    try:
        _check_answered(session, exchange, "COMMIT")
    except CommitUnknown as unknown:
        if session.terms.read_only and not session.access_changed:
            raise session.link.error() from unknown.__cause__
        raise
    session.link.check(exchange, "COMMIT")
    raise TransactionAborted("the transaction had failed, so the server rolled it back")


def _check_answered(session: Session, exchange: Exchange, what: str) -> None:
    error = messages.read_error(exchange.error) if exchange.error else None
    if isinstance(error, asyncpg.PostgresConnectionError):
        session.link.break_off(describe(error), error)
    elif exchange.status:
        return
    session.link.close("no answer came within grace")
    raise CommitUnknown(
        f"{what} was sent, but {session.link.broken}. It may or may not have taken effect: "
        "look before you repeat the work"
    ) from error or session.link.error().__cause__


def _end_with(session: Session, request: bytes, exchange: Exchange) -> None:
    """One write: given a gap before the reset, a pooler could lend the session as it is."""
    session.reset = Exchange(session.control.usual_reset_reply, b"N")  # no notice for the user
    begin, rest = _fitting_reset(session)
    session.link.send(
        b"".join((request, session.control.unchain, begin, rest)), exchange, session.reset
    )
    session.begun = session.ended = True


def _fitting_reset(session: Session) -> Reset:
    if session.needs_full_reset:
        session.statements.clear()
        return session.control.full_reset
    return session.control.reset


def is_clean(session: Session) -> bool:
    """Is the session as it was at login, with nothing on its way?"""
    reset = session.reset
    return session.engine.reply.finished and (
        not session.begun
        or (session.ended and reset is not None and reset.status == IDLE and not reset.error)
    )


async def recover(session: Session) -> None:
    """Stop what the transaction's task left running, and undo a savepoint that it left."""
    if session.copying_in:
        session.copying_in = False
        session.link.send(messages.COPY_FAIL)
    await session.link.settle()
    while name := session.savepoint_to_undo:
        session.savepoint_to_undo = None
        # If this fails the transaction stays failed, which the next request reports.
        session.link.send(messages.query(f"ROLLBACK TO {name}; RELEASE {name}"), Exchange())
        await session.link.settle()


async def clean_up(session: Session) -> None:
    """Roll back unless the transaction has ended, and see the reset through."""
    session.savepoint_to_undo = None
    await recover(session)
    if session.begun and (not session.ended or _reset_was_cancelled(session)):
        _end_with(session, session.control.rollback, Exchange())
        await session.link.settle()
    if not is_clean(session):
        cause = session.reset and session.reset.error and messages.read_error(session.reset.error)
        session.link.break_off(f"the session could not be reset: {cause}", cause or None)
        raise session.link.error()


def _reset_was_cancelled(session: Session) -> bool:
    """As by a request that was meant for the autocommit statement in front of it."""
    reset = session.reset
    return (
        reset is not None
        and reset.status == FAILED
        and isinstance(messages.read_error(reset.error), asyncpg.QueryCanceledError)
    )
