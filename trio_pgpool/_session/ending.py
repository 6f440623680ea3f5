"""How a session's transaction ends, and how the session becomes clean again."""

import contextlib
from math import inf
from time import monotonic

import asyncpg
import trio

from .._errors import TransactionAborted, describe_for_log
from .._protocol import UNKNOWN_REPLY, Commands, Flight, messages
from .._routes import keeping_session
from .._sql import Effect
from .._transport import was_cancelled
from .fence import fence_error
from .script import undo_savepoint
from .session import Session
from .transaction_id import (
    TransactionId,
    UnansweredCommit,
    question_after_undo,
    take_id,
    unknown_outcome,
)

_UNKNOWN_OUTCOME = (asyncpg.PostgresConnectionError, asyncpg.StatementCompletionUnknownError)
_TRIES = 3
_COMMITTED = messages.command_complete("COMMIT")
_WITHOUT_ID = (
    "there is no transaction id to ask about, as after a query that changed no row, but NOTIFY and "
    "foreign tables need none"
)


async def commit(session: Session, grace: float) -> UnansweredCommit | None:
    """Gives None if the transaction has committed, or had nothing to commit.

    If the answer is lost and the server can be asked, it gives what to ask about. Otherwise it
    raises. It does not wait for the reset.
    """
    current = session.current
    if monotonic() > session.stream.fresh_until:
        session.poll()  # if it died while the block ran, that is no unknown commit
    if session.has_only_read and current.is_single_call and session.state == "broken":
        return None  # the call has its rows, and repeating it would gain nothing
    session.check_usable()
    if session.has_only_read:
        _end_reads(session)
        session.check_usable()
        return None
    *checks, flight = _end(session, "COMMIT")
    deadline = inf
    try:
        await flight.wait()
    except trio.Cancelled:
        # Too late to cancel, and the caller must learn the outcome. The cancellation stands,
        # and is raised at the caller's next checkpoint. Half the time is kept for asking.
        deadline = trio.current_time() + grace
        with trio.move_on_after(grace / 2 if current.id_row else grace, shield=True):
            await flight.wait()
    # This comes first, since Pgpool-II can answer COMMIT as usual in a transaction that has failed.
    if checks and checks[0].error:
        assert current.options.fence is not None
        raise fence_error(checks[0], current.options.fence)
    if flight.status and flight.details is None:
        session.report_migration()
        return None
    if not (flight.status or _COMMITTED in flight.walked.tags) and current.id_row:
        session.hang_up("no answer came in time (grace)")
        return UnansweredCommit(
            TransactionId.read(current.id_row),
            current.options.settings.get("synchronous_commit", ""),
            min(deadline, trio.current_time() + grace),
            session.error(),
        )
    session.report_migration()
    if _COMMITTED in flight.walked.tags:
        if current.leftovers is not None:
            current.leftovers.refuse_useless_lock()
        return None
    if is_in_doubt(session, flight):
        # Except on a standby, even a read-only transaction may notify.
        may_notify = session.writes and session.reported.get("in_hot_standby") != "on"
        if current.is_read_only and not may_notify:
            raise session.error()
        why = "the server itself is unsure" if flight.status else _WITHOUT_ID
        raise unknown_outcome("COMMIT", session.error(), why)
    # Behind some poolers our own commands go in front of COMMIT, and the server refuses those.
    with contextlib.suppress(asyncpg.InFailedSQLTransactionError):
        session.check(flight, "COMMIT")
    raise TransactionAborted("the transaction had failed, so the server rolled it back")


def is_in_doubt(session: Session, flight: Flight) -> bool:
    """For a flight that may have committed. If it is in doubt, the session is given up."""
    error = messages.read_error(flight.error) if flight.error else None
    if isinstance(error, _UNKNOWN_OUTCOME):
        # The reason is logged, and a trigger or a foreign server may have quoted a row.
        session.abort(f"the answer was {describe_for_log(error)}", error)
    elif flight.status:
        return False
    session.hang_up("no answer came in time (grace)")
    return True


def _end_reads(session: Session) -> None:
    """In one flight if it can be, which saves the server a packet and the client a read."""
    route, statements, current = session.route, session.statements, session.current
    # A cancel request that a pooler forwards late could hit the COMMIT, and so skip the reset.
    if (
        current.effects
        or current.leftovers
        or not (route.orders_cancels and statements.knows_routines)
    ):
        _end(session, "COMMIT")
    else:
        ending = route.after_read_block(statements.watched_schema, statements.reset_discards_plans)
        session.send("end", Flight.of(ending, is_silent=True))


