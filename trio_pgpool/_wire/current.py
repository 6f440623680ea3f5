"""What a session must remember during one transaction, and forgets with the next. No I/O."""

from .._config import BeginOptions
from .._prepared import Context
from .._protocol import messages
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
    is_batch = False  # a single call of several statements
    leftovers: Leftovers | None = None
    savepoint_commands: tuple[tuple[str, str], ...] = ()  # in the SQL of the current call
    writes = 0  # how many of its statements may have written
    _closes = b""  # the deferred commands that outlast a savepoint's rollback
    _savepoint_to_undo: str | None = None

    def __init__(self, options: BeginOptions, is_single_call: bool = False) -> None:
        self.is_single_call = is_single_call
        self.options = options
        self.effects = NO_EFFECT  # of its SQL so far
        self.reshaped = False  # a text may now mean something else than it did at BEGIN
        self.is_migrating = False  # its ending is on its way, and will change the schema
        self.deferred = b""  # commands that wait for the next flight
        self.context: Context = ()
        for name in options.settings:
            if "." not in name and shapes_plans(name):
                self.context += ((name, options.settings[name]),)
                if name == "seed":
                    self.effects = Effect.OUTLASTS_RESET

    def note(self, sql: str, traits: SqlTraits, reached: Effect) -> None:
        """SQL is about to run that has these traits, and reaches these effects by its names."""
        virtual, effects = self.options.virtual, traits.effects | reached
        if virtual is not None:
            refuse_lost_state(virtual, traits, effects)
        elif self.is_single_call and not self.is_batch:
            if traits.takes_session_lock:
                raise session_lock_refused()
            if traits.only_sets_state and not (traits.makes_temporary and reached):
                raise session_state_refused(traits.only_sets_state)
        if (virtual or self.is_single_call) and (effects & _LEAVE_STATE or traits.makes_temporary):
            self.leftovers = self.leftovers or Leftovers(self.options)
            self.leftovers.note(sql, traits, effects)
        if traits.savepoints:
            self.savepoint_commands += tuple(traits.savepoints)
        if traits.statements > len(traits.savepoints) and (effects or not traits.is_read):
            self.writes += 1
        reached &= ~_CONCERN_ONLY_PLANS
        if traits.effects or reached & ~Effect.VOLATILE:
            self.effects |= traits.effects | reached
            self.ran_ddl |= Effect.CHANGES_SCHEMA in traits.effects
            self.reshaped = Effect.RESHAPES in self.effects
            self.copied_columns = self.copied_columns.union(traits.copied_columns)
        self.access_changed |= traits.changes_access

    def restart(self, preamble: bytes) -> None:
        """Nothing that it has done so far will count."""
        self.deferred, self._closes = preamble, b""

    def take_deferred(self) -> bytes:
        deferred, self.deferred, self._closes = self.deferred, b"", b""
        return deferred

    def close_cursor(self, name: str) -> None:
        self.deferred += messages.close_portal(name)
        self._closes += messages.close_portal(name)

    def release_savepoint(self, name: str) -> None:
        self.deferred += messages.command(f"RELEASE {name}")

    def undo_savepoint(self, name: str) -> None:
        self._savepoint_to_undo = name
        self.deferred = self._closes

    def take_savepoint_to_undo(self) -> str | None:
        name, self._savepoint_to_undo = self._savepoint_to_undo, None
        return name
