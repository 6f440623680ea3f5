"""The bytes of the commands that end a transaction: COMMIT, ROLLBACK and the reset. No I/O."""

import functools
import random
from collections.abc import Iterable

import asyncpg

from .._protocol import messages
from .._sql import quote_name, quote_text
from .baseline import Baseline
from .opening import Opening

# The reset has a transaction of its own, so that no default left by the user can block it, and so
# that a pooler keeps the session for us to close if it fails. It could share the COMMIT's Sync,
# to save a packet, but a slow reset would then hold the caller, and a failed COMMIT skip it.
# It could wait for the next transaction, but locks would stay held meanwhile. Unlike DISCARD ALL,
# it keeps prepared statements. Each command stands with its tag.
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
_BEFORE_UNLOCK = {"RESET ALL": "RESET", "SET SESSION AUTHORIZATION DEFAULT": "SET"}
_AFTER_UNLOCK = {
    "CLOSE ALL": "CLOSE CURSOR ALL",
    "UNLISTEN *": "UNLISTEN",
    "DISCARD TEMP": "DISCARD TEMP",
    "DISCARD SEQUENCES": "DISCARD SEQUENCES",
}

# Its queries return no row, and so leave the reply as usual, unless there is news.
_FREE_LOCKS = "SELECT WHERE pg_catalog.pg_advisory_unlock_all() IS NULL"
_HAS_SCHEMA = "pg_catalog.to_regnamespace($1) IS NOT NULL"
_NO_SCHEMA = "trio_pgpool_no_such_schema"

# Some poolers, such as PgCat, free the session as soon as a COMMIT has failed, and the reset then
# runs on another. So there we first run the deferred checks, whose failure keeps the session, and
# drop what a rollback would leave. COMMIT can still fail if it is serializable or fills a held
# cursor; then the session's advisory locks are traded for the transaction's, which last as long.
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

# Some poolers prepare statements of their own on a session, and would not see that a DO block has
# dropped them. So there we drop only those that PREPARE has made.
_DEALLOCATE_FROM_SQL = """FOR made IN SELECT name FROM pg_catalog.pg_prepared_statement()
    WHERE from_sql LOOP EXECUTE pg_catalog.format('DEALLOCATE %I', made); END LOOP"""

# A reset that has news of these kinds fails, by casting the text to a number, and the server skips
# its COMMIT. A row would come too late, when a pooler has already lent the session to another.
ROUTINES_CHANGED = "trio_pgpool: a routine may have changed, so this session is reset in full"
# A read may go out with its COMMIT, because committing it stores nothing, even if its caller is
# cancelled meanwhile. Should it write all the same, it has a transaction id.
WROTE = "trio_pgpool: this read wrote, and is run again"
NEW_SCHEMA = "trio_pgpool: the user has a schema of its own, so this read is run again"
_READ_FAILS = f"""
    WHEN pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL THEN '{WROTE}'
    WHEN {_HAS_SCHEMA} THEN '{NEW_SCHEMA}'"""

ROLLBACK = messages.command("ROLLBACK")
COMMITTED = messages.command_complete("COMMIT")
SYNC = messages.SYNC
_PARSED = messages.PARSE_COMPLETE + messages.BIND_COMPLETE


def news_in(error: BaseException | None) -> str | None:
    """Which of the three texts above made a reset fail, if one did."""
    text = error.args[0] if isinstance(error, asyncpg.InvalidTextRepresentationError) else ""
    return next((news for news in (ROUTINES_CHANGED, WROTE, NEW_SCHEMA) if news in text), None)


