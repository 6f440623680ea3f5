"""SQL that has no arguments and whose rows nobody reads: scripts, and savepoints."""

from .._protocol import NO_COMMANDS, Commands, Flight, Step, commands, messages
from .admission import admit, refuse_parameters, traits_of
from .session import Session
from .state import Event
from .transaction_id import (
    finish_writing,
    flight_of_writes,
    question_after_undo,
    question_alone,
    take_id,
)

PARSED_AND_BOUND = Step(messages.PARSE_COMPLETE + messages.BIND_COMPLETE)


async def run_script(session: Session, sql: str) -> str:
    """Gives the last tag."""
    if session.route.splits_scripts and not session.current.is_single_call:
        # Its settings and savepoints must reach each server that may run a later statement.
        traits = await traits_of(session, sql)
        is_refused = traits.ending or traits.streams or traits.has_parameters
        if (traits.savepoints or traits.changes_setting) and not is_refused:
            start = 0
            for end in traits.ends[:-1]:
                await _run_whole(session, sql[start:end])
                start = end
            sql = sql[start:]
    return await _run_whole(session, sql)


async def _run_whole(session: Session, sql: str) -> str:
    traits = await admit(session, sql)
    refuse_parameters(traits)
    preamble = session.take_preamble(before_snapshot=traits.before_snapshot)
    only_savepoints = traits.statements == len(traits.savepoints)
    is_read = traits.is_read and not (traits.effects or session.statements.effects.of(traits))
    event: Event = "read" if only_savepoints or is_read else "execute"
    may_write = event == "execute" and traits.takes_snapshot
    if may_write and traits.statements == 1:
        flight = flight_of_writes(session, preamble, messages.command(sql), [PARSED_AND_BOUND])
        take_id(session, await session.ask(event, flight.configure(keeps_rows=False), sql))
        return messages.read_tag(flight.results[0][1])
    if preamble.request and traits.statements <= 1:
        request = preamble.request + messages.command(sql) + messages.SYNC
    else:
        await send_alone(session, preamble)
        preamble, request = NO_COMMANDS, messages.query(sql)
    flight = Flight(request, preamble, interruptible=True).configure(keeps_rows=False)
    questions = question_alone(session) if may_write else []
    if traits.rolls_back_to_savepoint and not may_write:
        questions = question_after_undo(session)
    return await finish_writing(session, session.send(event, flight, *questions), sql, questions)


async def send_alone(session: Session, ours: Commands) -> None:
    """Before a simple query. If these failed with no Sync of their own, it would get no reply."""
    if ours.request:
        await session.ask("prepare", Flight(ours.request + messages.SYNC, ours, interruptible=True))


async def savepoint(session: Session, name: str) -> None:
    """Never interrupted: a failed SAVEPOINT would leave nothing to roll back to."""
    ours = session.take_preamble(before_snapshot=True) + commands.command(f"SAVEPOINT {name}")
    await session.ask("read", Flight.of(ours + commands.SYNC_OPEN))


def undo_savepoint(name: str) -> Flight:
    """Not as one script, which Pgpool-II would send to its primary alone.

    Its standbys would then keep the savepoint's settings, or its error.
    """
    undo = commands.command(f"ROLLBACK TO {name}") + commands.command(f"RELEASE {name}")
    return Flight.of(undo + commands.SYNC_OPEN)
