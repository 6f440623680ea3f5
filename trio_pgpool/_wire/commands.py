"""The bytes of the commands that end a transaction: COMMIT, ROLLBACK and the reset. No I/O."""

import functools
import random
from collections.abc import Iterable

from .._protocol import messages
from .._sql import quote_name, quote_text
from .baseline import Baseline
from .cache import DIGEST, SURVEY, Check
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
_UNLOCK = f"{_FREE_LOCKS} OR {_HAS_SCHEMA}"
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

# A read may go out with its COMMIT, because committing it stores nothing, even if its caller is
# cancelled meanwhile. Should it write all the same, it has a transaction id. Then this text, which
# is otherwise NULL, fails as a number, and the server skips the COMMIT.
WROTE = "trio_pgpool: this read wrote, and is run again"
OUTDATED = "trio_pgpool: the schema has changed, so this read is run again"
_GUARD = f"""{_FREE_LOCKS} OR (CASE
    WHEN pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL THEN '{WROTE}'
    WHEN {_HAS_SCHEMA} THEN '{OUTDATED}' END)::int IS NOT NULL"""
_SURVEY_GUARD = f"SELECT WHERE (CASE WHEN {DIGEST} <> $1 THEN '{OUTDATED}' END)::int IS NOT NULL"

ROLLBACK = messages.command("ROLLBACK")
COMMITTED = messages.command_complete("COMMIT")
SYNC = messages.SYNC
_PARSED = messages.PARSE_COMPLETE + messages.BIND_COMPLETE


def survey(check: Check) -> bytes:
    return _check(SURVEY, check)


def survey_guard(check: Check) -> bytes:
    return _check(_SURVEY_GUARD, check)


def _check(sql: str, check: Check) -> bytes:
    limits = "SET LOCAL jit = off", f"SET LOCAL statement_timeout = {check.seconds * 1000:.0f}"
    return b"".join(map(messages.command, limits)) + messages.command(
        sql, check.digest, check.tables
    )


class Commands:
    """On a direct connection the commands of every transaction are prepared once, at login."""

    def __init__(self, baseline: Baseline, opening: Opening) -> None:
        self._pooled = pooled = baseline.pooled
        self._proxy = proxy = baseline.proxy
        self.may_be_freed = pooled and not proxy.keeps_session
        # One script costs the server and PgBouncer half as much as its commands one by one.
        self._as_script = pooled and proxy.takes_scripts
        # Older servers drop the login's role with the authorization.
        role = {"RESET ROLE": "RESET"} if baseline.has_role else {}
        restore = dict.fromkeys(_restore(baseline), "SET")
        self._tags = _BEFORE_UNLOCK | role | {_UNLOCK: "SELECT 0"} | _AFTER_UNLOCK | restore

        prepared = [] if pooled else [_BEGIN, *self._tags, _GUARD, "COMMIT"]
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
        # reaches them all, and discards the plans too.
        self._last = messages.command("DISCARD ALL") * proxy.balances
        self.discard_plans = b"" if self._last else self._run(self._adapted(["DISCARD PLANS"]))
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
            return self.unusual_reset(watched_schema, b"", False, False)
        unlock = _UNLOCK.replace("$1", quote_text(quote_name(watched_schema or _NO_SCHEMA)))
        return messages.query("; ".join([*self._start, *self._with_unlock(unlock), "COMMIT"]))

    def _after_read(self, watched_schema: str, extra: bytes = b"") -> bytes:
        """The reset can share a read's transaction: nothing is left to run at its COMMIT."""
        reset = self._run(self._with_unlock(_GUARD), watched_schema)
        return reset + extra + self._run(["COMMIT"]) + SYNC

    def unusual_reset(
        self,
        watched_schema: str,
        extra: bytes,
        full: bool,
        autocommit: bool,
        questions: bytes = b"",
    ) -> bytes:
        """`full` is for after the user's own PREPARE or `setseed`: our names may be gone or taken.

        After an autocommit statement, BEGIN is answered by itself. So a pooler sees an idle session
        only for a moment, and a cancel request meant for the statement cannot skip the reset
        unnoticed.
        """
        run = functools.partial(self._run, watched_schema=watched_schema, by_name=not full)
        start = run([_BEGIN]) + questions + SYNC if autocommit else run(self._start)
        reset = run(self._adapted([*self._tags, *(_forget_all() if full else ())]))
        return start + reset + extra + run(["COMMIT"]) + self._last + self.preparation * full + SYNC

    def _with_unlock(self, query: str) -> list[str]:
        return [query if sql == _UNLOCK else sql for sql in self._tags]

    def _adapted(self, commands: list[str]) -> list[str]:
        """In a form that gets through the proxy, which does not look inside a DO block."""
        if self._proxy.balances:
            # Under a serializable default, a standby would refuse DISCARD ALL, which undoes this.
            return [*commands, "SET default_transaction_isolation TO 'read committed'"]
        hidden = [sql for sql in commands if sql.startswith(("UNLISTEN", "DISCARD", "DEALLOCATE"))]
        if not (hidden and self._proxy.intercepts_commands):
            return commands
        plain = [sql for sql in commands if sql not in hidden]
        return [*plain, f"DO 'BEGIN {'; '.join(hidden)}; END'"]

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
    return ["DEALLOCATE ALL", f"SET seed = {random.SystemRandom().uniform(-1, 1)}"]


def _restore(baseline: Baseline) -> list[str]:
    """A pooler applies some parameters with SET, so RESET ALL would lose them."""
    if not baseline.pooler_parameters:
        return []
    parameters = {"client_encoding": "UTF8", **baseline.pooler_parameters}
    return [f"SET {name} = {quote_text(value)}" for name, value in parameters.items()]
