"""A logged-in session that runs one transaction after another.

BEGIN and the settings wait for the first statement and travel with it, and the reset travels
with COMMIT. So n statements cost n + 1 round trips, and a transaction without any costs none.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Sequence
from time import monotonic
from typing import Any

import asyncpg

from .._errors import CommitUnknown, TransactionAborted, describe
from .._rows import Row
from .._sql import PARSE_SETTINGS, Verdict, judge
from .._terms import Terms
from . import control, messages
from .control import Baseline, Control, Reset
from .engine import Engine, Notice, Prepared, Reply
from .framing import Exchange
from .link import Link
from .messages import FAILED, FLUSH, IDLE, SYNC
from .statements import Cached, Statements, raise_if_stale

_READ_ONLY = "default_transaction_read_only"
_ORDINARY = Verdict()
_SNAPSHOT_FREE = judge("SAVEPOINT s")


class Session:
    """Used by one task at a time: the transaction's, or the supervisor's after a failure."""

    def __init__(self, link: Link, engine: Engine, baseline: Baseline) -> None:
        self.link = link
        self.engine = engine
        self.pooled = baseline.pooled
        self.control = Control(baseline)
        self._writable = baseline.writable
        self._read_only_at_login = engine.reported(_READ_ONLY)
        self.executions = 0  # requests so far that could have run a user's SQL
        self.copying_in = False
        self.has_custom_codecs = False
        # A lane's encoder, and the description of the columns that it is for.
        self.last_copy: tuple[Callable[[list[Row]], bytes], list[bytes]] | None = None
        self._statements = Statements()
        self.schema_version = 0
        self._reset: Exchange | None = None
        self._savepoint_to_undo: str | None = None
        self.lend(Terms({}), None, 0)
        engine.round_trip = self.round_trip

    def lend(self, terms: Terms, notices: list[Notice] | None, schema_version: int) -> None:
        """Get ready for a transaction. Nothing is sent yet."""
        if schema_version != self.schema_version:
            self.forget_statements(schema_version)
        self.terms = terms
        self.engine.notices = notices
        self.begun = False
        self.ended = False
        self._access_changed = False
        self._first = _ORDINARY  # decides how to begin, if that is still to do
        self._deferred = b""  # commands that wait for the next request
        self._closes = b""  # those of them that outlast a savepoint's rollback
        self._caching = not self.pooled
        self._needs_full_reset = False
        self._context: Hashable = None
        if not PARSE_SETTINGS.isdisjoint(terms.settings):
            self._context = tuple(i for i in terms.settings.items() if i[0] in PARSE_SETTINGS)

    def forget_statements(self, schema_version: int) -> None:
        self.schema_version = schema_version
        self._statements.clear()
        self.engine.forget_types()
        self.last_copy = None

    # Statements.

    async def fetch(
        self, sql: str, args: Sequence[Any], limit: int, record_class: type | None
    ) -> tuple[list[Any], bytes | None, bool]:
        """The rows, the tag, and whether the statement ran to its end."""
        if (reused := self.cached(sql, record_class)) is not None:
            try:
                reply = self.engine.bind(reused.statement, args, limit)
            except asyncpg.DataError:
                reused = None  # perhaps the argument misfits only the types from before a migration
        if reused is None:
            reply = self.engine.bind(await self.prepare(sql, record_class), args, limit)
        elif monotonic() >= reused.ask_at:
            self.engine.output.insert(0, memoryview(reused.question()))
            reply.for_asyncpg, reply.for_asyncpg_after = False, b"tE"
        await self._send(reply)
        if not reply.status:
            raise self.link.error()
        if reused is not None:
            if reply.for_asyncpg_after and reply.kept[0].startswith(b"t"):
                reused.check_answer(reply.kept[0])
            if reply.failure is not None:
                raise_if_stale(reply.failure)
        return reply.result()  # type: ignore[no-any-return]

    async def execute(self, sql: str) -> str:
        """Run SQL without arguments, which may be a script. Gives the last tag."""
        verdict = self.admit(sql)
        if verdict.statements > 1 or (self.begun and not self._deferred):
            await self.catch_up()
            request = messages.query(sql)
        else:
            request = self.take_lead() + messages.command(sql) + SYNC
        self.executions += 1
        exchange = await self.link.ask(request, Exchange(interruptible=True), sql)
        return messages.read_tag(exchange.tag)

    def cached(self, sql: str, record_class: type | None) -> Cached | None:
        """The statement, admitted, if it is prepared already."""
        if not (self._caching and isinstance(sql, str)):
            return None
        cached = self._statements.get(self._key(sql, record_class))
        if cached is not None:
            self._note(cached.verdict)
        return cached

    async def prepare(self, sql: str, record_class: type | None, *, keep: bool = True) -> Prepared:
        keep = keep and self._caching
        verdict = self.admit(sql)
        keep = keep and verdict.cacheable and not verdict.manages_prepared
        key = self._key(sql, record_class)
        name = self._statements.new_name() if keep else ""
        executions = self.executions
        try:
            statement = await self.engine.prepare(sql, name, record_class)
        except BaseException as error:
            if keep:
                self._statements.discard(name)
            if isinstance(error, asyncpg.PostgresError):
                vars(error)["query"] = sql
            raise
        self.executions = executions  # asyncpg's look-ups of types are not the user's SQL
        if keep:
            self._statements.put(key, Cached(statement, verdict))
        return statement

    def judge(self, sql: str) -> Verdict:
        return judge(sql, self.standard_strings)

    @property
    def standard_strings(self) -> bool:
        return self.engine.reported("standard_conforming_strings") == "on"

    def admit(self, sql: str, *, streaming: bool = False) -> Verdict:
        """Refuse SQL that has no place in a transaction, and take note of the rest."""
        verdict = self.judge(sql)
        if verdict.ending:
            raise ValueError(
                f"{verdict.ending} would end the transaction and drop its settings. Leave the "
                "block to commit, raise an exception to roll back, or use tx.savepoint(); run a "
                "script with its own transactions by pool.execute(sql, autocommit=True)"
            )
        if not streaming:
            _refuse_streams(verdict)
        self._note(verdict)
        return verdict

    def _note(self, verdict: Verdict) -> None:
        self._first = verdict
        if verdict.reshapes:
            self._caching = False
            self._needs_full_reset |= verdict.manages_prepared
        if verdict.changes_access:
            self._access_changed = True

    def _key(self, sql: str, record_class: type | None) -> Hashable:
        # The reported values also catch a function or a reload that changed them.
        reported = self.engine.reported
        return sql, record_class, self._context, reported("TimeZone"), reported("DateStyle")

    async def listen(self, sql: str) -> None:
        """Run LISTEN commands for the life of the session, which is then never lent."""
        await self.link.ask(messages.query(sql), Exchange())

    # Requests.

    def take_lead(self) -> bytes:
        """What must go in front of the next request. Call it only to send it."""
        if not self.begun:
            self.begun = True
            return self.control.opening(self.terms, self._first)
        self.check_open()
        lead, self._deferred, self._closes = self._deferred, b"", b""
        return lead

    def check_open(self) -> None:
        if self.link.broken is not None:
            raise self.link.error()
        if self.begun and self.link.replies.status == IDLE:
            raise TransactionAborted("the server reports that the transaction is over")

    @property
    def failed(self) -> bool:
        """Does the server hold the transaction to be failed or over?"""
        return self.link.broken is not None or (
            self.begun and self.link.replies.status in (IDLE, FAILED)
        )

    async def catch_up(self) -> None:
        """Send the lead by itself, before a simple query, which cannot share its Sync."""
        if lead := self.take_lead():
            await self.link.ask(lead + SYNC, Exchange(interruptible=True))

    def close_cursor(self, name: str) -> None:
        self._deferred += messages.close_portal(name)
        self._closes += messages.close_portal(name)

    def _send(self, reply: Reply) -> Awaitable[object]:
        """Send what asyncpg has just written. Await the result to wait for the reply."""
        request = self.engine.take_output()
        if self._deferred or not self.begun:
            request = self.take_lead() + request
        self.link.send(request, reply)
        self.executions += 1
        return self.link.wait(reply)

    async def round_trip(self, reply: Reply) -> Any:
        if self.engine.output[-1][-len(FLUSH) :] == FLUSH:
            return await self._describe(self.engine.take_output(), reply)
        await self._send(reply)
        if not reply.status:
            raise self.link.error()
        return reply.result()

    async def _describe(self, request: bytes, reply: Reply) -> Prepared:
        """asyncpg ends a Parse with a Flush. We make it a Sync, as in every other request."""
        description = messages.NO_DATA
        try:
            lead = self.take_lead()
            request = self._statements.take_closes() + lead + request[: -len(FLUSH)] + SYNC
            exchange = await self.link.ask(request, Exchange(keep=b"tTn", interruptible=True))
            description = b"".join(exchange.kept)
        finally:
            if not reply.finished:
                self.engine.feed(description)
        return reply.result()

    # Savepoints.

    async def savepoint(self, name: str) -> None:
        # Never interrupted: a failed SAVEPOINT would leave nothing to roll back to.
        self._first = _SNAPSHOT_FREE
        request = self.take_lead() + messages.command(f"SAVEPOINT {name}") + SYNC
        await self.link.ask(request, Exchange())

    def release(self, name: str) -> None:
        self._deferred += messages.command(f"RELEASE {name}")

    def undo(self, name: str) -> None:
        """Have `recover` roll back to this savepoint."""
        self._savepoint_to_undo = name
        self._deferred = self._closes

    # Endings.

    async def autocommit(self, sql: str, args: Sequence[Any]) -> Exchange:
        """Send SQL outside a transaction block, with the reset behind it. Does not wait for it."""
        verdict = self.judge(sql)
        _refuse_streams(verdict)
        terms, self.terms = self.terms, Terms({})
        if terms.settings:
            if self.pooled:
                raise ValueError(
                    "autocommit=True cannot apply settings or a role behind a pooler, where they "
                    "could reach other clients; use a direct connection"
                )
            self.begun = True
            await self.link.ask(
                Control.session_settings(terms) + SYNC, Exchange(interruptible=True)
            )
        request = messages.query(sql)
        if args:
            self.begun = False  # look up types in a transaction, which a pooler keeps together
            statement = await self.engine.prepare(sql, "", None)
            request = b"".join(self.engine.encode(statement, args)) + SYNC
            await self.link.ask(control.ROLLBACK + SYNC, Exchange())
        self._note(verdict)
        if verdict.opens_transaction:  # and may leave it open
            request += control.ROLLBACK
        # BEGIN is answered by itself, so that a pooler sees an idle session only for a moment,
        # and a cancel request meant for the statement cannot skip the reset unnoticed.
        exchange = Exchange(interruptible=True)
        begin, rest = self._fitting_reset()
        self._reset = Exchange()
        self.link.send(request + begin + SYNC + rest, exchange, Exchange(), self._reset)
        self.begun = self.ended = True
        return exchange

    def autocommit_result(self, exchange: Exchange, sql: str) -> str:
        self._check_answered(exchange, "the statement")
        tag = messages.read_tag(self.link.check(exchange, sql).tag)
        if exchange.status != IDLE:
            raise TransactionAborted("the script left a transaction open, which was rolled back")
        return tag

    def commit(self) -> Exchange:
        """Send COMMIT, with the reset behind it. Does not wait for it."""
        self.link.refresh()  # if it died while the block ran, that is no unknown commit
        self.check_open()
        exchange = Exchange(self.control.usual_commit_reply)
        self._end_with(self.control.commit, exchange)
        return exchange

    def check_commit(self, exchange: Exchange) -> None:
        """Raise unless the transaction is known to have committed."""
        if (exchange.status and exchange.usual) or exchange.tag == control.COMMITTED:
            return
        try:
            self._check_answered(exchange, "COMMIT")
        except CommitUnknown as unknown:
            if self.terms.read_only and not self._access_changed:
                raise self.link.error() from unknown.__cause__
            raise
        self.link.check(exchange, "COMMIT")
        raise TransactionAborted("the transaction had failed, so the server rolled it back")

    def _check_answered(self, exchange: Exchange, what: str) -> None:
        error = messages.read_error(exchange.error) if exchange.error else None
        if isinstance(error, asyncpg.PostgresConnectionError):
            self.link.break_off(describe(error), error)
        elif exchange.status:
            return
        self.link.close("no answer came within grace")
        raise CommitUnknown(
            f"{what} was sent, but {self.link.broken}. It may or may not have taken effect: "
            "look before you repeat the work"
        ) from error or self.link.error().__cause__

    def stopped_being_writable(self, error: BaseException) -> bool:
        """Is this error the server's doing, rather than the caller's own read-only mode?"""
        return (
            isinstance(error, asyncpg.ReadOnlySQLTransactionError)
            and self._writable
            and not (self.terms.read_only or self._access_changed)
        )

    @property
    def reports_read_only(self) -> bool:
        """Between transactions: has the server said that it no longer takes writes?"""
        return self._writable and self.engine.reported(_READ_ONLY) != self._read_only_at_login

    def _end_with(self, request: bytes, exchange: Exchange) -> None:
        """One write: given a gap before the reset, a pooler could lend the session as it is."""
        self._reset = Exchange(self.control.usual_reset_reply, b"N")  # no notice for the user
        begin, rest = self._fitting_reset()
        self.link.send(
            b"".join((request, self.control.unchain, begin, rest)), exchange, self._reset
        )
        self.begun = self.ended = True

    def _fitting_reset(self) -> Reset:
        if self._needs_full_reset:
            self._statements.clear()
            return self.control.full_reset
        return self.control.reset

    @property
    def clean(self) -> bool:
        """Is the session as it was at login, with nothing on its way?"""
        reset = self._reset
        return self.engine.reply.finished and (
            not self.begun
            or (self.ended and reset is not None and reset.status == IDLE and not reset.error)
        )

    async def recover(self) -> None:
        """Stop what the transaction's task left running, and undo a savepoint that it left."""
        if self.copying_in:
            self.copying_in = False
            self.link.send(messages.COPY_FAIL)
        await self.link.settle()
        while name := self._savepoint_to_undo:
            self._savepoint_to_undo = None
            # If this fails the transaction stays failed, which the next request reports.
            self.link.send(messages.query(f"ROLLBACK TO {name}; RELEASE {name}"), Exchange())
            await self.link.settle()

    async def clean_up(self) -> None:
        """Roll back unless the transaction has ended, and see the reset through."""
        self._savepoint_to_undo = None
        await self.recover()
        if self.begun and (not self.ended or self._reset_was_cancelled()):
            self._end_with(self.control.rollback, Exchange())
            await self.link.settle()
        if not self.clean:
            cause = self._reset and self._reset.error and messages.read_error(self._reset.error)
            self.link.break_off(f"the session could not be reset: {cause}", cause or None)
            raise self.link.error()

    def _reset_was_cancelled(self) -> bool:
        """As by a request that was meant for the autocommit statement in front of it."""
        reset = self._reset
        return (
            reset is not None
            and reset.status == FAILED
            and isinstance(messages.read_error(reset.error), asyncpg.QueryCanceledError)
        )


def _refuse_streams(verdict: Verdict) -> None:
    if verdict.streams:
        raise ValueError("COPY with STDIN or STDOUT needs one of the transaction's copy_* methods")
