"""What is known of a database's catalog, and when and how to look at it again.

A look is one round trip on a connection that is between transactions. Looks are paced, so that
they take a fixed share of a server's core however large the catalog is. What they find only makes
the pool faster: a session that has no current result keeps no plan and resets everything.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple, Protocol

from .._backoff import delays, jittered
from .._log import logger
from .._protocol import messages
from .._sql import Effect
from .._steps import Steps
from . import queries
from .copied_types import CopiedTypes
from .routines import HARMLESS, RUN_SQL, BuiltIns, Effects, RoutineCatalog, Row, read_built_ins

LOOK_INTERVAL = 1.0  # seconds, where the catalog is cheap to read
SHARE_OF_A_CORE = 0.007
_SAVED_SECONDS = 10  # of that share, which a burst of changes may spend at once
_LONGEST_PAUSE = 60
_UNPACED_LOOKS = 4  # the first result takes several, since each starts from what the last one found
_LONGEST_TIME_LIMIT = 12
_STEPS_AT_ONCE = 16  # enough for a small catalog. A larger one is read in the background.
_UNKNOWN_ROUTINE = (
    Effect.VOLATILE | Effect.LOCKS_SESSION | Effect.SETS_SESSION | Effect.CHANGES_SETTING
)


class Owner(Protocol):
    """What a catalog asks of the pool."""

    def replace_sessions(self, only: Any = None) -> None:
        """All of them or one, each between two transactions."""

    def run_in_background(self, steps: Steps[None]) -> None: ...
    def wake_workers(self) -> None:
        """`look_at` or `copied_types` has changed while they may be asleep."""

    def warn(self, news: str) -> None: ...


class Look(NamedTuple):
    request: bytes  # a whole transaction, less its Sync
    time_limit: float  # for each of its statements
    started_at: float
    only_types: bool
    copied_columns: Set[tuple[str, str]]


class CatalogWatcher:
    def __init__(
        self, owner: Owner, identity: str, time_limit: float, on_new_database: Callable[[], None]
    ) -> None:
        # When the look that gave the result below was sent. It saw all that was committed by then.
        self.read_at = -math.inf
        # That look's checksum, and the oldest transaction that it may have missed.
        self.scan: tuple[str, str] | None = None
        self.current_until = -math.inf  # after this the next look is overdue
        self.look_at = -math.inf  # when the next look is due; never, while one is under way
        self.routines = RoutineCatalog(BuiltIns([]))
        self.effects = Effects()
        self.assumed_effects = _with_unknown_routines(self.effects)  # for when those are outdated
        self.copied_types = CopiedTypes()
        self.has_served = False  # a session has run a transaction
        self.is_first_look_pending = True
        self._owner = owner
        self._warning = ""  # the last, while its cause lasts
        self.identity = identity  # of the database that the last look found
        self._on_new_database = on_new_database
        self._time_limit = time_limit
        self._requested_at = self._migrated_at = self._ddl_at = -math.inf
        self._paid_at = -math.inf  # no look starts before this
        self._unpaced = _UNPACED_LOOKS
        self._retries = delays(1, _LONGEST_PAUSE)
        self._start_over()

    def _start_over(self) -> None:
        self._built_ins: BuiltIns | None = None
        self._checksum = ""
        self._dependents: dict[str, list[Row]] = {}
        self._with_effects: set[str] = set()  # the OIDs of the routines that have one
        self._horizon = 0  # all parse trees from transactions before this one have been searched
        self._found_in = ""  # the OIDs of those that call a volatile built-in

    @property
    def is_wanted(self) -> bool:
        return self.look_at == math.inf or self.look_at <= monotonic()

    def never_look(self) -> None:
        self.look_at = math.inf

    def note_served(self) -> None:
        self.has_served = True

    def request_look(self) -> None:
        """A session needs a result that is newer than this moment."""
        self._requested_at = monotonic()
        if self.look_at != math.inf:
            self.look_at = min(self.look_at, self._paid_at)

    def migrated(self, copied_columns: Set[tuple[str, str]], *, ran_ddl: bool) -> None:
        """A transaction of the pool has run DDL, or has called a routine that may have.

        Some routines do so at each call, as when they drop a temporary table. That must not cost
        every session its usual reset, unless a new view or trigger could lead to a `setseed` or
        a PREPARE. Each session's probe notices a new routine.
        """
        self.request_look()
        self.current_until, self._migrated_at = -math.inf, self._requested_at
        if ran_ddl or self.routines.may_outlast_reset:
            self.read_at, self.scan, self._ddl_at = -math.inf, None, self._requested_at
        self.copied_types.follow(self.copied_types.columns | copied_columns)
        if self.copied_types.columns:
            self.copied_types.check_again_at(-math.inf)

    def note_custom_settings(self, names: Set[str]) -> None:
        """A migration has made routines that may set these, and they can run before a look."""
        self.routines.custom_settings.update(names)

    def start_look(self, *, only_types: bool) -> Look:
        """Pass it to `finish_look` or `look_failed`, whatever happens."""
        questions = self.copied_types.question()
        if not only_types:
            self.look_at = math.inf
            if self._built_ins is None:
                questions += messages.command(queries.BUILT_INS)
            if self._requested_at >= self.read_at:
                questions += messages.command(queries.ROUTINES, self._checksum)
            else:  # they have probably not changed, and this is far cheaper to plan
                questions += messages.command(queries.CHECKSUM)
            questions += messages.command(
                queries.DEPENDENTS,
                queries.array(self._with_effects),
                str(self._horizon % 2**32),
                f"{{{self._found_in}}}",
                queries.array(HARMLESS),
                queries.array(RUN_SQL),
            )
        request = queries.in_transaction(questions, self._time_limit)
        return Look(request, self._time_limit, monotonic(), only_types, self.copied_types.columns)

    def finish_look(self, look: Look, pieces: list[bytes]) -> str:
        """Take in a look's DataRows. Gives the session's default `search_path`."""
        ((_, identity, search_path, *_), *_) = messages.read_text_rows(pieces[0])
        if identity != self.identity:  # a pooler now leads to another database, or server
            self.identity, self.is_first_look_pending = identity, False
            self._start_over()
            self._on_new_database()
            self.migrated(set(), ran_ddl=True)
            if not look.only_types:
                self.look_at = self._paid_at = monotonic() + jittered(LOOK_INTERVAL, 0.5)
            return search_path
        steps = self._read(look, pieces)
        if look.only_types or sum(map(len, pieces)) < 100_000:
            for _ in range(_STEPS_AT_ONCE):
                if next(steps, True):
                    return search_path
        self._owner.run_in_background(self._read_and_wake(steps))
        return search_path

    def look_failed(self, look: Look, error: str | None, *, timed_out: bool = False) -> None:
        """Without an `error`, it was the connection that failed."""
        now = monotonic()
        retry_at = now
        if error is not None:
            retry_at += max(next(self._retries), min(_LONGEST_PAUSE, 20 * (now - look.started_at)))
            self._warn(
                f"could not read the catalog ({error}). Until that succeeds, reads take two round "
                "trips, and a session that has seen a routine change keeps no plans"
            )
            self.is_first_look_pending = False
            if look.only_types:  # we cannot tell, and must not hold up each request to try
                self.copied_types.check_again_at(retry_at)
        if timed_out:
            self._time_limit = min(2 * self._time_limit, _LONGEST_TIME_LIMIT)
        if not look.only_types:
            self.look_at = self._paid_at = max(self._paid_at, retry_at)
            self._owner.wake_workers()

    def _warn(self, news: str) -> None:
        if news != self._warning:
            self._warning = news
            self._owner.warn(news)

    def _read_and_wake(self, steps: Steps[None]) -> Steps[None]:
        yield from steps
        self._owner.wake_workers()

    def _read(self, look: Look, pieces: list[bytes]) -> Steps[None]:
        rows = defaultdict[str, list[Row]](list)
        for piece in pieces:
            for kind, *values in messages.read_text_rows(piece):
                rows[kind].append(values)
            if len(piece) > 10_000 and not look.only_types:
                yield
        cost = float(rows["elapsed"][0][0])
        pause = min(cost / SHARE_OF_A_CORE, _LONGEST_PAUSE)
        if look.copied_columns:
            self._check_types(look, rows["column"], pause if look.only_types else 0)
        if look.only_types:
            return
        is_complete = yield from self._judge(look, rows)

        if self._unpaced:
            self._unpaced -= 1
        else:
            self._paid_at = max(self._paid_at, look.started_at - _SAVED_SECONDS) + pause
        self._retries, self.is_first_look_pending = delays(1, _LONGEST_PAUSE), False
        # A little early, so that the result is never overdue while all goes well.
        self.look_at = max(self._paid_at, look.started_at + jittered(0.75 * LOOK_INTERVAL, 0.2))
        if rows["status"][0][2] == "off":
            self._warn(
                "track_counts is off, so the pool cannot tell when a routine changes. It keeps no "
                "plans, and reads take two round trips"
            )
            return
        self._warning = ""
        if is_complete and look.started_at > self._ddl_at:
            self.read_at, self.scan = look.started_at, (self._checksum, str(self._horizon % 2**32))
        if is_complete and look.started_at > self._migrated_at:
            self.current_until = max(
                look.started_at + LOOK_INTERVAL, self.look_at + LOOK_INTERVAL / 4 + 2 * cost
            )
        if not is_complete or self._requested_at >= look.started_at:
            self.request_look()

    def _check_types(self, look: Look, rows: list[Row], pause: float) -> None:
        copied = self.copied_types
        if copied.have_changed(rows) and self.has_served:
            self._owner.replace_sessions()
        if look.started_at > self._migrated_at and look.copied_columns == copied.columns:
            until = look.started_at + max(LOOK_INTERVAL, pause)
            copied.check_again_at(max(copied.checked_until, until))

    def _judge(self, look: Look, rows: dict[str, list[Row]]) -> Steps[bool]:
        """False if it takes another look to know what leads to the routines that have effects."""
        if self._built_ins is None:
            self._built_ins = read_built_ins(rows["built-ins"][0][0])
        horizon, (checksum, *routines_were_asked_for) = (
            int(rows["status"][0][3]),
            rows["checksum"][0],
        )
        # A transaction's age means nothing once the counter has gone half way round.
        is_continuous = not self._horizon or 0 <= horizon - self._horizon < 2**30
        self._horizon, self._found_in = horizon if is_continuous else 0, rows["found"][0][0]
        if checksum != self._checksum:
            if not routines_were_asked_for:
                return False
            routines = RoutineCatalog(self._built_ins)
            yield from routines.read(rows["routine"], self.routines)
            self._take_routines(look, routines)
            self._checksum, self._dependents = checksum, {}
        dependents = {kind: rows[kind] for kind in queries.DEPENDENT_KINDS}
        if dependents == self._dependents:
            return is_continuous
        effects, with_effects = yield from self.routines.effects(dependents)
        was_asked, self._with_effects = with_effects <= self._with_effects, with_effects
        if was_asked:
            self._dependents = dependents
        if effects != self.effects and (was_asked or self.read_at == -math.inf):
            self.effects, self.assumed_effects = effects, _with_unknown_routines(effects)
        return was_asked and is_continuous

    def _take_routines(self, look: Look, routines: RoutineCatalog) -> None:
        if new := sorted({*routines.mislabelled} - {*self.routines.mislabelled}):
            logger.warning(
                "these functions are marked IMMUTABLE, but read a setting, a table, the time or "
                "the current user: %s. So that no tenant gets another's answer, the pool keeps no "
                "plans until they are marked STABLE",
                ", ".join(new),
            )
        if missed_ddl := look.started_at <= self._migrated_at:
            routines.custom_settings.update(self.routines.custom_settings)
        self.routines, columns = routines, routines.copied_columns
        self.copied_types.follow(columns | self.copied_types.columns if missed_ddl else columns)


def _with_unknown_routines(effects: Effects) -> Effects:
    return replace(effects, of_any_query=effects.of_any_query | _UNKNOWN_ROUTINE)
