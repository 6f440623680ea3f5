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
from collections.abc import Container, Hashable, Mapping, Sequence
from time import monotonic
from typing import Any, Literal, TypeAlias

import asyncpg

from .._protocol import NO_COMMANDS, Commands, Data, Description, commands, messages
from .._sql import CONSTANT_SETTINGS, Effect, SqlTraits, count_schemas
from .._values import StatementCodec
from .database import Database, Described
from .lru import LruCache
from .routines import Effects

Context: TypeAlias = tuple[tuple[str, str], ...]  # a transaction's settings that may shape a plan
_Parse: TypeAlias = Literal["check", "anew", "anew with integers", "anew with all types"]

TRUSTED_SECONDS = 1.0
_MOST_STATEMENTS, _MOST_BYTES = 256, 4 << 20
_ANONYMOUS_RECORDS = frozenset({2249, 2287})
# bool, the integers, text, varchar, uuid, and arrays of them. Cast to a column's new type, these
# give what a literal would. Others can lose digits, a zone or a spelling on the way.
_SURVIVE_A_CAST = frozenset(
    {16, 20, 21, 23, 25, 1043, 2950, 1000, 1016, 1005, 1007, 1009, 1015, 2951}
)
_INTEGERS = frozenset({20, 21, 23})
_HAVE_A_WIDER_TYPE = frozenset({114, 700, 701, 1082, 1083, 1114})  # json, floats, and local times


