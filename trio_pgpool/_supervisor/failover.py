"""Leaves a primary that has gone silent, once a promoted server answers in its place.

A primary can hang while its packets are still acknowledged, as behind a TCP proxy. To one session
that looks like a slow query, so the monitor gathers evidence, the cheapest first:

1. A reply or a login is overdue, and no other session has heard from that server meanwhile.
2. An idle session, if there is one, gets no answer to a ping.
3. A new login gets no answer either, while a *successor* does: a writable server of the same
   cluster, which was promoted or started later.

Any answer from the suspect ends the inquiry. While replies are prompt, none of this runs.
"""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import NamedTuple

import trio

from .._connect import Login, ServerInfo, Visit, keep_visiting, read_server_info, visit_address
from .._transport import Address
from .errands import Errands
from .member import Member, ServerContext
from .primary import Primary

OVERDUE_SECONDS = 0.5
_PING_SECONDS = 0.2
# The suspect has this long for a login, and at least so many times what other logins have taken.
_LOGIN_SECONDS, _LOGIN_FACTOR = 0.5, 4
# While a slow query runs and no session is idle, the pause between logins doubles up to this.
_LONGEST_PAUSE = 4.0
# A load balancer would lead one of this many further logins back to the suspect.
_CONFIRMATIONS = 3
# Waits are counted in steps, so that a pause of this process does not pass for the server's.
_STEP = 0.05


