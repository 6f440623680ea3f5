"""One session's statements, and what must be asked again before one is run. No I/O.

A statement is a remembered description: the types of its parameters, and its columns. The pool
encodes the arguments by those. Unless it can trust the server's copy, it sends Parse and Describe
in front of Bind and Execute, and compares the answer before it decodes anything or commits. That
costs no round trip. Behind a pooler it does so every time, with the unnamed statement.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable
from time import monotonic

from ..._protocol import messages
from ..._sql import Effect, SqlTraits, count_schemas
from ..codec import AsyncpgCodec, Coder
from ..current import CurrentTransaction
from . import schema as schemas
from .schema import Catalog, Described, Schema
from .stale import stale
from .survey import Survey

_CAPACITY = 256
_ANONYMOUS_RECORDS = frozenset({2249, 2287})
# bool, the integers, text, varchar, uuid, and arrays of them. Cast to a column's new type, these
# give what a literal would. Others can lose digits, a zone or a spelling on the way.
_SURVIVE_A_CAST = frozenset(
    {16, 20, 21, 23, 25, 1043, 2950, 1000, 1016, 1005, 1007, 1009, 1015, 2951}
)


class Prepared:
    """A described statement, ready to be bound on one session."""

    survey: Survey | None = None  # by which the next four were found
    effects: Effect
    is_read: bool  # it cannot write or notify
    is_plain: bool  # its transaction need not take note of it
    always_ask: bool
    parsed_at = -math.inf  # when the server's copy was made, if that may be used again

    def __init__(self, sql: str, name: str, shared: Described, coder: Coder) -> None:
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

    def assess(self, survey: Survey) -> None:
        self.survey, self.effects = survey, survey.effects_of(self.traits)
        self.is_read = self.traits.is_read and not (
            self.effects & ~Effect.SHADOWS or self.traits.effects
        )
        is_lossy = not (self.is_read or _SURVIVE_A_CAST.issuperset(self.description.parameters))
        self.always_ask = is_lossy or bool(self.probes)
        traits = self.traits
        self.is_plain = not (
            self.effects & ~Effect.VOLATILE
            or traits.effects
            or traits.replans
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


class Statements:
    """Least recently used goes first."""

    def __init__(self, codec: AsyncpgCodec) -> None:
        self.schema = Schema(Catalog())  # until the login has found the shared one
        self.search_path = self.user = ""  # as at login
        self.traits: dict[tuple[str, bool], SqlTraits] = {}
        self._codec = codec
        self.version = 0  # of the schema, when it last caught up
        self.kept: OrderedDict[Hashable, Prepared] = OrderedDict()
        self._unwanted: list[str] = []
        self._named = 0
        self._plans_since = -math.inf  # no routine has a plan that is older
        self._plans_context: Hashable = ()

    def join(self, schema: Schema) -> Schema:
        self.schema, self.version = schema, -1
        return schema

    def begin(self, current: CurrentTransaction, pooled: bool) -> None:
        """Decide which plans this transaction may use: ours, and those that routines keep."""
        schema, settings = self.schema, current.options.settings
        # PostgreSQL does not notice a new table that shadows the one that a plan has found.
        named, has_own = count_schemas(settings.get("search_path", self.search_path))
        if has_own and named == 1:
            user = settings.get("role", self.user)
            if user in schema.user_schemas:
                named += 1
            else:
                current.watched_schema = user
        if named > 1:
            current.trusts_plans = False
        if named > 1 or schema.survey.has_routines or not schema.is_surveyed:
            if schema.is_reading:  # any function may turn out to prepare a statement
                current.effects |= Effect.OUTLASTS_RESET
            now, context = monotonic(), current.constant_context()
            # Behind a pooler, we cannot know who has used the session since.
            current.hides_plans = bool(schema.survey.mislabelled or (pooled and context))
            if (
                named > 1
                or current.hides_plans
                or context != self._plans_context
                or self._plans_since <= max(schema.trusted_after, now - schemas.TRUSTED_SECONDS)
            ):
                current.discards_plans = True

    def plans_discarded(self, current: CurrentTransaction) -> None:
        current.discards_plans = False
        self._plans_since, self._plans_context = monotonic(), current.constant_context()

    def recheck(self, statement: Prepared, current: CurrentTransaction) -> bytes:
        """What goes in front of a Bind that was just encoded. Nothing, if all can be trusted."""
        parsed_at = statement.parsed_at
        if (
            current.trusts_plans
            and parsed_at > self.schema.trusted_after
            and monotonic() < parsed_at + schemas.TRUSTED_SECONDS
        ):
            return statement.check if statement.always_ask or self._codec.converted else b""
        statement.parsed_at = -math.inf
        return statement.reparse

    def parsed(self, statement: Prepared, current: CurrentTransaction, sent_at: float) -> None:
        """The server has made its copy of the statement anew."""
        if statement.name and current.trusts_plans and statement.traits.keeps_plan:
            statement.parsed_at = sent_at

    def new_name(self) -> str:
        self._named += 1
        return f"trio_pgpool_statement_{self._named}"

    def put(self, key: Hashable, statement: Prepared) -> None:
        if key in self.kept:
            self.discard(self.kept[key].name)
        self.kept[key] = statement
        if len(self.kept) > _CAPACITY:
            self.discard(self.kept.popitem(last=False)[1].name)

    def put_traits(self, key: tuple[str, bool], traits: SqlTraits) -> None:
        self.traits[key] = traits
        if len(self.traits) > 4 * _CAPACITY:
            del self.traits[next(iter(self.traits))]

    def discard(self, name: str) -> None:
        if name:
            self._unwanted.append(name)

    def take_closes(self) -> bytes:
        """Messages that free unwanted statements. They cannot fail, whatever the state."""
        closes = b"".join(map(messages.close_statement, self._unwanted))
        self._unwanted.clear()
        return closes

    def all_deallocated(self) -> None:
        for statement in self.kept.values():
            statement.parsed_at = -math.inf

    def forget(self) -> None:
        """Something that we remember has turned out stale."""
        self.schema.forget()
        self.catch_up()

    def catch_up(self) -> None:
        """Forget what any session has found stale."""
        if self.version != self.schema.version:
            self.version = self.schema.version
            for statement in self.kept.values():
                self.discard(statement.name)
            self.kept.clear()
            self._codec.forget_types()

    def close(self) -> None:
        self.schema = Schema(Catalog())
        self.kept.clear()
        self.traits.clear()