class PreparedStatement:
    """A described statement, ready to be bound on one session."""

    assessed_by: Effects | None = None  # which gave the next five
    effects: Effect
    is_read: bool  # it cannot write or notify
    is_pure: bool  # and it has never written all the same
    is_plain: bool  # its transaction need not take note of it
    always_ask: bool
    declares_types = False  # each Parse names those of its parameters
    parsed_at = -math.inf  # when the server's copy was made, if that may be used again

    def __init__(
        self,
        sql: str,
        name: str,
        shared: Described,
        description: Description,
        codec: StatementCodec,
    ) -> None:
        self.sql, self.name, self.shared = sql, name, shared
        self.description, self.codec = description, codec
        self.traits, self.probes = shared.traits, shared.probes
        self.name_in_bind = f"\0{name}\0".encode()  # it follows the portal's
        self.has_records = any(oid in _ANONYMOUS_RECORDS for _, oid in description.columns)
        self._commands: dict[str, Commands] = {}

    def parse(self, how: _Parse) -> Commands:
        """A Parse and a Describe, to go in front of a Bind. Their reply shows any migration."""
        if (found := self._commands.get(how)) is None:
            found = self._commands[how] = self._parse(how)
        return found

    def declare_types(self) -> None:
        self.declares_types = True

    def _parse(self, how: _Parse) -> Commands:
        name, types = self.name, self.description.parameters
        if how == "check":  # only the answer matters, and the named statement is left as it is
            name, types = "", ()
        elif how == "anew":
            types = ()
        elif how == "anew with integers":
            # A wider number can have the same width in bytes, so that Bind would misread it
            # without failing. A declared integer is cast to it instead.
            types = tuple(oid if oid in _INTEGERS else 0 for oid in types)
        answers = self.shared.answers
        pairs = (b"".join(answers[at : at + 2]) for at in range(0, len(answers), 2))
        # Probes come second, when the statement's locks are held. They replace the unnamed one.
        request = messages.describe(self.sql, name, types) + self.probes
        parse = Commands(request, b"".join(messages.PARSE_COMPLETE + pair for pair in pairs))
        if name:
            return commands.close_statement(name) + parse
        if self.probes and not self.name:
            return parse + Commands(messages.parse(self.sql, "", types), messages.PARSE_COMPLETE)
        return parse

    @property
    def described(self) -> list[bytes]:
        return self.shared.answers

    def assess(self, effects: Effects) -> None:
        traits = self.traits
        self.assessed_by, self.effects = effects, effects.of(traits)
        self.is_read = traits.is_read and not (self.effects & ~Effect.SHADOWS or traits.effects)
        self.is_pure = self.is_read and not self.shared.wrote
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

    def matches(self, answers: list[bytes]) -> bool:
        """Does a description that the server has just given mean the same as ours?"""
        ours = self.shared.answers
        if answers != ours[: len(answers)]:  # fewer come if an error cuts them short
            if _meanings(answers) != _meanings(ours[: len(answers)]):
                return False
            ours[: len(answers)] = answers  # such as for a table that was made anew
        self._commands.clear()
        return True

    def ran_as(self, new: "PreparedStatement", args: Sequence[Any], values: Data) -> bool:
        """It has run with these values. Would its `new` description have led to the same?"""
        try:
            if new.codec.encode(args, at_once=True) == bytes(values):
                return True
        except asyncpg.DataError:
            return False
        # The server's own copy still had our types, and has cast the values from those.
        pairs = zip(self.description.parameters, new.description.parameters, strict=True)
        return (
            self.parsed_at > -math.inf
            and not self.probes  # a composite type keeps its OID when its fields change
            and all(ours == now or ours in _SURVIVE_A_CAST for ours, now in pairs)
            and self.codec.result_formats == new.codec.result_formats
        )

    def note_write(self) -> None:
        """It has written, though it looked like a read."""
        self.shared.note_write()
        self.is_pure = False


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
        self.catalog = database.catalog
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
        catalog = self.catalog
        if not catalog.has_served:
            catalog.note_served()
        self.knows_routines = catalog.read_at > self._routines_changed_at
        self.scan = catalog.scan  # by which its reads are judged
        self.has_planned = False  # a query has run, or is about to
        self.has_snapshot = False  # one has run before the SQL that was noted last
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
            context = tuple(item for item in context if item[0] in CONSTANT_SETTINGS)
        self._context = context

        self.effects = catalog.effects if self.knows_routines else catalog.assumed_effects
        self._may_fold_tenant = not self.knows_routines or bool(catalog.routines.mislabelled)
        # Since a query ran, so the next must not use its plans.
        self.tenant_may_have_changed = self._may_fold_tenant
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
        """SQL is about to run.

        A function that has just been mislabelled is noticed only in the reset. So whenever the
        tenant may have changed after a query, we discard the plans, whatever the catalog says.
        Once such a function is known, we do so after every statement, since any of them may
        change a table that the function reads, or call it as another role.
        """
        self.has_snapshot = self.has_planned
        self.has_planned |= not traits.before_snapshot or traits.statements > 1
        if self.tenant_may_have_changed or Effect.SHADOWS in effects:
            self.discards_plans = True
        self.tenant_may_have_changed = self._may_fold_tenant
        if Effect.RESHAPES in effects and self.trusts_plans:
            self.discards_plans = True  # it may set a search_path that names several schemas
        if Effect.RESHAPES in effects or traits.replans:
            self.trusts_plans = False
        if traits.changes_setting or Effect.CHANGES_SETTING in effects:
            self._changes_settings = True
            if Effect.RESHAPES in effects and self.catalog.routines.keeps_plans:
                # A routine may now fold a constant by a time zone that is not the next user's.
                self.reset_discards_plans = True
            self.tenant_may_have_changed |= self.has_snapshot
            if traits.statements > 1:  # a script may go on to a query
                self.discards_plans |= self.has_snapshot
                self.tenant_may_have_changed = True
        if any(command == "rollback" for command, _ in traits.savepoints):
            self.rolled_back()
        if Effect.CHANGES_SCHEMA in traits.effects:  # it may make a routine, for the next to call
            self.effects = self.catalog.assumed_effects

    def rolled_back(self) -> None:
        """To a savepoint or to the start, which may have brought back an earlier tenant."""
        self.tenant_may_have_changed |= self._changes_settings

    def plans_discarded(self) -> None:
        self.discards_plans = False
        self._routine_plans_since, self._routine_plans_context = monotonic(), self._context

    def plans_not_discarded(self) -> None:
        """The flight that was to discard them has failed, or was never sent."""
        self.discards_plans = True

    def watched_schema_exists(self) -> None:
        self.database.user_schemas.add(self.watched_schema)
        self.watched_schema = ""

    def set_default_search_path(self, search_path: str) -> None:
        self.search_path = search_path

    def routines_changed(self) -> None:
        """The session's probe has fired. Its resets are full until a later look has succeeded."""
        self._routines_changed_at = max(self._routines_changed_at, monotonic())
        self.knows_routines = self.trusts_plans = False
        self._may_fold_tenant = self.reset_discards_plans = True
        self.effects = self.catalog.assumed_effects
        self.catalog.request_look()

    def all_deallocated(self) -> None:
        self._unwanted.clear()
        for statement in self.statements.values():
            statement.parsed_at = -math.inf

    # A statement.

    def find(self, key: Hashable) -> PreparedStatement | None:
        """For a statement that is about to run. Unless it is plain, it still takes a `note`."""
        statement = self.statements.get(key)
        if statement is None or self.version != self.database.version:
            return None
        self.statements.mark_used(key)
        if statement.assessed_by is not self.effects:
            statement.assess(self.effects)
        if statement.is_plain and not self.tenant_may_have_changed:
            self.has_planned = True
        return statement

    def recheck(
        self, statement: PreparedStatement, *, is_guarded: bool, is_later: bool
    ) -> Commands:
        """What goes in front of the Bind that was just encoded. Nothing, if all can be trusted.

        A guarded statement cannot be undone once it is executed. So if a wider type would change
        its arguments, it is bound to a fresh Parse, where that fails. `is_later` says that its
        call cannot be made again, which holds for the uses that follow the guarded one too.
        """
        parsed_at = statement.parsed_at
        if (
            self.trusts_plans
            and parsed_at > self.database.changed_at
            and monotonic() < parsed_at + TRUSTED_SECONDS
        ):
            if not (statement.always_ask or statement.codec.converted):
                return NO_COMMANDS
            may_widen = not _HAVE_A_WIDER_TYPE.isdisjoint(statement.description.parameters)
            if not (is_guarded and may_widen and not statement.is_read):
                return statement.parse("check")
        statement.parsed_at = -math.inf
        if statement.declares_types:
            return statement.parse("anew with all types")
        return statement.parse("anew with integers" if is_later else "anew")

    def parsed(self, statement: PreparedStatement, sent_at: float) -> None:
        """A flight that has parsed it has succeeded. Unless that was a check, it is now fresh."""
        is_anew = statement.parsed_at == -math.inf
        if is_anew and statement.name and self.trusts_plans and statement.traits.keeps_plan:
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

    def take_closes(self, needed: Container[str] = ()) -> Commands:
        """Messages that free unwanted statements, but for those that this flight still needs.

        They cannot fail, whatever the state. Put them first, so that no error skips them.
        """
        if not self._unwanted:
            return NO_COMMANDS
        closed = [name for name in self._unwanted if name not in needed]
        self._unwanted = [name for name in self._unwanted if name in needed]
        return commands.join(map(commands.close_statement, closed))

    def clear(self) -> None:
        self.version = self.database.version
        for statement in self.statements.values():
            self.discard(statement.name)
        self.statements.clear()
