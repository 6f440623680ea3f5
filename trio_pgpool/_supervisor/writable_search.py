"""What happens while no host takes writes.

The sessions stay, for reading, and one task searches for a host that does.
"""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import trio

from .._backoff import delays
from .._connect import Login, Visit, keep_visiting, visit
from .._session import Session, says_read_only
from .._transport import Address
from .member import Member, ServerContext
from .primary import Primary

Refusal: TypeAlias = Literal["moved", "read-only"]

_FIRST_PAUSE = 1.0


class WritableSearch:
    def __init__(self, context: ServerContext, primary: Primary) -> None:
        self._context = context
        self._primary = primary
        self._was_read_only = False
        self._is_running = False
        # Refused writes wait for this, so that a prompt failover costs them only another attempt.
        self._first_search = trio.Event()
        self._waiting = trio.CancelScope()

    def review(self) -> None:
        """Start or stop, after a login or a change in whether a host takes writes."""
        primary = self._primary
        if primary.is_read_only and not self._was_read_only:
            self._first_search = trio.Event()
        # A pool that has only read has just been through all the hosts, in its login.
        if not (primary.is_read_only and primary.needs_writes):
            self._first_search.set()
        self._was_read_only = primary.is_read_only
        if not primary.is_read_only:
            self._waiting.cancel()
        elif not self._is_running:
            self._is_running = True
            self._context.start(self._keep_searching, "looks for a primary")

    async def explain_refused_write(self, session: Session) -> Refusal | None:
        """Why the server refused a write. None if it takes writes, or was never meant to."""
        primary = self._primary
        member = primary.members.get(session)
        if member is None or self._context.endpoint.replica:
            return None
        if member.read_only and member.term == primary.term and not primary.falls_back:
            return None
        primary.note_refused_write()
        if not member.read_only:
            read_only = await self._is_read_only(member)
            if read_only is None:
                return "read-only"  # worth another attempt, but no reason to move
            if not read_only:
                return None
            primary.note_access(member, read_only=True)
        if member.term == primary.term and primary.is_read_only:
            first_search = self._first_search
            with trio.move_on_after(self._context.limits.grace):
                await first_search.wait()
            first_search.set()  # if it takes longer, let no more writers wait for it
        return "read-only" if primary.is_read_only or member.term == primary.term else "moved"

    async def _is_read_only(self, member: Member) -> bool | None:
        """The session's transaction has failed, so behind a pooler another login has to ask."""
        login = member.login
        if not (login.server.behind_pooler or login.session.pooled):
            return says_read_only(login.session, login.server.standby)
        answer: bool | None = None
        done = trio.Event()

        async def ask() -> None:
            nonlocal answer
            try:
                with trio.move_on_after(self._context.limits.grace):
                    if found := await self._visit(lambda place: place == login.place, "any"):
                        answer = found.server.read_only
            finally:
                done.set()

        self._context.start(ask, "asks if it takes writes")
        await done.wait()
        return answer

    async def _keep_searching(self) -> None:
        """Only while a session is logged in: the next login starts it again."""
        primary, limits = self._primary, self._context.limits
        longest = limits.reconnect_delay[1]
        pauses = delays(min(_FIRST_PAUSE, longest), longest)
        while primary.is_read_only and primary.members:
            if self._is_on_standby and not self._first_search.is_set():
                await self._wait_for_promotion(limits.grace)
                self._first_search.set()
            await self._try_other_hosts()
            self._first_search.set()
            if not primary.is_read_only:
                break
            if self._is_on_standby and primary.last_writable is not None:
                await self._wait_for_promotion(next(pauses))
            else:
                await trio.sleep(next(pauses))
            if primary.is_read_only and primary.needs_writes:
                self._replace_one_session()
        self._is_running = False
        self._first_search.set()

    @property
    def _is_on_standby(self) -> bool:
        return self._primary.server is not None and self._primary.server.standby

    async def _wait_for_promotion(self, seconds: float) -> None:
        """Of our own standby, or of another one."""
        primary, standby = self._primary, self._primary.server
        assert standby is not None

        def consider(found: Visit) -> None:
            server = found.server
            if server is None or server.read_only or primary.objection(server):
                return
            newest = primary.last_writable or standby
            is_promoted = server.system_id == newest.system_id and server.timeline > newest.timeline
            if primary.is_read_only and (is_promoted or found.place == primary.address):
                primary.settle_on(found.place, server, read_only=False)

        with trio.move_on_after(seconds) as self._waiting:
            context = self._context
            await keep_visiting(context.endpoint, context.poller, consider, lambda _: math.inf)

    async def _try_other_hosts(self) -> None:
        primary, is_on_standby = self._primary, self._is_on_standby
        if not primary.is_read_only:
            return
        term, ours = primary.term, primary.address
        with trio.CancelScope() as self._waiting:
            found = await self._visit(lambda place: place != ours)
            if found and is_on_standby:
                # If our standby has been promoted meanwhile, the other may be the old primary.
                found = await self._visit(lambda place: place == ours) or found
            if found and term == primary.term and not primary.objection(found.server):
                primary.settle_on(found.place, found.server, read_only=False)

    def _replace_one_session(self) -> None:
        """Only a new session sees an ALTER DATABASE undone, or an address that leads elsewhere."""
        primary = self._primary
        for session, member in primary.members.items():
            if member.term == primary.term:
                return primary.outdate(session)
        return None

    async def _visit(
        self, wanted: Callable[[Address], bool], attrs: str = "read-write"
    ) -> Login | None:
        context = self._context
        return await visit(context.endpoint, context.poller, wanted, attrs, context.limits.grace)
