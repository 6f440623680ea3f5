"""SQL outside a transaction block, with the reset behind it in the same write."""

from collections.abc import Sequence
from typing import Any

import asyncpg

from .._errors import TransactionAborted, forbid_retry
from .._prepared import PreparedStatement
from .._protocol import NO_COMMANDS, Column, Data, Flight, Step, commands, messages
from .._routes import BEGIN_READ_COMMITTED
from .._sql import SqlTraits
from .admission import refuse_parameters, refuse_streams, traits_of
from .describe import describe
from .ending import collecting_answers, is_in_doubt, leftover_questions, needs_full_reset
from .execution import Execution
from .script import send_alone
from .session import Session
from .transaction_id import unknown_outcome


async def autocommit(
    session: Session, sql: str, args: Sequence[Any], with_rows: bool, record_class: type | None
) -> tuple[list[Any], str, tuple[Column, ...]]:
    """Gives the rows, the tag and the columns."""
    traits = await traits_of(session, sql)
    refuse_streams(traits)
    if not args:
        refuse_parameters(traits)
    session.note(sql, traits, session.statements.effects.of(traits))
    binds = bool(args) or with_rows
    session.route.refuse_autocommit(session.current.options, traits, binds=binds)
    sql = session.route.on_primary(sql)
    call = _Autocommit(session, sql, traits, with_rows=with_rows)
    if not binds:
        return [], await call.run_script(), ()
    try:
        # As an iterator, so that nothing remembered is used and nothing is run again.
        ((rows, tag, statement, _),) = await call.run(session, iter([(sql, args)]), record_class)
    except Exception as error:
        if call.has_committed:
            forbid_retry(error, "the statement has committed, but its rows could not be read")
        raise
    return rows, messages.read_tag(tag), statement.description.columns if with_rows else ()


class _Autocommit(Execution):
    def __init__(self, session: Session, sql: str, traits: SqlTraits, *, with_rows: bool) -> None:
        self.keeps_rows = with_rows
        self.has_committed = False
        self._prefix = ""  # our own SQL, in front of a script
        self._session, self._sql, self._traits = session, sql, traits
        self._set_up, self._before = session.route.autocommit_settings(session.current.options)

    async def run_script(self) -> str:
        route = self._session.route
        await send_alone(self._session, self._set_up)
        # Some poolers send a simple query ahead of earlier commands that have had no Sync. So a
        # clean start goes with a lone statement in the extended protocol, or in a script's text.
        if not route.clean_start.request or self._set_up.request:
            request = messages.query(self._sql)
        elif self._traits.statements <= 1:
            request = messages.command(self._sql) + messages.SYNC
        else:
            # The server decodes the whole text and finds its literals before it runs any of it.
            if "\\" in self._sql or not self._sql.isascii():
                begin = commands.command(BEGIN_READ_COMMITTED)  # which keeps the session for us
                await send_alone(self._session, route.clean_start + begin)
            self._before, self._prefix = NO_COMMANDS, route.clean_start_in_script
            request = messages.query(self._prefix + self._sql)
        return (await self._send_with_reset(request, ())).last_tag

    async def _describe(self, sql: str) -> PreparedStatement:
        """In a transaction, which a pooler keeps on one session."""
        statement = await describe(self._session, sql, self._traits, self._record_class)
        # No COMMIT can be held back if the types change from here on. So the server is told for
        # which ones the arguments are encoded, and converts them if it must.
        statement.declare_types()
        await send_alone(self._session, commands.ROLLBACK + self._set_up)
        return statement

    async def _send(self, *, may_end: bool) -> Flight:
        flight = await self._send_with_reset(
            self._join([*self._requests, messages.SYNC]), self._steps
        )
        if self._bound[0][0].has_records:  # their types are looked up once the reset is done
            await self._session.stream.settle()
        return flight

    async def _send_with_reset(self, request: Data, steps: Sequence[Step]) -> Flight:
        session, traits = self._session, self._traits
        statements, leftovers = session.statements, session.current.leftovers
        flight = Flight(self._before.request + request, self._before, steps, interruptible=True)
        flight.configure(keeps_rows=self.keeps_rows)
        # The reset's BEGIN is answered by itself. So a pooler sees an idle session only for a
        # moment, and a cancel request meant for the statement cannot skip the reset unnoticed.
        start = commands.ROLLBACK if traits.opens_transaction else NO_COMMANDS
        start += commands.command(BEGIN_READ_COMMITTED)
        _, questions = leftover_questions(session, committed=True)
        begin = Flight(start.request + questions + messages.SYNC).configure(is_silent=True)
        if questions:
            collecting_answers(session, begin, committed=True)
        reset = session.route.rest_of_reset(
            statements.watched_schema,
            statements.reset_discards_plans,
            full=needs_full_reset(session),
        )
        session.expect_migration()
        session.send("execute and end", flight, begin, Flight.of(reset, is_silent=True))
        await flight.wait()
        if questions:
            await begin.wait()
        session.report_migration()
        if is_in_doubt(session, flight):
            why = "autocommit=True leaves no transaction id to ask about"
            raise unknown_outcome("the statement", session.error(), why)
        if flight.error:
            error: asyncpg.PostgresError = messages.read_error(flight.error, self._sql)
            if self._prefix and (position := getattr(error, "position", None)):
                vars(error)["position"] = str(int(position) - len(self._prefix))
            raise (
                error
                if traits.is_atomic
                else forbid_retry(error, "a part of it may have committed")
            )
        if flight.status != messages.IDLE:
            raise TransactionAborted("the script left a transaction open, which was rolled back")
        self.has_committed = True
        if leftovers is not None and traits.is_read:
            leftovers.refuse_useless_lock()
        return flight
