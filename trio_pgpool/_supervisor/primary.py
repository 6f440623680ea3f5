"""Which of an endpoint's hosts its connections use.

All connections stay with one primary. When they have to go elsewhere, the `term` goes up, and every
session of an earlier term is replaced between transactions. So a promoted standby and an old
primary that still runs do not both get our writes.

Two tasks can bring a move about, besides an ordinary login: `FailoverMonitor` when the primary is
silent, and `WritableSearch` while no host takes writes.
"""

from collections import deque
from collections.abc import Callable

import trio

from .._connect import Login, Search, ServerInfo
from .._log import logger
from .._session import Session, says_read_only
from .._transport import Address
from .member import Member, ServerContext

_OUTDATED = -1  # a term that is never the current one
# An address that reaches another server this often is a load balancer, and not a failover.
_BALANCER_CHANGES, _BALANCER_SECONDS = 4, 30.0


class Primary:
    def __init__(self, context: ServerContext, on_access_change: Callable[[], None]) -> None:
        endpoint = context.endpoint
        self.term = 0
        self.members: dict[Session, Member] = {}
        self.peers: list[Primary] = []  # of the pool's other servers that take writes
        # Where the connections belong, and what answered there. None until a login has settled it.
        self.address: Address | None = None
        self.server: ServerInfo | None = None
        self.last_writable: ServerInfo | None = None
        self.is_read_only = False  # no host is known to take writes
        self.needs_writes = False  # the pool has had a primary, or has tried to write
        # Without target_session_attrs, a read-only host serves reads while no host takes writes.
        self.falls_back = endpoint.target.session_attrs is None and not endpoint.replica
        self._wants_primary = endpoint.session_attrs in ("read-write", "primary")
        # Otherwise each connection chooses a host for itself.
        self.keeps_together = self._wants_primary and not endpoint.target.shuffle_hosts
        self._context = context
        self._on_access_change = on_access_change
        self._suggested: Address | None = None
        self._server_changes: deque[float] = deque(maxlen=_BALANCER_CHANGES)

    # Logins.

    def search(self) -> Search:
        if not self._wants_primary:
            return Search()
        first = self._suggested or self.address
        return Search(
            first=first if self.keeps_together or self.is_read_only else None,
            is_read_only=self.is_read_only,
            in_use=lambda: _writable_addresses([self, *self.peers]),
            objection=self.objection,
        )

    def objection(self, server: ServerInfo) -> str | None:
        """A former primary that comes back may take writes, but they would be lost to the rest."""
        newest = self.last_writable
        if not self.keeps_together or newest is None or server.standby:
            return None
        if server.system_id != newest.system_id or not 0 < server.timeline < newest.timeline:
            return None
        return (
            f"it is a former primary, on timeline {server.timeline}, and these connections have "
            f"been on timeline {newest.timeline}; to use it, call recycle() or open them anew"
        )

    def suggest(self, address: Address) -> None:
        """The next logins try this address first."""
        self._suggested = address

    def join(self, login: Login, term: int) -> Member:
        """For a login that began in that term."""
        session, server = login.session, login.server
        member = Member(login, self.term, server.read_only, says_read_only(session, server.standby))
        self.members[session] = member
        if not self._wants_primary:
            return member
        if self.falls_back and server.read_only and _writable_addresses(self.peers):
            member.join_term(_OUTDATED)  # it would be given writes that another server can take
        elif term == self.term and not self.objection(server):
            self.settle_on(login.place, server, read_only=server.read_only)
            member.join_term(self.term)
        elif (self.keeps_together and not self.is_current(server)) or (
            self.falls_back and server.read_only != self.is_read_only
        ):
            member.join_term(_OUTDATED)  # the others have moved meanwhile, and not to here
        self._on_access_change()
        return member

    def leave(self, member: Member) -> None:
        del self.members[member.login.session]

    def is_current(self, server: ServerInfo) -> bool:
        return self.server is not None and server.server_started_at == self.server.server_started_at

    # Moves.

    def outdate(self, session: Session | None = None) -> None:
        """Have this session replaced between transactions. By default, all of them."""
        for member in self.members.values():
            if session in (None, member.login.session):
                member.join_term(_OUTDATED)
        self._context.wake_workers()

    def start_over(self, *, any_timeline: bool = False) -> None:
        """Replace all sessions, with logins that go through the hosts in their order."""
        self.term += 1
        self.address = self.server = self._suggested = None
        self.is_read_only = False
        if any_timeline:
            self.last_writable = None
        self._on_access_change()
        self._context.wake_workers()

    def settle_on(self, address: Address, server: ServerInfo, *, read_only: bool) -> None:
        """From now on, the connections belong on this server."""
        warn = self._context.warn
        has_moved = self.keeps_together and self.server is not None and not self.is_current(server)
        if has_moved and address != self.address:
            warn(f"all connections move to {address.host}")
        elif has_moved and not self._was_promoted(server) and self._is_load_balancer():
            warn(f"{address.host} leads to several servers in turn, which all get our writes")
            has_moved = False
        self.address, self.server, self._suggested = address, server, None
        was_read_only, self.is_read_only = self.is_read_only, read_only and self.falls_back
        if not read_only:
            self.needs_writes, self.last_writable = True, server
        writes_resume = was_read_only and not read_only
        if writes_resume:
            logger.info("%s: %s takes writes", self._context.endpoint.name, address.host)
        elif self.is_read_only and not was_read_only and self.needs_writes:
            warn(f"{address.host} takes no writes; it serves reads until a host does")
        self._on_access_change()
        if has_moved or writes_resume:
            self.term += 1
            self._context.wake_workers()
        for peer in self.peers:
            if peer.is_read_only and not read_only:
                peer.start_over()  # its read-only sessions would be given writes that ours can take

    def _was_promoted(self, server: ServerInfo) -> bool:
        last = self.last_writable or server
        return server.system_id == last.system_id and server.timeline > last.timeline

    def _is_load_balancer(self) -> bool:
        """Call this when the address has reached another server. Following each would never end."""
        changes = self._server_changes
        changes.append(now := trio.current_time())
        return len(changes) == _BALANCER_CHANGES and now - changes[0] < _BALANCER_SECONDS

    # News from a session.

    def is_outdated(self, member: Member) -> bool:
        """Should it be replaced, given the parameters that its server has reported meanwhile?"""
        read_only = says_read_only(member.login.session, member.login.server.standby)
        if read_only != member.reported_read_only:
            member.note_report(read_only=read_only)
            self.note_access(member, read_only=read_only)
        return member.term != self.term

    def note_access(self, member: Member, *, read_only: bool) -> None:
        """The session's server says that it is read-only, or that it is not."""
        has_changed = read_only != member.read_only
        member.note_access(read_only=read_only)
        if not has_changed or member.term != self.term or self._context.endpoint.replica:
            return
        if self.falls_back and not (read_only and _writable_addresses(self.peers)):
            self.settle_on(member.login.place, member.login.server, read_only=read_only)
            # What a login found out on a standby, such as its timeline, ends with the promotion.
            if read_only or not member.login.server.standby:
                member.join_term(self.term)
        elif read_only:
            self.note_wrong_role(member)

    def note_pooler_switch(self, old: ServerInfo, new: ServerInfo) -> None:
        """A pooler has kept our sessions, but now leads them to another server.

        If they still counted as the old one's, a slow query would look like its silence, with the
        new one as its successor. They are not replaced, since that would leave the busy ones so.
        """
        if new.standby or not self.keeps_together:
            return
        if self.objection(new):
            self.outdate()
            return
        for member in self.members.values():
            server = member.login.server
            if server.behind_pooler and server.server_started_at == old.server_started_at:
                member.note_server(new)
        if self.is_current(old):
            self.server = new
            self.last_writable = self.last_writable and new

    def note_wrong_role(self, member: Member) -> None:
        """The session's server is no longer what target_session_attrs asks for."""
        if member.term == self.term:
            self._context.warn("the server has changed its role, so all connections move")
            self.start_over()

    def note_refused_write(self) -> None:
        self.needs_writes = True


def _writable_addresses(primaries: list[Primary]) -> set[Address]:
    """Where those of their sessions are that take writes."""
    return {
        member.login.place
        for primary in primaries
        for session, member in primary.members.items()
        if member.term == primary.term and not member.read_only and session.state != "broken"
    }
