"""What the names in a statement lead to, through functions, views and policies. No I/O.

The survey follows names alone, whatever their schema or arguments. So it errs towards finding an
effect that is not there, which costs a round trip or a plan, and never a result.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field

from ..._protocol import messages
from ..._sql import (
    CUSTOM_NAME,
    NO_EFFECT,
    Effect,
    SqlTraits,
    as_name,
    count_schemas,
    quote_text,
    read_body,
)
from ..._steps import ITEMS_PER_STEP, Steps
from .copied_types import COPIED_TYPES

_OURS = "oid >= 16384"  # made after initdb
# Changes with any of the objects that the survey reads, and is far cheaper to compute. $2 has
# the tables whose column types are copied.
DIGEST = f"""(
    SELECT count(*) || ' ' || coalesce(sum(pg_catalog.hashtext(
        xmin::text || coalesce((SELECT relname FROM pg_catalog.pg_class WHERE oid = rel), ''))), 0)
    FROM (
        SELECT xmin, 0::oid FROM pg_catalog.pg_proc WHERE {_OURS}
        UNION ALL SELECT xmin, ev_class FROM pg_catalog.pg_rewrite WHERE {_OURS}
        UNION ALL SELECT xmin, polrelid FROM pg_catalog.pg_policy
        UNION ALL SELECT xmin, tgrelid FROM pg_catalog.pg_trigger WHERE NOT tgisinternal
        UNION ALL SELECT xmin, ftrelid FROM pg_catalog.pg_foreign_table
        UNION ALL SELECT xmin, 0 FROM pg_catalog.pg_operator WHERE {_OURS}
        UNION ALL SELECT xmin, 0 FROM pg_catalog.pg_cast WHERE {_OURS}
        UNION ALL SELECT xmin, 0 FROM pg_catalog.pg_constraint WHERE contypid > 0
        UNION ALL SELECT xmin, attrelid FROM pg_catalog.pg_attribute
            WHERE attrelid = ANY ($2::pg_catalog.oid[]) AND attnum > 0
    ) objects (xmin, rel)
)"""
IDENTITY = (
    "(SELECT system_identifier::text FROM pg_catalog.pg_control_system())"
    " || (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())"
)
_AFTER_FROM = quote_text(r'\m(?:from|join|table)\s+(?:only\s+)?(?:[\w"]+\.)?"?(\w+)')
# One row with the digest, and the rest only if that is not $1. It reads parse trees, because the
# functions that turn them back into SQL would wait for a migration's locks.
SURVEY = f"""
    WITH now AS MATERIALIZED (SELECT {DIGEST} AS digest),
    trees (name, tree) AS (
        SELECT proname, concat(prosqlbody, proargdefaults) FROM pg_catalog.pg_proc WHERE {_OURS}
        UNION ALL SELECT relname, ev_action::text
            FROM pg_catalog.pg_rewrite r JOIN pg_catalog.pg_class c ON c.oid = ev_class
            WHERE r.{_OURS}
        UNION ALL SELECT relname, concat(polqual, polwithcheck)
            FROM pg_catalog.pg_policy JOIN pg_catalog.pg_class c ON c.oid = polrelid
        UNION ALL SELECT typname, conbin::text
            FROM pg_catalog.pg_constraint JOIN pg_catalog.pg_type t ON t.oid = contypid
        UNION ALL SELECT proname, concat(':funcid ', aggtransfn::oid, ':funcid ', aggfinalfn::oid)
            FROM pg_catalog.pg_aggregate JOIN pg_catalog.pg_proc ON oid = aggfnoid WHERE {_OURS}
    )
    SELECT '', digest || ';' || CASE WHEN digest <> $1 THEN {COPIED_TYPES}::text ELSE '' END,
        {IDENTITY} || ' ' || pg_catalog.current_setting('search_path') FROM now
    UNION ALL SELECT * FROM (
        SELECT 'function ' || provolatile::text || CASE WHEN lanname IN ('c', 'internal') THEN 'c'
                WHEN lanname IN ('sql', 'plpgsql') THEN 's' ELSE 'x' END
                || CASE WHEN EXISTS (SELECT FROM pg_catalog.pg_depend WHERE objid = p.oid
                    AND classid = p.tableoid AND deptype = 'e') THEN 'e' ELSE '' END,
            proname::text, prosrc
            FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = prolang
            WHERE p.{_OURS}
        UNION ALL SELECT 'reads', proname, '' FROM pg_catalog.pg_proc
            WHERE {_OURS} AND (prosqlbody::text ~ ':relid [1-9]' OR EXISTS (
                SELECT FROM regexp_matches(prosrc, {_AFTER_FROM}, 'gi') found
                JOIN pg_catalog.pg_class ON relname IN (found[1]::name, lower(found[1])::name)))
        UNION ALL SELECT 'setting', proname, unnest(proconfig) FROM pg_catalog.pg_proc
            WHERE {_OURS}
        UNION ALL SELECT 'unnamed', typname, '' FROM pg_catalog.pg_type t WHERE t.{_OURS}
            AND t.oid IN (SELECT contypid FROM pg_catalog.pg_constraint)
        UNION ALL SELECT 'built in', '', string_agg(proname, ' ') FROM pg_catalog.pg_proc
            WHERE NOT {_OURS} AND provolatile = 'v'
        UNION ALL SELECT DISTINCT 'uses', name, CASE found[1]
                WHEN 'relid'
                    THEN (SELECT relname FROM pg_catalog.pg_class WHERE oid = found[2]::oid)
                WHEN 'op' THEN CASE WHEN found[2]::int > 8 THEN 'current_user' END
                ELSE (SELECT proname FROM pg_catalog.pg_proc WHERE oid = found[2]::oid) END
            FROM trees, regexp_matches(
                tree, ':(funcid|opfuncid|aggfnoid|winfnoid|relid|op) ([0-9]+)', 'g') found
        UNION ALL SELECT 'trigger', relname, proname FROM pg_catalog.pg_trigger
            JOIN pg_catalog.pg_class c ON c.oid = tgrelid
            JOIN pg_catalog.pg_proc p ON p.oid = tgfoid WHERE NOT tgisinternal
        UNION ALL SELECT 'foreign', relname, '' FROM pg_catalog.pg_foreign_table
            JOIN pg_catalog.pg_class c ON c.oid = ftrelid
        UNION ALL SELECT 'unnamed', proname, '' FROM pg_catalog.pg_proc WHERE oid IN (
            SELECT oprcode FROM pg_catalog.pg_operator WHERE {_OURS}
            UNION ALL SELECT castfunc FROM pg_catalog.pg_cast WHERE {_OURS})
    ) parts WHERE (SELECT digest FROM now) <> $1
    ORDER BY 1
