"""Judges the routines of a database: what running each may do, and which are mislabelled.

SQL and PL/pgSQL are judged by their bodies, and other languages by their labels. Calls are followed
by name alone, whatever the schema or the arguments. That errs towards finding an effect which is
not there, and so can cost a round trip or a plan, but never a result.
"""

import functools
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from .._sql import (
    NO_EFFECT,
    Effect,
    SqlTraits,
    as_name,
    body_effects,
    copied_columns,
    count_schemas,
    custom_names_in,
    find_references,
    read_body,
)
from .._steps import ITEMS_PER_STEP, Steps
from .queries import MOST_TRIGGERS

Row: TypeAlias = list[str]
Graph: TypeAlias = Mapping[str, set[str]]  # for each name, the names of those that use it

# These built-ins are volatile only in what they return. Leaving one out costs a round trip.
HARMLESS = ("clock_timestamp", "gen_random_uuid", "random", "timeofday", "uuidv4", "uuidv7")
_SAMPLING_METHODS = ("bernoulli", "system")
# These are STABLE, yet run the SQL or read the views that their arguments name.
RUN_SQL = (
    *("connectby", "crosstab", "crosstab2", "crosstab3", "crosstab4"),
    *("database_to_xml", "schema_to_xml", "table_to_xml"),
    *("database_to_xml_and_xmlschema", "schema_to_xml_and_xmlschema", "table_to_xml_and_xmlschema"),
)
# These are STABLE only because a setting such as TimeZone, or an enum's labels, can change how they
# format a value. No plan is shared between different such settings, so an IMMUTABLE function may
# call them. Leaving one out costs plans.
_FORMATTING = re.compile(
    r"""concat(_ws)?|format|anytextcat|textanycat|array_to_string|convert(_from|_to)?|money
    |to_(char|date|number)|pg_typeof|enum_\w+|xml\w*|\w*(json|timestamptz)\w*""",
    re.VERBOSE,
)
_COMMANDS = frozenset(
    {"call", "copy", "delete", "do", "insert", "listen", "lock", "merge", "refresh", "truncate"}
    | {"share", "update"}
)
# SQL calls these without parentheses.
_USER_KEYWORDS = frozenset({"current_role", "current_user", "session_user", "system_user", "user"})
_MUTABLE_KEYWORDS = _USER_KEYWORDS | {
    *("current_date", "current_schema", "current_time", "current_timestamp", "execute"),
    *("localtime", "localtimestamp"),
    "uescape",  # which can hide any name
}
_CHECKS_ROLE = re.compile(r"pg_has_role|has_\w+_privilege|row_security_active|\w+_user")
# Extensions read their own settings and the server's, which say nothing about a tenant.
_READS_TENANT_SETTING = re.compile(
    r"current_setting\"?\s*\(\s*+(?!'(?:postgis[\w.]+|(?!role')\w+)')", re.IGNORECASE
)
_TRIGGERS_IGNORE = Effect.VOLATILE | Effect.CHANGES_SCHEMA


@dataclass(frozen=True, slots=True)
class Effects:
    """What a statement may do because of the functions, views and tables that it names."""

    of_reading: Mapping[str, Effect] = field(default_factory=dict)
    of_writing: Mapping[str, Effect] = field(default_factory=dict)  # with those of triggers
    # Operators, casts and domains need no name in the SQL.
    of_any_query: Effect = NO_EFFECT
    of_any_write: Effect = NO_EFFECT

    def of(self, traits: SqlTraits) -> Effect:
        if traits.before_snapshot and traits.statements == 1:
            return NO_EFFECT  # such as SET or SAVEPOINT, which call nothing
        names = traits.names | traits.names_in_code
        found = _union(self.of_reading, names) | self.of_any_query
        if traits.is_read and Effect.VOLATILE not in found:
            return found
        return found | _union(self.of_writing, names) | self.of_any_write


class _Body(NamedTuple):
    names: Set[str]  # all that could name a function, a view or a table
    calls: Set[str]
    effects: Effect
    has_commands: bool
    is_mutable: bool  # by itself, apart from what it calls
    reads_tenant: bool  # the current user or a custom setting
    custom_settings: Set[str]  # those that it may set for the session, or their prefixes
    copied_columns: Set[tuple[str, str]]


class _Routine(NamedTuple):
    name: str
    kind: str  # function, trigger or operator
    oids: str  # of all that are alike
    body: _Body
    effects: Effect
    is_mutable: bool
    is_immutable: bool  # by its label
    in_extension: bool


