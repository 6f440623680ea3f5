"""How a session's transaction ends, and how the session becomes clean again."""

from time import monotonic

import asyncpg
import trio

from .._errors import CommitUnknown, TransactionAborted, describe
from .._protocol import UNKNOWN_REPLY, Commands, Flight, messages
from .._sql import Effect
from .script import undo_savepoint
from .session import Session

_UNKNOWN_OUTCOME = (asyncpg.PostgresConnectionError, asyncpg.StatementCompletionUnknownError)
_COMMITTED = messages.command_complete("COMMIT")


async def commit(session: Session, grace: float) -> None:
    """Raises unless the transaction is known to have committed, or to have had nothing to commit.

    It does not wait for the reset.
    """
    if monotonic() > session.stream.fresh_until:
        session.poll()  # if it died while the block ran, that is no unknown commit
    session.check_usable()
    flight = _end(session, "COMMIT")
    if session.has_only_read:
        return session.check_usable()
    try:
        await flight.wait()
    except trio.Cancelled:
        # Too late to cancel, and the caller must learn the outcome. The cancellation stands,
        # and is raised at the caller's next checkpoint.
        with trio.move_on_after(grace, shield=True):
            await flight.wait()
    session.report_migration()
    if flight.status and flight.details is None:
        return None
    if _COMMITTED in flight.walked.tags:
        if (leftovers := session.current.leftovers) is not None:
            leftovers.refuse_useless_lock()
        return None
    try:
        check_answered(session, flight, "COMMIT")
    except CommitUnknown as unknown:
        if session.current.options.read_only and not session.current.access_changed:
            raise session.error() from unknown.__cause__
        raise
    session.check(flight, "COMMIT")
    raise TransactionAborted("the transaction had failed, so the server rolled it back")


def check_answered(session: Session, flight: Flight, what: str) -> None:
    error = messages.read_error(flight.error) if flight.error else None
    if isinstance(error, _UNKNOWN_OUTCOME):
        session.abort(describe(error), error)
    elif flight.status:
        return
    session.hang_up("no answer came within grace")
    raise CommitUnknown(
        f"{what} was sent, but {session.error()}. It may or may not have taken effect: "
        "look before you repeat the work"
    ) from error or session.error().__cause__


def _end(session: Session, verb: str) -> Flight:
    """One write: given a gap before the reset, a pooler could lend the session as it is."""
    route, statements, current = session.route, session.statements, session.current
    committed, full = verb == "COMMIT", False
    if current.effects or statements.reset_discards_plans:
        session.expect_migration()
        full = needs_full_reset(session)
    if full:
        reset = route.reset(statements.watched_schema, True, full=True)
    else:
        reset = route.usual_reset(statements.watched_schema, statements.reset_discards_plans)
    ending = route.ending(verb, full=full)
    before, after = leftover_questions(session, committed=committed)
    if after:
        request = before + ending.request.removesuffix(messages.SYNC) + after + messages.SYNC
        outcome = Flight.of(Commands(request, UNKNOWN_REPLY))
        collecting_answers(session, outcome, committed=committed)
    else:
        outcome = Flight.of(ending)
    return session.send("end", outcome, Flight.of(reset, is_silent=True))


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
    routines = session.statements.database.catalog.routines
    return leftovers.questions(committed=committed, routines_set=routines.custom_settings)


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
        session.send_more("stop copy", messages.COPY_FAIL)
    await session.stream.settle()
    while name := session.current.take_savepoint_to_undo():
        if session.state != "over":
            # If this fails the transaction stays failed, which the next request reports.
            session.send("prepare", undo_savepoint(name))
            await session.stream.settle()


async def clean_up(session: Session) -> None:
    """Roll back unless the transaction has ended, and see the reset through."""
    session.current.take_savepoint_to_undo()
    await recover(session)
    for _ in range(3):  # again, if a cancel request hits the reset or it finds a new routine
        if session.state == "clean":
            return
        _end(session, "ROLLBACK")
        await session.stream.settle()
    if session.state != "clean":
        session.abort("the session could not be reset")
        raise session.error()
