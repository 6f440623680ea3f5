"""The direct route, which each pooler's route changes where it must."""

import functools
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import asyncpg

from .._config import BeginOptions, Fence, SchemaList
from .._protocol import NO_COMMANDS, Commands, OwnStep, commands, messages
from .._sql import SqlTraits, quote_name, quote_text
from .settings import SET_LOCAL, SET_SESSION, in_order, set_commands

# PostgreSQL passes over a schema in `search_path` that is missing, or that the role may not use,
# and would so read the next one's tables. These two functions raise the server's own errors.
_REQUIRE_SCHEMA = """SELECT WHERE CASE WHEN NOT pg_catalog.has_schema_privilege($1::text, 'USAGE')
    THEN pg_catalog.to_regclass(pg_catalog.quote_ident($1) || '.x') IS NULL END"""

# The reset has a transaction of its own, so that no default left by the user can block it, and so
# that a pooler keeps the session for us to close if it fails. It could share the COMMIT's Sync,
# to save a packet, but a slow reset would then hold the caller, and a failed COMMIT skip it.
# It could wait for the next transaction, but locks would stay held meanwhile. Unlike DISCARD ALL,
# it keeps prepared statements.
BEGIN_READ_COMMITTED = "BEGIN ISOLATION LEVEL READ COMMITTED"
_RESET_SETTINGS = ("RESET ALL", "SET SESSION AUTHORIZATION DEFAULT")
_DROP_OBJECTS = ("CLOSE ALL", "UNLISTEN *", "DISCARD TEMP", "DISCARD SEQUENCES")

# The reset's query returns no row, and so leaves the reply as usual, unless there is news.
FREE_LOCKS = "SELECT WHERE pg_catalog.pg_advisory_unlock_all() IS NULL"
_HAS_SCHEMA = "pg_catalog.to_regnamespace($1) IS NOT NULL"
_NO_SCHEMA = "trio_pgpool_no_such_schema"
_HAS_WRITTEN = "pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"

# A reset that has news of these kinds fails, by casting the text to a number, and the server skips
# its COMMIT. A row would come too late, when a pooler has already lent the session to another.
ROUTINES_CHANGED = "trio_pgpool: a routine may have changed, so this session is reset in full"
# A read may go out with its COMMIT, because committing it stores nothing, even if its caller is
# cancelled meanwhile. Should it write all the same, it has a transaction id.
WROTE = "trio_pgpool: this read wrote, and is run again"
NEW_SCHEMA = "trio_pgpool: the user has a schema of its own, so this read is run again"

# Follows each read in a block, and gives a row if that block's COMMIT could fail or store anything.
_COMMIT_MATTERS = f"""SELECT WHERE {_HAS_WRITTEN}
    OR pg_catalog.current_setting('transaction_isolation') = 'serializable'"""

# Follows a write, and gives what it takes to ask about a lost COMMIT: the transaction's id, a place
# in the WAL before its commit record, and the server's incarnation. Without an id there is no row,
# so a standby, where the second function would fail, never calls it.
_TRANSACTION_ID = f"SELECT pg_catalog.pg_current_xact_id_if_assigned(), {{}} WHERE {_HAS_WRITTEN}"
# An INSERT or UPDATE that changes no row takes no id, yet a trigger or a rule may have notified. So
# after one of those we have the server assign an id. Committing only that waits for no disk.
_ASSIGNED_ID = "SELECT pg_catalog.pg_current_xact_id(), {} WHERE NOT pg_catalog.pg_is_in_recovery()"
_IN_THE_WAL = """pg_catalog.pg_current_wal_insert_lsn(), pg_catalog.pg_postmaster_start_time(),
    pg_catalog.pg_last_wal_replay_lsn()"""

# Goes in front of a fenced transaction's COMMIT, which rolls back if this has failed. Its values
# are the lock's database, gate and term, which `_lock.py` explains.
LOCK_WAS_LOST = "trio_pgpool: the lock that fences this transaction was lost"
LOCK_IS_ELSEWHERE = "trio_pgpool: the lock that fences this transaction is in another database"
_FENCE = f"""SELECT WHERE (CASE
    WHEN pg_catalog.current_database() <> $1::pg_catalog.name THEN '{LOCK_IS_ELSEWHERE}'
    WHEN pg_catalog.pg_advisory_xact_lock_shared($2::pg_catalog.int8) IS NULL
        OR pg_catalog.pg_try_advisory_xact_lock_shared($3::int, $4::int) THEN '{LOCK_WAS_LOST}'
    END)::int IS NOT NULL"""
_NEWS = (ROUTINES_CHANGED, WROTE, NEW_SCHEMA, LOCK_WAS_LOST, LOCK_IS_ELSEWHERE)

