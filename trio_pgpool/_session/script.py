"""SQL that has no arguments and whose rows nobody reads: scripts, and savepoints."""

from .._protocol import NO_COMMANDS, Commands, Flight, commands, messages
from .admission import admit, refuse_parameters
from .session import Session
from .state import Event


async def run_script(session: Session, sql: str) -> str:
    """Gives the last tag."""
    traits = await admit(session, sql)
    refuse_parameters(traits)
    preamble = session.take_preamble(before_snapshot=traits.before_snapshot)
    if preamble.request and traits.statements <= 1:
        request = preamble.request + messages.command(sql) + messages.SYNC
    else:
        await send_alone(session, preamble)
        preamble, request = NO_COMMANDS, messages.query(sql)
    flight = Flight(request, preamble, interruptible=True).configure(keeps_rows=False)
    only_savepoints = traits.statements == len(traits.savepoints)
    is_read = traits.is_read and not (traits.effects or session.statements.effects.of(traits))
    event: Event = "read" if only_savepoints or is_read else "execute"
    return (await session.ask(event, flight, sql)).last_tag


async def send_alone(session: Session, ours: Commands) -> None:
    """Before a simple query. If these failed with no Sync of their own, it would get no reply."""
    if ours.request:
        await session.ask("prepare", Flight(ours.request + messages.SYNC, ours, interruptible=True))


async def savepoint(session: Session, name: str) -> None:
    """Never interrupted: a failed SAVEPOINT would leave nothing to roll back to."""
    ours = session.take_preamble(before_snapshot=True) + commands.command(f"SAVEPOINT {name}")
    await session.ask("read", Flight.of(ours + commands.SYNC_OPEN))


def undo_savepoint(name: str) -> Flight:
    return Flight(messages.query(f"ROLLBACK TO {name}; RELEASE {name}"))
