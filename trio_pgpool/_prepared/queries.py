"""The SQL that reads the catalog. The first value of each row says what kind of row it is.

These queries read parse trees, because the functions that turn a tree back into SQL would wait for
a migration's locks. They run with `search_path` set to `pg_catalog`. Each `OFFSET 0` makes the
planner probe an index for each row, where its estimates would have it read a whole catalog table.
"""

from collections.abc import Iterable

from .._protocol import messages

_ADDED = "oid >= 16384"  # made after initdb
MOST_TRIGGERS = 1000

# Tells this database, on this run of its server, from any other. A standby may lag behind its
# primary, so each has a catalog of its own.
IDENTITY = """pg_catalog.concat(
    extract(epoch FROM pg_catalog.pg_postmaster_start_time()), '/',
    (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database()))"""

# This one runs first, while `search_path` is still the session's default.
_STATUS = f"""SELECT 'status', {IDENTITY}, pg_catalog.current_setting('search_path'),
    pg_catalog.current_setting('track_counts'),
    pg_catalog.pg_snapshot_xmin(pg_catalog.pg_current_snapshot())"""

_ELAPSED = "SELECT 'elapsed', extract(epoch FROM clock_timestamp() - now())"

# One JSON value, since there are about a thousand of them.
BUILT_INS = f"""
    SELECT 'built-ins', json_agg(ARRAY[name, labels, symbols] ORDER BY name) FROM (
        SELECT proname::text COLLATE "C", string_agg(provolatile::text, ''), string_agg(prosrc, ' ')
        FROM pg_proc WHERE NOT {_ADDED} GROUP BY proname HAVING bool_or(provolatile <> 'i')
    ) built_ins (name, labels, symbols)
"""


def _oids_after(label: str, tree: str) -> str:
    return f"""ARRAY(SELECT split_part(piece, ' ', 1)::oid
        FROM string_to_table({tree}, ':{label} ') WITH ORDINALITY pieces (piece, n) WHERE n > 1)"""


def _as_sql(column: str) -> str:
    """A parse tree, as a script that calls the same functions and reads the same tables."""
    tree = calls = f"p.{column}::text"
    for label in ("opfuncid", "aggfnoid", "winfnoid"):
        calls = f"replace({calls}, ':{label} ', ':funcid ')"
    return f"""concat_ws(';',
        (SELECT string_agg(quote_ident(proname) || '()', ';') FROM pg_proc
            WHERE oid = ANY ({_oids_after("funcid", calls)})),
        (SELECT string_agg('table ' || quote_ident(relname), ';') FROM pg_class
            WHERE oid = ANY ({_oids_after("relid", tree)})),
        CASE WHEN strpos({tree}, '{{SQLVALUEFUNCTION ') > 0 THEN 'current_user' END,
        CASE WHEN {tree} ~ ':commandType [2-6]' THEN 'update' END)"""


# Printing a parse tree locks its tables, so we do that only to see the arguments of set_config.
_BODY_THAT_SETS = """CASE
    WHEN strpos(prosqlbody::text, ':funcid ' || 'pg_catalog.set_config'::regproc::oid || ' ') > 0
    THEN pg_get_function_sqlbody(p.oid) END"""

CHECKSUM = f"""
    SELECT 'checksum' AS kind, pg_catalog.concat(
        pg_catalog.count(*), ' ', pg_catalog.sum(pg_catalog.hashtext(xmin::text))) AS value
    FROM (
        SELECT xmin FROM pg_catalog.pg_proc WHERE {_ADDED}
        UNION ALL SELECT xmin FROM pg_catalog.pg_operator WHERE {_ADDED}
        UNION ALL SELECT xmin FROM pg_catalog.pg_cast WHERE {_ADDED}
    ) versions
"""

# These two run inside a user's transaction. The first gives a row if that has written, and its role
# may ask the second. The second gives one if the checksum is no longer $1, and a routine comes from
# the transaction $2 or a later one. An age of zero or less leaves out the transaction's own.
HAS_WRITTEN = """
    SELECT 1 WHERE pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL
        AND pg_catalog.has_table_privilege('pg_catalog.pg_proc', 'SELECT')
        AND pg_catalog.has_table_privilege('pg_catalog.pg_operator', 'SELECT')
        AND pg_catalog.has_table_privilege('pg_catalog.pg_cast', 'SELECT')
"""
HAS_NEW_ROUTINE = f"""
    SELECT 1 FROM ({CHECKSUM}) checksum WHERE value <> $1 AND EXISTS (
        SELECT FROM pg_catalog.pg_proc
        WHERE {_ADDED} AND pg_catalog.age(xmin) BETWEEN 1 AND pg_catalog.age($2::xid)
            AND NOT pg_catalog.pg_is_other_temp_schema(pronamespace))
"""

