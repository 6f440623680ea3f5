"""Keeps a replica that is more than `max_lag` behind from serving.

A replica that has reached the position which the primary had at some moment may serve until
`max_lag` after that moment. A worker renews this between transactions, a few times in each
`max_lag` and only while replicas are read. So a read pays nothing, and an idle pool asks nothing.

Simpler measures fail. The time of the last replayed commit grows old on an idle primary, so it can
only show that a replica is fresh. And a replica whose link is dead has replayed all it received.
"""

import math
from collections import deque
from weakref import WeakValueDictionary

import trio

from .._connect import Progress, ServerInfo, has_positions, spreads_reads
from .._log import logger
from .member import Member, ServerContext
from .positions import PositionReader, Sample

_CHECKS_PER_MAX_LAG = 8
_RECHECK_SECONDS = 0.5  # while the replica is late, or the primary cannot be asked
# A healthy replica needs a moment to reach a position that was only just read.
_CATCH_UP_SECONDS, _CATCH_UP_PAUSE = 0.1, 0.02


class Freshness:
    """Of one replica, for all sessions that are logged in to it."""

    def __init__(self, max_lag: float) -> None:
        self.fresh_until = -math.inf
        self.checked_at = -math.inf
        self.is_late = False
        self.was_reported = False  # as late, in the log
        self.interval = max_lag / _CHECKS_PER_MAX_LAG
        self.recheck_seconds = min(self.interval, _RECHECK_SECONDS)

    @property
    def check_at(self) -> float:
        """From then on, a worker must see to it before its session is lent."""
        if self.fresh_until == math.inf:
            return math.inf
        return min(self.fresh_until, self.checked_at + self.interval)

    def is_due(self, now: float, used_at: float, wanted_at: float, *, has_waiters: bool) -> bool:
        """`used_at` is the end of the session's last read, `wanted_at` the pool's last request."""
        if self.is_late:
            return wanted_at > self.checked_at and now >= self.checked_at + self.recheck_seconds
        if has_waiters and now >= self.fresh_until:
            return True
        # An early renewal follows a read, so that nobody waits for it.
        return self.checked_at > -math.inf and used_at >= self.check_at


class LagCheck:
    """For one `Server(replica=True)`, whose hosts may be several replicas."""

    def __init__(self, context: ServerContext, max_lag: float) -> None:
        self.primaries: list[PositionReader] = []
        self._context = context
        self._max_lag = max_lag
        self._replicas = WeakValueDictionary[str, Freshness]()
        self._samples: deque[tuple[float, Progress]] = deque(maxlen=8 * _CHECKS_PER_MAX_LAG)
        self._has_warned_of_no_measure = False

    def freshness_of(self, server: ServerInfo) -> Freshness:
        return self._replicas.setdefault(server.server_started_at, Freshness(self._max_lag))

    async def ask_primaries(self, member: Member, freshness: Freshness) -> list[Sample | None]:
        """The first half of a check, in which the replica's session is not used."""
        freshness.checked_at = trio.current_time()
        if spreads_reads(member.login) or not has_positions(member.login):
            return []
        return [await one.recent(self._max_lag / 2, freshness.interval) for one in self.primaries]

    async def compare(
        self, member: Member, freshness: Freshness, answers: list[Sample | None]
    ) -> None:
        give_up_at = trio.current_time() + (0 if freshness.is_late else _CATCH_UP_SECONDS)
        while True:
            replica = await member.read_progress() if answers else None
            fresh_until = self._fresh_until(replica, answers, freshness) if replica else math.inf
            now = trio.current_time()
            if now < fresh_until or now >= give_up_at:
                break
            await trio.sleep(_CATCH_UP_PAUSE)
        was_late = freshness.is_late
        freshness.fresh_until, freshness.is_late = fresh_until, now >= fresh_until
        self._report(member, freshness)
        if freshness.is_late != was_late:
            self._context.wake_workers()

    def _fresh_until(
        self, replica: Progress, answers: list[Sample | None], freshness: Freshness
    ) -> float:
        is_primary_away = False
        for sample in answers:
            if sample is None or (sample.progress and sample.progress.standby):
                is_primary_away = True
            elif sample.progress and sample.progress.visible.system_id == replica.visible.system_id:
                return self._fresh_as_of(replica, sample.asked_at, sample.progress) + self._max_lag
        if not is_primary_away:
            return math.inf  # no primary shares its history
        # It serves unless it is known to be late.
        soon = trio.current_time() + max(freshness.recheck_seconds, _CATCH_UP_SECONDS)
        return min(soon, self._behind_since(replica) + self._max_lag)

    def _fresh_as_of(self, replica: Progress, asked_at: float, primary: Progress) -> float:
        """The latest moment by which the replica is known to have every commit."""
        self._remember(asked_at, primary)
        samples = [*self._samples, (asked_at, primary)]
        moments = [at for at, sample in samples if replica.visible.covers(sample.flushed)]
        follows = replica.standby and replica.visible.timeline == primary.visible.timeline
        if follows and replica.clock is not None and primary.clock is not None:
            moments.append(asked_at - max(0, primary.clock - replica.clock))
        return max(moments, default=-math.inf)

    def _remember(self, asked_at: float, primary: Progress) -> None:
        samples = self._samples
        if samples and samples[-1][1].visible.timeline != primary.visible.timeline:
            samples.clear()
        if not samples or asked_at - samples[-1][0] >= self._max_lag / _CHECKS_PER_MAX_LAG / 2:
            samples.append((asked_at, primary))

    def _behind_since(self, replica: Progress) -> float:
        """When the primary was first seen at a position that the replica still lacks."""
        position = replica.visible
        return min(
            (
                at
                for at, sample in self._samples
                if position.timeline <= sample.flushed.timeline
                and not position.covers(sample.flushed)
            ),
            default=math.inf,
        )

    def _report(self, member: Member, freshness: Freshness) -> None:
        host, name = member.login.place.host, self._context.endpoint.name
        if freshness.fresh_until == math.inf:
            if not self._has_warned_of_no_measure:
                self._has_warned_of_no_measure = True
                logger.warning(
                    "%s: max_lag does not apply, since this replica's position cannot be compared "
                    "with the primary's, as with logical replication; give it max_lag=None",
                    name,
                )
        elif freshness.is_late and not freshness.was_reported:
            freshness.was_reported = True
            self._context.warn(
                f"the replica at {host} may be more than {self._max_lag:g} s behind (max_lag), so "
                "it serves no reads until it has caught up"
            )
        elif freshness.was_reported and not freshness.is_late:
            freshness.was_reported = False
            logger.info("%s: the replica at %s has caught up", name, host)
