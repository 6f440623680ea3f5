"""One server session, which runs one transaction after another.

BEGIN and the settings wait for the first statement and travel with it. With one more for the
ending, n statements cost n + 1 round trips, and a transaction without any costs none.
"""

import socket
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, TypeVar

import asyncpg

from .._asyncpg import Protocol
from .._config import BeginOptions, Host
from .._errors import ConnectionLost, PoolError, TransactionAborted, describe
from .._prepared import StatementCache
from .._protocol import NO_COMMANDS, Commands, Flight, Listener, Notice, Notices, commands, messages
from .._routes import NEW_SCHEMA, ROUTINES_CHANGED, Proxy, Route, news_in
from .._sql import Effect, SqlTraits
from .._transport import Address, MessageStream, Poller, Tls
from .._values import Codec
from .current import CurrentTransaction
from .state import TRANSITIONS, Event, State

T = TypeVar("T")

_STATUS_EVENTS: dict[int, Event] = {
    messages.IDLE: "idle",
    messages.IN_TRANSACTION: "in transaction",
    messages.FAILED: "in failed transaction",
}
_MAY_WRITE = frozenset({"execute", "execute and end", "start copy"})
_RUN_SQL = _MAY_WRITE | {"read", "read and test", "read and end"}
_END = frozenset({"end", "execute and end", "read and end"})
_SHAPE_DESCRIPTIONS = ("TimeZone", "DateStyle", "client_encoding")
_TELL_READ_ONLY = ("default_transaction_read_only", "in_hot_standby")