class BuiltIns:
    """What `provolatile` says of PostgreSQL's own functions."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.effects = dict.fromkeys(RUN_SQL, Effect.VOLATILE)
        self.mutable: set[str] = set()
        self.by_symbol: dict[str, str] = {}
        for name, labels, symbols in rows:
            name = as_name(name)
            self.by_symbol |= dict.fromkeys(symbols.split(), name)
            if "v" in labels and name not in (*HARMLESS, *_SAMPLING_METHODS):
                self.effects[name] = Effect.VOLATILE
            # Where some overloads are IMMUTABLE, as for date_trunc, the STABLE ones only format.
            if "v" in labels or ("i" not in labels and not _FORMATTING.fullmatch(name)):
                self.mutable.add(name)
        for name in self.effects:
            # What set_config does depends on its arguments, which the caller's own text shows.
            if name != "set_config":
                self.effects[name] |= body_effects(f"{name}()")


@functools.lru_cache(maxsize=4)
def read_built_ins(answer: str) -> BuiltIns:
    """From the answer to `queries.BUILT_INS`, which is the same for all servers of a version."""
    return BuiltIns(json.loads(answer))


class RoutineCatalog:
    """The routines of a database as one scan of `pg_proc` found them."""

    def __init__(self, built_ins: BuiltIns) -> None:
        self.keeps_plans = False  # a routine is in a language that has a plan cache of its own
        # IMMUTABLE functions whose value depends on more than their arguments. The planner calls
        # one once, and puts the first tenant's answer into a plan that the next would get too.
        self.mislabelled: tuple[str, ...] = ()
        self.may_outlast_reset = False  # a routine has that effect
        self.custom_settings: set[str] = set()
        self.copied_columns: set[tuple[str, str]] = set()
        self._built_ins = built_ins
        self._routines: list[_Routine] = []
        self._bodies: dict[bytes, _Body] = {}  # by hash, so that the next scan need not read them
        self._users = defaultdict[str, set[str]](set)

    def read(self, rows: list[Row], earlier: "RoutineCatalog") -> Steps[None]:
        """Take in the rows of `queries.ROUTINES`."""
        work = 0
        for name, kind, language, label, in_extension, path, text, oids in rows:
            if language == "internal":  # an alias, which is as good as the built-in that it names
                target = self._built_ins.by_symbol.get(text)
                language, text = "sql", f'"{target}"()' if target else ""
            else:
                self.keeps_plans |= language != "c"
            is_sql = language in ("sql", "plpgsql")
            key = hashlib.sha256(f"{is_sql}{text}".encode()).digest()
            if (body := self._bodies.get(key) or earlier._bodies.get(key)) is None:
                body = yield from _read_body(text, is_sql=is_sql)
                work += 20 + len(text) // 2
            self._bodies[key] = body
            effects = body.effects
            # Many leave out STABLE, so the label counts only where the body does not tell.
            if label == "v" and (body.has_commands or not is_sql):
                effects |= Effect.VOLATILE
            if path and sum(count_schemas(path)) > 1:
                effects |= Effect.SHADOWS
            name = as_name(name)
            # `unaccent` is STABLE for its dictionary's sake, and often wrapped for an index.
            by_label = not is_sql and label != "i" and name != "unaccent"
            is_mutable, is_immutable = body.is_mutable or by_label, label == "i"
            self._routines.append(
                _Routine(
                    name, kind, oids, body, effects, is_mutable, is_immutable, in_extension == "t"
                )
            )
            for used in body.names:
                self._users[used].add(name)
            self.may_outlast_reset |= Effect.OUTLASTS_RESET in effects
            self.custom_settings |= body.custom_settings
            self.copied_columns |= body.copied_columns
            if (work := work + 5 + len(body.names) // 10) >= 4 * ITEMS_PER_STEP:
                work = 0
                yield
        self.mislabelled = yield from self._find_mislabelled()

    def _find_mislabelled(self) -> Steps[tuple[str, ...]]:
        # An extension often takes its own tables for constant, as PostGIS does. So its IMMUTABLE
        # routines are believed, unless they depend on the tenant.
        callers, callers_unless_believed = defaultdict(set), defaultdict(set)
        mutable = set(self._built_ins.mutable)
        read_tenant = set(filter(_CHECKS_ROLE.fullmatch, mutable))
        for count, routine in enumerate(self._routines, 1):
            for called in routine.body.calls:
                callers[called].add(routine.name)
                if not routine.in_extension:
                    callers_unless_believed[called].add(routine.name)
            if routine.is_mutable and not routine.in_extension:
                mutable.add(routine.name)
            if routine.body.reads_tenant:
                read_tenant.add(routine.name)
            if not count % (ITEMS_PER_STEP // 10):
                yield
        read_tenant = yield from _reaching(read_tenant, callers)
        mutable = yield from _reaching(mutable | read_tenant, callers_unless_believed)

        def is_mislabelled(routine: _Routine) -> bool:
            if routine.in_extension:
                return routine.body.reads_tenant or not read_tenant.isdisjoint(routine.body.calls)
            return routine.is_mutable or not mutable.isdisjoint(routine.body.calls)

        found = {one.name for one in self._routines if one.is_immutable and is_mislabelled(one)}
        return tuple(sorted(found))

    def effects(self, dependents: Mapping[str, list[Row]]) -> Steps[tuple[Effects, set[str]]]:
        """Pass each effect on to callers, given the rows of `queries.DEPENDENTS` by their kind.

        Also gives the OIDs of the routines whose dependents that query must find.
        """
        sources = defaultdict[Effect, set[str]](set)
        views, triggers = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        own_effects = [
            *self._built_ins.effects.items(),
            *((routine.name, routine.effects) for routine in self._routines if routine.effects),
            *((as_name(table), Effect.VOLATILE) for table, _ in dependents["foreign"]),
        ]
        for kind, graph in (("uses", views), ("trigger", triggers)):
            for count, (relation, target) in enumerate(dependents[kind], 1):
                graph[as_name(target)].add(as_name(relation))
                if target == "set_config":  # with arguments that we have not seen
                    own_effects.append((as_name(relation), body_effects("set_config()")))
                if not count % ITEMS_PER_STEP:
                    yield
        names_by_effects = defaultdict[Effect, set[str]](set)
        for name, effects in own_effects:
            names_by_effects[effects].add(name)
        for effects, names in names_by_effects.items():
            for effect in effects:
                sources[effect] |= names

        of_reading: dict[str, Effect] = {}
        of_writing: dict[str, Effect] = {}
        for effect, names in sources.items():
            _mark((yield from _reaching(names, self._users, views)), effect, of_reading)
            # A trigger that makes partitions must not count as a migration at each write.
            if effect not in _TRIGGERS_IGNORE:
                reached = yield from _reaching(names, self._users, views, triggers)
                _mark(reached, effect, of_writing)
            yield

        of_any_query = _union(of_reading, {as_name(used) for _, used in dependents["domain"]})
        of_triggers, oids = NO_EFFECT, set[str]()
        for count, routine in enumerate(self._routines, 1):
            used = routine.body.names
            effects = routine.effects | _union(of_reading, used) | _union(of_writing, used)
            if routine.kind == "trigger":
                effects &= ~_TRIGGERS_IGNORE
                of_triggers |= effects
            if routine.kind == "operator":
                of_any_query |= effects
            elif effects:
                oids.update(routine.oids.split(","))
            if not count % (ITEMS_PER_STEP // 4):
                yield
        has_all_triggers = int(dependents["triggers"][0][0]) < MOST_TRIGGERS
        of_any_write = NO_EFFECT if has_all_triggers else of_triggers
        # We do not follow foreign keys to their triggers, or note whose default or constraint calls
        # a routine. So what could reach the next tenant that way counts for every write.
        called = {as_name(used) for _, used in dependents["trigger"] + dependents["default"]}
        of_any_write |= _union(of_writing, called) & Effect.OUTLASTS_RESET
        return Effects(of_reading, of_writing, of_any_query, of_any_write), oids


def _read_body(text: str, *, is_sql: bool) -> Steps[_Body]:
    names, effects = yield from read_body(text, is_sql=is_sql)
    found = yield from find_references(text, is_sql=is_sql)
    if not names.isdisjoint(("execute", "notify", "uescape")):
        effects |= Effect.VOLATILE
    # In another language, `user` is an ordinary word.
    keywords = found.keywords if is_sql else found.keywords - {"user"}
    is_mutable = found.reads_table or found.shows_setting or bool(keywords & _MUTABLE_KEYWORDS)
    reads_tenant = bool(keywords & _USER_KEYWORDS or _READS_TENANT_SETTING.search(text))
    sets = custom_names_in(text) if Effect.SETS_SESSION in effects else ()
    has_commands = not _COMMANDS.isdisjoint(names)
    return _Body(
        names,
        found.calls,
        effects,
        has_commands,
        is_mutable,
        reads_tenant,
        frozenset(sets),
        frozenset(copied_columns(text)),
    )


def _union(effects: Mapping[str, Effect], names: Set[str]) -> Effect:
    found = NO_EFFECT
    for name in effects.keys() & names:
        found |= effects[name]
    return found


def _mark(names: Set[str], effect: Effect, effects: dict[str, Effect]) -> None:
    for name in names:
        effects[name] = effects[name] | effect if name in effects else effect


def _reaching(targets: Iterable[str], *graphs: Graph) -> Steps[set[str]]:
    """These names, and all that use one of them, however indirectly."""
    found = set(targets)
    pending = [name for graph in graphs for name in graph.keys() & found]
    for count, name in enumerate(pending, 1):  # grows as we go
        for graph in graphs:
            new = graph.get(name, set()) - found
            found |= new
            pending += new
        if not count % ITEMS_PER_STEP:
            yield
    return found