def _end(session: Session, verb: str) -> tuple[Flight, ...]:
    """One write: given a gap before the reset, a pooler could lend the session as it is.

    Gives the fence's flight, if there is one, and then that of the verb.
    """
    route, statements, current = session.route, session.statements, session.current
    committed, full = verb == "COMMIT", False
    if current.effects or statements.reset_discards_plans:
        session.expect_migration()
        full = needs_full_reset(session)
    if full:
        reset = route.reset(statements.watched_schema, True, full=True)
    else:
        reset = route.usual_reset(statements.watched_schema, statements.reset_discards_plans)
    if session.has_stray_cancel:
        reset = keeping_session(reset)
    ending = route.ending(verb, full=full)
    before, after = leftover_questions(session, committed=committed)
    if after:
        request = before + ending.request.removesuffix(messages.SYNC) + after + messages.SYNC
        outcome = Flight.of(Commands(request, UNKNOWN_REPLY))
        collecting_answers(session, outcome, committed=committed)
    else:
        outcome = Flight.of(ending)
    flights: tuple[Flight, ...] = (outcome,)
    if committed and current.options.fence is not None:
        check = route.fence(current.options.fence, by_name=not current.effects)
        flights = Flight.of(check), outcome
    session.send("end", *flights, Flight.of(reset, is_silent=True))
    return flights


def needs_full_reset(session: Session) -> bool:
    """Call this only to send that reset."""
    current, statements = session.current, session.statements
    if statements.knows_routines and not (
        current.ran_ddl or Effect.OUTLASTS_RESET in current.effects
    ):
        return False
    statements.all_deallocated()
    return True


def leftover_questions(session: Session, *, committed: bool) -> tuple[bytes, bytes]:
    """Those about what the transaction leaves on its session, if anyone needs to know."""
    leftovers = session.current.leftovers
    if leftovers is None or session.has_ended:
        return b"", b""
    names = session.statements.catalog.routines.custom_settings | session.current.custom_settings
    return leftovers.questions(committed=committed, routines_set=names)


def collecting_answers(session: Session, flight: Flight, *, committed: bool) -> None:
    """Also if the caller has left by the time that they come."""
    leftovers = session.current.leftovers
    assert leftovers is not None

    def take(flight: Flight) -> None:
        if flight.status and not flight.error:
            leftovers.answered(flight.text_rows, session.route.login.tracked_parameters)
        else:
            has_failed = flight.error and _COMMITTED not in flight.walked.tags
            leftovers.unanswered(committed=committed and not has_failed)

    flight.configure(is_silent=flight.is_silent, on_settled=take)


async def recover(session: Session) -> None:
    """Stop what the transaction's task left running, and undo a savepoint that it left."""
    if session.state == "copying":
        session.stop_copy(messages.COPY_FAIL, [])
    await session.stream.settle()
    while name := session.current.take_savepoint_to_undo():
        if session.state != "over":
            await _roll_back_to(session, name)


async def _roll_back_to(session: Session, savepoint: str) -> None:
    """If this fails the transaction stays failed, which the next request reports."""
    for _ in range(_TRIES):  # again, if a cancel request that a proxy forwarded late hits it
        questions = question_after_undo(session)
        flight = session.send("prepare", undo_savepoint(savepoint), *questions)
        for question in questions:  # `settle` would cancel it
            await question.wait()
            take_id(session, question)
        await session.stream.settle()
        if not was_cancelled(flight):
            return


async def clean_up(session: Session) -> None:
    """Roll back unless the transaction has ended, and see the reset through.

    A session with a stray cancel request is left in an empty transaction, and must be replaced.
    """
    session.current.take_savepoint_to_undo()
    await recover(session)
    for _ in range(_TRIES):  # again, if a cancel request hits the reset or it finds a new routine
        if _is_reset(session):
            return
        _end(session, "ROLLBACK")
        await session.stream.settle()
    if not _is_reset(session):
        session.abort("the session could not be reset")
        raise session.error()


def _is_reset(session: Session) -> bool:
    is_kept = session.state == "open" and session.has_ended and session.has_stray_cancel
    return is_kept or session.state == "clean"