# PgBouncer 1.22.1 to 1.25.2 waits for ever for an answer to a CopyDone or CopyFail that has crossed
# the server's error, and never frees that session. It stops waiting when a later request that ends
# in a Sync fails. This one goes behind each COPY's end, and fails only if the COPY has.
_AFTER_COPY = commands.command("SELECT WHERE false") + commands.SYNC_OPEN

GUARD_SAVEPOINT = "trio_pgpool_guard"
_START_GUARD, _END_GUARD = f"SAVEPOINT {GUARD_SAVEPOINT}", f"RELEASE {GUARD_SAVEPOINT}"


def news_in(error: BaseException | None) -> str | None:
    """Which of the texts above made a command of ours fail, if one did."""
    text = error.args[0] if isinstance(error, asyncpg.InvalidTextRepresentationError) else ""
    return next((news for news in _NEWS if news in text), None)


@dataclass(frozen=True)
class LoginState:
    """What a session was like at login, which is what a reset returns it to."""

    probe: str = "false"  # an expression that is true if a routine has changed since it last ran
    has_role: bool = False
    is_shared: bool = False  # other clients may get the session between our transactions
    # A pooler applies these with SET, so RESET ALL would lose them.
    tracked_parameters: Mapping[str, str] = field(default_factory=dict)
    # The login's settings that a pooler would drop, or pass on to its other clients.
    settings: dict[str, str] = field(default_factory=dict)
    has_wal_functions: bool = False


