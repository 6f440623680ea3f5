"""How a session's transaction ends, and how the session becomes clean again."""

from collections.abc import Sequence
from typing import Any

import asyncpg
import trio

from .._errors import CommitUnknown, TransactionAborted, describe, forbid_retry
from .._protocol import Column, PendingReply, messages
from .._sql import Effect
from . import commands, flights
from .guard import note, refuse_parameters, refuse_streams, traits_of
from .prepare import describe_statement
from .proxies import ON_PRIMARY
from .results import split_results
from .server_info import BEGIN
from .session import Session
from .types import decode

_UNKNOWN_OUTCOME = (asyncpg.PostgresConnectionError, asyncpg.StatementCompletionUnknownError)


async def commit(session: Session, grace: float) -> None:
    """Raises unless the transaction is known to have committed. Does not wait for the reset."""
    session.stream.refresh()  # if it died while the block ran, that is no unknown commit
    session.check_usable()
    reply = _end(session, commit=True)
    try:
        await session.stream.wait(reply)
    except trio.Cancelled:
        # Too late to cancel, and the caller must learn the outcome. The cancellation stands,
        # and is raised at the caller's next checkpoint.
        with trio.move_on_after(grace, shield=True):
            await session.stream.wait(reply)
    session.report_migration()
    if (reply.status and reply.usual) or reply.tag == commands.COMMITTED:
        return
    if (leftovers := session.current.leftovers) and reply.keep and commands.COMMITTED in reply.kept:
        leftovers.refuse_useless_lock()
        return
    try:
        _check_answered(session, reply, "COMMIT")
    except CommitUnknown as unknown:
        if session.current.options.read_only and not session.current.access_changed:
            raise session.error() from unknown.__cause__
        raise
    session.stream.check(reply, "COMMIT")
    raise TransactionAborted("the transaction had failed, so the server rolled it back")


async def autocommit(
    session: Session, sql: str, args: Sequence[Any], with_rows: bool, record_class: type | None
) -> tuple[list[Any], str, tuple[Column, ...]]:
    """Run SQL outside a transaction block, with the reset behind it. Gives rows, tag, columns."""
    traits = await traits_of(session, sql)
    refuse_streams(traits)
    if not args:
        refuse_parameters(traits)
    note(session, sql, traits, session.statements.effects.of(traits))
    options, leftovers = session.current.options, session.current.leftovers
    if leftovers is not None:
        leftovers.note_arguments(args)
    if options.settings and session.baseline.shared and not session.baseline.proxy.keeps_session:
        raise ValueError(
            "autocommit=True cannot apply settings or a role behind this pooler, which may lend "
            "the session out before it is reset; use a direct connection or PgBouncer. The call, "
            f"the pool or the connection string sets {', '.join(options.settings)}"
        )
    if traits.leaves_state and session.commands.may_be_freed:
        raise ValueError(
            "autocommit=True cannot SET, lock or make temporary objects for the session behind "
            "this pooler, which may lend it out before it is reset; use a direct connection"
        )
    if session.baseline.proxy.opens_transactions and (args or with_rows):
        raise ValueError(
            "autocommit=True takes no arguments and gives no rows behind Pgpool-II in raw mode, "
            "which would open a transaction around the statement; use a direct connection"
        )
    if session.baseline.proxy.balances:
        sql = ON_PRIMARY + sql
    request, statement = messages.query(sql), None
    if args or with_rows:  # described in a transaction, which a pooler keeps on one session
        statement = await describe_statement(session, sql, traits, record_class)
        # No COMMIT can be held back here if the types have changed since. So the server is told
        # for which ones the arguments are encoded, and converts them if it must.
        request = messages.describe(sql, "", statement.description.parameters)
        request += bytes(session.codec.encode(statement.coder, args)) + messages.SYNC
    set_up = commands.ROLLBACK if statement else b""
    if options.settings and session.baseline.shared:
        # The open transaction keeps the pooler from lending the session out with our settings on
        # it. No Sync follows its COMMIT, so the server skips the statement if that fails.
        set_up += BEGIN
        request = messages.command("COMMIT") + request
    if set_up := set_up + session.opening.session_settings(options):
        await session.ask(flights.preamble_alone(set_up))
    if traits.opens_transaction:
        request += commands.ROLLBACK
    _, questions = _questions(session, committed=True)
    flight = flights.autocommit(
        request, _unusual_reset(session, True, questions), with_rows=with_rows
    )
    _, _, (reply, answers, _) = flight
    if questions:
        _collect_answers(session, answers, committed=True)
    session.send(flight)
    await session.stream.wait(reply)
    if questions:
        await session.stream.wait(answers)
    session.report_migration()
    _check_answered(session, reply, "the statement")
    if reply.error:
        error = messages.read_error(reply.error, sql)
        raise error if traits.is_atomic else forbid_retry(error, "a part of it may have committed")
    if reply.status != messages.IDLE:
        raise TransactionAborted("the script left a transaction open, which was rolled back")
    if leftovers is not None and traits.is_read:
        leftovers.refuse_useless_lock()
    if not (statement and with_rows):
        return [], messages.read_tag(reply.tag), ()
    result = split_results(reply.kept, b"")[0]
    try:
        statement.confirm(result.described)
        if statement.has_records:
            await session.stream.settle()
        rows = await decode(session, statement, result.pieces)
        return rows, messages.read_tag(reply.tag), statement.description.columns
    except Exception as error:
        forbid_retry(error, "the statement has committed, but its rows could not be read")
        raise