class Commands:
    """On a direct connection the commands of every transaction are prepared once, at login."""

    def __init__(self, baseline: Baseline, opening: Opening, probe: str) -> None:
        """`probe` is an expression that is true if a routine has changed since it last ran."""
        fails = f"{_FREE_LOCKS} OR (CASE WHEN {probe} THEN '{ROUTINES_CHANGED}'"
        self._unlock = f"{fails} END)::int IS NOT NULL OR {_HAS_SCHEMA}"
        self._guard = f"{fails} {_READ_FAILS} END)::int IS NOT NULL"
        # A full reset leaves nothing that a new routine could have left, so it need not fail.
        self._full_unlock = [f"{_FREE_LOCKS} OR {_HAS_SCHEMA}", f"SELECT 'changed' WHERE {probe}"]
        self._pooled = pooled = baseline.pooled
        self._proxy = proxy = baseline.proxy
        self.may_be_freed = pooled and not proxy.keeps_session
        # One script costs the server and PgBouncer half as much as its commands one by one.
        self._as_script = pooled and proxy.takes_scripts
        # Older servers drop the login's role with the authorization.
        role = {"RESET ROLE": "RESET"} if baseline.has_role else {}
        restore = dict.fromkeys(_restore(baseline), "SET")
        self._tags = _BEFORE_UNLOCK | role | {self._unlock: "SELECT 0"} | _AFTER_UNLOCK | restore

        prepared = [] if pooled else [_BEGIN, *self._tags, self._guard, "COMMIT"]
        self._names = {sql: f"trio_pgpool_{number}" for number, sql in enumerate(prepared)}
        self.preparation = b"".join(messages.parse(*item) for item in self._names.items())
        self.preparation += opening.preparation

        # A pooler lends a session to its next client when the server reports it idle, and COMMIT
        # would make the server do so before the reset has run. A current PgBouncer waits while
        # replies are owed. But before 1.22.1, if we hang up at that moment, it lends the session
        # out with those replies still to come. So behind a pooler we end with COMMIT AND CHAIN,
        # which opens an empty transaction at once, and the session never looks idle. A second
        # COMMIT ends that one, with no Sync between it and the reset. A COMMIT that fails cannot
        # chain; then the warning about the second one ends the idle look.
        chain, status = (" AND CHAIN", b"T") if pooled else ("", b"I")
        self._commit = messages.command("COMMIT" + chain) + SYNC
        self.commit = self.unusual_commit(False)
        self.rollback = messages.command("ROLLBACK" + chain) + SYNC
        self._start = ["COMMIT"] * pooled + [_BEGIN]
        self.usual_commit_reply = _PARSED + COMMITTED + messages.message(b"Z", status)

        # The SELECT that frees advisory locks reaches only one of a balancer's servers. DISCARD ALL
        # reaches them all.
        self._last = messages.command("DISCARD ALL") * proxy.balances
        discard = ["DISCARD PLANS"]
        self.discard_plans = self._run(discard if proxy.balances else self._adapted(discard))
        self.usual_reset_reply = self._reply_to_reset()
        self.reset = functools.lru_cache(maxsize=256)(self._reset)
        self.after_read = functools.lru_cache(maxsize=256)(self._after_read)

    def unusual_commit(self, full: bool) -> bytes:
        """For `full`, see `unusual_reset`."""
        if not self.may_be_freed:
            return self._commit
        commands = [*_BEFORE_COMMIT, *(_forget_all() if full else ())]
        return self._run(self._adapted(commands)) + self._commit

    def _reset(self, watched_schema: str) -> bytes:
        """All that follows COMMIT or ROLLBACK."""
        if not self._as_script:
            return self.unusual_reset(watched_schema)
        unlock = self._unlock.replace("$1", quote_text(quote_name(watched_schema or _NO_SCHEMA)))
        return messages.query("; ".join([*self._start, *self._with_unlock(unlock), "COMMIT"]))

    def _after_read(self, watched_schema: str, discards_plans: bool) -> bytes:
        """The reset can share a read's transaction: nothing is left to run at its COMMIT."""
        reset = self._run(self._with_unlock(self._guard), watched_schema)
        extra = self.discard_plans if discards_plans else b""
        return reset + extra + self._run(["COMMIT"]) + SYNC

    def unusual_reset(
        self,
        watched_schema: str,
        *,
        discards_plans: bool = False,
        full: bool = False,
        autocommit: bool = False,
        questions: bytes = b"",
    ) -> bytes:
        """`full` is for after PREPARE, `setseed` or an unknown routine: our names may be gone.

        After an autocommit statement, BEGIN is answered by itself. So a pooler sees an idle session
        only for a moment, and a cancel request meant for the statement cannot skip the reset
        unnoticed.
        """
        run = functools.partial(self._run, watched_schema=watched_schema, by_name=not full)
        start = run([_BEGIN]) + questions + SYNC if autocommit else run(self._start)
        if full:
            reset = [*self._with_unlock(*self._full_unlock), *_forget_all()]
        else:
            reset = [*self._tags, "DISCARD PLANS"] if discards_plans else [*self._tags]
        end = run(["COMMIT"]) + self._last + (self.preparation if full else b"")
        return start + run(self._adapted(reset)) + end + SYNC

    def forget_all(self) -> bytes:
        """Outside a transaction: drop what a rollback leaves, as a full reset does."""
        forget = self._run([_BEGIN, *self._adapted(_forget_all())], by_name=False)
        return forget + self.preparation + self._run(["COMMIT"], by_name=False)

    def _with_unlock(self, *queries: str) -> list[str]:
        commands = list(self._tags)
        at = commands.index(self._unlock)
        return [*commands[:at], *queries, *commands[at + 1 :]]

    def _adapted(self, commands: list[str]) -> list[str]:
        """In a form that gets through the proxy, which does not look inside a DO block."""
        if self._proxy.balances:
            # Under a serializable default, a standby would refuse DISCARD ALL, which undoes this.
            return [*commands, "SET default_transaction_isolation TO 'read committed'"]
        hidden = [sql for sql in commands if sql.startswith(("UNLISTEN", "DISCARD", "DEALLOCATE"))]
        if not (hidden and self._proxy.intercepts_commands):
            return commands
        plain = [sql for sql in commands if sql not in hidden]
        body = "; ".join(hidden).replace("DEALLOCATE ALL", _DEALLOCATE_FROM_SQL)
        return [*plain, f"DO $$DECLARE made text; BEGIN {body}; END$$"]

    def _reply_to_reset(self) -> bytes:
        """When it has no news. If the commands were adapted, this never matches, and is walked."""
        answer = b"" if self._as_script else _PARSED if self._pooled else messages.BIND_COMPLETE
        reply = b""
        for tag in [*["COMMIT"] * self._pooled, "BEGIN", *self._tags.values(), "COMMIT"]:
            if self._as_script and tag.startswith("SELECT"):
                reply += messages.message(b"T", b"\0\0")  # a script's query is described
            reply += answer + messages.command_complete(tag)
        return reply + messages.READY

    def _run(
        self, commands: Iterable[str], watched_schema: str = "", by_name: bool = True
    ) -> bytes:
        data = b""
        for sql in commands:
            values = [quote_name(watched_schema or _NO_SCHEMA)] * (_HAS_SCHEMA in sql)
            name = by_name and self._names.get(sql)
            data += messages.bind(name, *values) if name else messages.command(sql, *values)
        return data


def _forget_all() -> list[str]:
    seed = random.SystemRandom().uniform(-1, 1)
    return ["DEALLOCATE ALL", "DISCARD PLANS", f"SET seed = {seed}"]


def _restore(baseline: Baseline) -> list[str]:
    """A pooler applies some parameters with SET, so RESET ALL would lose them."""
    if not baseline.pooler_parameters:
        return []
    parameters = {"client_encoding": "UTF8", **baseline.pooler_parameters}
    return [f"SET {name} = {quote_text(value)}" for name, value in parameters.items()]
