"""The route behind each kind of pooler."""

from .._config import BeginOptions
from .._protocol import NO_COMMANDS, Commands, commands
from .._sql import SqlTraits, quote_text
from .route import BEGIN_READ_COMMITTED, FREE_LOCKS, LoginState, Route, forget_all, schema_to_watch
from .settings import set_commands

# Asks Pgpool-II not to balance a statement of ours.
ON_PRIMARY = "/*NO LOAD BALANCE*/ "


class _Pooler(Route):
    """Each transaction may get another session, where a statement's name is another client's."""

    prepares_statements = False

    def _clean_start(self) -> list[str]:
        """The session may come from a careless client, or from one of ours whose link was lost.

        This cannot run inside the user's transaction: its BEGIN takes its isolation level and
        access mode from the session's settings, and DISCARD would take its snapshot. No Sync
        follows, so the pooler keeps the session for us, and the server skips the user's statement
        if this fails. The spelling avoids the word COMMIT, so that a fault proxy's pattern finds
        the user's own.
        """
        return ["BEGIN isolation level read committed", *self._reset_statements(FREE_LOCKS), "END"]

    def _ending(self, verb: str) -> Commands:
        """With AND CHAIN, which opens an empty transaction at once.

        A pooler lends a session to its next client when the server reports it idle, and a plain
        COMMIT would make the server do so before the reset has run. A current PgBouncer waits
        while replies are owed. But before 1.22.1, if we hang up at that moment, it lends the
        session out with those replies still to come. With the chain, the session never looks
        idle. A second COMMIT ends that transaction, with no Sync between it and the reset. A
        COMMIT that fails cannot chain; then the warning about the second one ends the idle look.
        """
        return commands.command(f"{verb} AND CHAIN") + commands.SYNC_OPEN

    def _after_read_block(self, watched_schema: str, discards_plans: bool) -> Commands:
        return self.reset(watched_schema, discards_plans)  # which begins with a COMMIT

    def _start_of_reset(self) -> list[str]:
        return ["COMMIT", BEGIN_READ_COMMITTED]


class PgBouncer(_Pooler):
    """It lends a session out only once it has answered a whole write, even if COMMIT failed."""

    def reset(self, watched_schema: str, discards_plans: bool, *, full: bool = False) -> Commands:
        """As one script, which costs the server and PgBouncer half as much as single commands."""
        body = self._body_of_reset(discards_plans, full=full)
        schema = quote_text(schema_to_watch(watched_schema))
        body = [sql.replace("$1", schema) if sql.startswith("SELECT") else sql for sql in body]
        return commands.script([*self._start_of_reset(), *body, "COMMIT"])


_MAY_FAIL = """(pg_catalog.current_setting('transaction_isolation') = 'serializable'
    OR EXISTS (SELECT FROM pg_catalog.pg_cursor() WHERE is_holdable))"""
_BEFORE_COMMIT = (
    "SET CONSTRAINTS ALL IMMEDIATE",
    f"""SELECT CASE objsubid || mode
        WHEN '1ShareLock' THEN pg_catalog.pg_advisory_xact_lock_shared(key)
        WHEN '2ShareLock' THEN pg_catalog.pg_advisory_xact_lock_shared(classid::int, objid::int)
        WHEN '1ExclusiveLock' THEN pg_catalog.pg_advisory_xact_lock(key)
        ELSE pg_catalog.pg_advisory_xact_lock(classid::int, objid::int) END
    FROM (SELECT *, classid::int8 << 32 | objid::int8 AS key FROM pg_catalog.pg_lock_status()) locks
    WHERE {_MAY_FAIL} AND locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()""",
    f"SELECT pg_catalog.pg_advisory_unlock_all() WHERE {_MAY_FAIL}",
    "DISCARD SEQUENCES",
)


class OtherPooler(_Pooler):
    """We assume nothing in our favour. It may free the session as soon as a command fails."""

    confirms_cancels = orders_cancels = False
    may_reuse_session = True

    def __init__(self, login: LoginState) -> None:
        super().__init__(login)
        self._before_commit = self._commands(self._adapted([*_BEFORE_COMMIT]))

    def ending(self, verb: str, *, full: bool) -> Commands:
        """After a failed COMMIT the reset would run on another session, as it does behind PgCat.

        So we first run the deferred checks, whose failure keeps the session, and drop what a
        rollback would leave. COMMIT can still fail if it is serializable or fills a held cursor;
        then the session's advisory locks are traded for the transaction's, which last as long.
        """
        ending = super().ending(verb, full=full)
        if verb == "ROLLBACK":
            return ending
        if full:
            return self._commands(self._adapted([*_BEFORE_COMMIT, *forget_all()])) + ending
        return self._before_commit + ending

    def refuse_autocommit(self, options: BeginOptions, traits: SqlTraits, *, binds: bool) -> None:
        _refuse_settings(options)
        if traits.leaves_state:
            raise ValueError(
                "autocommit=True cannot SET, lock or make temporary objects for the session behind "
                "this pooler, which may lend it out before it is reset; use a direct connection"
            )