class Route:
    """Nothing is in between, so the commands of every transaction are prepared once, at login."""

    # Statements stay prepared by name, since each transaction gets the same session.
    prepares_statements = True
    # The other end hangs up on a cancel request only once that has landed.
    confirms_cancels = True
    # And it keeps the session for us until then, even after our last reply.
    orders_cancels = True
    # It may hang up on a cancel request that comes inside TLS, and never forward it.
    may_drop_tls_cancels = False
    # It may roll back the session of a client that hangs up, and lend it out with no reset.
    may_reuse_session = False
    # A statement may be bound inside a savepoint, and executed after that is released.
    guards_statements = True
    # It sends a script to only one of its servers, so some must go a statement at a time.
    splits_scripts = False

    def __init__(self, login: LoginState) -> None:
        self.login = login
        fails = f"{FREE_LOCKS} OR (CASE WHEN {login.probe} THEN '{ROUTINES_CHANGED}'"
        self._unlock = f"{fails} END)::int IS NOT NULL OR {_HAS_SCHEMA}"
        self._unlock_after_read = f"""{fails} WHEN {_HAS_WRITTEN} THEN '{WROTE}'
            WHEN {_HAS_SCHEMA} THEN '{NEW_SCHEMA}' END)::int IS NOT NULL"""
        in_the_wal = _IN_THE_WAL if login.has_wal_functions else "NULL, NULL, NULL"
        ids = [self.on_primary(sql.format(in_the_wal)) for sql in (_TRANSACTION_ID, _ASSIGNED_ID)]
        prepared = [
            *(*ids, self.on_primary(_FENCE)),
            *("BEGIN", SET_LOCAL, SET_SESSION, _REQUIRE_SCHEMA, _COMMIT_MATTERS),
            *(_START_GUARD, _END_GUARD, BEGIN_READ_COMMITTED, "COMMIT"),
            *self._reset_statements(self._unlock, self._unlock_after_read),
        ]
        self._names = {sql: f"trio_pgpool_{number}" for number, sql in enumerate(prepared)}
        if not self.prepares_statements:
            self._names.clear()
        self.preparation = commands.join(commands.parse(*item) for item in self._names.items())

        # Undoes what another client has left on the session, and ends in no transaction.
        cleaning = self._clean_start()
        self.clean_start = self._commands(cleaning)
        self.clean_start_in_script = "".join(f"{sql}; " for sql in cleaning)
        self.after_copy = _AFTER_COPY if login.is_shared else NO_COMMANDS
        self._plain_begin = self.clean_start + self._command("BEGIN")
        self._bind_local = messages.binder(self._names.get(SET_LOCAL, ""), SET_LOCAL)
        self._bind_session = messages.binder(self._names.get(SET_SESSION, ""), SET_SESSION)
        self._set_config_reply = self._command(SET_LOCAL, "", "").reply
        self.discard_plans = self._commands(self._adapted(["DISCARD PLANS"]))
        self.commit_matters = self._command(_COMMIT_MATTERS) + commands.SYNC_OPEN
        # The second of each assigns an id if there is none.
        self.id_questions = [_id_question(sql, self._names.get(sql, "")) for sql in ids]
        self.unprepared_id_questions = [_id_question(sql, "") for sql in ids]
        self.start_guard = self._command(_START_GUARD)
        # In a portal of its own, since the guarded statement is waiting in the unnamed one.
        self.end_guard = commands.command(
            _END_GUARD, name=self._names.get(_END_GUARD, ""), portal=GUARD_SAVEPOINT
        ) + commands.close_portal(GUARD_SAVEPOINT)
        # Nearly each transaction ends with the same few of these.
        self._usual_endings = {verb: self._ending(verb) for verb in ("COMMIT", "ROLLBACK")}
        self.usual_reset = functools.lru_cache(maxsize=256)(self.reset)
        self.after_read_block = functools.lru_cache(maxsize=256)(self._after_read_block)
        self.after_single_read = functools.lru_cache(maxsize=256)(self._after_single_read)

    # The start of a transaction.

    def begin(self, options: BeginOptions, *, before_snapshot: bool) -> Commands:
        """With no Sync, so that a failure skips the first statement.

        `set_config` binds its values, so they stay out of the SQL that the server shows. But it
        takes the snapshot, too early for LOCK TABLE or SET TRANSACTION. Those get SET instead.
        """
        begin = self._plain_begin
        if options.begin != "BEGIN":
            begin = self.clean_start + commands.command(options.begin)
        if not options.settings:
            return begin
        # A virtual session's settings are made for the session, so that after COMMIT they can be
        # compared with what its own SQL has left.
        is_local = options.virtual is None
        if not before_snapshot:
            return self._with_settings(begin, options.settings, is_local=is_local)
        begin += set_commands(options.settings, is_local=is_local)
        if isinstance(options.settings.get("search_path"), SchemaList):
            # Checking its first schema takes a snapshot too, so that gets its own transaction.
            return self.begin(options, before_snapshot=False) + commands.ROLLBACK + begin
        return begin

    def _clean_start(self) -> list[str]:
        return []

    def resume(self, options: BeginOptions) -> Commands:
        """What goes in front of each later flight of a transaction."""
        return NO_COMMANDS

    def change_settings(self, settings: dict[str, str]) -> Commands:
        """In the middle of a transaction."""
        return self._with_settings(NO_COMMANDS, settings, is_local=True)

    def _with_settings(
        self, first: Commands, settings: dict[str, str], *, is_local: bool
    ) -> Commands:
        bind = self._bind_local if is_local else self._bind_session
        request, reply, count = first.request, first.reply, first.count
        # Our prepared commands are planned again under each new search_path, so it goes last,
        # unless a text search configuration is to be found on it.
        path = settings.get("search_path")
        is_path_last = path is not None and "default_text_search_config" not in settings
        for name, value in in_order(settings):
            if not (is_path_last and name == "search_path"):
                request += bind(name, value)
                reply += self._set_config_reply
                count += 1
        all_of_them = Commands(request, reply, count)
        if path is not None:
            all_of_them += self.require_schema(settings)
            if is_path_last:
                all_of_them += Commands(bind("search_path", path), self._set_config_reply, 1)
        return all_of_them

    def require_schema(self, settings: dict[str, str]) -> Commands:
        path = settings.get("search_path")
        if isinstance(path, SchemaList):
            return self._command(_REQUIRE_SCHEMA, path.first)
        return NO_COMMANDS

    # Its end.

    def fence(self, fence: Fence, *, by_name: bool) -> Commands:
        """With a Sync of its own, so that the COMMIT and the reset behind it run in any case."""
        run = self._command if by_name else commands.command
        numbers = map(str, (fence.gate, *fence.term))
        return run(self.on_primary(_FENCE), fence.database, *numbers) + commands.SYNC_OPEN

    def ending(self, verb: str, *, full: bool) -> Commands:
        """COMMIT or ROLLBACK, and its Sync. `full` tells that a full reset follows."""
        return self._usual_endings[verb]

    def _ending(self, verb: str) -> Commands:
        return commands.command(verb) + commands.SYNC_IDLE

    def reset(self, watched_schema: str, discards_plans: bool, *, full: bool = False) -> Commands:
        """All that follows COMMIT or ROLLBACK.

        It tells if a schema called `watched_schema` exists. `full` is for after PREPARE, `setseed`
        or an unknown routine, when our own prepared statements may be gone too.
        """
        start = self._commands(self._start_of_reset(), by_name=not full)
        return start + self.rest_of_reset(watched_schema, discards_plans, full=full)

    def rest_of_reset(self, watched_schema: str, discards_plans: bool, *, full: bool) -> Commands:
        """All that follows the reset's BEGIN."""
        statements = [*self._body_of_reset(discards_plans, full=full), *self._end_of_reset()]
        reset = self._commands(statements, watched_schema, by_name=not full)
        return reset + (self.preparation if full else NO_COMMANDS) + commands.SYNC_IDLE

    def _after_single_read(self, watched_schema: str, discards_plans: bool) -> Commands:
        """The reset can share a read's transaction: nothing is left to run at its COMMIT."""
        statements = self._reset_statements(self._unlock_after_read)
        if discards_plans:
            statements.append("DISCARD PLANS")
        return self._commands([*statements, "COMMIT"], watched_schema) + commands.SYNC_IDLE

    def _after_read_block(self, watched_schema: str, discards_plans: bool) -> Commands:
        """Nobody waits for the COMMIT of a block that only read, so it needs no Sync of its own.

        It still comes before the reset, which may fail because a routine has changed. That routine
        may have notified, and the block has exited as committed.
        """
        return commands.command("COMMIT") + self.reset(watched_schema, discards_plans)

    def _start_of_reset(self) -> list[str]:
        return [BEGIN_READ_COMMITTED]

    def _body_of_reset(self, discards_plans: bool, *, full: bool) -> list[str]:
        if full:
            # It leaves nothing that a new routine could have left, so it need not fail.
            queries = (
                f"{FREE_LOCKS} OR {_HAS_SCHEMA}",
                f"SELECT 'changed' WHERE {self.login.probe}",
            )
            return self._adapted([*self._reset_statements(*queries), *forget_all()])
        statements = self._reset_statements(self._unlock)
        return self._adapted([*statements, "DISCARD PLANS"] if discards_plans else statements)

    def _end_of_reset(self) -> list[str]:
        return ["COMMIT"]

    def _reset_statements(self, *queries: str) -> list[str]:
        statements = [*_RESET_SETTINGS]
        if self.login.has_role:  # older servers drop the login's role with the authorization
            statements.append("RESET ROLE")
        statements += [*queries, *_DROP_OBJECTS]
        if self.login.tracked_parameters:
            parameters = {"client_encoding": "UTF8", **self.login.tracked_parameters}
            statements += [
                f"SET {name} = {quote_text(value)}" for name, value in parameters.items()
            ]
        return statements

    def _adapted(self, statements: list[str]) -> list[str]:
        """In a form that gets through to the server."""
        return statements

    def last_words(self) -> bytes:
        """What to send before logging out in the middle of a transaction."""
        if not self.may_reuse_session:
            return b""
        reset = keeping_session(self.reset("", True, full=True))
        return (self.ending("ROLLBACK", full=True) + reset).request

    # SQL outside a transaction block.

    def refuse_autocommit(self, options: BeginOptions, traits: SqlTraits, *, binds: bool) -> None:
        """Raise for a call that this route cannot run safely."""

    def autocommit_settings(self, options: BeginOptions) -> tuple[Commands, Commands]:
        """What to send in a flight of its own, and what in front of the statement."""
        if not options.settings:
            return NO_COMMANDS, self.clean_start
        settings = self._with_settings(NO_COMMANDS, options.settings, is_local=False)
        if not self.login.is_shared:
            return settings, NO_COMMANDS
        # The open transaction keeps a pooler from lending the session out with our settings on it.
        # No Sync follows its COMMIT, so the server skips the statement if that fails.
        begin = self.clean_start + commands.command(BEGIN_READ_COMMITTED)
        return begin + settings, commands.command("COMMIT")

    def on_primary(self, sql: str) -> str:
        return sql

    def _command(self, sql: str, *values: str) -> Commands:
        return commands.command(sql, *values, name=self._names.get(sql, ""))

    def _commands(
        self, statements: Iterable[str], watched_schema: str = "", *, by_name: bool = True
    ) -> Commands:
        run = self._command if by_name else commands.command
        schema = schema_to_watch(watched_schema)
        return commands.join(
            run(sql, schema) if _HAS_SCHEMA in sql else run(sql) for sql in statements
        )


def _id_question(sql: str, name: str) -> tuple[bytes, OwnStep]:
    """Its row is binary, so that no setting of the transaction's changes how a time is written."""
    parse = NO_COMMANDS if name else commands.parse(sql)
    request = parse.request + messages.bind_for_binary_rows(name)
    return request, OwnStep(parse.reply + messages.BIND_COMPLETE)


def keeping_session(reset: Commands) -> Commands:
    """The same reset, but it leaves an empty transaction open, for us to log out in.

    So a pooler does not lend the session to a client whom a late cancel request of ours could hit.
    Most poolers end such a session. One that only rolls it back at least finds it reset.
    """
    idle = commands.SYNC_IDLE
    request, reply = reset.request.removesuffix(idle.request), reset.reply.removesuffix(idle.reply)
    return Commands(request, reply, reset.count) + commands.command("BEGIN") + commands.SYNC_OPEN


def schema_to_watch(name: str) -> str:
    return quote_name(name or _NO_SCHEMA)


def forget_all() -> list[str]:
    seed = random.SystemRandom().uniform(-1, 1)
    return ["DEALLOCATE ALL", "DISCARD PLANS", f"SET seed = {seed}"]
