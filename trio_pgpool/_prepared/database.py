"""What all the sessions of one database remember of it."""

import math
from collections.abc import Hashable, Set
from dataclasses import dataclass
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from .._sql import SqlTraits
from .catalog import CatalogWatcher, Owner
from .lru import LruCache

_MIB = 1 << 20
# Each search_path has descriptions of its own, and 1,000 tenants with 20 statements each must fit.
_MOST_DESCRIPTIONS, _DESCRIPTION_BYTES = 25_000, 48 * _MIB
_MOST_TEXTS, _TEXT_BYTES = 2048, 8 * _MIB


@dataclass(eq=False, slots=True)
class Described:
    """A statement as the server has described it."""

    traits: SqlTraits
    answers: list[bytes]  # its description, then that of each row type in it
    probes: bytes  # the messages that ask for the latter
    wrote: bool = False  # though it looked like a read

    def note_write(self) -> None:
        self.wrote = True


class Database:
    def __init__(self, owner: Owner, identity: str, time_limit: float) -> None:
        self.owner = owner
        self.catalog = CatalogWatcher(owner, identity, time_limit, self.forget)
        self.version = 0  # raised whenever the descriptions and types are dropped
        self.changed_at = -math.inf  # no plan from before this moment is used
        self.descriptions = LruCache[Described](_MOST_DESCRIPTIONS, _DESCRIPTION_BYTES)
        self.traits = LruCache[SqlTraits](_MOST_TEXTS, _TEXT_BYTES)
        self.types: dict[int, Any] = {}  # what the codecs have looked up
        self.user_schemas: set[str] = set()  # the roles that were seen to have one of their name

    def add_description(self, key: Hashable, sql: str, described: Described) -> None:
        self.descriptions.put(key, described, 500 + len(sql) + sum(map(len, described.answers)))

    def add_traits(self, key: Hashable, sql: str, traits: SqlTraits) -> None:
        names = len(traits.names) + len(traits.names_in_code)
        self.traits.put(key, traits, 2000 + len(sql) + 100 * names)

    def forget(self) -> None:
        """A description or a type has turned out stale, so others may be too."""
        self.version += 1
        self.changed_at = monotonic()
        self.descriptions.clear()
        self.types.clear()

    def migrated(self, copied_columns: Set[tuple[str, str]], *, ran_ddl: bool) -> None:
        """A transaction of one of the sessions has changed the schema, or may have."""
        self.changed_at = monotonic()
        self.catalog.migrated(copied_columns, ran_ddl=ran_ddl)
        if ran_ddl:
            self.forget()


class Databases:
    """A `Database` for each one that a server's address has led to."""

    def __init__(self, owner: Owner, grace: float, *, are_watched: bool) -> None:
        """Sessions that run no transactions, such as a listener's, need no catalog."""
        self.are_watched = are_watched
        self._owner = owner
        self._time_limit = min(max(0.6 * grace, 0.5), 3)
        self._in_use = WeakValueDictionary[object, Database]()
        self._latest: Database | None = None  # outlives its sessions, as over an `idle_timeout`

    def find(self, identity: str) -> Database:
        """A database whose `identity` is empty cannot be told from others, so is not shared."""
        if (database := self._in_use.get(identity)) is None:
            database = Database(self._owner, identity, self._time_limit)
            self._in_use[identity or object()] = database
            if not self.are_watched:
                database.catalog.never_look()
        self._latest = database
        return database

    @property
    def are_being_read(self) -> bool:
        """Whether a look that a session is waiting for is due, or under way."""
        return self.are_watched and self._latest is not None and self._latest.catalog.is_wanted

    def close(self) -> None:
        """Let go of the users' SQL."""
        for database in self._in_use.values():
            database.forget()
            database.traits.clear()