# That checksum, and the routines themselves unless it is $1. Those that are alike in several
# schemas come as one row. An aggregate, an operator, a cast and a routine's default arguments each
# come as a routine that makes the same calls. So does `.name`, for a function of a row, which SQL
# may call as if it were a column.
ROUTINES = f"""
    WITH checksum AS MATERIALIZED ({CHECKSUM}),
    routines (oid, name, kind, language, volatility, in_extension, path, body) AS (
        SELECT p.oid, proname::text,
            CASE WHEN prorettype = 'trigger'::regtype THEN 'trigger' ELSE 'function' END,
            lanname::text, provolatile::text,
            CASE WHEN provolatile = 'i' AND lanname <> 'c' THEN (
                SELECT true FROM pg_depend
                WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e' LIMIT 1) END,
            CASE WHEN proconfig IS NOT NULL THEN (
                SELECT substr(setting, 13) FROM unnest(proconfig) setting
                WHERE starts_with(setting, 'search_path=')) END,
            CASE WHEN prosqlbody IS NOT NULL
                THEN concat_ws(';', {_as_sql("prosqlbody")}, {_BODY_THAT_SETS})
                WHEN lanname <> 'c' THEN prosrc END
        FROM pg_proc p JOIN pg_language l ON l.oid = prolang WHERE p.{_ADDED} AND prokind <> 'a'
        UNION ALL SELECT oid, proname, 'function', 'sql', 's', NULL, NULL,
            {_as_sql("proargdefaults")}
        FROM pg_proc p WHERE {_ADDED} AND proargdefaults IS NOT NULL
        UNION ALL SELECT callers.oid, name, kind, 'sql', 's', NULL, NULL,
            quote_ident(proname) || '()'
        FROM (
            SELECT aggfnoid::oid, (SELECT proname::text FROM pg_proc WHERE oid = aggfnoid),
                'function', unnest(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn,
                    aggminvtransfn, aggmfinalfn])::oid
            FROM pg_aggregate WHERE aggfnoid::{_ADDED}
            UNION ALL SELECT 0, oprname, 'operator', oprcode FROM pg_operator WHERE {_ADDED}
            UNION ALL SELECT 0, '::' || (SELECT typname FROM pg_type WHERE oid = casttarget),
                'operator', castfunc FROM pg_cast WHERE {_ADDED}
            UNION ALL SELECT 0, '.' || proname, 'function', oid FROM pg_proc
            WHERE {_ADDED} AND pronargs - pronargdefaults <= 1
                AND (SELECT typtype FROM pg_type WHERE oid = proargtypes[0]) IN ('c', 'p')
        ) callers (oid, name, kind, called) JOIN pg_proc p ON p.oid = called
        -- The label of a C function misleads here. PostGIS leaves those of its aggregates VOLATILE,
        -- and pg_trgm's STABLE % would be taken for the integers' %, which has the same symbol.
        WHERE prolang <> (SELECT oid FROM pg_language WHERE lanname = 'c')
            OR kind = 'operator' AND provolatile = 'v'
    )
    SELECT kind, value, '', '', '', NULL, '', '', '' FROM checksum
    UNION ALL SELECT 'routine', name, kind, language, volatility, in_extension, path, body,
        string_agg(oid::text, ',')
    FROM routines WHERE (SELECT value FROM checksum) <> $1
    GROUP BY name, kind, language, volatility, in_extension, path, body
"""


# A row that was frozen billions of transactions ago can have a negative age.
_UNREAD = """(age(xmin) <= (SELECT age($2::xid)) AND age(xmin) >= 0
    OR $2 = '0' OR oid = ANY ($3::oid[]))"""

