"""The one way for a statement with arguments or rows: bind, send, confirm and decode.

Arguments are encoded for the types that we remember, which another client's migration may have
changed. There are three ways to go on from that, unseen:

- The first call of a transaction is rolled back, and made again.
- A later statement is bound inside a savepoint, which is released before it is executed. If
  binding fails, we roll back to that savepoint and describe the statement anew. Nothing is written
  inside it, so it takes no transaction id.
- If binding worked and only the description differs, the execution stands, provided that the new
  description would have led to the same one.
"""

from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, TypeAlias

import asyncpg
from trio.lowlevel import checkpoint

from .._errors import STALE_STATEMENT
from .._prepared import PreparedStatement, ReadNotCommitted, raise_if_stale, stale
from .._protocol import (
    NO_COMMANDS,
    BatchNotices,
    Commands,
    Data,
    Flight,
    Notice,
    Pieces,
    Step,
    commands,
    messages,
)
from .._routes import GUARD_SAVEPOINT, WROTE, news_in
from .._steps import BYTES_PER_STEP, run_steps
from .._values import LargeArguments, items_of
from .describe import describe_afresh, describe_and_remember, from_description, recall
from .ending import clean_up
from .script import undo_savepoint
from .session import Session
from .state import Event
from .transaction_id import flight_of_writes, take_id
from .types import decode

Request: TypeAlias = tuple[str, Sequence[Any]]  # SQL and its arguments
# Its rows, its CommandComplete, the statement, and its notices if those were asked for.
Outcome: TypeAlias = tuple[list[Any], bytes, PreparedStatement, list[Notice] | None]
# A statement in the next flight, with its arguments and their encoding.
Bound: TypeAlias = tuple[PreparedStatement, Sequence[Any], Data]

# A flight is sent once it reaches this size, or `_most_steps`. That bounds memory, and the time
# that other tasks wait while we encode.
MOST_BYTES = 256 * 1024
ONLY_BIND = Step(messages.BIND_COMPLETE)
_TYPES_CHANGED = "the types of its parameters or columns have changed"
# While binding, these come from other transactions or from the caller, and not from a migration.
_NOT_FROM_A_MIGRATION = (
    asyncpg.OperatorInterventionError,
    asyncpg.LockNotAvailableError,
    asyncpg.TransactionRollbackError,
)


class _Checks:
    """What a flight has in front of its Binds. The usual flight has nothing."""

    def __init__(self) -> None:
        self.discards_plans = False
        self.parsed: set[PreparedStatement] = set()
        self.guarded: dict[PreparedStatement, int] = {}  # each with the number of its step
        self.unnamed: PreparedStatement | None = None  # it lasts until the next Parse with no name

    def has_parsed(self, statement: PreparedStatement) -> bool:
        if statement not in self.parsed or statement.traits.needs_custom_plan:
            return False
        return bool(statement.name) or self.unnamed is statement

    def failed_in_guard(self, flight: Flight) -> bool:
        """Did it fail after a guard's SAVEPOINT and before its RELEASE, perhaps by a migration?"""
        return (
            bool(flight.error)
            and flight.own_commands_left == 1
            and len(flight.results) in self.guarded.values()
            and not isinstance(messages.read_error(flight.error), _NOT_FROM_A_MIGRATION)
        )


