"""Asks a server what became of each COMMIT whose answer was lost. `verdict.py` has the rules.

The connection that lost the answer logs in again anyway, and asks before it serves anyone. So the
question waits in no queue, takes no further connection, and reaches the server to which the pool
now writes. Other connections may have lost their links unseen, so they ask only if no login comes.
"""

from collections.abc import Callable
from functools import partial

import asyncpg
import trio

from .._backoff import delays
from .._connect import Login, read_server_info
from .._routes import ON_PRIMARY
from .._session import UnansweredCommit
from .errands import Errands
from .member import Member
from .primary import Primary
from .verdict import COMMITTED, IN_PROGRESS, NOT_YET_GIVEN_OUT, Answer, Origin, Verdict, judge

_WAIT_FOR_LOGIN = 0.25  # as a share of the time that there is; then any connection may ask
_LONGEST_WAIT_FOR_LOGIN = 2.0
_PAUSES = (0.005, 0.2)  # between two questions about one commit

_STATUS = f"{ON_PRIMARY}SELECT pg_catalog.pg_xact_status($1::pg_catalog.xid8)"
_SET_UP = f"""{ON_PRIMARY}SELECT EXISTS (SELECT FROM pg_catalog.pg_foreign_table),
    pg_catalog.current_setting('synchronous_standby_names') <> ''"""
# A backend that waits for its client has not had the COMMIT, and may not learn for hours that the
# client has gone. Any other is left to finish: it may be waiting for a synchronous standby.
_END_IF_IDLE = """SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity
    WHERE backend_xid = pg_catalog.xid($1::pg_catalog.xid8) AND wait_event_type = 'Client'"""
# A commit shows as soon as its backend has been ended, even if no standby has it yet. So we commit
# a WAL record of our own, which the standbys can confirm only after that one.
_WAIT_FOR_STANDBYS = f"""{ON_PRIMARY}SELECT pg_catalog.set_config('synchronous_commit',
        CASE WHEN 'remote_apply' IN ($1, pg_catalog.current_setting('synchronous_commit'))
        THEN 'remote_apply' ELSE 'on' END, true),
    pg_catalog.pg_logical_emit_message(true, 'trio_pgpool', '')"""


class LostCommit:
    def __init__(self, commit: UnansweredCommit, origin: Origin) -> None:
        self.commit = commit
        self.origin = origin
        self.verdict = Verdict("ask again", "no connection could ask the server")
        self.is_over = trio.Event()  # the verdict is final, or the caller has stopped waiting
        self.askers = 0

    def note(self, verdict: Verdict) -> None:
        if not self.is_over.is_set():
            self.verdict = verdict
            if verdict.kind != "ask again":
                self.is_over.set()


class LostCommits:
    """Those of one server."""

    def __init__(self, primary: Primary, errands: Errands, on_settled: Callable[[], None]) -> None:
        self.pending: set[LostCommit] = set()
        self.settled = 0
        self._primary = primary
        self._errands = errands
        self._on_settled = on_settled
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        for lost in self.pending:
            lost.note(Verdict("unknown", "the pool has closed"))

    async def settle(self, lost: LostCommit) -> None:
        """In the transaction's task. Returns if it has committed, and is not cancelled."""
        commit = lost.commit
        if self._is_closed:
            raise commit.unknown("no connection is left to ask the server")
        self.pending.add(lost)
        try:
            with trio.CancelScope(deadline=commit.deadline, shield=True):
                await self._wait_for_verdict(lost)
        finally:
            lost.is_over.set()
            self.pending.remove(lost)
            self._on_settled()
        kind, reason = lost.verdict
        if kind in ("unknown", "ask again"):
            raise commit.unknown(reason if kind == "unknown" else f"grace is over, and {reason}")
        self.settled += 1
        if kind == "rolled back":
            raise commit.rolled_back()

    async def _wait_for_verdict(self, lost: LostCommit) -> None:
        async def ask_unless_another_does(member: Member) -> None:
            if not lost.askers:
                await self.ask_about(lost, member)

        seconds = max(0, lost.commit.deadline - trio.current_time())
        patience = partial(
            trio.move_on_after, min(_WAIT_FOR_LOGIN * seconds, _LONGEST_WAIT_FOR_LOGIN)
        )
        with patience():
            await lost.is_over.wait()
        while not lost.is_over.is_set():
            with self._errands.posted(ask_unless_another_does), patience():
                await lost.is_over.wait()

    async def ask_about(self, lost: LostCommit, member: Member) -> None:
        """In a worker's task. Until there is a verdict, or the pool moves to another server."""
        session, pauses = member.login.session, delays(*_PAUSES)
        lost.askers += 1
        try:
            while not (lost.is_over.is_set() or self._primary.is_outdated(member)):
                try:
                    lost.note(await self._ask(member.login, lost))
                except asyncpg.PostgresError as error:
                    is_final = isinstance(error, asyncpg.SyntaxOrAccessError)
                    reason = f"the server refused the question: {error.args[0]}"
                    lost.note(Verdict("unknown" if is_final else "ask again", reason))
                if session.state != "clean":
                    await session.query("ROLLBACK")
                with trio.move_on_after(next(pauses)):
                    await lost.is_over.wait()
        finally:
            lost.askers -= 1

    async def _ask(self, login: Login, lost: LostCommit) -> Verdict:
        """In one transaction, so that a pooler keeps all of it on one server."""
        session, number = login.session, str(lost.origin.transaction.number)
        server = await read_server_info(session, login.server, stays_in_transaction=True)
        has_foreign_tables, has_standbys = await session.query_values(_SET_UP, 2)
        try:
            ((status,),) = await session.query(_STATUS, number)
        except asyncpg.InvalidParameterValueError:
            status = NOT_YET_GIVEN_OUT
        answer = Answer(server, login.place, status, has_foreign_tables == "t")
        verdict = judge(lost.origin, answer, has_one_primary=self._primary.keeps_together)
        # Behind a pooler, the backend could be another client's by the time that it is ended.
        # Without the WAL functions, the id could be.
        if verdict == IN_PROGRESS and server.has_wal_functions and not server.behind_pooler:
            try:
                await session.query(_END_IF_IDLE, number)
            except asyncpg.InsufficientPrivilegeError:
                return verdict  # it may yet end by itself
        elif verdict == COMMITTED and has_standbys == "t":
            lost.note(Verdict("ask again", "no synchronous standby has confirmed the commit"))
            await session.query(_WAIT_FOR_STANDBYS, lost.commit.synchronous_commit)
            await session.query("COMMIT")
        return verdict
