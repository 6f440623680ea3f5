"""What the catalog says about an upsert: its unique index, and whether the order of rows matters.

Usually rows of different keys are independent, and the client can tell which keys are equal. It
may then spread rows over lanes, and drop one that a later row replaces. This module looks for
everything about a table that makes either untrue.
"""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._asyncpg import BUILT_IN_NAMES
from .._protocol import messages
from .._session import Session
from .._sql import quote_names, quote_text
from .copy_rows import Destination

# Each query below can use `target`, the table, and `parts`, which adds its partitions.
_QUERY = """
    WITH target AS (SELECT {table}::pg_catalog.regclass::pg_catalog.oid AS oid),
    parts AS (
        SELECT oid FROM target UNION SELECT relid FROM target, pg_catalog.pg_partition_tree(oid)
    )
    SELECT pg_catalog.to_json(found) FROM ({query}) found
"""
_COLUMNS = """
    SELECT a.attname AS name, a.attgenerated <> '' AS is_generated, t.typtype = 'e' AS is_enum,
        a.atttypmod >= 0 OR t.typtypmod >= 0 AS has_modifier,
        c.collisdeterministic IS FALSE AS is_nondeterministic, r.relkind = 'v' AS in_view
    FROM target JOIN pg_catalog.pg_class r USING (oid)
    JOIN pg_catalog.pg_attribute a ON a.attrelid = r.oid AND a.attnum > 0 AND NOT a.attisdropped
    JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
    LEFT JOIN pg_catalog.pg_collation c ON c.oid = a.attcollation
    ORDER BY a.attnum
"""
_INDEXES = """
    SELECT indexrelid::pg_catalog.regclass AS name, indisprimary, indimmediate, indisunique,
        indisvalid AND indrelid IN (TABLE target) AS is_usable,
        indkey[:indnkeyatts - 1] AS numbers, indexprs AS expression_tree, indpred AS predicate_tree,
        pg_catalog.pg_get_expr(indpred, indrelid) AS predicate,
        ARRAY(
            SELECT pg_catalog.pg_get_indexdef(indexrelid, n, false)
            FROM pg_catalog.generate_series(1, indnkeyatts) n ORDER BY n
        ) AS elements,
        ARRAY(
            SELECT attname FROM pg_catalog.pg_attribute
            WHERE attrelid = indrelid AND attnum > 0 ORDER BY attnum
        ) AS table_columns,
        EXISTS (
            SELECT FROM pg_catalog.pg_collation c
            WHERE c.oid = ANY (indcollation) AND NOT collisdeterministic
        ) OR EXISTS (
            SELECT FROM pg_catalog.pg_opclass o WHERE o.oid = ANY (indclass) AND NOT opcdefault
            AND opcnamespace <> 'pg_catalog'::pg_catalog.regnamespace
        ) AS has_own_equality
    FROM pg_catalog.pg_index WHERE indrelid IN (TABLE parts) AND (indisunique OR indisexclusion)
    ORDER BY indexrelid
"""
# Whatever lets a row's outcome depend on the rows before it. `needs_own_statement` marks what
# cannot see an earlier row of the same statement, or acts only once the statement has ended.
# `columns` are those of which one must be updated for it to matter, or NULL if it always does.
_DEPENDENCIES = """
    -- Triggers. The bits of tgtype are 1 for each row, 2 before, 4 insert and 16 update.
    SELECT tgtype & 1 = 1 AND (tgtype & 2 = 0 OR provolatile <> 'v') AS needs_own_statement,
        CASE WHEN tgtype & 4 = 0 THEN ARRAY(
            SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = tgrelid
        ) END AS columns
    FROM pg_catalog.pg_trigger JOIN pg_catalog.pg_proc p ON p.oid = tgfoid
    WHERE tgrelid IN (TABLE parts) AND NOT tgisinternal AND tgenabled <> 'D' AND tgtype & 20 <> 0
        AND (tgtype & 1 = 1 OR tgnewtable IS NOT NULL OR tgoldtable IS NOT NULL)
    UNION ALL -- Foreign keys to the same table.
    SELECT false, NULL FROM pg_catalog.pg_constraint
    WHERE contype = 'f' AND conrelid IN (TABLE parts) AND confrelid IN (
        TABLE parts UNION SELECT relid FROM target, pg_catalog.pg_partition_ancestors(oid)
    )
    UNION ALL -- Foreign keys from any table, which act when the columns that they refer to change.
    SELECT true, ARRAY(
        SELECT attname FROM pg_catalog.pg_attribute
        WHERE attrelid = confrelid AND attnum = ANY (confkey)
    )
    FROM pg_catalog.pg_constraint WHERE contype = 'f' AND confrelid IN (TABLE parts)
    UNION ALL -- Policies with a subquery.
    SELECT false, NULL FROM pg_catalog.pg_policy
    WHERE polrelid IN (TABLE target) AND pg_catalog.row_security_active(polrelid)
        AND pg_catalog.concat(polqual, polwithcheck) LIKE '%{SUBLINK %'
    UNION ALL -- Defaults, checks and policies that call a function which could read the table.
    SELECT is_default AND provolatile = 's', NULL FROM (
        SELECT tableoid, oid, true FROM pg_catalog.pg_attrdef WHERE adrelid IN (TABLE target)
        UNION ALL
        SELECT tableoid, oid, false FROM pg_catalog.pg_constraint WHERE conrelid IN (TABLE parts)
        UNION ALL
        SELECT tableoid, oid, false FROM pg_catalog.pg_policy
        WHERE polrelid IN (TABLE target) AND pg_catalog.row_security_active(polrelid)
    ) caller (classid, objid, is_default)
    JOIN pg_catalog.pg_depend USING (classid, objid)
    JOIN pg_catalog.pg_proc p ON (refclassid, refobjid) = (p.tableoid, p.oid)
    JOIN pg_catalog.pg_language l ON l.oid = prolang
    WHERE provolatile <> 'i' AND lanname NOT IN ('c', 'internal')
"""
_MAY_READ_ROUTINES = "SELECT pg_catalog.has_table_privilege('pg_catalog.pg_proc', 'SELECT')"
_UNKNOWN_DEPENDENCY: dict[str, Any] = {"needs_own_statement": True, "columns": None}