# The tables, views and domains that lead to a foreign table, to one of the routines in $1, or to a
# function that is named in $5, or is built in, volatile and not among the harmless ones in $4.
# `pg_depend` does not record built-ins, so parse trees are searched for them. After the first time,
# only those trees are read that were written since the transaction $2, and those in $3, where one
# was found before.
DEPENDENTS = f"""
    WITH RECURSIVE trees (class, id, tree) AS (
        SELECT tableoid, oid, ev_action::text FROM pg_rewrite WHERE {_UNREAD} AND {_ADDED}
        UNION ALL SELECT tableoid, oid, concat(polqual, polwithcheck) FROM pg_policy WHERE {_UNREAD}
        UNION ALL SELECT tableoid, oid, conbin::text FROM pg_constraint
        WHERE contypid > 0 AND {_UNREAD}
    ), found (class, id, function) AS (
        SELECT class, id, split_part(piece, ' ', 1)::oid
        FROM trees, string_to_table(tree, ':funcid ') piece
        WHERE split_part(piece, ' ', 1) IN (
            SELECT oid::text FROM pg_proc
            WHERE NOT {_ADDED} AND provolatile = 'v' AND proname <> ALL ($4::name[])
            UNION ALL SELECT oid::text FROM pg_proc WHERE proname = ANY ($5::name[])) IS TRUE
    ), dependencies (class, id, function) AS (
        SELECT classid, objid, function FROM unnest($1::oid[]) function, LATERAL (
            SELECT classid, objid FROM pg_depend
            WHERE refclassid = 'pg_proc'::regclass AND refobjid = function OFFSET 0) direct
    ), triggers AS (
        SELECT * FROM dependencies WHERE class = 'pg_trigger'::regclass LIMIT {MOST_TRIGGERS}
    ), callers (class, id, function) AS (
        TABLE found UNION ALL TABLE triggers UNION ALL SELECT * FROM dependencies WHERE class IN (
            'pg_rewrite'::regclass, 'pg_policy'::regclass, 'pg_constraint'::regclass)
    ), users (kind, relation, used) AS (
        SELECT CASE class WHEN 'pg_trigger'::regclass THEN 'trigger' ELSE 'uses' END, CASE class
                WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid = id)
                WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = id)
                WHEN 'pg_trigger'::regclass THEN (SELECT tgrelid FROM pg_trigger WHERE oid = id)
            END, (SELECT proname FROM pg_proc WHERE oid = function)
        FROM callers
        UNION SELECT 'foreign', ftrelid, '' FROM pg_foreign_table
        UNION SELECT 'uses', above, (SELECT relname FROM pg_class WHERE oid = relation)
        FROM users, LATERAL (
            SELECT CASE classid
                WHEN 'pg_rewrite'::regclass THEN (SELECT ev_class FROM pg_rewrite WHERE oid = objid)
                WHEN 'pg_policy'::regclass THEN (SELECT polrelid FROM pg_policy WHERE oid = objid)
            END FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = relation
            UNION ALL SELECT inhparent FROM pg_inherits WHERE inhrelid = relation OFFSET 0
        ) parents (above) WHERE above <> relation
    )
    SELECT DISTINCT kind, (SELECT relname::text FROM pg_class WHERE oid = relation), used::text
    FROM users WHERE relation IS NOT NULL
    UNION ALL SELECT DISTINCT 'domain', '', (SELECT proname FROM pg_proc WHERE oid = function)
    FROM callers WHERE class = 'pg_constraint'::regclass
        AND (SELECT contypid FROM pg_constraint WHERE oid = id) > 0
    UNION ALL SELECT DISTINCT 'default', '', (SELECT proname FROM pg_proc WHERE oid = function)
    FROM (SELECT DISTINCT function FROM dependencies WHERE class IN (
        'pg_attrdef'::regclass, 'pg_constraint'::regclass, 'pg_type'::regclass)) called
    UNION ALL SELECT 'triggers', count(*)::text, '' FROM triggers
    UNION ALL SELECT 'found', string_agg(DISTINCT id::text, ','), '' FROM found
"""
DEPENDENT_KINDS = ("uses", "trigger", "foreign", "domain", "default", "triggers")

# The types of the columns that $1 and $2 name, in whichever schemas have such a table.
COLUMN_TYPES = """
    SELECT 'column', relname, attname, atttypid || '/' || atttypmod,
        string_agg(relnamespace::text, ' ')
    FROM unnest($1::name[], $2::name[]) named (table_name, column_name),
        LATERAL (SELECT oid, relname, relnamespace FROM pg_class
            WHERE relname = table_name AND relpersistence <> 't' OFFSET 0) tables,
        LATERAL (SELECT attname, atttypid, atttypmod FROM pg_attribute
            WHERE attrelid = tables.oid AND attname = column_name OFFSET 0) columns
    GROUP BY 2, 3, 4
"""


def array(values: Iterable[str]) -> str:
    """As the text of a parameter."""
    escaped = (value.replace("\\", "\\\\").replace('"', '\\"') for value in values)
    return "{" + ",".join(f'"{value}"' for value in escaped) + "}"


def in_transaction(questions: bytes, time_limit: float) -> bytes:
    """Between a 'status' and an 'elapsed' row. The SETs also keep Pgpool-II on the primary."""
    before = (
        "begin isolation level read committed",
        f"SET LOCAL statement_timeout = {time_limit * 1000:.0f}",
        "SET LOCAL jit = off",
        "SET LOCAL max_parallel_workers_per_gather = 0",
        _STATUS,
        "SET LOCAL search_path = pg_catalog, pg_temp",
    )
    return b"".join(
        [*map(messages.command, before), questions, *map(messages.command, (_ELAPSED, "rollback"))]
    )
