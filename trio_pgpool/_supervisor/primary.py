"""Which of an endpoint's hosts its connections use, and what happens when none takes writes.

All connections stay with one primary. When one of them has to go elsewhere, the `term` goes up, and
every session of an earlier term is replaced between transactions. So a promoted standby and a
primary that still lives do not both get our writes.

While no host takes writes the sessions stay, for reading, and one task looks for a better host.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import trio

from .._backoff import delays
from .._config import Endpoint, Limits
from .._connect import Login, Search, visit
from .._log import logger
from .._session import Session, says_read_only
from .._transport import Address, Poller

StartTask: TypeAlias = Callable[[Callable[[], Awaitable[object]], str], None]
Refusal: TypeAlias = Literal["moved", "read-only"]

_OUTDATED = -1  # a term that is never the current one
_FIRST_PAUSE = 1.0
_BALANCED_WITHIN = 30.0


@dataclass(eq=False)
class Member:
    """A session that is logged in, with what it takes to make another like it."""

    login: Login
    limits: Limits
    poller: Poller
    term: int
    read_only: bool  # as far as we know
    reported: bool  # what `says_read_only` last gave


class Primary:
    def __init__(
        self,
        endpoint: Endpoint,
        start_task: StartTask,
        wake: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self.term = 0
        self.members: dict[Session, Member] = {}
        self.peers: list[Primary] = []  # of the pool's other servers that take writes
        self._endpoint = endpoint
        self._start_task = start_task
        self._wake = wake
        self._warn = warn
        self._falls_back = endpoint.target.session_attrs is None and not endpoint.replica
        self._wants_primary = endpoint.session_attrs in ("read-write", "primary")
        self._stays = self._wants_primary and not endpoint.target.shuffle_hosts
        self._home: Address | None = None
        self._server = ""  # when the one at home started, which tells it from any other
        self._switches: deque[float] = deque(maxlen=4)  # when home last led to another server
        self._read_only = False  # no host is known to take writes
        self._needs_writes = False
        self._looking = False
        self._looked = trio.Event()

    # Logins.

    def search(self) -> Search:
        if not self._wants_primary:
            return Search()
        first = self._home if self._stays or self._read_only else None
        return Search(first, self._read_only, lambda: _in_use([self, *self.peers]))

    def join(self, login: Login, term: int, limits: Limits, poller: Poller) -> Member:
        """For a login that began in that term."""
        session, server = login.session, login.server
        reported = says_read_only(session, server.standby)
        member = Member(login, limits, poller, self.term, server.read_only, reported)
        self.members[session] = member
        if not self._wants_primary:
            return member
        if self._falls_back and server.read_only and _in_use(self.peers):
            member.term = _OUTDATED
        elif term == self.term:
            self._settle(login, server.read_only)
            member.term = self.term
        elif (self._stays and server.server_started_at != self._server) or (
            self._falls_back and server.read_only != self._read_only
        ):
            member.term = _OUTDATED  # the others have moved meanwhile, and not to here
        if self._read_only:
            self._start_looking()
        return member

    def leave(self, member: Member) -> None:
        del self.members[member.login.session]

    def outdate(self, session: Session | None = None) -> None:
        """Have it replaced between transactions. By default, all of them."""
        for member in self.members.values():
            if session in (None, member.login.session):
                member.term = _OUTDATED
        self._wake()

    def forget(self) -> None:
        """The next login goes through the hosts in their order."""
        self.term += 1
        self._home, self._server, self._read_only = None, "", False
        self._looked.set()
        self._wake()

    def _settle(self, login: Login, read_only: bool) -> None:
        """This login is the latest word on where to be."""
        place, server = login.place, login.server.server_started_at
        has_moved = self._stays and self._server not in ("", server)
        if has_moved and place != self._home:
            self._warn(f"all connections move to {place.host}")
        elif has_moved and self._is_balanced():
            self._warn(f"{place.host} leads to several servers in turn, which all get our writes")
            has_moved = False
        self._home, self._server = place, server
        was_read_only, self._read_only = self._read_only, read_only and self._falls_back
        self._needs_writes |= not read_only
        if was_read_only and not read_only:
            logger.info("%s: %s takes writes", self._endpoint.name, place.host)
            self._looked.set()
        elif self._read_only and not was_read_only:
            self._looked = trio.Event()
            if self._needs_writes:
                self._warn(f"{place.host} takes no writes; it serves reads until a host does")
            else:
                self._looked.set()  # the login has just been through all the hosts
        if has_moved or (was_read_only and not read_only):
            self.term += 1
            self._wake()
        for peer in self.peers:
            if peer._read_only and not read_only:
                peer.forget()  # its sessions would take writes that ours can serve

    def _is_balanced(self) -> bool:
        """Home has led to another server. If it keeps doing so, moving would never end."""
        self._switches.append(now := trio.current_time())
        is_full = len(self._switches) == self._switches.maxlen
        return is_full and now - self._switches[0] < _BALANCED_WITHIN

    # News from a session.

    def is_outdated(self, member: Member) -> bool:
        """Should it be replaced, given what its server has reported since we last looked?"""
        login = member.login
        if says_read_only(login.session, login.server.standby) is not member.reported:
            member.reported = not member.reported
            self.note(member, member.reported)
        return member.term != self.term

    def note(self, member: Member, read_only: bool) -> None:
        """The session's server says that it is read-only, or that it is not."""
        was_read_only, member.read_only = member.read_only, read_only
        if read_only == was_read_only or member.term != self.term or self._endpoint.replica:
            return
        if not self._falls_back or (read_only and _in_use(self.peers)):
            if read_only:
                self.mismatched(member)
            return
        self._settle(member.login, read_only)
        member.term = self.term
        if read_only:
            self._start_looking()

    def mismatched(self, member: Member) -> None:
        """The session's server is no longer what target_session_attrs asks for."""
        if member.term == self.term:
            self._warn("the server has changed its role, so all connections move")
            self.forget()

    async def write_refused(self, session: Session) -> Refusal | None:
        """Why the server refused a write. None if it takes writes, or was never meant to."""
        member = self.members.get(session)
        if member is None or self._endpoint.replica:
            return None
        if member.read_only and member.term == self.term and not self._falls_back:
            return None
        self._needs_writes = True
        if not member.read_only:
            read_only = await self._ask(member)
            if read_only is None:
                return "read-only"  # worth another attempt, but no reason to move
            if not read_only:
                return None
            self.note(member, True)
        if member.term == self.term and self._read_only:
            looked = self._looked
            with trio.move_on_after(member.limits.grace):
                await looked.wait()
            looked.set()  # if the first look takes longer, let no more writers wait for it
        return "read-only" if self._read_only or member.term == self.term else "moved"

    async def _ask(self, member: Member) -> bool | None:
        """Is this session's server read-only? Its failed transaction can take no question."""
        session, server = member.login.session, member.login.server
        if not (server.behind_pooler or session.pooled):
            return says_read_only(session, server.standby)
        found: list[Login | None] = []
        done = trio.Event()

        async def ask() -> None:
            try:
                with trio.move_on_after(member.limits.grace):
                    found.append(await self._look(member, member.login.place.__eq__, "any"))
            finally:
                done.set()

        self._start_task(ask, f"{self._endpoint.name}: asks if it takes writes")
        await done.wait()
        return found[0].server.read_only if found and found[0] else None

    # While no host takes writes.

    def _start_looking(self) -> None:
        if not self._looking:
            self._looking = True
            self._start_task(self._keep_looking, f"{self._endpoint.name}: looks for a primary")

    async def _keep_looking(self) -> None:
        """Only while a session is logged in: `join` starts it again."""
        pauses = None
        while self._read_only and self.members:
            member, term = list(self.members.values())[-1], self.term
            found = await self._find_writable(member)
            if found and self._read_only and term == self.term:
                self._settle(found, False)
            self._looked.set()
            if not self._read_only:
                break
            longest = member.limits.reconnect_delay[1]
            pauses = pauses or delays(min(_FIRST_PAUSE, longest), longest)
            await trio.sleep(next(pauses))
            if self._read_only and self._needs_writes:
                self._replace_one()
        self._looking = False
        self._looked.set()

    async def _find_writable(self, like: Member) -> Login | None:
        home, is_standby = self._home, like.login.server.standby
        if is_standby and self._needs_writes and not self._looked.is_set():
            # We have just lost the primary, so a promotion may be under way. Refused writes wait
            # for this first look, and so a prompt failover costs them only another attempt.
            pauses = delays(0.05, _FIRST_PAUSE)
            with trio.move_on_after(like.limits.grace):
                while self._read_only:
                    if found := await self._look(like, lambda place: place == home):
                        return found
                    await trio.sleep(next(pauses))
            self._looked.set()
        if not self._read_only:
            return None
        found = await self._look(like, lambda place: place != home)
        if found and is_standby and like.login.session in self.members:
            # If ours has been promoted meanwhile, the other may be the old primary.
            return await self._look(like, lambda place: place == home) or found
        return found

    def _replace_one(self) -> None:
        """Only a new session sees an ALTER DATABASE undone, or an address that leads elsewhere."""
        if current := [member for member in self.members.values() if member.term == self.term]:
            current[0].term = _OUTDATED
            self._wake()

    async def _look(
        self, like: Member, wanted: Callable[[Address], bool], attrs: str = "read-write"
    ) -> Login | None:
        return await visit(self._endpoint, like.poller, wanted, attrs, like.limits.grace)


def _in_use(primaries: list[Primary]) -> set[Address]:
    """Where their sessions that take writes are."""
    return {
        member.login.place
        for primary in primaries
        for session, member in primary.members.items()
        if member.term == primary.term and not member.read_only and session.state != "broken"
    }