def _check_answered(session: Session, reply: PendingReply, what: str) -> None:
    error = messages.read_error(reply.error) if reply.error else None
    if isinstance(error, _UNKNOWN_OUTCOME):
        session.abort(describe(error), error)
    elif reply.status:
        return
    session.hang_up("no answer came within grace")
    raise CommitUnknown(
        f"{what} was sent, but {session.error()}. It may or may not have taken effect: "
        "look before you repeat the work"
    ) from error or session.error().__cause__


def _end(session: Session, commit: bool) -> PendingReply:
    ours, statements = session.commands, session.statements
    end = ours.commit
    if session.current.effects or statements.reset_discards_plans:
        reset, usual_reset = _unusual_reset(session, False), b""
        if commit and _needs_full_reset(session):
            end = ours.unusual_commit(True)
    else:
        reset, usual_reset = ours.reset(statements.watched_schema), ours.usual_reset_reply
    end, usual_end = (end, ours.usual_commit_reply) if commit else (ours.rollback, b"")
    before, after = _questions(session, committed=commit)
    if not after:
        return session.send(flights.ending(end, reset, usual_end, usual_reset))
    end = before + end.removesuffix(messages.SYNC) + after + messages.SYNC
    flight = flights.ending(end, reset, b"", usual_reset)
    _collect_answers(session, flight[2][0], committed=commit)
    return session.send(flight)


def _questions(session: Session, *, committed: bool) -> tuple[bytes, bytes]:
    """Those about what the transaction leaves on its session, if anyone needs to know."""
    leftovers, catalog = session.current.leftovers, session.statements.database.catalog
    if leftovers is None or session.has_ended:
        return b"", b""
    return leftovers.questions(committed=committed, routines_set=catalog.routines.custom_settings)


def _collect_answers(session: Session, reply: PendingReply, *, committed: bool) -> None:
    leftovers = session.current.leftovers
    assert leftovers is not None

    def take(reply: PendingReply) -> None:
        if reply.status and not reply.error:
            rows = b"".join(piece for piece in reply.kept if piece.startswith(b"D"))
            leftovers.answered(messages.read_text_rows(rows), session.baseline.pooler_parameters)
        else:
            has_failed = reply.error and commands.COMMITTED not in reply.kept
            leftovers.unanswered(committed=committed and not has_failed)

    reply.keep, reply.kept, reply.on_settled = b"CD", [], take


def _needs_full_reset(session: Session) -> bool:
    current = session.current
    is_known = session.statements.knows_routines and not current.ran_ddl
    return not is_known or Effect.OUTLASTS_RESET in current.effects


def _unusual_reset(session: Session, autocommit: bool, questions: bytes = b"") -> bytes:
    current, statements = session.current, session.statements
    current.is_migrating = Effect.CHANGES_SCHEMA in current.effects and not session.has_ended
    if full := _needs_full_reset(session):
        statements.all_deallocated()
    return session.commands.unusual_reset(
        statements.watched_schema,
        discards_plans=statements.reset_discards_plans,
        full=full,
        autocommit=autocommit,
        questions=questions,
    )


async def recover(session: Session) -> None:
    """Stop what the transaction's task left running, and undo a savepoint that it left."""
    if session.state == "copying":
        session.send(flights.COPY_FAIL)
    await session.stream.settle()
    while name := session.current.take_savepoint_to_undo():
        if session.state != "over":
            # If this fails the transaction stays failed, which the next request reports.
            session.send(flights.undo_savepoint(name))
            await session.stream.settle()


async def clean_up(session: Session) -> None:
    """Roll back unless the transaction has ended, and see the reset through."""
    session.current.take_savepoint_to_undo()
    await recover(session)
    for _ in range(3):  # again, if a cancel request hits the reset or it finds a new routine
        if session.state == "clean":
            return
        _end(session, commit=False)
        await session.stream.settle()
    if session.state != "clean":
        session.abort("the session could not be reset")
        raise session.error()
