"""Who is served next. No I/O and no clock: a policy that can be tested by itself.

Waiters are grouped by key, and a key at `max_per_key` is left out. The first rule that names a
waiter wins:

1. A task that already holds a connection, since its first is of no use to anyone meanwhile.
2. A waiter with no deadline whose key has been passed over for too long.
3. Among the keys that hold the fewest, the oldest waiter, if it can still meet its deadline.
4. Among the same keys, the newest. Under overload the oldest would be cancelled halfway, and so
   would each one after it, so that the server is busy and nothing gets done.

Nearly always one of the first few waiters is the answer, which takes O(1) to see. The heaps that
find it otherwise are updated only then, which is O(log n) a step when spread over the steps.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from math import inf
from typing import Any, Generic, TypeVar

from .ranking import Rank, Ranking

_RECENT = 32  # how many holding times are kept
# In seconds of holding. Or a high estimate would sample only long transactions, and so stay high.
_LONGEST_UNSAMPLED = 0.05
# A waiter needs this much more time than nine in ten of them. Above 1, the estimate also grows
# when deadlines cut all of them short, so we never go on serving waiters with just as little left.
_MARGIN = 1.25
_MOVED_AFTER = 0.1  # one who still waits this long after its deadline has had it moved
_LOOKS, _SHORT_WAIT = 8, 0.5  # the most waiters, and seconds of waiting, that `pop` skips by itself


def patience(held: int) -> float:
    """For how many seconds a key that holds this many connections may be passed over."""
    return float(1 << min(held, 5))


class Waiter:
    __slots__ = (
        *("arrived_at", "background", "deadline", "group", "key", "nested", "number"),
        "served_at",
    )

    key: Hashable
    arrived_at: float
    deadline: float
    nested: bool  # its task already holds a connection
    background: bool  # submitted work, which has been accepted already
    # The queue sets the rest.
    group: Group[Any]
    number: int
    served_at: float


W = TypeVar("W", bound=Waiter)


class Group(Generic[W]):
    """One key's waiters, each kind oldest first, and the number of connections that it holds."""

    __slots__ = ("held", "key", "passed_over_at", "submitted", "timed", "untimed")

    key: Hashable

    def __init__(self) -> None:
        self.held = 0
        self.submitted = 0  # how many of the waiters are `background`
        self.passed_over_at = inf
        self.timed: OrderedDict[W, None] = OrderedDict()
        self.untimed: OrderedDict[W, None] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self.timed) + len(self.untimed)

    @property
    def refusable(self) -> int:
        return self.waiting - self.submitted

    def oldest(self) -> W:
        if not (self.timed and self.untimed):
            return next(iter(self.timed or self.untimed))
        return min(next(iter(self.timed)), next(iter(self.untimed)), key=_number)

    def newest(self) -> W:
        if not (self.timed and self.untimed):
            return next(reversed(self.timed or self.untimed))
        return max(next(reversed(self.timed)), next(reversed(self.untimed)), key=_number)


def _number(waiter: Waiter) -> int:
    return waiter.number


def _first_refusable(kinds: Iterable[Iterable[W]]) -> Iterator[W]:
    """Of each kind that has one."""
    for kind in kinds:
        yield from islice((waiter for waiter in kind if not waiter.background), 1)


