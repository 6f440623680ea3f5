"""Learns a transaction's id before its COMMIT is sent, so that a lost answer can be settled.

Until the server has given an id, the question follows each statement that may write, in the same
write. Its row is kept as it came, and is read only if the answer to COMMIT is lost.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from .._errors import CommitUnknown, ConnectionLost, PoolError
from .._protocol import NO_COMMANDS, Commands, Data, Flight, Step, commands, messages
from .session import Session

_SECONDS_TO_2000 = 946_684_800  # from which PostgreSQL counts a timestamp's microseconds


class TransactionId(NamedTuple):
    """All but the first are None where the server refuses the WAL functions."""

    number: int
    position: int | None  # in the WAL. Its commit record can only come after this
    server_started_at: Decimal | None
    replayed_to: int | None  # where that server's recovery ended; None after a clean start

    @classmethod
    def read(cls, row: bytes) -> "TransactionId":
        number, position, started, replayed_to = (
            None if value is None else int.from_bytes(value) for value in messages.read_row(row)
        )
        assert number is not None
        started_at = (
            None if started is None else Decimal(f"{started + _SECONDS_TO_2000 * 10**6}e-6")
        )
        return cls(number, position, started_at, replayed_to)


class UnansweredCommit(NamedTuple):
    """A COMMIT that the server can be asked about."""

    transaction: TransactionId
    synchronous_commit: str  # if the transaction's settings name it
    deadline: float  # for the verdict
    loss: PoolError  # why the session broke

    def unknown(self, why: str) -> CommitUnknown:
        return unknown_outcome("COMMIT", self.loss, why)

    def rolled_back(self) -> PoolError:
        error = ConnectionLost(f"COMMIT was sent, but {self.loss}. The server has rolled it back")
        error.__cause__ = self.loss.__cause__
        return error._with_retryable(self.loss.retryable)


def unknown_outcome(what: str, loss: PoolError, why: str) -> CommitUnknown:
    error = CommitUnknown(
        f"{what} was sent, but {loss}. It may or may not have taken effect ({why}): "
        "look before you repeat the work"
    )
    error.__cause__ = loss.__cause__
    return error


def flight_of_writes(
    session: Session, before: Commands, request: Data, steps: Sequence[Step]
) -> Flight:
    """These steps, and then the question if it is needed. Pass it to `take_id` once answered."""
    current, route = session.current, session.route
    if current.needs_id:
        # SQL with lasting effects may have dropped our prepared statements, as DEALLOCATE ALL does.
        questions = route.unprepared_id_questions if current.effects else route.id_questions
        question, step = questions[current.writes_rows]
        request, steps = request + question, [*steps, step]
    request = before.request + request + messages.SYNC
    return Flight(request, before, steps, commands.SYNC_OPEN.reply, interruptible=True)


def question_alone(session: Session) -> list[Flight]:
    """To send behind a script or a COPY, whose flights have room for nothing else. One or none."""
    return [flight_of_writes(session, NO_COMMANDS, b"", ())] if session.current.needs_id else []


def take_id(session: Session, flight: Flight) -> None:
    if rows := flight.take_own_result():
        session.current.note_id(rows[0])


def question_after_undo(session: Session) -> list[Flight]:
    """To send behind a ROLLBACK TO, since a write that fails skips its own. One or none."""
    return question_alone(session) if session.current.writes_rows else []


async def finish_writing(
    session: Session, flight: Flight, sql: str, questions: list[Flight]
) -> str:
    """Wait for a script or a COPY, and for the `question_alone` behind it. Gives the last tag."""
    await (questions[0] if questions else flight).wait()
    session.check(flight, sql)
    for question in questions:
        take_id(session, session.check(question))
    return flight.last_tag