class PendingLogin:
    """A worker's login, which starts again if its scope is cancelled."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.place: Address | None = None  # where it waits for the server to identify itself
        self.since = math.inf

    def waits_at(self, place: Address | None) -> None:
        self.place, self.since = place, monotonic()


class _Suspect(NamedTuple):
    place: Address
    server: ServerInfo | None  # None if no login has got through to it

    def has(self, login: Login) -> bool:
        if self.server is None:
            return login.place == self.place
        return login.server.server_started_at == self.server.server_started_at


class FailoverMonitor:
    def __init__(self, context: ServerContext, primary: Primary, errands: Errands) -> None:
        self._context = context
        self._primary = primary
        self._errands = errands
        self._logins: set[PendingLogin] = set()
        self._login_times: deque[float] = deque(maxlen=4)  # until the server identified itself
        self._is_running = False
        self._false_alarm_at = -math.inf

    # What workers and sessions report.

    @contextlib.contextmanager
    def pending_login(self) -> Iterator[PendingLogin]:
        self._logins.add(pending := PendingLogin())
        self._context.poller.call_at_tick(self._check_logins)
        try:
            with pending.scope:
                yield pending
        finally:
            self._logins.remove(pending)

    @property
    def has_pending_login(self) -> bool:
        return bool(self._logins)

    def note_answer(self, pending: PendingLogin) -> None:
        self._login_times.append(monotonic() - pending.since)
        pending.waits_at(None)

    @property
    def _login_seconds(self) -> float:
        return min(self._login_times, default=0)

    def _check_logins(self) -> None:
        if self._logins and self._primary.keeps_together:
            self._context.poller.call_at_tick(self._check_logins)
            since = min((one.since for one in self._logins if one.place), default=math.inf)
            self.note_wait(monotonic() - since)

    def note_wait(self, seconds: float) -> None:
        """An answer has been owed for this long."""
        if seconds >= OVERDUE_SECONDS and not self._is_running and self._primary.keeps_together:
            self._is_running = True
            self._context.start(self._watch, "checks that the primary answers")

    # What is known without asking.

    def _waits(self) -> dict[_Suspect, float]:
        """Since when each server has owed an answer."""
        primary, waits = self._primary, dict[_Suspect, float]()

        def add(place: Address, server: ServerInfo | None, since: float) -> None:
            if server is not None and primary.is_current(server):
                server = primary.server  # so that all its sessions name one suspect
            suspect = _Suspect(place, server)
            waits[suspect] = min(since, waits.get(suspect, math.inf))

        for session, member in primary.members.items():
            if session.waiting_since < math.inf:
                add(member.login.place, member.login.server, session.waiting_since)
        for pending in self._logins:
            if (place := pending.place) is not None:
                add(place, primary.server if place == primary.address else None, pending.since)
        return waits

    def _members_of(self, suspect: _Suspect) -> list[Member]:
        return [member for member in self._primary.members.values() if suspect.has(member.login)]

    def _logins_at(self, suspect: _Suspect) -> list[PendingLogin]:
        return [pending for pending in self._logins if pending.place == suspect.place]

    def _heard_at(self, suspect: _Suspect) -> float:
        times = (member.login.session.heard_at for member in self._members_of(suspect))
        return max(times, default=-math.inf)

    def _is_silent_since(self, suspect: _Suspect, moment: float) -> bool:
        """And does anyone still wait for it?"""
        sessions = [member.login.session for member in self._members_of(suspect)]
        is_awaited = self._logins_at(suspect) or any(s.waiting_since < math.inf for s in sessions)
        return bool(is_awaited) and self._heard_at(suspect) < moment

    async def _stays_silent(self, suspect: _Suspect, since: float, seconds: float) -> bool:
        for _ in range(math.ceil(seconds / _STEP)):
            await trio.sleep(_STEP)
            if not self._is_silent_since(suspect, since):
                return False
        return True

    # The inquiry.

    async def _watch(self) -> None:
        """For as long as some answer is overdue."""
        pause = OVERDUE_SECONDS
        while overdue := self._overdue():
            for suspect in overdue:
                now = monotonic()
                if now - self._heard_at(suspect) < OVERDUE_SECONDS:
                    continue
                can_ping = self._has_idle_session(suspect)
                if not can_ping and now < self._false_alarm_at + 2 * pause:
                    continue
                if can_ping or self._was_just_asked(suspect, now):
                    with self._errands.posted(_ping):
                        seconds = max(_PING_SECONDS, self._login_seconds)
                        if not await self._stays_silent(suspect, now, seconds):
                            continue
                if await self._inquire(suspect, now):
                    self._false_alarm_at = monotonic()
                    pause = min(2 * pause, _LONGEST_PAUSE / 2)
            await trio.sleep(2 * _STEP)
        self._is_running = False

    def _overdue(self) -> list[_Suspect]:
        limit = monotonic() - OVERDUE_SECONDS
        return [suspect for suspect, since in self._waits().items() if since <= limit]

    def _has_idle_session(self, suspect: _Suspect) -> bool:
        return any(
            member.term == self._primary.term and member.login.session.state == "clean"
            for member in self._members_of(suspect)
        )

    def _was_just_asked(self, suspect: _Suspect, now: float) -> bool:
        """A reply that is not yet overdue would tell as much as a ping's, and save a login."""
        sessions = (member.login.session for member in self._members_of(suspect))
        return any(now - OVERDUE_SECONDS < one.waiting_since < math.inf for one in sessions)

    async def _inquire(self, suspect: _Suspect, since: float) -> bool:
        """Log in everywhere, until the matter is settled. True if the suspect let us in."""
        endpoint, poller = self._context.endpoint, self._context.poller
        successor: Visit | None = None
        has_answered = False

        def consider(found: Visit) -> None:
            nonlocal successor, has_answered
            if _is_answer_of(suspect, found):
                has_answered = True
                nursery.cancel_scope.cancel()
            elif successor is None and self._is_successor(suspect, found):
                successor = found

        def time_limit(place: Address) -> float:
            if place != suspect.place:
                return math.inf
            # Only a new attempt shows that the suspect's address now leads to another server.
            is_new = suspect.server is None or waited < _LOGIN_SECONDS / 2
            return 0 if is_new else 1.5 * self._patience(0)

        async def wait_for_suspect() -> None:
            """With the full `connect_timeout`, so that a server that is only slow gets through."""
            while True:
                await visit_address(endpoint, poller, suspect.place, consider)
                await trio.sleep(1)

        waited = 0.0
        async with trio.open_nursery() as nursery:
            if suspect.server is not None:  # otherwise a worker's own login is waiting for it
                nursery.start_soon(wait_for_suspect)
            nursery.start_soon(keep_visiting, endpoint, poller, consider, time_limit)
            while await self._stays_silent(suspect, since, _STEP):
                waited += _STEP
                if successor is None or waited < self._patience(successor.seconds):
                    continue
                if successor.place == suspect.place and not await self._leads_only_to(successor):
                    has_answered = True
                elif self._is_silent_since(suspect, since) and not has_answered:
                    self._fail_over(suspect, successor)
                break
            nursery.cancel_scope.cancel()
        return has_answered

    def _patience(self, successors_login: float) -> float:
        return max(_LOGIN_SECONDS, _LOGIN_FACTOR * max(self._login_seconds, successors_login))

    def _is_successor(self, suspect: _Suspect, found: Visit) -> bool:
        old, new = suspect.server, found.server
        if new is None or new.mismatch(self._context.endpoint.session_attrs):
            return False
        if self._primary.objection(new):
            return False
        if old is None:
            return True
        if new.system_id != old.system_id:
            return False
        if old.standby or new.timeline > old.timeline:
            return True
        # With shared storage the timeline stays, and the server is started on another machine.
        return new.timeline == old.timeline and float(new.server_started_at) > float(old.read_at)

    async def _leads_only_to(self, successor: Visit) -> bool:
        assert successor.server is not None
        context, found = self._context, list[Visit]()
        where = context.endpoint, context.poller, successor.place
        with trio.move_on_after(2 * self._patience(successor.seconds)):
            async with trio.open_nursery() as nursery:
                for _ in range(_CONFIRMATIONS):
                    nursery.start_soon(visit_address, *where, found.append)
        starts = [visit.server.server_started_at for visit in found if visit.server]
        return starts == [successor.server.server_started_at] * _CONFIRMATIONS

    def _fail_over(self, suspect: _Suspect, successor: Visit) -> None:
        assert successor.server is not None
        primary = self._primary
        if suspect.server is None:
            primary.suggest(successor.place)
        else:
            if primary.server is None or primary.is_current(suspect.server):
                primary.settle_on(successor.place, successor.server, read_only=False)
            for member in self._members_of(suspect):
                member.login.session.abandon(
                    f"the primary at {suspect.place.host} stopped answering, and another server "
                    f"has taken its place at {successor.place.host}"
                )
        for pending in self._logins_at(suspect):
            pending.scope.cancel()
            pending.waits_at(None)


def _is_answer_of(suspect: _Suspect, found: Visit) -> bool:
    if found.server is None:
        return found.is_refused and found.place == suspect.place
    server = suspect.server
    return server is not None and found.server.server_started_at == server.server_started_at


async def _ping(member: Member) -> None:
    await read_server_info(member.login.session)