class Execution:
    """One call's statements, in as few flights as can be. Subclasses change these defaults."""

    execute = messages.EXECUTE
    portal = b""
    keeps_rows = True
    notices: BatchNotices | None = None
    repeats_statement = False  # all requests have the same SQL, which is described at most once

    # The next flight.
    _bound: list[Bound]
    _requests: list[Data]
    _join: Callable[[list[Any]], Data] = b"".join
    _most_steps = 500
    _steps: list[Step]
    _only_reads = True
    _has_records = False  # the types in one may have to be looked up before its transaction ends
    _checks: _Checks | None = None

    async def run(
        self,
        session: Session,
        requests: Iterable[Request],
        record_class: type | None = None,
        outcomes: list[Outcome] | None = None,
    ) -> list[Outcome]:
        """Appends an outcome for each request. A single call's transaction may end within this."""
        self._session, self._record_class = session, record_class
        self._outcomes = outcomes = [] if outcomes is None else outcomes
        self._bound, self._requests, self._steps = [], [], []
        statements, current = session.statements, session.current
        # An iterator may change what it has yielded, so its arguments cannot be encoded again.
        can_repeat = not hasattr(requests, "__next__")
        is_first_call = can_repeat and not session.executions
        self._guards = not is_first_call and session.route.guards_statements
        statement, last_sql, size = None, None, 0
        try:
            for sql, args in requests:
                if size >= MOST_BYTES or len(self._steps) >= self._most_steps:
                    size = await self._flush()
                    if statement not in current.confirmed:  # it has turned out stale
                        statement = None
                if not (statement and sql is last_sql and self.repeats_statement):
                    statement, last_sql = None, sql
                    if can_repeat and not current.reshaped and isinstance(sql, str):
                        key = record_class, sql, session.scope
                        statement = statements.find(key) or recall(session, sql, record_class)
                if statement is None:
                    size = await self._flush()  # the statement may depend on those before it
                    statement = await self._describe(sql)
                elif (
                    statements.tenant_may_have_changed or current.is_wary or not statement.is_plain
                ):
                    session.note(sql, statement.traits, statement.effects)
                if type(args) is not tuple:
                    args = tuple(items_of(args))
                try:
                    values: Data = statement.codec.encode(args)
                except LargeArguments:
                    statement, values = await self._encode_large(statement, args)
                except asyncpg.DataError:
                    statement, values = await self._encode_afresh(statement, args)
                size += self._bind(statement, args, values)
            if self._steps:
                await self._exchange(may_end=current.is_single_call)
        except BaseException as error:
            if self._checks is not None and self._checks.discards_plans:
                statements.plans_not_discarded()
            self._checks, self._only_reads = None, True
            if not isinstance(error, STALE_STATEMENT):
                raise
            if not isinstance(error, ReadNotCommitted):
                session.forget_descriptions()
            if not is_first_call or session.state == "broken":
                raise
        else:
            return outcomes
        return await self._replay(requests)

    async def resume(self, session: Session, statement: PreparedStatement) -> list[Outcome]:
        """Go on with the portal that an earlier execution has left suspended."""
        self._session, self._outcomes, self._only_reads = session, [], statement.is_pure
        self._bound, self._requests, self._steps = (
            [(statement, (), b"")],
            [self.execute],
            [Step(b"")],
        )
        await self._exchange(may_end=False)
        return self._outcomes

    async def _describe(self, sql: str) -> PreparedStatement:
        return await describe_and_remember(self._session, sql, self._record_class)

    def _bind(self, statement: PreparedStatement, args: Sequence[Any], values: Data) -> int:
        """Add it to the next flight. Gives the size of its request."""
        session, checks = self._session, self._checks
        statements, current = session.statements, session.current
        if current.leftovers is not None:
            current.leftovers.note_arguments(args)
        is_guarded = self._guards and statement not in current.confirmed
        if checks is not None and statement in checks.guarded:
            is_guarded = False
        parse = NO_COMMANDS
        if checks is None or statements.discards_plans or not checks.has_parsed(statement):
            parse = statements.recheck(statement, is_guarded=is_guarded, is_later=self._guards)
        names = self.portal + statement.name_in_bind
        request = b"B" + messages.int32(4 + len(names) + len(values)) + names + values
        step = ONLY_BIND
        if is_guarded or parse is not NO_COMMANDS or statements.discards_plans:
            before, after = self._around_bind(statement, parse, is_guarded=is_guarded)
            request = before.request + request + after.request
            reply = before.reply + messages.BIND_COMPLETE + after.reply
            step = Step(reply, before.count + after.count)
        self._bound.append((statement, args, values))
        self._requests += request, self.execute
        self._steps.append(step)
        if not statement.is_pure:
            self._only_reads = False
            if statement.traits.writes_rows:
                current.note_write()
        elif statement.has_records:
            self._has_records = True
        return len(request)

    def _around_bind(
        self, statement: PreparedStatement, parse: Commands, *, is_guarded: bool
    ) -> tuple[Commands, Commands]:
        statements, route = self._session.statements, self._session.route
        checks = self._checks = self._checks or _Checks()
        before, after = parse, NO_COMMANDS
        if parse is not NO_COMMANDS:
            checks.parsed.add(statement)
        checks.unnamed = None if is_guarded or parse is NO_COMMANDS else statement
        if is_guarded:
            checks.guarded[statement] = len(self._steps)
            before, after = route.start_guard + before, route.end_guard
        if statements.discards_plans:
            statements.plans_discarded()
            checks.discards_plans, before = True, route.discard_plans + before
        return before, after

    async def _flush(self) -> int:
        """Gives the size of the next flight, which is then empty."""
        if self._steps:
            await self._exchange(may_end=False)
            self._bound, self._requests, self._steps = [], [], []
        return 0

    async def _send(self, *, may_end: bool) -> Flight:
        """Send the next flight, and wait for its reply."""
        session = self._session
        statements, route = session.statements, session.route
        event: Event = "read" if self._only_reads else "execute"
        after = commands.SYNC_OPEN
        is_proven = statements.knows_routines and monotonic() < statements.catalog.current_until
        if self._only_reads and session.has_only_read and is_proven:
            event, after = "read and test", route.commit_matters
            # A flight with its own ending frees a pooler's session by itself, so a cancel request
            # that the pooler forwards late could reach another client.
            if (
                may_end
                and route.orders_cancels
                and not (session.has_begun or session.current.effects or self._has_records)
            ):
                event = "read and end"
                after = route.after_single_read(
                    statements.watched_schema, statements.reset_discards_plans
                )
        before = session.take_preamble()
        if self._checks is not None:  # as for a statement that is new here, and may evict another
            before = statements.take_closes({bound[0].name for bound in self._bound}) + before
        # The question for an id would take the snapshot, so it must not follow a lone LOCK or SET.
        may_write = not self._only_reads and (
            self._bound[-1][0].traits.takes_snapshot
            or any(bound[0].traits.takes_snapshot for bound in self._bound)
        )
        if may_write:
            flight = flight_of_writes(session, before, self._join(self._requests), self._steps)
        else:
            request = self._join([before.request, *self._requests, after.request])
            flight = Flight(request, before, self._steps, after.reply, interruptible=True)
        if self.notices is not None or not self.keeps_rows:
            # Only a block's test has rows of our own, and those must not be dropped.
            keeps_rows = self.keeps_rows or event == "read and test"
            flight.configure(keeps_rows=keeps_rows, notices=self.notices)
        await session.send(event, flight).wait()
        if may_write:
            take_id(session, flight)
        return flight

    async def _exchange(self, *, may_end: bool) -> None:
        """Send, confirm and decode."""
        session, bound, checks = self._session, self._bound, self._checks
        sent_at = 0 if checks is None else monotonic()
        flight = await self._send(may_end=may_end)
        details, unfinished = flight.details, None
        if details is not None or not flight.status:
            unfinished = await self._confirm(flight)
        if checks is not None and not (flight.error or unfinished):
            for statement in checks.parsed:
                session.statements.parsed(statement, sent_at)

        decoded, confirmed = 0, session.current.confirmed
        for number, (pieces, tag) in enumerate(flight.results):
            statement = bound[number][0]
            confirmed.add(statement)
            if not (pieces and self.keeps_rows):
                rows = []
            elif len(pieces) == 1 and (row := statement.codec.decode_row(pieces[0])) is not None:
                rows = [row]
            else:
                if decoded >= BYTES_PER_STEP:
                    decoded = 0
                    await checkpoint()
                decoded += sum(map(len, pieces))
                rows = await decode(session, statement, pieces)
            notices = None if details is None else details.notices.get(number)
            self._outcomes.append((rows, tag, statement, notices))
        if flight.error and not unfinished:
            raise self._error_of(flight)
        self._checks, self._only_reads = None, True
        if unfinished:
            await self._run_again(unfinished, checks if flight.error else None)

    # The rest is for an argument that is large or refused, or a reply that is not as usual.

    async def _encode_large(
        self, statement: PreparedStatement, args: Sequence[Any]
    ) -> tuple[PreparedStatement, Data]:
        try:
            return statement, await self._encode_in_steps(statement, args)
        except asyncpg.DataError:
            return await self._encode_afresh(statement, args)

    async def _encode_in_steps(self, statement: PreparedStatement, args: Sequence[Any]) -> Data:
        values = await run_steps(statement.codec.encode_in_steps(args))
        if isinstance(values, Pieces):
            self._join = Pieces
        return values

    async def _encode_afresh(
        self, statement: PreparedStatement, args: Sequence[Any]
    ) -> tuple[PreparedStatement, Data]:
        """Perhaps an argument misfits only the types from before a migration.

        Nothing that is queued is sent for this, so a bad one does the same whatever we remember.
        """
        session = self._session
        # Even one that has just run may be out of date, since the server casts an integer.
        if not statement.declares_types:
            old, statement = (
                statement,
                await describe_afresh(session, statement.sql, self._record_class),
            )
            if not old.matches(statement.described):
                session.statements.database.forget()
        try:
            return statement, await self._encode_in_steps(statement, args)
        except asyncpg.DataError as error:
            self._explain(error)
            raise error from error.__cause__

    def _explain(self, error: Exception) -> None:
        """A subclass may say which of its requests had the refused argument."""

    def _executions(self, bound: Bound) -> list[tuple[Sequence[Any], Data]]:
        """The arguments and their encoding, for each execution of one step."""
        return [bound[1:]]

    async def _confirm(self, flight: Flight) -> list[Bound] | None:
        """Compare the descriptions that came with ours. Gives the statements to run again."""
        session, bound, checks = self._session, self._bound, self._checks
        if not flight.status:
            raise session.error()
        if flight.walked.rows:
            session.note_that_commit_matters()
        done, descriptions = len(flight.results), flight.walked.descriptions
        if is_recoverable := checks is not None and checks.failed_in_guard(flight):
            await session.ask("prepare", undo_savepoint(GUARD_SAVEPOINT))
            session.statements.rolled_back()
            descriptions.pop(done, None)
        for number, answers in descriptions.items():
            if number < len(bound) and not bound[number][0].matches(answers):
                if session.has_ended or (flight.error and not is_recoverable):
                    raise stale(_TYPES_CHANGED)
                if not await self._adopt(number, answers):
                    del flight.results[number:]
                    return bound[number:]
        if is_recoverable:
            return bound[done:]
        # After an error, the types in an anonymous record can no longer be looked up.
        if flight.error and any(statement.has_records for statement, _, _ in bound[:done]):
            raise self._error_of(flight)
        return None

    async def _adopt(self, number: int, answers: list[bytes]) -> bool:
        """A statement has run under a new description. False if it can simply be run again."""
        session, bound = self._session, self._bound
        old = bound[number][0]
        session.forget_descriptions()
        new = await from_description(
            session, old.sql, old.name, old.traits, answers[:2], self._record_class
        )
        uses = [at for at, one in enumerate(bound) if one[0] is old]
        if all(old.ran_as(new, *one) for at in uses for one in self._executions(bound[at])):
            for at in uses:
                bound[at] = new, *bound[at][1:]
            return True
        if not all(statement.is_read for statement, _, _ in bound[number:]):
            raise stale(_TYPES_CHANGED)
        if self.portal:
            session.current.close_cursor(self.portal.decode())
        return False

    async def _run_again(self, unfinished: list[Bound], failed: _Checks | None) -> None:
        session, first = self._session, unfinished[0][0]
        if failed is not None:
            if failed.discards_plans:
                session.statements.plans_not_discarded()
            # It now needs no guard. So if no migration was at fault, it gives its own error.
            if not first.matches((await self._describe(first.sql)).described):
                session.forget_descriptions()
        requests = [(one[0].sql, args) for one in unfinished for args, _ in self._executions(one)]
        await self.run(session, requests, self._record_class, self._outcomes)

    async def _replay(self, requests: Iterable[Request]) -> list[Outcome]:
        """Twice, since a read that was stopped may then turn out to be stale too."""
        session, outcomes = self._session, self._outcomes
        for is_last_try in (False, True):
            if session.has_ended and not session.statements.knows_routines:
                # The read may have called a new routine, and left what no rollback undoes.
                await clean_up(session)
            session.restart()
            outcomes.clear()
            try:
                return await self.run(session, requests, self._record_class, outcomes)
            except STALE_STATEMENT:
                if is_last_try or session.state == "broken":
                    raise
        raise AssertionError

    def _error_of(self, flight: Flight) -> Exception:
        bound, done = self._bound, len(flight.results)
        if done < len(bound):
            statement = bound[done][0]
            error = messages.read_error(flight.error, statement.sql)
            was_parsed = self._checks is not None and statement in self._checks.parsed
            raise_if_stale(error, trusted=not was_parsed)
            return error
        error = messages.read_error(flight.error)
        if (news := news_in(error)) is None:
            return error
        if news == WROTE:
            for statement, _, _ in bound:
                statement.note_write()
        return ReadNotCommitted("the schema has changed under a read, which was rolled back")


class FirstRow(Execution):
    execute = messages.execute("", 1)


class WithoutRows(Execution):
    keeps_rows = False
