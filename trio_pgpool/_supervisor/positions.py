"""Asks a primary how far it has come, for `pool.position()` and to measure its replicas' lag."""

import contextlib
import math
from typing import NamedTuple

import trio

from .._connect import Login, Progress, log_in_briefly, read_progress
from .._errors import PoolError
from .errands import Errands
from .failover import FailoverMonitor
from .member import Member, ServerContext
from .primary import Primary

# The token for when the primary cannot tell. No replica ever reaches it.
PRIMARY_ONLY = "primary"
_WAIT_FOR_A_SESSION = 0.5  # seconds; then a login of its own asks
_PAUSE = 0.02


class Sample(NamedTuple):
    asked_at: float  # every commit before this moment is covered
    progress: Progress | None  # None if the server answered, but does not show positions


class _Request:
    def __init__(self) -> None:
        self.sample: Sample | None = None
        self.done = trio.Event()


class PositionReader:
    """One question at a time, which all who asked before it was sent share."""

    def __init__(
        self, context: ServerContext, primary: Primary, errands: Errands, failover: FailoverMonitor
    ) -> None:
        self._context = context
        self._primary = primary
        self._errands = errands
        self._failover = failover
        self._newest: Sample | None = None
        self._newest_term = -1
        self._failed_at = -math.inf
        self._next: _Request | None = None
        self._is_running = False

    async def read(self) -> Sample | None:
        """None if the server could not be asked within `grace`."""
        request = self._request()
        await request.done.wait()
        return request.sample

    async def recent(self, max_age: float, refresh_after: float) -> Sample | None:
        """Like `read`, but it waits only if it has no sample that is young enough."""
        now, newest = trio.current_time(), self._newest
        is_usable = newest is not None and self._newest_term == self._primary.term
        age = now - newest.asked_at if newest and is_usable else math.inf
        # After a failure nobody waits, or each replica read would while the primary hangs.
        has_just_failed = now - self._failed_at < 2 * self._context.limits.grace
        if age > max_age and not has_just_failed:
            return await self.read()
        if age > refresh_after and not self._is_running:
            self._request()
        return newest if age <= max_age else None

    def _request(self) -> _Request:
        self._next = self._next or _Request()
        if not self._is_running:
            self._is_running = True
            self._context.start(self._answer_requests, "reads the primary's position")
        return self._next

    async def _answer_requests(self) -> None:
        request = None
        try:
            while (request := self._next) is not None:
                self._next, term = None, self._primary.term
                request.sample = sample = await self._ask()
                request.done.set()
                if sample is None:
                    self._failed_at = trio.current_time()
                else:
                    self._newest, self._newest_term, self._failed_at = sample, term, -math.inf
        finally:
            self._is_running = False
            for unanswered in filter(None, (request, self._next)):  # the pool is closing
                unanswered.done.set()

    async def _ask(self) -> Sample | None:
        """On a free session if one turns up, since all may be held by tasks that wait for us."""
        sample: Sample | None = None
        scope = trio.move_on_after(self._context.limits.grace)

        async def ask(login: Login) -> None:
            nonlocal sample
            asked_at = trio.current_time()
            sample = Sample(asked_at, await read_progress(login))
            scope.cancel()

        async def errand(member: Member) -> None:
            await ask(member.login)

        with scope, self._errands.posted(errand):
            with trio.move_on_after(_WAIT_FOR_A_SESSION):
                await self._until_no_session_can_come()
            if login := await self._log_in():
                try:
                    with contextlib.suppress(PoolError):
                        await ask(login)
                finally:
                    with trio.move_on_after(_WAIT_FOR_A_SESSION, shield=True):
                        await login.session.aclose()
            await self._until_no_session_can_come()  # the server may be full, or elsewhere
        return sample

    async def _until_no_session_can_come(self) -> None:
        while True:
            await trio.sleep(_PAUSE)  # first, so that a worker which was woken has begun its login
            if not (self._primary.members or self._failover.has_pending_login):
                return

    async def _log_in(self) -> Login | None:
        context, primary = self._context, self._primary
        place = primary.address or next((m.login.place for m in primary.members.values()), None)
        if place is None:
            return None
        login = await log_in_briefly(context.endpoint, context.poller, place)
        if isinstance(login, BaseException):
            return None
        if primary.objection(login.server):
            login.session.hang_up("it is a former primary")
            return None
        return login


async def position_token(writers: list[tuple[Primary, PositionReader]]) -> str:
    """One position that covers all of a pool's writable servers, if they share a history."""
    positions = []
    for primary, reader in writers:
        sample = await reader.read()
        progress = sample and sample.progress
        # A standby that stands in for a lost primary may lack commits that we have acknowledged.
        if not progress or (progress.standby and primary.last_writable is not None):
            return PRIMARY_ONLY
        positions.append(progress.visible)
    newest = max(positions)
    return newest.token() if all(map(newest.covers, positions)) else PRIMARY_ONLY