"""

# Volatile only in what they return.
_HARMLESS = frozenset(
    {"clock_timestamp", "gen_random_uuid", "random", "timeofday", "uuidv4", "uuidv7"}
)
_SAMPLING = frozenset({"bernoulli", "system"})
# STABLE functions of the extension tablefunc, which run the SQL that they are given.
_RUN_SQL = frozenset({"connectby", "crosstab", "crosstab2", "crosstab3", "crosstab4"})
_COMMANDS = frozenset(
    {"call", "copy", "delete", "do", "insert", "listen", "lock", "merge", "refresh", "truncate"}
    | {"share", "update"}
)
_WHO_ASKS = frozenset({"current_role", "current_user", "session_user"})
_NOT_CONSTANT = (
    _WHO_ASKS
    | _HARMLESS
    | {"user", "current_schema", "current_schemas", "current_setting", "pg_settings", "show"}
    | {"pg_backend_pid", "nextval", "now", "current_date", "current_timestamp", "localtimestamp"}
)
_READS_OWN_SETTING = re.compile(r"current_setting\s*\(\s*'(?!postgis)\w+\.", re.IGNORECASE)


@dataclass(frozen=True)
class Survey:
    """The defaults are for a catalog that we could not read."""

    effects: Mapping[str, Effect] = field(default_factory=dict)
    with_triggers: Mapping[str, Effect] = field(default_factory=dict)
    # Through operators, casts and domains, which need no name in the SQL.
    always: Effect = Effect.VOLATILE
    has_routines: bool = True  # they keep plans of their own
    # IMMUTABLE functions whose value depends on more than their arguments. The planner calls one
    # once, and puts the first tenant's answer into a plan that the next would get too.
    mislabelled: tuple[str, ...] = ()
    custom_settings: frozenset[str] = frozenset()  # those that routines set for their session

    def effects_of(self, traits: SqlTraits) -> Effect:
        found = self._reached(self.effects, traits.names)
        if traits.is_read and Effect.VOLATILE not in found:
            return found
        return found | self._reached(self.with_triggers, traits.names)

    def _reached(self, effects: Mapping[str, Effect], names: Set[str]) -> Effect:
        found = self.always
        for name in effects.keys() & names:
            found |= effects[name]
        return found


def read_survey(pieces: list[bytes]) -> Steps[Survey]:
    """From the rows of `SURVEY`."""
    objects, work = _Objects(), 0
    for piece in pieces:
        for kind, name, detail in messages.read_text_rows(piece):
            if kind.startswith("function"):
                yield from objects.add_function(as_name(name), detail, *kind.split()[1])
            else:
                objects.add(kind, as_name(name), detail)
            if (work := work + 10 + len(detail) // 4) >= 4 * ITEMS_PER_STEP:
                work = 0
                yield
    return (yield from objects.survey())


class _Objects:
    def __init__(self) -> None:
        self._users = defaultdict[str, set[str]](set)  # for each name, those that use it
        self._triggers = defaultdict[str, set[str]](set)  # for each function, its tables
        self._sources = defaultdict[Effect, set[str]](set)
        self._sources[Effect.VOLATILE] |= _RUN_SQL
        self._sources[Effect.OUTLASTS_RESET].add("setseed")
        self._unnamed: set[str] = set()
        self._not_constant, self._ask_who = set(_NOT_CONSTANT), set(_WHO_ASKS)
        self._immutable: set[str] = set()
        self._immutable_in_extensions: set[str] = set()
        self._has_routines = False
        self._custom_settings: set[str] = set()

    def add(self, kind: str, name: str, detail: str) -> None:
        if kind == "built in":
            self._sources[Effect.VOLATILE] |= set(detail.split()) - _HARMLESS - _SAMPLING
        elif kind in ("uses", "trigger"):
            (self._users if kind == "uses" else self._triggers)[as_name(detail)].add(name)
            if detail == "set_config":
                self._sources[Effect.RESHAPES].add(name)
        elif kind == "foreign":
            self._sources[Effect.VOLATILE].add(name)
        elif kind == "unnamed":
            self._unnamed.add(name)
        elif kind == "reads":
            self._not_constant.add(name)
        elif kind == "setting":
            setting, _, value = detail.partition("=")
            if setting == "search_path" and sum(count_schemas(value)) > 1:
                self._sources[Effect.SHADOWS].add(name)

    def add_function(
        self, name: str, body: str, volatility: str, language: str, extension: str = ""
    ) -> Steps[None]:
        """`language` is "c" for compiled code, "s" for SQL or PL/pgSQL, and "x" for any other."""
        names: set[str] = set()
        if language != "c":
            self._has_routines = True
            names, effects = yield from read_body(body, is_sql=language == "s")
            if Effect.SETS_SESSION in effects:
                self._custom_settings.update(CUSTOM_NAME.findall(body.replace('"', "")))
            for used in names:
                self._users[used].add(name)
            for effect in effects:
                self._sources[effect].add(name)
        # Many leave out STABLE, so the label counts only where the body does not tell.
        is_plain = language == "s" and body and _COMMANDS.isdisjoint(names)
        if (volatility == "v" and not is_plain) or not names.isdisjoint(("execute", "notify")):
            self._sources[Effect.VOLATILE].add(name)
        if _READS_OWN_SETTING.search(body) or body in _WHO_ASKS or "show_config_by_name" in body:
            self._ask_who.add(name)
        if volatility == "i":
            (self._immutable_in_extensions if extension else self._immutable).add(name)

    def survey(self) -> Steps[Survey]:
        users = self._users
        effects = defaultdict[str, Effect](lambda: NO_EFFECT)
        with_triggers = defaultdict[str, Effect](lambda: NO_EFFECT)
        for effect, names in self._sources.items():
            for name in (yield from _reaching(names, users)):
                effects[name] |= effect
            # A trigger that makes partitions must not count as a migration at each write.
            if effect not in (Effect.VOLATILE, Effect.CHANGES_SCHEMA):
                for name in (yield from _reaching(names, users, self._triggers)):
                    with_triggers[name] |= effect
        is_hidden = any(Effect.VOLATILE in effects.get(name, NO_EFFECT) for name in self._unnamed)
        # Extensions often take tables of their own for constant, and are then left to that.
        asking = yield from _reaching(self._ask_who, users)
        changing = asking | (yield from _reaching(self._not_constant, users))
        mislabelled = (self._immutable & changing) | (self._immutable_in_extensions & asking)
        return Survey(
            dict(effects),
            dict(with_triggers),
            Effect.VOLATILE if is_hidden else NO_EFFECT,
            self._has_routines,
            tuple(sorted(mislabelled)),
            frozenset(self._custom_settings),
        )


def _reaching(targets: Iterable[str], *graphs: Mapping[str, set[str]]) -> Steps[set[str]]:
    """These names, and all that use one of them, however indirectly."""
    found = set(targets)
    pending = list(found)
    for count, name in enumerate(pending, 1):  # grows as we go
        for graph in graphs:
            new = graph.get(name, set()) - found
            found |= new
            pending += new
        if not count % ITEMS_PER_STEP:
            yield
    return found