# Some poolers prepare statements of their own on a session, and would not see that a DO block has
# dropped them. So there we drop only those that PREPARE has made, and not for PgDog itself.
_DEALLOCATE_FROM_SQL = """FOR made IN SELECT name FROM pg_catalog.pg_prepared_statement()
    WHERE from_sql AND NOT pg_catalog.starts_with(name, '__pgdog_')
    LOOP EXECUTE pg_catalog.format('DEALLOCATE %I', made); END LOOP"""


class InterceptingPooler(OtherPooler):
    """It may answer UNLISTEN, DISCARD and DEALLOCATE itself, as PgDog does."""

    def _clean_start(self) -> list[str]:
        """All in one DO block, which comes first because it may go in front of a script.

        PgDog judges a script by its first statement, and refuses one that mixes SET with others.
        END commits the block's work, and without BEGIN it would give a warning.
        """
        steps = [f"EXECUTE {quote_text(sql)}" for sql in self._reset_statements(FREE_LOCKS)]
        body = f"DECLARE made text; BEGIN {'; '.join(steps)}; {_DEALLOCATE_FROM_SQL}; END"
        return [f"DO {quote_text(body)}", "BEGIN", "END"]

    def _adapted(self, statements: list[str]) -> list[str]:
        """It does not look inside a DO block."""
        hidden = [s for s in statements if s.startswith(("UNLISTEN", "DISCARD", "DEALLOCATE"))]
        plain = [sql for sql in statements if sql not in hidden]
        body = "; ".join(hidden).replace("DEALLOCATE ALL", _DEALLOCATE_FROM_SQL)
        return [*plain, f"DO $$DECLARE made text; BEGIN {body}; END$$"] if hidden else plain


class UnknownPooler(InterceptingPooler):
    """It may be any of them: PgCat, Odyssey and some versions of PgDog do not give their names."""

    may_drop_tls_cancels = True  # as PgCat does


class SessionPooler(Route):
    """The user says, by `pooler=False`, that we keep our session behind this pooler."""

    def __init__(self, login: LoginState, behind: type[Route]) -> None:
        super().__init__(login)
        self.confirms_cancels, self.orders_cancels = behind.confirms_cancels, behind.orders_cancels
        self.may_drop_tls_cancels = behind.may_drop_tls_cancels
        self.may_reuse_session = behind.may_reuse_session
        self._may_free_early = issubclass(behind, OtherPooler)

    def refuse_autocommit(self, options: BeginOptions, traits: SqlTraits, *, binds: bool) -> None:
        if self._may_free_early:
            _refuse_settings(options)


def _refuse_settings(options: BeginOptions) -> None:
    if options.settings:
        raise ValueError(
            "autocommit=True cannot apply settings or a role behind this pooler, which may lend "
            "the session out before it is reset; use a direct connection or PgBouncer. The call, "
            f"the pool or the connection string sets {', '.join(options.settings)}"
        )


class PgpoolRaw(_Pooler):
    """Pgpool-II in raw mode. Each client keeps its session, but not its prepared statements."""

    # It signals its servers a second apart, so one error would not show that a request is done.
    orders_cancels = False
    guards_statements = False  # it tracks portals and savepoints by rules of its own

    def _clean_start(self) -> list[str]:
        return []  # no other client has had the session

    def refuse_autocommit(self, options: BeginOptions, traits: SqlTraits, *, binds: bool) -> None:
        if binds:
            raise ValueError(
                "autocommit=True takes no arguments and gives no rows behind Pgpool-II in raw "
                "mode, which would open a transaction around the statement; use a direct connection"
            )


# Pgpool-II spreads a transaction's reads over its nodes until it has seen a SET or a write. They
# would then have several snapshots, and could miss the caller's own last commit.
_STAY_ON_PRIMARY = commands.command("SET LOCAL client_encoding TO 'UTF8'")


class Pgpool(PgpoolRaw):
    """It sends a SELECT to any one of its servers, and a SET or DISCARD ALL to all of them."""

    splits_scripts = True

    def begin(self, options: BeginOptions, *, before_snapshot: bool) -> Commands:
        return super().begin(options, before_snapshot=before_snapshot) + self.resume(options)

    def resume(self, options: BeginOptions) -> Commands:
        """In each flight, since Pgpool-II forgets it at a savepoint's rollback."""
        may_balance = options.replica and options.begin == "BEGIN READ ONLY"
        return NO_COMMANDS if may_balance and options.after is None else _STAY_ON_PRIMARY

    def _with_settings(
        self, first: Commands, settings: dict[str, str], *, is_local: bool
    ) -> Commands:
        return first + set_commands(settings, is_local=is_local) + self.require_schema(settings)

    def _body_of_reset(self, discards_plans: bool, *, full: bool) -> list[str]:
        # Under a serializable default, a standby would refuse DISCARD ALL, which undoes this.
        isolation = "SET default_transaction_isolation TO 'read committed'"
        return [*super()._body_of_reset(discards_plans, full=full), isolation]

    def _end_of_reset(self) -> list[str]:
        """The SELECT that frees advisory locks has reached only one of the servers."""
        return ["COMMIT", "DISCARD ALL"]

    def refuse_autocommit(self, options: BeginOptions, traits: SqlTraits, *, binds: bool) -> None:
        """It opens no transaction of its own, as it does in raw mode."""

    def on_primary(self, sql: str) -> str:
        return ON_PRIMARY + sql
