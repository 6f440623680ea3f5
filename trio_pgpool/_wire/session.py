"""One server session, which runs one transaction after another.

BEGIN and the settings wait for the first statement and travel with it. With one more for the
ending, n statements cost n + 1 round trips, and a transaction without any costs none.
"""

import socket
from collections.abc import Callable
from time import monotonic

import asyncpg

from .._config import BeginOptions, Host
from .._errors import ConnectionLost, PoolError, TransactionAborted, describe
from .._prepared import StatementCache
from .._protocol import PendingReply, ReplyReader, messages
from .baseline import Baseline
from .codec import AsyncpgCodec, Notice
from .commands import NEW_SCHEMA, ROLLBACK, ROUTINES_CHANGED, Commands, news_in
from .current import CurrentTransaction
from .flights import Flight
from .opening import Opening
from .state import TRANSITIONS, Event, State
from .transport import MessageStream, Poller, Route, Tls

_STATUS_EVENTS: dict[int, Event] = {
    messages.IDLE: "idle",
    messages.IN_TRANSACTION: "in transaction",
    messages.FAILED: "in failed transaction",
}
_RUN_SQL = frozenset({"execute", "start copy", "read and end"})
_END = frozenset({"end", "read and end"})


class Session:
    """Used by one task at a time: the transaction's, or its worker's.

    Its parts are for this package alone. Others use its methods and the functions that take a
    session, and read only its `state`, its properties and the facts of the current transaction.
    """

    baseline: Baseline
    opening: Opening
    commands: Commands
    statements: StatementCache

    def __init__(
        self,
        sock: socket.socket,
        tls: Tls | None,
        route: Route,
        poller: Poller,
        codec: AsyncpgCodec,
    ) -> None:
        self.state: State = "clean"
        self._on_broken: Callable[[], object] = lambda: None
        self._on_reset: Callable[[], object] | None = None
        self.codec = codec
        self.current = CurrentTransaction(BeginOptions({}))
        # Of the current transaction:
        self.executions = 0  # the flights so far that a rollback would undo
        self.has_begun = False  # its first flight is sent
        self.has_ended = False  # its COMMIT, ROLLBACK or autocommit statement is sent
        replies = ReplyReader(lambda data: codec.feed(data), self._answered)
        self._owed = replies.owed
        self.stream = MessageStream(
            sock, tls, route, poller, replies, codec.fatal_error, self._broke
        )
        codec.session_zone = lambda: self.setting("TimeZone")
        codec.on_abort = lambda: self.abort("asyncpg gave up on the connection")

    def establish(self, baseline: Baseline, statements: StatementCache, probe: str) -> None:
        """The login has found out what the server is."""
        self.baseline, self.opening = baseline, Opening(baseline)
        self.commands = Commands(baseline, self.opening, probe)
        self.statements, self._catalog = statements, statements.database.catalog
        self.stream.replies.to_asyncpg = self.codec.feed
        self.stream.replies.asyncpg_failed = self.codec.has_failed

    # The one way down, and the state.

    def send(self, flight: Flight) -> PendingReply:
        """Never blocks. Gives the flight's first reply, to pass to `stream.wait`."""
        if self.state == "broken":
            raise self.stream.error()
        data, event, replies = flight
        self.state = TRANSITIONS[self.state][event]
        if event in _RUN_SQL:
            self.executions += 1
        if event in _END:
            self.has_ended = True
        self._owed.extend(replies)
        self.stream.write(data)
        return replies[0] if replies else _NO_REPLY

    async def ask(self, flight: Flight, sql: str | None = None) -> PendingReply:
        """Send, wait, and raise the server's error if it gave one."""
        reply = self.send(flight)
        await self.stream.wait(reply)
        return self.stream.check(reply, sql)

    def _answered(self, last: PendingReply) -> None:
        event = _STATUS_EVENTS[last.status]
        if self.state == "ending" and not last.usual and not self._read_reset(last):
            return
        if self.state == "reading" and event != "idle":
            self._read_guard(messages.read_error(last.error) if last.error else last.failure)
        self.state = TRANSITIONS[self.state][event]
        if (on_reset := self._on_reset) is not None:
            self._on_reset = None
            on_reset()

    def _read_reset(self, reply: PendingReply) -> bool:
        """Take in the news that a reset has brought. False if the session is lost."""
        self.report_migration()
        for piece in reply.kept:
            for row in messages.read_text_rows(piece) if piece.startswith(b"D") else ():
                self._take_news(ROUTINES_CHANGED if row else NEW_SCHEMA)
        if reply.error:
            error = messages.read_error(reply.error)
            self._take_news(news := news_in(error))
            may_repeat = news is not None or isinstance(error, asyncpg.QueryCanceledError)
            if reply.status == messages.IDLE or not may_repeat:
                self.abort(f"the session could not be reset: {describe(error)}", error)
                return False
        return True

    def _read_guard(self, error: BaseException | None) -> None:
        """A read with its ending has failed. Its caller may be gone, and the probe fires once."""
        is_from_server = isinstance(error, asyncpg.PostgresError)
        self._take_news(news_in(error) if is_from_server else ROUTINES_CHANGED)

    def _take_news(self, news: str | None) -> None:
        if news == ROUTINES_CHANGED:
            self.statements.routines_changed()
        elif news == NEW_SCHEMA:
            self.statements.database.user_schemas.add(self.statements.watched_schema)
            self.statements.watched_schema = ""

    def _broke(self) -> None:
        self.state = TRANSITIONS[self.state]["break"]
        if self.stream.lacked_memory:
            self.codec.free_input()
        self._on_broken()

    @property
    def is_running(self) -> bool:
        """Does the server still owe a reply?"""
        return bool(self._owed)

    # A transaction.

    def begin(
        self,
        options: BeginOptions,
        on_notice: Callable[[Notice], object] | None,
        is_single_call: bool = False,
    ) -> None:
        """Get ready for a transaction. Nothing is sent yet."""
        if (baseline := self.baseline).settings:
            options = options.over(baseline.settings)
        if (virtual := options.virtual) is not None and virtual.settings:
            options = options.under(virtual.settings)
        self.codec.json_loads = None if virtual is None else virtual.json_loads
        self.current = CurrentTransaction(options, is_single_call)
        self.executions, self.has_begun, self.has_ended = 0, False, False
        self.statements.begin(options.settings, self.current.context)
        self.codec.on_notice = on_notice

    def take_preamble(self, before_snapshot: bool) -> bytes:
        """What must go in front of the next flight. Call it only to send it."""
        current = self.current
        if self.state == "clean":
            self.has_begun = True
            preamble = self.opening.begin(current.options, before_snapshot)
        else:
            preamble = current.take_deferred() if current.deferred else b""
            if self.state != "open":
                self.check_usable()
            elif self.opening.needs_set:
                preamble += self.opening.stay_on_primary(current.options)
        statements = self.statements
        if (
            statements.discards_plans
            and (statements.has_snapshot or not before_snapshot)  # DISCARD would take it
            and self.state != "failed"
        ):
            statements.plans_discarded()
            preamble += self.commands.discard_plans
        return preamble

    def restart(self, *, after_guard: bool) -> None:
        """Undo all that the transaction has done, and begin it again with the next flight."""
        self.has_ended = False
        self.statements.rolled_back()
        if self.state == "clean":  # it was a read, and has ended
            self.current.restart(b"")
            return
        undo = ROLLBACK
        if after_guard and not self.statements.knows_routines:
            undo += self.commands.forget_all()  # a new routine may have run PREPARE
        self.current.restart(undo + self.opening.begin(self.current.options, False))

    def report_migration(self) -> None:
        """Once its ending is answered: tell the other sessions, if it has changed the schema."""
        if (current := self.current).is_migrating:
            current.is_migrating = False
            database = self.statements.database
            database.migrated(current.copied_columns, ran_ddl=current.ran_ddl)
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
        return pending or self.codec.reported[name]

    def check_usable(self) -> None:
        if self.state == "broken":
            raise self.stream.error()
        if self.state == "over":
            raise TransactionAborted("the server reports that the transaction is over")

    def call_when_reset(self, on_reset: Callable[[], object]) -> bool:
        """If only the ending's replies are owed, call this once they are in. Else give False."""
        if self.state != "ending" or self._owed[0].interruptible:
            return False
        self._on_reset = on_reset
        return True

    @property
    def writes(self) -> int:
        """How many of the transaction's statements so far may have written."""
        return self.current.writes

    def take_savepoint_commands(self) -> tuple[tuple[str, str], ...]:
        """Those in the SQL since the last call, each with its savepoint's name."""
        commands, self.current.savepoint_commands = self.current.savepoint_commands, ()
        return commands

    def decode_json_by(self, loads: Callable[[str], object] | None) -> None:
        self.codec.json_loads = loads

    def stop_noting(self) -> None:
        """Let go of the last transaction's list of notices."""
        self.codec.on_notice = None

    # Between transactions.

    @property
    def next_look_in(self) -> float:
        """Seconds until some session of this database should look at the catalog."""
        return self._catalog.look_at - monotonic()

    @property
    def must_check_types(self) -> bool:
        """Before it serves after a lull or DDL, since only a new session mends a stale %TYPE."""
        return monotonic() >= self._catalog.copied_types.checked_until and not self.baseline.shared

    # The socket.

    @property
    def host(self) -> Host:
        return self.stream.route.host

    @property
    def pooled(self) -> bool:
        return self.baseline.pooled

    def watch(self, on_broken: Callable[[], object]) -> None:
        self._on_broken = on_broken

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
        """After a `MemoryError`, asyncpg may have lost its place in the server's bytes."""
        self.stream.out_of_memory()

    def hang_up(self, reason: str) -> None:
        """Like `abort`, for a server that has stopped answering: say no goodbye."""
        self.stream.close(reason)

    async def aclose(self) -> bool:
        """Log out and wait until the server has ended the session. True if we saw it do so."""
        if hasattr(self, "statements"):  # its login got that far
            self.statements.clear()
        return await self.stream.aclose()


_NO_REPLY = PendingReply()