class KeyColumn(NamedTuple):
    position: int
    type_name: str  # empty unless it is built in, and compares and is encoded as usual
    has_modifier: bool  # such as numeric(10, 2), which rounds


@dataclass(frozen=True, kw_only=True)
class UpsertTarget:
    conflict: str  # the SQL that follows ON CONFLICT
    updated: Sequence[str]  # the columns that a conflict overwrites
    key: Sequence[KeyColumn]  # empty if only the server can judge keys or order
    may_drop_replaced: bool  # of a statement's rows with equal keys, the last is enough
    row_by_row: bool  # each row needs a statement of its own

    @property
    def in_order(self) -> bool:
        """Whether all rows must reach the server, through one lane."""
        return not self.key


class _Index:
    """A unique index, or that of an exclusion constraint."""

    def __init__(self, found: dict[str, Any]) -> None:
        names = found["table_columns"]

        def columns_in(tree: str | None) -> set[str]:
            # The catalog has no other record that tells an expression's columns from a predicate's.
            numbers = {int(number) for number in re.findall(r":varattno (\d+)", tree or "")}
            return set(names) if 0 in numbers else {names[number - 1] for number in numbers}

        self.name: str = found["name"]
        self.is_primary: bool = found["indisprimary"]
        self.is_deferrable = not found["indimmediate"]
        self.is_unique: bool = found["indisunique"]
        self.is_usable: bool = found["is_usable"] and self.is_unique
        self.has_own_equality: bool = found["has_own_equality"]
        self.is_plain = not (found["expression_tree"] or found["predicate"])
        self.bare_columns = {names[number - 1] for number in found["numbers"] if number}
        self.key_columns = self.bare_columns | columns_in(found["expression_tree"])
        self.all_columns = self.key_columns | columns_in(found["predicate_tree"])
        elements = ", ".join(f"({element})" for element in sorted(found["elements"]))
        where = f" WHERE {found['predicate']}" if found["predicate"] else ""
        self.conflict = f"({elements}){where}"


