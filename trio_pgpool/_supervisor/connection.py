"""One worker's connection to its server, from each login to the logout."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial

import asyncpg
import trio

from .._backoff import jittered
from .._config import Endpoint, Limits
from .._connect import Login, ServerInfo, end_stray_session, log_in, read_server_info
from .._errors import PoolClosed, describe
from .._log import logger
from .._session import Session, UnansweredCommit, look_at_catalog
from .._transport import Address, Poller
from .lag import Freshness
from .lost_commits import LostCommit
from .member import Member
from .server_state import ServerState
from .verdict import Origin


@dataclass
class LoginHooks:
    last_step: Callable[[Session], Awaitable[None]] | None = None
    logged_in: Callable[[Endpoint, float], None] | None = None  # with the seconds that it took


class Connection:
    _last_login: tuple[ServerInfo, Address]  # it outlasts the session, for a lost COMMIT

    def __init__(
        self, name: str, server: ServerState, limits: Limits, poller: Poller, hooks: LoginHooks
    ) -> None:
        self.retire_at = math.inf
        self.freshness: Freshness | None = None  # of a replica that has a `max_lag`
        self._name = name
        self._server = server
        self._limits = limits
        self._poller = poller
        self._hooks = hooks
        self._member: Member | None = None
        self._stray: ServerInfo | None = None  # an earlier session, which may live on
        self._stray_may_commit = False
        self._lost_commit: LostCommit | None = None
        self._close_by = math.inf
        self._closing = trio.CancelScope()

    async def log_in(self) -> Session:
        server = self._server
        generation = server.generation
        started = trio.current_time()
        login, term = await self._log_in()
        self._member = server.primary.join(login, term)
        self._last_login = login.server, login.place
        self.freshness = server.lag.freshness_of(login.server) if server.lag else None
        login.session.report_waits(server.failover.note_wait)
        if generation != server.generation:
            server.primary.outdate(login.session)
        now = trio.current_time()
        self.retire_at = now + jittered(self._limits.max_lifetime or math.inf, 0.2)
        server.logged_in(self._name, login.session.host)
        if self._hooks.logged_in is not None:
            self._hooks.logged_in(server.endpoint, now - started)
        return login.session

    async def _log_in(self) -> tuple[Login, int]:
        """With the term in which it began. It begins again if a failover cancels it."""
        server = self._server
        while True:
            term = server.primary.term
            with server.failover.pending_login() as pending:
                search = server.primary.search()._replace(
                    on_dial=pending.waits_at,
                    on_answer=partial(server.failover.note_answer, pending),
                )
                databases, finish = server.databases, self._finish
                return await log_in(server.endpoint, self._poller, databases, finish, search), term

    async def _finish(self, session: Session) -> None:
        if self._stray is not None:
            await end_stray_session(session, self._stray, may_commit=self._stray_may_commit)
            self._stray = None
        if self._hooks.last_step is not None:
            await self._hooks.last_step(session)

    def is_due(self, now: float) -> bool:
        """Between transactions: should it be replaced?"""
        assert self._member is not None
        session = self._member.login.session
        session.access_was_checked()
        if session.has_stray_cancel:
            return True
        return self._server.primary.is_outdated(self._member) or now >= self.retire_at

    async def ping(self) -> None:
        member, primary = self._member, self._server.primary
        assert member is not None
        session, asked = member.login.session, self._server.endpoint.target.session_attrs
        with _pinging(session, self._limits.grace):
            info, known = await read_server_info(session), member.login.server
            if known.behind_pooler and info.server_started_at != known.server_started_at:
                primary.note_pooler_switch(known, await read_server_info(session, known))
            primary.note_access(member, read_only=info.read_only)
            if asked and info.mismatch(member.login.accepted_as):
                primary.note_wrong_role(member)

    async def run_errand(self) -> None:
        assert self._member is not None
        with _pinging(self._member.login.session, self._limits.grace):
            await self._server.errands.waiting.pop(0)(self._member)

    async def settle(self, commit: UnansweredCommit) -> None:
        """In the transaction's task, before the next login is through."""
        self._lost_commit = lost = LostCommit(commit, Origin(commit.transaction, *self._last_login))
        try:
            await self._server.lost_commits.settle(lost)
        finally:
            if self._lost_commit is lost:  # another connection may have asked in our place
                self._lost_commit = None

    @property
    def has_lost_commit(self) -> bool:
        return self._lost_commit is not None

    async def ask_about_lost_commit(self) -> None:
        assert self._member is not None and self._lost_commit is not None
        with _pinging(self._member.login.session, self._limits.grace):
            await self._server.lost_commits.ask_about(self._lost_commit, self._member)

    async def check_lag(self) -> None:
        member, lag, freshness = self._member, self._server.lag, self.freshness
        assert member is not None and lag is not None and freshness is not None
        answers = await lag.ask_primaries(member, freshness)
        with _pinging(member.login.session, self._limits.grace):
            await lag.compare(member, freshness, answers)

    async def look_at_catalog(self, *, only_types: bool = False) -> None:
        assert self._member is not None
        session = self._member.login.session
        identity = session.database_identity
        with _pinging(session, math.inf):  # a look has a time limit of its own
            await look_at_catalog(session, self._limits.grace, only_types=only_types)
        if session.database_identity != identity and session.state == "clean":
            await self.ping()  # to learn which server a pooler now leads to

    async def check_types(self) -> None:
        """One connection at a time, since the answer serves them all."""
        assert self._member is not None
        session, lock = self._member.login.session, self._server.checking_types
        with trio.move_on_after(self._limits.grace) as waiting:  # the holder's link may be dead
            await lock.acquire()
        try:
            # The second is for DDL that commits during the first. More could starve the callers.
            for _ in range(2):
                if session.must_check_types and session.state == "clean":
                    await self.look_at_catalog(only_types=True)
        finally:
            if not waiting.cancelled_caught:
                lock.release()

    def abort(self, close_by: float = math.inf) -> None:
        """Fail whoever uses the session, and have the logout end by then."""
        self._close_by = min(self._close_by, close_by)
        self._closing.deadline = min(self._closing.deadline, self._close_by)
        if self._member is not None:
            self._member.login.session.abort("the pool has closed", None, PoolClosed)

    async def log_out(self) -> None:
        member, self._member, self.freshness = self._member, None, None
        if member is None:
            return
        self._server.primary.leave(member)
        login, ended = member.login, False
        deadline = min(trio.current_time() + self._limits.grace, self._close_by)
        with trio.CancelScope(deadline=deadline, shield=True) as self._closing:
            ended = await login.session.aclose()
        if not (ended or login.server.behind_pooler):
            self._stray, self._stray_may_commit = login.server, login.session.has_ended
        logger.debug("%s: closed", self._name)


@contextlib.contextmanager
def _pinging(session: Session, seconds: float) -> Iterator[None]:
    """The session is given up if the block fails, or takes too long."""
    try:
        with trio.move_on_after(seconds) as scope:
            yield
    except asyncpg.PostgresError as error:
        session.abort(f"a ping failed: {describe(error)}", error)
    if scope.cancelled_caught:
        session.hang_up(f"a ping got no answer within {seconds:g} s (grace)")
