"""What a session must remember during one transaction, and forgets with the next. No I/O."""

from collections.abc import Iterable

from .._config import BeginOptions
from .._prepared import Context, PreparedStatement
from .._protocol import NO_COMMANDS, Commands, commands
from .._sql import NO_EFFECT, Effect, SqlTraits, shapes_plans
from .leftovers import Leftovers, refuse_lost_state, session_lock_refused, session_state_refused

_LEAVE_STATE = Effect.LOCKS_SESSION | Effect.SETS_SESSION
_CONCERN_ONLY_PLANS = Effect.SHADOWS | Effect.CHANGES_SETTING


class CurrentTransaction:
    """A default is the class's if it is seldom read, since then it costs nothing to set."""

    ran_ddl = False  # for sure, where `effects` also has what a function may have done
    outdates_session = False  # its DDL may have changed a type that a routine has copied
    access_changed = False  # its SQL may have switched between read-only and read-write
    copied_columns: frozenset[tuple[str, str]] = frozenset()  # by the routines that it has made
    custom_settings: frozenset[str] = frozenset()  # that those routines may set
    leftovers: Leftovers | None = None
    savepoint_commands: tuple[tuple[str, str], ...] = ()  # in the SQL of the current call
    id_row = b""  # the server's row with the transaction's id, once it has given one
    writes_rows = False  # its SQL is meant to, so it is given an id even if no row changes
    _statements_in_call = 1
    _state_commands = 0  # how many statements of a single call have done nothing but set state
    _closes = NO_COMMANDS  # the deferred commands that outlast a savepoint's rollback
    _savepoint_to_undo: str | None = None

    def __init__(self, options: BeginOptions, *, is_single_call: bool) -> None:
        self.is_single_call = is_single_call
        self.options = options
        self.effects = NO_EFFECT  # of its SQL so far
        self.reshaped = False  # a text may now mean something else than it did at BEGIN
        self.deferred = NO_COMMANDS  # they wait for the next flight
        # The statements whose tables it has locked, so that no migration can make them stale.
        self.confirmed: set[PreparedStatement] = set()
        # Even a plain statement must be noted, since it may count on something that is gone.
        self.is_wary = options.virtual is not None and options.virtual.has_lost_state
        self.context: Context = ()
        for name in options.settings:
            if "." not in name and shapes_plans(name):
                self.context += ((name, options.settings[name]),)
                if name == "seed":
                    self.effects = Effect.OUTLASTS_RESET

    @property
    def needs_id(self) -> bool:
        return not (self.id_row or self.is_read_only)

    @property
    def is_read_only(self) -> bool:
        return self.options.read_only and not self.access_changed

    def note_write(self) -> None:
        self.writes_rows = True

    def note_id(self, row: bytes) -> None:
        self.id_row = row

    def forget_statements_except(self, cached: Iterable[PreparedStatement]) -> None:
        """No later call can find the others, and a long transaction would pile them up."""
        if self.confirmed:
            self.confirmed.intersection_update(cached)

    def expect_batch(self, size: int) -> None:
        self._statements_in_call = size

    def note(self, sql: str, traits: SqlTraits, reached: Effect, copied_tables: set[str]) -> None:
        """SQL is about to run that has these traits, and reaches these effects by its names."""
        virtual, effects = self.options.virtual, traits.effects | reached
        if virtual is not None:
            refuse_lost_state(virtual, traits, effects)
        elif self.is_single_call:
            self._refuse_useless_call(traits, reached)
        if (virtual or self.is_single_call) and (effects & _LEAVE_STATE or traits.makes_temporary):
            self.leftovers = self.leftovers or Leftovers(self.options)
            self.leftovers.note(sql, traits, effects)
        if traits.savepoints:
            self.savepoint_commands += tuple(traits.savepoints)
            self.confirmed.clear()  # a rollback frees their locks
        reached &= ~_CONCERN_ONLY_PLANS
        if traits.effects or reached & ~Effect.VOLATILE:
            self.effects |= traits.effects | reached
            self.ran_ddl |= Effect.CHANGES_SCHEMA in traits.effects
            self.reshaped = Effect.RESHAPES in self.effects
            self.copied_columns = self.copied_columns.union(traits.copied_columns)
            self.custom_settings |= traits.custom_settings
        self.access_changed |= traits.changes_access
        self.writes_rows |= traits.writes_rows
        if not traits.names.isdisjoint(("alter", "drop")):
            # No look sees a type that is rolled back, though a routine may have copied it since.
            self.outdates_session |= not copied_tables.isdisjoint(traits.names)

    def _refuse_useless_call(self, traits: SqlTraits, reached: Effect) -> None:
        if traits.only_locks and self._statements_in_call == 1:
            raise session_lock_refused()
        # The query that fills a temporary table may call a function that is the call's purpose.
        if traits.only_sets_state and not (
            traits.makes_temporary and "as" in traits.names and reached
        ):
            self._state_commands += 1
            if self._state_commands == self._statements_in_call:
                raise session_state_refused(traits.only_sets_state)

    def restart(self, first: Commands) -> None:
        """Nothing that it has done so far will count."""
        self.deferred, self._closes, self._state_commands = first, NO_COMMANDS, 0
        self.id_row = b""
        self.confirmed.clear()

    def take_deferred(self) -> Commands:
        deferred, self.deferred, self._closes = self.deferred, NO_COMMANDS, NO_COMMANDS
        return deferred

    def take_savepoint_commands(self) -> tuple[tuple[str, str], ...]:
        taken, self.savepoint_commands = self.savepoint_commands, ()
        return taken

    def close_cursor(self, name: str) -> None:
        self.deferred += commands.close_portal(name)
        self._closes += commands.close_portal(name)

    def release_savepoint(self, name: str) -> None:
        self.deferred += commands.command(f"RELEASE {name}")

    def undo_savepoint(self, name: str) -> None:
        self._savepoint_to_undo = name
        self.deferred = self._closes
        self.confirmed.clear()

    def take_savepoint_to_undo(self) -> str | None:
        name, self._savepoint_to_undo = self._savepoint_to_undo, None
        return name
