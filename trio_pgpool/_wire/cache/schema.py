"""What all the sessions of one database remember of it, and for how long they trust that. No I/O.

PostgreSQL notices most migrations, and plans a prepared statement again. But it keeps the types of
its parameters and the constants that it has folded. So a plan is trusted for a second at most, and
not at all once DDL has gone through the pool.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

from ..._log import logger
from ..._protocol import messages
from ..._sql import SqlTraits
from ..._steps import Steps
from ..codec import TypeInfo
from .copied_types import CopiedTypes
from .survey import Survey, read_survey

TRUSTED_SECONDS = 1.0
_CAPACITY = 1024
_SECONDS_PER_OBJECT = 50e-6  # so that checking a huge catalog takes a few percent of one core
_LONGEST_RETRY = 300


@dataclass(eq=False, slots=True)
class Described:
    """A statement as the server has described it."""

    traits: SqlTraits
    answers: list[bytes]  # its description, then that of each row type in it
    probes: bytes  # the messages that ask for the latter
    wrote: bool = False  # though it looked like a read


class Check(NamedTuple):
    """A question on its way to the server: is the survey still right?"""

    digest: str
    tables: str
    seconds: float  # that the server may take
    migrations: int
    sent_at: float


class Catalog:
    """A `Schema` for each database that a server's address has led to, while a session uses it."""

    def __init__(
        self,
        replace_sessions: Callable[..., object] = lambda *_: None,
        run_in_background: Callable[[Steps[None]], object] = list,
        patience: float = math.inf,
    ) -> None:
        """`replace_sessions` takes one session, or none for all of them.

        `patience` is the shortest time limit of anything that a check travels with.
        """
        self.replace_sessions = replace_sessions
        self.run_in_background = run_in_background
        self.check_seconds = min(max(0.6 * patience, 0.5), 3)
        self._schemas = WeakValueDictionary[str, "Schema"]()

    def schema(self, identity: str) -> "Schema":
        return self._schemas.setdefault(identity, Schema(self, identity))


class Schema:
    def __init__(self, catalog: Catalog, identity: str = "") -> None:
        self.version = 0  # raised whenever the descriptions and types are dropped
        self.described: OrderedDict[Hashable, Described] = OrderedDict()
        self.types: dict[int, TypeInfo] = {}
        self.user_schemas: set[str] = set()  # the roles that were seen to have one of their name
        self.survey = Survey()
        self.is_surveyed = False  # and no DDL has gone through the pool since
        self.is_reading = False  # a newer survey, whose rows are in
        self.copied: CopiedTypes | None = None
        self.may_copy_types = bool(identity)  # a routine does, or the first survey is yet to tell
        self.trusted_after = math.inf  # a plan from before this moment is not
        self.check_at = -math.inf if identity else math.inf
        self.checked_until = -math.inf
        self._catalog = catalog
        self._identity = identity
        self._digest = ""  # of the newest survey, which may not be read yet
        self._migrations = 0
        self._credit_at = -math.inf
        self._retry_after = 1

    def remember(self, key: Hashable, described: Described) -> None:
        self.described[key] = described
        if len(self.described) > _CAPACITY:
            self.described.popitem(last=False)
        # New SQL often follows a migration. A burst of it checks at once, a stream only so often.
        now = monotonic()
        credit_at = max(self._credit_at, now - 2) + self._interval() / 10
        if credit_at <= now and self.is_surveyed:
            self._credit_at, self.check_at = credit_at, now

    def forget(self) -> None:
        """A description or a type has turned out stale, so others may be too."""
        self.version += 1
        self.described.clear()
        self.types.clear()
        self.trusted_after = max(self.trusted_after, monotonic())

    def migrated(self, is_checking: bool = False) -> None:
        """DDL has gone through one of the sessions, or the survey has turned out stale."""
        self._migrations += 1
        self.is_surveyed, self.trusted_after, self.checked_until = False, math.inf, -math.inf
        if self._retry_after == 1 and self._identity and not is_checking:
            self.check_at = -math.inf

    # Keeping the survey right. The questions travel with other flights, and cost no round trip.

    def is_check_due(self) -> bool:
        return monotonic() >= self.check_at

    def start_check(self, migrating: bool = False) -> Check:
        """With `migrating`, it runs behind a COMMIT that will be reported by `migrated`."""
        now = monotonic()
        self.check_at = now + self._interval() * 0.75  # early, so that one check serves everyone
        tables = self.copied.table_oids if self.copied else "{}"
        seconds = self._catalog.check_seconds
        return Check(self._digest, tables, seconds, self._migrations + migrating, now)

    def unchanged(self, check: Check) -> None:
        if check.migrations == self._migrations and check.digest == self._digest:
            self._confirm(check)

    def answered(self, check: Check, rows: list[bytes]) -> str:
        """Take in the rows of `SURVEY`. Gives the session's search_path."""
        _, first, second = messages.read_text_rows(rows[0])[0]
        digest, _, copied_types = first.partition(";")
        identity, _, search_path = second.partition(" ")
        if identity != self._identity:  # a pooler now leads to another database
            self._identity = identity
            self.forget()
        if digest == check.digest:
            self.unchanged(check)
        elif check.migrations == self._migrations:
            self.migrated()
            earlier, self.copied = self.copied, CopiedTypes(copied_types)
            if earlier and self.copied.changed_since(earlier):
                self._catalog.replace_sessions()
            self._digest, self.is_reading = digest, True
            self._confirm(check)
            # A small survey is read in one step. Until a large one is, nothing is trusted.
            if next(reading := self._read(digest, rows), self) is None:
                self._catalog.run_in_background(reading)
        return search_path

    def check_failed(self) -> None:
        self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY)
        self.may_copy_types = False  # we cannot tell, and must not hold up each request to try
        self.copied = self.copied or CopiedTypes()  # sessions serve, and may copy any meanwhile
        self.migrated()
        self.check_at = monotonic() + self._retry_after

    def _read(self, digest: str, rows: list[bytes]) -> Steps[None]:
        steps = read_survey(rows)
        try:
            while digest == self._digest:  # or a newer one is being read
                yield next(steps)
        except StopIteration as done:
            self._take(done.value)

    def _take(self, survey: Survey) -> None:
        if new := [name for name in survey.mislabelled if name not in self.survey.mislabelled]:
            logger.warning(
                "these functions are marked IMMUTABLE, but read a setting, a table, the time or "
                "the current user: %s. So that no tenant gets another's answer, the pool keeps no "
                "plans until they are marked STABLE",
                ", ".join(new),
            )
        self.survey, self.is_reading = survey, False
        self._trust_if_ready()

    def _confirm(self, check: Check) -> None:
        """The newest survey was right when this check was sent."""
        self._retry_after = 1
        self.may_copy_types = bool(self.copied and self.copied.tables)
        self.checked_until = check.sent_at + self._interval()
        if not self.is_surveyed:
            self.check_at = check.sent_at + self._interval() * 0.75
            self._trust_if_ready()

    def _trust_if_ready(self) -> None:
        if not self.is_reading and self.checked_until > -math.inf:
            self.is_surveyed = True
            self.trusted_after = math.inf if self.survey.mislabelled else monotonic()

    def _interval(self) -> float:
        objects = int(self._digest.partition(" ")[0] or 0)
        return max(TRUSTED_SECONDS, objects * _SECONDS_PER_OBJECT)
