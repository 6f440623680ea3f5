"""One session's prepared statements, and which of its plans may be used again.

A statement is a remembered description: the types of its parameters, and its columns. The pool
encodes the arguments by those. Unless it can trust the server's copy, it sends Parse and Describe
in front of Bind and Execute, and compares the answer before it decodes anything or commits. That
costs no round trip. Behind a pooler it does so every time, with the unnamed statement.

PostgreSQL notices most migrations, and plans a prepared statement again. But it keeps the types of
its parameters and the constants that it has folded. So a plan is trusted for a second at most, and
not at all once DDL has gone through the pool. The same holds for the plans that routines keep.
"""

import math
from collections.abc import Container, Hashable, Mapping
from time import monotonic
from typing import Any, TypeAlias

from .._protocol import messages
from .._sql import LITERAL_SETTINGS, Effect, SqlTraits, count_schemas
from .database import Database, Described
from .lru import LruCache
from .routines import Effects
from .stale import stale

Context: TypeAlias = tuple[tuple[str, str], ...]  # a transaction's settings that may shape a plan

TRUSTED_SECONDS = 1.0
_MOST_STATEMENTS, _MOST_BYTES = 256, 4 << 20
_ANONYMOUS_RECORDS = frozenset({2249, 2287})
# bool, the integers, text, varchar, uuid, and arrays of them. Cast to a column's new type, these
# give what a literal would. Others can lose digits, a zone or a spelling on the way.
_SURVIVE_A_CAST = frozenset(
    {16, 20, 21, 23, 25, 1043, 2950, 1000, 1016, 1005, 1007, 1009, 1015, 2951}
)
# These can change a constant in a routine's plan: a literal, or a value that it has formatted.
_SHAPE_CONSTANTS = LITERAL_SETTINGS | {
    *("bytea_output", "default_text_search_config", "extra_float_digits", "lc_numeric"),
    *("lc_time", "xmlbinary"),
}


class PreparedStatement:
    """A described statement, ready to be bound on one session."""

    assessed_by: Effects | None = None  # which gave the next four
    effects: Effect
    is_read: bool  # it cannot write or notify
    is_plain: bool  # its transaction need not take note of it
    always_ask: bool
    parsed_at = -math.inf  # when the server's copy was made, if that may be used again

    def __init__(self, sql: str, name: str, shared: Described, coder: Any) -> None:
        self.sql, self.name, self.shared, self.coder = sql, name, shared, coder
        self.traits, self.probes = shared.traits, shared.probes
        self.description = messages.read_description(b"".join(shared.answers[:2]))
        self.has_records = any(oid in _ANONYMOUS_RECORDS for _, oid in self.description.columns)
        # Probes come second, when the statement's locks are held. They replace the unnamed one.
        self.check = messages.describe(sql) + self.probes
        if name:
            self.reparse = (
                messages.close_statement(name) + messages.describe(sql, name) + self.probes
            )
        else:
            self.reparse = self.check + (messages.parse(sql) if self.probes else b"")

    @property
    def described(self) -> list[bytes]:
        return self.shared.answers

    def assess(self, effects: Effects) -> None:
        traits = self.traits
        self.assessed_by, self.effects = effects, effects.of(traits)
        self.is_read = traits.is_read and not (self.effects & ~Effect.SHADOWS or traits.effects)
        is_lossy = not (self.is_read or _SURVIVE_A_CAST.issuperset(self.description.parameters))
        self.always_ask = is_lossy or bool(self.probes)
        self.is_plain = not (
            self.effects & ~Effect.VOLATILE
            or traits.effects
            or traits.replans
            or traits.changes_setting
            or traits.changes_access
            or traits.savepoints
        )

    def confirm(self, answers: list[bytes]) -> None:
        """Raise unless the description that came with an execution means the same as ours."""
        ours = self.shared.answers
        if answers != ours[: len(answers)]:  # fewer come if an error cuts them short
            if _meanings(answers) != _meanings(ours[: len(answers)]):
                raise stale("the types of its parameters or columns have changed")
            ours[: len(answers)] = answers  # such as for a table that was made anew


def _meanings(answers: list[bytes]) -> list[messages.Description]:
    pairs = range(0, len(answers), 2)
    return [messages.read_description(b"".join(answers[at : at + 2])) for at in pairs]


