"""What a caller that expects a session of its own keeps between its transactions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class VirtualSession:
    """Stands for one SQLAlchemy Connection, or for one Session until it closes.

    Each of its transactions may get another server session, which is reset afterwards. So the
    pool asks the server what a transaction has left, before the reset. Settings are applied again
    in later transactions. What cannot be applied again is noted, so that SQL which counts on it
    is refused. `_session/leftovers.py` does both.
    """

    json_loads: Callable[[str], Any] | None = None  # unless the pool has a `json=` of its own
    settings: dict[str, str] = field(default_factory=dict)
    lost_locks: int = 0  # session advisory locks that it has taken and not yet unlocked
    # Its temporary tables that hid an ordinary table, which their names would now reach.
    lost_tables: set[str] = field(default_factory=set)
    lost_settings: bool = False  # a connection broke before it could tell what SET had left
    lost_unnamed_settings: bool = False  # it has set some whose names the pool could not find

    @property
    def has_lost_state(self) -> bool:
        return bool(
            self.lost_locks or self.lost_tables or self.lost_settings or self.lost_unnamed_settings
        )

    def note_unnamed_settings(self, *, are_lost: bool) -> None:
        self.lost_unnamed_settings = are_lost

    def lose(self, *, locks: int = 0, tables: Iterable[str] = (), settings: bool = False) -> None:
        self.lost_locks += locks
        self.lost_tables.update(tables)
        self.lost_settings |= settings

    def unlock(self, count: int) -> None:
        """With 0, all of them."""
        self.lost_locks = max(0, self.lost_locks - count) if count else 0

    def take_lost_locks(self) -> int:
        count, self.lost_locks = self.lost_locks, 0
        return count

    def replace_settings(self, settings: dict[str, str]) -> None:
        self.settings = settings

    def copy(self) -> VirtualSession:
        return VirtualSession(self.json_loads, self.settings.copy())