class Session(Listener):
    """Used by one task at a time: the transaction's, or its worker's.

    Only its own methods change its fields. Its parts (`stream`, `route`, `statements`, `codec` and
    `current`) are for the packages that speak the protocol, and not for those above them.
    """

    # From `establish` on:
    proxy: Proxy
    route: Route
    statements: StatementCache
    codec: Codec

    def __init__(
        self, sock: socket.socket, tls: Tls | None, address: Address, poller: Poller
    ) -> None:
        self.state: State = "clean"
        self.stream = MessageStream(sock, tls, address, poller, self, self._broke)
        self.reported = self.stream.replies.parameters
        self.current = CurrentTransaction(BeginOptions({}), is_single_call=False)
        # Of the current transaction:
        self.has_begun = False  # its first flight is sent
        self.has_ended = False  # its COMMIT, ROLLBACK or autocommit statement is sent
        self.executions = 0  # the flights so far that have run the user's SQL
        self.writes = 0  # those of them that may have written
        self.likely_writes = 0  # less those that are reads unless a routine has just changed
        self.has_only_read = True  # it is proven that COMMIT would store nothing, and cannot fail
        self.scope: Hashable = ()  # all that a statement's description depends on, but for its SQL
        self._notices: Notices | None = None
        self._noted_only_reads: bool | None = None  # for the next flight, by an outdated catalog
        self._broke_in_transaction = False
        self._is_migrating = False  # its ending is on its way, and will change the schema
        self._owed = self.stream.replies.owed
        self._plain_scope: tuple[Hashable, ...] = ()  # of a transaction with no settings of its own
        self._access_was_reported = False
        self._on_broken: Callable[[], object] = lambda: None
        self._on_reset: tuple[Callable[[Any], object], Any] | None = None
        self._on_notification: Callable[[str, str], object] = lambda channel, payload: None

    def establish(
        self, proxy: Proxy, route: Route, statements: StatementCache, protocol: Protocol
    ) -> None:
        """The login has found out what the server is."""
        self.route, self.statements, self._catalog = route, statements, statements.database.catalog
        self.proxy = proxy
        self.codec = Codec(protocol, self.reported, lambda: self.setting("TimeZone"))
        self.stream.cancels.describe_proxy(
            confirms=route.confirms_cancels, may_drop_in_tls=route.may_drop_tls_cancels
        )

    # The one way down.

    def send(self, event: Event, flight: Flight, *more: Flight) -> Flight:
        """All in one write, which never blocks. Gives the first."""
        if self.state == "broken":
            raise self.stream.error()
        self.state = TRANSITIONS[self.state][event]
        if event in _RUN_SQL:
            self.executions += 1
            if event != "read and test":
                self.has_only_read = False
            if event in _MAY_WRITE:
                self.writes += 1
                self.likely_writes += not self._noted_only_reads
            self._noted_only_reads = None
        if event in _END:
            self.has_ended = True
        self._owed.append(flight)
        request = flight.request
        for following in more:
            self._owed.append(following)
            request += following.request
        self.stream.write(request)
        return flight

    def send_more(self, event: Event, data: bytes) -> None:
        """The next part of a login or a COPY, which gets no reply of its own."""
        if self.state == "broken":
            raise self.stream.error()
        self.state = TRANSITIONS[self.state][event]
        self.stream.write(data)

    def stop_copy(self, end: bytes, behind: list[Flight]) -> list[Flight]:
        """Send a COPY's last messages, and these flights of ours. Gives the flights that went."""
        self.send_more("stop copy", end)
        if self.state == "broken":
            return []
        if not behind and self.route.after_copy.request:  # any request that ends in a Sync will do
            behind = [Flight.of(self.route.after_copy)]
        if behind:
            self.send("prepare", *behind)
        return behind

    async def ask(self, event: Event, flight: Flight, sql: str | None = None) -> Flight:
        """Send, wait, and raise the server's error if it gave one."""
        await self.send(event, flight).wait()
        return self.check(flight, sql)

    def check(self, flight: Flight, sql: str | None = None) -> Flight:
        if not flight.status:
            raise self.stream.error()
        if flight.error:
            raise messages.read_error(flight.error, sql)
        return flight

    async def query(self, question: str | bytes, *values: str) -> list[list[str]]:
        """Outside the user's transactions: the rows, as text, of SQL or of messages without a Sync.

        SQL without values may be a script.
        """
        if isinstance(question, bytes):
            request = question + messages.SYNC
        elif values:
            request = messages.command(question, *values) + messages.SYNC
        else:
            request = messages.query(question)
        return (await self.ask("ask", Flight(request))).text_rows

    async def query_values(self, question: str | bytes, count: int) -> list[str]:
        """Like `query`, for the values of all rows, of which there must be `count`."""
        values = [value for row in await self.query(question) for value in row]
        if len(values) != count:
            self.hang_up("the answer was to another query, so a pooler has mixed up its clients")
            raise self.error()
        return values

    async def look_up(self, request: bytes) -> Flight:
        """A question of our own, on the way to a statement of the user's or just after it."""
        # After an autocommit call, there is no transaction for it to run in.
        return await self.ask(
            "ask" if self.has_ended else "prepare", Flight(request, interruptible=True)
        )

    @property
    def is_running(self) -> bool:
        """Does the server still owe a reply?"""
        return bool(self._owed)

    # What the server says.

    def wants_notices(self) -> bool:
        return self._notices is not None

    def on_notice(self, notice: Notice) -> None:
        if self._notices is not None:
            self._notices.add(notice)

    def on_notification(self, channel: str, payload: str) -> None:
        self._on_notification(channel, payload)

    def on_parameter(self, name: str) -> None:
        if name in _SHAPE_DESCRIPTIONS:
            # These also catch a function or a reload that has changed them.
            self._plain_scope = (), *(self.reported.get(one, "") for one in _SHAPE_DESCRIPTIONS)
            self.scope = self._scope_with_settings()
        self._access_was_reported |= name in _TELL_READ_ONLY

    def on_answered(self, last: Flight) -> None:
        if self.state == "broken":
            return
        if self._is_migrating:
            self.report_migration()
        has_news = last.details is not None and self.state in ("ending", "reading")
        if has_news and not self._read_reset(last):
            return
        self.state = TRANSITIONS[self.state][_STATUS_EVENTS[last.status]]
        if self.state == "clean":
            self._notices = None
        if self._on_reset is not None:
            (on_reset, argument), self._on_reset = self._on_reset, None
            on_reset(argument)

    def _read_reset(self, flight: Flight) -> bool:
        """Take in the news that a reset has brought. False if the session is lost.

        This is not left to the caller, who may be gone, for the probe of routines fires only once.
        """
        for row in flight.text_rows:
            self._take_news(ROUTINES_CHANGED if row else NEW_SCHEMA)
        if not flight.error:
            return True
        error = messages.read_error(flight.error)
        self._take_news(news := news_in(error))
        may_repeat = news is not None or isinstance(error, asyncpg.QueryCanceledError)
        if self.state == "ending" and (flight.status == messages.IDLE or not may_repeat):
            self.abort(f"the session could not be reset: {describe(error)}", error)
            return False
        return True

    def _take_news(self, news: str | None) -> None:
        if news == ROUTINES_CHANGED:
            self.statements.routines_changed()
        elif news == NEW_SCHEMA:
            self.statements.watched_schema_exists()

    def _broke(self) -> None:
        self._broke_in_transaction = self.state in ("open", "failed")
        self.state, self._on_reset = TRANSITIONS[self.state]["break"], None
        self._on_broken()

    # A transaction.

    def begin(
        self, options: BeginOptions, notices: Notices | None = None, *, is_single_call: bool = False
    ) -> None:
        """Get ready for a transaction. Nothing is sent yet."""
        if login_settings := self.route.login.settings:
            options = options.over(login_settings)
        virtual = options.virtual
        if virtual is not None and virtual.settings:
            options = options.under(virtual.settings)
        if virtual is not None or self.codec.json_loads is not None:
            self.codec.decode_json_by(None if virtual is None else virtual.json_loads)
        self.current = current = CurrentTransaction(options, is_single_call=is_single_call)
        self.has_begun = self.has_ended = False
        self.executions = self.writes = self.likely_writes = 0
        self._noted_only_reads = None
        self.has_only_read, self._notices = options.fence is None, notices
        self.scope = self._scope_with_settings() if current.context else self._plain_scope
        self.statements.begin(options.settings, current.context)

    def _scope_with_settings(self) -> Hashable:
        """A transaction's own settings are reported only once it has begun."""
        _, zone, style, encoding = self._plain_scope
        context, settings = self.current.context, self.current.options.settings
        return context, settings.get("timezone", zone), settings.get("datestyle", style), encoding

    def note(self, sql: str, traits: SqlTraits, reached: Effect) -> None:
        """SQL is about to run that reaches these effects by its names."""
        self.current.note(sql, traits, reached, self._catalog.copied_types.tables)
        self.statements.note(traits, traits.effects | reached)
        if not self.statements.knows_routines and self._noted_only_reads is not False:
            self._noted_only_reads = bool(self.statements.scan and traits.is_read) and not (
                traits.effects or self.current.ran_ddl or self._catalog.effects.of(traits)
            )

    def expect_batch(self, size: int) -> None:
        self.current.expect_batch(size)

    def note_that_commit_matters(self) -> None:
        self.has_only_read = False

    def take_preamble(self, *, before_snapshot: bool = False) -> Commands:
        """What must go in front of the next flight. Call it only to send it."""
        current, statements = self.current, self.statements
        if self.state == "clean":
            self.has_begun = True
            preamble = self.route.begin(current.options, before_snapshot=before_snapshot)
        elif self.state == "open" and not self.has_begun:
            # A question of ours has kept its transaction open, to keep a pooler's server for us.
            self.has_begun = True
            begin = self.route.begin(current.options, before_snapshot=before_snapshot)
            preamble = commands.ROLLBACK + begin
        else:
            self.check_usable()
            preamble = self.route.resume(current.options) if self.state == "open" else NO_COMMANDS
            if current.deferred is not NO_COMMANDS:
                preamble = current.take_deferred() + preamble
        if (
            statements.discards_plans
            and (statements.has_snapshot or not before_snapshot)  # DISCARD would take it
            and self.state != "failed"
        ):
            statements.plans_discarded()
            preamble += self.route.discard_plans
        return preamble

    def restart(self) -> None:
        """Undo all that the transaction has done, and begin it again with the next flight."""
        first = NO_COMMANDS
        if self.state != "clean":  # as it is after a read that has ended
            first = commands.ROLLBACK + self.route.begin(
                self.current.options, before_snapshot=False
            )
        self.has_ended = False
        self.statements.rolled_back()
        self.current.restart(first)

    def release_savepoint(self, name: str) -> None:
        """With the next flight, so it costs no round trip."""
        self.current.release_savepoint(name)

    def undo_savepoint(self, name: str) -> None:
        """Have `recover` roll back to it."""
        self.current.undo_savepoint(name)
        self.statements.rolled_back()

    def take_savepoint_commands(self) -> tuple[tuple[str, str], ...]:
        """Those in the SQL since the last call, each with its savepoint's name."""
        return self.current.savepoint_commands and self.current.take_savepoint_commands()

    def decode_json_by(self, loads: Callable[[str], object] | None) -> None:
        self.codec.decode_json_by(loads)

    def expect_migration(self) -> None:
        """Call this before an ending is sent."""
        self._is_migrating = Effect.CHANGES_SCHEMA in self.current.effects and not self.has_ended

    def report_migration(self) -> None:
        """Once its ending is answered: tell the other sessions, if it has changed the schema."""
        if self._is_migrating:
            self._is_migrating = False
            current, database = self.current, self.statements.database
            database.migrated(current.copied_columns, ran_ddl=current.ran_ddl)
            database.catalog.note_custom_settings(current.custom_settings)
            if current.outdates_session:
                database.owner.replace_sessions(self)

    def forget_descriptions(self) -> None:
        """One has turned out stale, so all sessions drop all of them."""
        self.statements.database.forget()
        self.drop_stale_statements()

    def drop_stale_statements(self) -> None:
        if self.statements.version != self.statements.database.version:
            self.statements.clear()
            self.codec.forget_types()

    def setting(self, name: str) -> str:
        """One that the server reports. It does so for a transaction's own only after BEGIN."""
        pending = not self.has_begun and self.current.options.settings.get(name.lower())
        return pending or self.reported[name]

    def check_usable(self) -> None:
        if self.state == "broken":
            raise self.stream.error()
        if self.state == "over":
            raise TransactionAborted("the server reports that the transaction is over")

    def call_when_reset(self, on_reset: Callable[[T], object], argument: T) -> bool:
        """If only the ending's replies are owed, call this once they are in. Else give False."""
        if self.state != "ending" or not self._owed or self._owed[0].interruptible:
            return False
        self._on_reset = on_reset, argument
        return True

    # Between transactions.

    @property
    def next_look_in(self) -> float:
        """Seconds until some session of this database should look at the catalog."""
        return self._catalog.look_at - monotonic()

    @property
    def database_identity(self) -> str:
        """As the last look found it. It changes when a pooler leads to another server."""
        return self._catalog.identity

    @property
    def must_check_types(self) -> bool:
        """Before it serves after a lull or DDL, since only a new session mends a stale %TYPE."""
        is_due = monotonic() >= self._catalog.copied_types.checked_until
        return is_due and not self.route.login.is_shared

    def is_ready(self, *, yields_to_look: bool = False) -> bool:
        """Can it serve at once? Otherwise its worker must first see to what is in the way."""
        now, catalog = monotonic(), self._catalog
        if now > self.stream.fresh_until:
            self.stream.read()
        if self.state != "clean" or self._access_was_reported or self.stream.cancels.may_strike:
            return False
        if yields_to_look and now >= catalog.look_at:
            return False
        return now < catalog.copied_types.checked_until or self.route.login.is_shared

    @property
    def has_stray_cancel(self) -> bool:
        """A cancel request could still hit a later query, so it must serve no other transaction."""
        return self.stream.cancels.may_strike

    def access_was_checked(self) -> None:
        """The worker has seen what the server last reported of taking writes."""
        self._access_was_reported = False

    async def listen(self, sql: str, on_notification: Callable[[str, str], object]) -> None:
        """Run LISTEN commands for the life of a session that runs no transactions."""
        self._on_notification = on_notification
        await self.query(sql)

    # The socket.

    @property
    def host(self) -> Host:
        return self.stream.address.host

    @property
    def pooled(self) -> bool:
        return not self.route.prepares_statements

    def watch(self, on_broken: Callable[[], object]) -> None:
        self._on_broken = on_broken

    @property
    def waiting_since(self) -> float:
        """By `time.monotonic`, like `heard_at`. Infinity unless the server owes a reply."""
        return self.stream.waiting_since

    @property
    def heard_at(self) -> float:
        return self.stream.heard_at

    def report_waits(self, on_wait: Callable[[float], object]) -> None:
        self.stream.report_waits(on_wait)

    def poll(self) -> None:
        """Take in what has arrived, which may be news of the session's death."""
        self.stream.read()

    def error(self) -> PoolError:
        """A new exception that says why the session broke."""
        return self.stream.error()

    def abort(
        self,
        reason: str,
        cause: BaseException | None = None,
        error_class: type[PoolError] = ConnectionLost,
    ) -> None:
        """Fail all that waits on it, and all later use. The first reason stands."""
        self.stream.break_off(reason, cause, error_class)

    def out_of_memory(self) -> None:
        """After a `MemoryError`, asyncpg may have lost its place in the rows."""
        self.stream.out_of_memory()
        self.codec.protocol.free_input()

    def hang_up(self, reason: str) -> None:
        """Like `abort`, for a server that has stopped answering: say no goodbye."""
        self.stream.close(reason)

    def abandon(self, reason: str) -> None:
        """Like `hang_up`, after a failover: what is still unsent must never reach that server."""
        self.stream.abandon(reason)

    async def aclose(self) -> bool:
        """Log out and wait until the server has ended the session. True if we saw it do so."""
        self.abort("the connection was closed")
        if hasattr(self, "statements"):  # its login got that far
            self.statements.clear()
            self.current.confirmed.clear()
        last_words = self.route.last_words() if self._broke_in_transaction else b""
        return await self.stream.aclose(last_words)