class StatementCache:
    """Also decides, for one transaction at a time, which plans it may use and how it is reset."""

    def __init__(
        self, database: Database, search_path: str, user: str, *, pooled: bool, has_probe: bool
    ) -> None:
        self.database = database
        self.search_path = search_path  # the session's default
        self.version = database.version  # when it last dropped what the database had forgotten
        self.statements = LruCache[PreparedStatement](_MOST_STATEMENTS, _MOST_BYTES)
        self._catalog = database.catalog
        self._user = user
        self._pooled = pooled  # so the next transaction may get another session
        self._unwanted: list[str] = []
        self._named = 0
        self._routine_plans_since = -math.inf
        self._routine_plans_context: Context = ()
        # Only a look that was sent after this has seen all the routines that the session has.
        self._routines_changed_at = -math.inf if has_probe else math.inf
        self.routines_changed()

    # A transaction.

    def begin(self, settings: Mapping[str, str], context: Context) -> None:
        catalog = self._catalog
        catalog.has_served = True
        self.knows_routines = catalog.read_at > self._routines_changed_at
        self.has_planned = False  # a query has run, or is about to
        self.has_snapshot = False  # one has run before the SQL that was noted last
        self.setting_has_changed = False  # since a query ran, so the next must not use its plans
        self.watched_schema = ""  # the reset tells if one of this name has come onto the path
        self._changes_settings = False

        # PostgreSQL does not notice a new table that shadows the one that a plan has found.
        schemas, has_own = count_schemas(settings.get("search_path", self.search_path))
        if has_own and schemas == 1:
            user = settings.get("role", self._user)
            if user in self.database.user_schemas:
                schemas += 1
            else:
                self.watched_schema = user
        if context:
            context = tuple(item for item in context if item[0] in _SHAPE_CONSTANTS)
        self._context = context

        self.effects = catalog.effects if self.knows_routines else catalog.assumed_effects
        self._may_fold_tenant = not self.knows_routines or bool(catalog.routines.mislabelled)
        self.trusts_plans = schemas <= 1 and not self._may_fold_tenant
        # Before the next query, and in the reset. Behind a pooler, we cannot know who uses the
        # session before or after us.
        self.discards_plans, self.reset_discards_plans = False, self._may_fold_tenant
        if not self.trusts_plans or catalog.routines.keeps_plans:
            self.reset_discards_plans |= self._pooled and bool(context)
            oldest = max(self.database.changed_at, monotonic() - TRUSTED_SECONDS)
            self.discards_plans = (
                not self.trusts_plans
                or self.reset_discards_plans
                or context != self._routine_plans_context
                or self._routine_plans_since <= oldest
            )

    def note(self, traits: SqlTraits, effects: Effect) -> None:
        """SQL is about to run. For a plain statement, `has_planned = True` is enough.

        A function that has just been mislabelled is noticed only in the reset. So whenever the
        tenant may have changed after a query, we discard the plans, whatever the catalog says.
        """
        self.has_snapshot = self.has_planned
        self.has_planned |= not traits.before_snapshot or traits.statements > 1
        if self.setting_has_changed or Effect.SHADOWS in effects:
            self.discards_plans, self.setting_has_changed = True, False
        if Effect.RESHAPES in effects and self.trusts_plans:
            self.discards_plans = True  # it may set a search_path that names several schemas
        if Effect.RESHAPES in effects or traits.replans:
            self.trusts_plans = False
        if traits.changes_setting or Effect.CHANGES_SETTING in effects:
            self._changes_settings = True
            self.setting_has_changed = self.has_snapshot or self._may_fold_tenant
            if traits.statements > 1:  # a script may go on to a query
                self.discards_plans |= self.has_snapshot
                self.setting_has_changed = True
        if any(command == "rollback" for command, _ in traits.savepoints):
            self.rolled_back()
        if Effect.CHANGES_SCHEMA in traits.effects:  # it may make a routine, for the next to call
            self.effects = self._catalog.assumed_effects

    def rolled_back(self) -> None:
        """To a savepoint or to the start, which may have brought back an earlier tenant."""
        self.setting_has_changed |= self._changes_settings

    def plans_discarded(self) -> None:
        self.discards_plans = False
        self._routine_plans_since, self._routine_plans_context = monotonic(), self._context

    def knows_reads(self) -> bool:
        """Whether a statement's `is_read` rests on a look that is not overdue."""
        return self.knows_routines and monotonic() < self._catalog.current_until

    def routines_changed(self) -> None:
        """The session's probe has fired. Its resets are full until a later look has succeeded."""
        self._routines_changed_at = max(self._routines_changed_at, monotonic())
        self.knows_routines = self.trusts_plans = False
        self._may_fold_tenant = self.reset_discards_plans = True
        self.effects = self._catalog.assumed_effects
        self._catalog.request_look()

    def all_deallocated(self) -> None:
        self._unwanted.clear()
        for statement in self.statements.values():
            statement.parsed_at = -math.inf

    # A statement.

    def recheck(self, statement: PreparedStatement, *, converted: bool) -> bytes:
        """What goes in front of a Bind. Nothing, if all can be trusted.

        `converted` tells that an argument was converted for its parameter's remembered type.
        """
        parsed_at = statement.parsed_at
        if (
            self.trusts_plans
            and parsed_at > self.database.changed_at
            and monotonic() < parsed_at + TRUSTED_SECONDS
        ):
            return statement.check if statement.always_ask or converted else b""
        statement.parsed_at = -math.inf
        return statement.reparse

    def parsed(self, statement: PreparedStatement, sent_at: float) -> None:
        """The server has made its copy of the statement anew."""
        if statement.name and self.trusts_plans and statement.traits.keeps_plan:
            statement.parsed_at = sent_at

    def new_name(self) -> str:
        """A pooler may give the next transaction another session, where a name is another's."""
        self._named += 1
        return "" if self._pooled else f"trio_pgpool_statement_{self._named}"

    def put(self, key: Hashable, statement: PreparedStatement) -> None:
        values = len(statement.description.parameters) + len(statement.description.columns)
        size = 2000 + 4 * len(statement.sql) + 150 * values
        for evicted in self.statements.put(key, statement, size):
            self.discard(evicted.name)

    def discard(self, name: str) -> None:
        if name:
            self._unwanted.append(name)

    def take_closes(self, needed: Container[str] = ()) -> bytes:
        """Messages that free unwanted statements, but for those that this flight still needs.

        They cannot fail, whatever the state. Put them first, so that no error skips them.
        """
        if not self._unwanted:
            return b""
        closed = [name for name in self._unwanted if name not in needed]
        self._unwanted = [name for name in self._unwanted if name in needed]
        return b"".join(map(messages.close_statement, closed))

    def clear(self) -> None:
        self.version = self.database.version
        for statement in self.statements.values():
            self.discard(statement.name)
        self.statements.clear()