class WaitQueue(Generic[W]):
    """A waiter is added, and then either discarded, or popped and later released."""

    def __init__(self, max_per_key: int | None = None) -> None:
        self.waiters: OrderedDict[W, None] = OrderedDict()  # oldest first
        self.nested: dict[W, None] = {}  # no more of them than there are connections
        self.groups: dict[Hashable, Group[W]] = {}
        self.max_per_key = max_per_key
        self._partner: WaitQueue[W] | None = None
        self._count = self._submitted = 0
        self._changed: set[Group[W]] = set()  # since the rankings were last told
        self._is_ranked = False  # the rankings may hold groups
        self._spare: Group[W] | None = None
        self._holding_times: deque[float] = deque(maxlen=_RECENT)
        self._usual = self._unsampled = 0.0  # nine in ten of those; the time held since the last
        everyone = self.groups.values()
        self._by_oldest = Ranking(self._rank_by_oldest, everyone)
        self._by_newest = Ranking(self._rank_by_newest, everyone)
        self._by_patience = Ranking(self._rank_by_patience, everyone)
        self._by_length = Ranking(self._rank_by_length, everyone)
        self._rankings = (self._by_oldest, self._by_newest, self._by_patience, self._by_length)

    @property
    def refusable(self) -> int:
        """How many wait, apart from submitted work, which has been accepted already."""
        return len(self.waiters) - self._submitted

    def share_limits(self, other: WaitQueue[W]) -> None:
        """Count what a key has in either queue towards `max_per_key`, and towards its length."""
        self._partner, other._partner = other, self

    def add(self, waiter: W) -> None:
        group = self.groups.get(waiter.key)
        if group is None:
            group, self._spare = self._spare or Group(), None
            group.key = waiter.key
            self.groups[waiter.key] = group
        waiter.group = group
        waiter.number = self._count = self._count + 1
        self.waiters[waiter] = None
        (group.untimed if waiter.deadline == inf else group.timed)[waiter] = None
        if waiter.nested:
            self.nested[waiter] = None
        if waiter.background:
            self._count_submitted(group, +1)
        self._changed.add(group)
        if self._partner and self._partner.groups:
            self._partner._changed_elsewhere(group.key)

    def discard(self, waiter: W) -> None:
        group = waiter.group
        del self.waiters[waiter], (group.untimed if waiter.deadline == inf else group.timed)[waiter]
        self.nested.pop(waiter, None)
        if waiter.background:
            self._count_submitted(group, -1)
        if self._partner and self._partner.groups:
            self._partner._changed_elsewhere(group.key)
        if group.held or group.waiting:
            self._changed.add(group)
            return
        del self.groups[group.key]
        self._changed.discard(group)
        if not self.groups:
            self._clear_rankings()

    def take_over(self, other: WaitQueue[W]) -> None:
        """Take in all its waiters, each at the place that its age earns."""
        everyone = sorted([*self.waiters, *other.waiters], key=lambda waiter: waiter.arrived_at)
        for waiter in everyone:
            (self if waiter in self.waiters else other).discard(waiter)
        for waiter in everyone:
            self.add(waiter)

    def pop(self, now: float) -> W | None:
        """Who gets the connection that is free. Its key holds that until `release`."""
        waiters, looks = self.waiters, _LOOKS
        # The first whose key holds nothing, or is alone, is the oldest of the fewest.
        for waiter in waiters:
            group = waiter.group
            plain = not group.held or len(group.untimed) + len(group.timed) == len(waiters)
            # One who has waited long may be starving, which only the rankings keep track of.
            if plain or not looks or now - waiter.arrived_at > _SHORT_WAIT:
                break
            looks -= 1
        if not waiters:
            return None
        if (
            not plain
            or self.nested
            or (waiter.deadline != inf and not self._can_finish(waiter, now))
            or (self.max_per_key and self.room(group) <= 0)
        ):
            chosen = self._choose(now)
            if chosen is None:
                return None
            waiter, group = chosen, chosen.group
        del waiters[waiter], (group.untimed if waiter.deadline == inf else group.timed)[waiter]
        if waiter.nested:
            del self.nested[waiter]
        if waiter.background:
            self._count_submitted(group, -1)
        waiter.served_at = now
        group.held += 1
        group.passed_over_at = inf
        self._changed.add(group)
        if self._partner and self._partner.groups:
            self._partner._changed_elsewhere(group.key)
        return waiter

    def release(self, waiter: Waiter, now: float) -> None:
        # Sampled by the time held, or one tenant's quick queries would crowd out all the others'.
        held = now - waiter.served_at
        self._unsampled += held
        if self._unsampled >= self._usual / 2 or self._unsampled >= _LONGEST_UNSAMPLED:
            self._holding_times.append(held)
            self._unsampled = 0.0
        group = waiter.group
        group.held -= 1
        if self._partner and self._partner.groups:
            self._partner._changed_elsewhere(group.key)
        if group.held or group.untimed or group.timed:
            self._changed.add(group)
            return
        # With many keys nearly each request makes a group and drops one, so we reuse it.
        del self.groups[group.key]
        self._changed.discard(group)
        group.key, group.passed_over_at, self._spare = None, inf, group
        if self._is_ranked and not self.groups:
            self._clear_rankings()

    def room(self, group: Group[W]) -> float:
        """How many more connections the key may take."""
        if not self.max_per_key:
            return inf
        elsewhere = self._partner and self._partner.groups.get(group.key)
        return self.max_per_key - group.held - (elsewhere.held if elsewhere else 0)

    def could_serve(self, count: int) -> bool:
        """Would so many free connections all be taken?"""
        if not self.max_per_key:
            return len(self.waiters) >= count
        wanted = 0.0
        for group in self.groups.values():  # only one that holds a connection can add nothing
            wanted += min(group.waiting, self.room(group))
            if wanted >= count:
                return True
        return False

    def length(self, group: Group[W]) -> int:
        """How many refusable waiters the key has, here and in the partner's queue."""
        elsewhere = self._partner and self._partner.groups.get(group.key)
        return group.refusable + (elsewhere.refusable if elsewhere else 0)

    def longest(self) -> Group[W] | None:
        """The key with the greatest `length`. Of several, the one that was joined last."""
        self._update_rankings()
        found = self._by_length.least()
        return found and found[1]

    def least_missed(self, group: Group[W], now: float) -> W:
        """Whom to refuse of that key: one who is too late anyway, or else the last to come."""
        kinds = group.timed, group.untimed
        oldest = min(_first_refusable(kinds), key=_number)
        if not (oldest.nested or self._can_finish(oldest, now)):
            return oldest
        return max(_first_refusable(map(reversed, kinds)), key=_number)

    def _count_submitted(self, group: Group[W], change: int) -> None:
        group.submitted += change
        self._submitted += change

    def _choose(self, now: float) -> W | None:
        for waiter in self.nested:
            if self.room(waiter.group) > 0:
                return waiter
        self._update_rankings()
        fewest = self._by_oldest.least()
        if fewest is None:
            return None
        if overdue := self._overdue(now):
            return overdue
        oldest = fewest[1].oldest()
        if self._can_finish(oldest, now):
            return oldest
        _, group = self._by_newest.least() or fewest
        newest = group.newest()
        return next(iter(group.untimed)) if newest.deadline == inf else newest

    def _overdue(self, now: float) -> W | None:
        """Also starts the clock of each key that this choice is the first to pass over."""
        while found := self._by_patience.least():
            (due_at, _), group = found
            if due_at != -inf:
                return next(iter(group.untimed)) if due_at <= now else None
            group.passed_over_at = now
            self._by_patience.note({group})
        return None

    def _can_finish(self, waiter: W, now: float) -> bool:
        left = waiter.deadline - now
        if left == inf or left < -_MOVED_AFTER or not self._holding_times:
            return True
        times = sorted(self._holding_times)
        self._usual = times[len(times) * 9 // 10]
        return left > _MARGIN * self._usual

    def _rank_by_oldest(self, group: Group[W]) -> Rank | None:
        if group.waiting and self.room(group) > 0:
            return group.held, group.oldest().number
        return None

    def _rank_by_newest(self, group: Group[W]) -> Rank | None:
        if group.waiting and self.room(group) > 0:
            return group.held, -group.newest().number
        return None

    def _rank_by_patience(self, group: Group[W]) -> Rank | None:
        # A key that holds nothing needs no help: its waiter becomes the oldest of the fewest.
        if not (group.held and group.untimed and self.room(group) > 0):
            return None
        first = next(iter(group.untimed))
        if not first.arrived_at <= group.passed_over_at < inf:
            return -inf, first.number
        return group.passed_over_at + patience(group.held), first.number

    def _rank_by_length(self, group: Group[W]) -> Rank | None:
        return (-self.length(group), -group.newest().number) if group.refusable else None

    def _update_rankings(self) -> None:
        for ranking in self._rankings:
            ranking.note(self._changed)
        self._changed.clear()
        self._is_ranked = True

    def _changed_elsewhere(self, key: Hashable) -> None:
        if group := self.groups.get(key):
            self._changed.add(group)

    def _clear_rankings(self) -> None:
        self._is_ranked = False
        for ranking in self._rankings:
            ranking.clear()