async def find_target(
    session: Session, into: Destination, key: Sequence[str], *, update: bool
) -> UpsertTarget:
    """Without a `key`, the target is the primary key."""

    async def ask(query: str) -> list[dict[str, Any]]:
        rows = await look_up(session, _QUERY.format(table=quote_text(into.table), query=query))
        return [json.loads(row) for (row,) in rows]

    oids = dict(await into.describe(session))
    columns = {column["name"]: column for column in await ask(_COLUMNS)}
    indexes = [_Index(found) for found in await ask(_INDEXES)]
    usable = [index for index in indexes if index.is_usable]
    key = key or sorted(name for index in usable if index.is_primary for name in index.key_columns)
    if not key:
        raise ValueError(f"on_conflict: {into.table} has no primary key; give conflict_columns")
    generated = {name for name, column in columns.items() if column["is_generated"]}
    if missing := [name for name in key if name not in into.names and name not in generated]:
        raise ValueError(f"on_conflict: the key's {quote_names(missing)} must be among columns")

    def all_but(kept: Collection[str]) -> list[str]:
        return [name for name in into.names if update and name not in kept]

    if any(column["in_view"] for column in columns.values()):
        # The index, and any triggers, belong to a table that only the server can find.
        return UpsertTarget(
            conflict=f"({quote_names(key)})",
            updated=all_but(key),
            key=[],
            may_drop_replaced=False,
            row_by_row=True,
        )

    arbiters = _choose(usable, key, into.table)
    # A column that the index has only inside an expression can differ between equal keys.
    updated = all_but(arbiters[0].bare_columns)
    changing = {*updated, *generated} if updated else set()
    may_ask = await look_up(session, _MAY_READ_ROUTINES) == [["t"]]
    dependencies = [
        found
        for found in (await ask(_DEPENDENCIES) if may_ask else [_UNKNOWN_DEPENDENCY])
        if found["columns"] is None or not changing.isdisjoint(found["columns"])
    ]
    in_order = (
        bool(dependencies)
        or not generated.isdisjoint(key)
        or any(not index.is_plain or index.has_own_equality for index in arbiters)
        or any(_can_be_freed(index, key, changing) for index in indexes)
    )

    def type_name(name: str) -> str:
        if columns[name]["is_nondeterministic"] or oids[name] in session.codec.registry.custom:
            return ""
        return "anyenum" if columns[name]["is_enum"] else BUILT_IN_NAMES.get(oids[name], "")

    key_columns = [
        KeyColumn(into.names.index(name), type_name(name), column["has_modifier"])
        for name, column in columns.items()
        if name in key and not in_order
    ]
    comparable = bool(key_columns) and all(column.type_name for column in key_columns)
    return UpsertTarget(
        conflict=arbiters[0].conflict,
        updated=updated,
        key=key_columns,
        may_drop_replaced=bool(updated) and comparable,
        row_by_row=any(found["needs_own_statement"] for found in dependencies),
    )


def _choose(indexes: list[_Index], key: Sequence[str], table: str) -> list[_Index]:
    """The indexes that ON CONFLICT will use, which all have the same definition."""
    matching = [index for index in indexes if index.key_columns == set(key)]
    matching = [index for index in matching if index.is_plain] or matching
    if not matching:
        others = "".join(
            f". For {index.name}, give {sorted(index.key_columns)}" for index in indexes
        )
        raise ValueError(
            f"conflict_columns: {table} has no unique index on exactly {quote_names(key)}; "
            f"create one, or name the columns of another{others}"
        )
    if len({index.conflict for index in matching}) > 1:
        names = " and ".join(index.name for index in matching)
        raise ValueError(
            f"conflict_columns: {quote_names(key)} is ambiguous, since the unique indexes {names} "
            "differ only in an expression or a predicate. Drop one, or choose between them in "
            "your own INSERT ... ON CONFLICT, with executemany"
        )
    for index in matching:
        if index.is_deferrable:
            raise ValueError(
                f"on_conflict: PostgreSQL cannot upsert by the deferrable {index.name}"
            )
    return matching


def _can_be_freed(index: _Index, key: Sequence[str], changing: set[str]) -> bool:
    """Whether an update could free a value of this index, for a row of another key to take."""
    keeps_keys_apart = (
        index.is_unique and not index.has_own_equality and index.bare_columns.issuperset(key)
    )
    return not keeps_keys_apart and not changing.isdisjoint(index.all_columns)


async def look_up(session: Session, sql: str) -> list[list[str]]:
    return (await session.look_up(messages.query(sql))).text_rows
