"""Upserts whose keys or order only the server can judge equal the rows applied one by one."""

import random
from datetime import UTC, datetime, time, timedelta, timezone

import asyncpg
import pytest

from trio_pgpool import LaneError, open_lanes
from trio_pgpool._config import replace_dsn

COLUMNS = ["k", "v", "n"]
TABLE = "create table t (k text primary key, v text, n int);"
PARTITIONED = """
    create table t (k text, v text, n int, primary key (k)) partition by range (k);
    create table part partition of t default;
"""
KEYLESS = "create table t (k text, v text, n int);"
TAKE_ALL = "with gone as (delete from t returning *) table gone order by n, k"


def trigger(when, table, body):
    return f"""
        create function f() returns trigger language plpgsql as $$ begin {body}; return new; end $$;
        create trigger f {when} on {table} for each row execute function f();
    """


def mixed_keys():
    r = random.Random(1)
    return [
        (r.choice("aA") + str(r.randrange(15)), r.choice([None, "x", "y", "z"]), n)
        for n in range(200)
    ]


def parents_first():
    """A chain, whose first rows are sent again after their children."""
    chain = [(str(n), str(n - 1) if n else None) for n in range(60)]
    return [(k, v, n) for n, (k, v) in enumerate(chain + chain[:5])]


def handed_on():
    """Each key takes the value that the key before it has just given up."""
    steps = [(str(k), v) for k in range(30) for v in ("token", f"after {k}")]
    rows = [("0", "token"), *steps, *((str(k), f"last {k}") for k in range(30))]
    return [(k, v, n) for n, (k, v) in enumerate(rows)]


def new_keys():
    return [(str(n), None, n) for n in range(60)]


LOWER = "new.k = lower(new.k)"
# The schema, the conflict_columns, the same conflict in SQL, the columns to update, and the rows.
CASES = {
    "predicate": (
        KEYLESS + "create unique index on t (k) include (n) where v is null",
        *(["k"], "(k) where v is null", "v, n", mixed_keys),
    ),
    "predicate with a list": (
        "create table t (gone int, k text, v varchar(5), n int); alter table t drop gone;"
        "create unique index on t (k) where v in ('x', 'y', '%{''}\\')",
        *(["k"], "(k) where v in ('x', 'y')", "v, n", mixed_keys),
    ),
    "expression": (
        KEYLESS + "create unique index on t (lower(k)); create unique index on t (lower(k))",
        *(["k"], "(lower(k))", "k, v, n", mixed_keys),
    ),
    "expression, column and predicate": (
        KEYLESS + "create unique index on t (v, (upper(k) || '!') desc) where n > 20",
        *(["k", "v"], "(v, (upper(k) || '!')) where n > 20", "k, n", mixed_keys),
    ),
    "generated key": (
        "create table t (k text, v text, n int, g text generated always as (lower(k)) stored "
        "primary key)",
        *(None, "(g)", "k, v, n", mixed_keys),
    ),
    "citext": (
        "create extension citext; create table t (k citext primary key, v text, n int)",
        *(None, "(k)", "v, n", mixed_keys),
    ),
    "trigger": (TABLE + trigger("before insert", "t", LOWER), None, "(k)", "v, n", mixed_keys),
    "trigger on a partition": (
        PARTITIONED + trigger("before insert", "part", LOWER),
        *(None, "(k)", "v, n", mixed_keys),
    ),
    "trigger on update": (
        TABLE + trigger("before update", "t", "new.n = old.n + new.n"),
        *(None, "(k)", "v, n", mixed_keys),
    ),
    "after trigger": (
        TABLE + trigger("after insert", "t", "update t set v = (select count(*) from t)"
                        " where k = new.k"),
        *(None, "(k)", "v, n", new_keys),
    ),
    "default that reads the table": (
        TABLE + "create function size() returns bigint stable language sql "
        "as 'select count(*) from t'; alter table t add position bigint default size()",
        *(None, "(k)", "v, n", new_keys),
    ),
    "check that reads the table": (
        TABLE + "create function has(text) returns bool stable strict language sql "
        "as 'select exists (select from t where k = $1)'; alter table t add check (has(v))",
        *(None, "(k)", "v, n", parents_first),
    ),
    "foreign key": (
        TABLE + "alter table t add foreign key (v) references t",
        *(None, "(k)", "v, n", parents_first),
    ),
    "foreign key of a partition": (
        PARTITIONED + "alter table part add foreign key (v) references part",
        *(None, "(k)", "v, n", parents_first),
    ),
    "second unique index": (
        TABLE + "create unique index on t (v)",
        *(None, "(k)", "v, n", handed_on),
    ),
    "exclusion constraint": (
        TABLE + "alter table t add exclude (v with =)",
        *(None, "(k)", "v, n", handed_on),
    ),
    "view": (
        "create table base (k text primary key, v text, n int); create view t as table base;"
        + trigger("before insert", "base", LOWER),
        *(["k"], "(k)", "v, n", mixed_keys),
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
async def test_the_result_is_that_of_one_row_after_another(dsn, admin, case):
    schema, key, conflict, updated, make_rows = CASES[case]
    await admin.execute(schema)
    rows = make_rows()
    excluded = ", ".join(f"excluded.{name}" for name in updated.split(", "))
    actions = {"update": f"update set ({updated}) = ({excluded})", "ignore": "nothing"}
    if make_rows is handed_on or case == "trigger on update":
        del actions["ignore"]  # these depend on updates
    for on_conflict, action in actions.items():
        insert = f"insert into t (k, v, n) values ($1, $2, $3) on conflict {conflict} do {action}"
        await admin.executemany(insert, rows)
        wanted = await admin.fetch(TAKE_ALL)
        options = {"on_conflict": on_conflict, "conflict_columns": key, "lanes": 3}
        async with open_lanes(dsn, "t", COLUMNS, batch_rows=70, **options) as lanes:
            await lanes.send_many(rows[:-20])
            for row in rows[-20:]:
                # Even a key of the caller's does not split rows that depend on each other.
                await lanes.send(row, key=None if case == "citext" else row[0])
        found = await admin.fetch(TAKE_ALL)
        assert found == wanted


async def test_a_policy_sees_the_rows_before(dsn, admin):
    await admin.execute(f"""{TABLE}
        alter table t enable row level security; grant all on t to member;
        create policy reading on t for select using (true);
        create policy adding on t for insert
            with check (v is null or exists (select from t parent where parent.k = t.v))
    """)
    options = {"on_conflict": "ignore", "settings": {"role": "member"}}
    async with open_lanes(dsn, "t", COLUMNS, **options) as lanes:
        await lanes.send_many(parents_first())
    assert await admin.fetchval("select count(*) from t") == 60


async def test_a_change_that_a_later_row_undoes_still_reaches_a_foreign_key(dsn, admin):
    await admin.execute(f"""{TABLE}
        alter table t add unique (k, v); insert into t values ('a', 'x');
        create table child (k text, v text,
            foreign key (k, v) references t (k, v) on update set null);
        insert into child values ('a', 'x')
    """)
    async with open_lanes(dsn, "t", COLUMNS, on_conflict="update") as lanes:
        await lanes.send_many([("a", "y", 1), ("a", "x", 2)])
    assert await admin.fetch("table child") == [(None, None)]


async def test_a_transition_table_gets_every_row(dsn, admin):
    await admin.execute(f"""{TABLE}
        create function log() returns trigger language plpgsql
        as $$ begin insert into items select n from added; return null; end $$;
        create trigger log after insert on t referencing new table as added execute function log()
    """)
    async with open_lanes(dsn, "t", COLUMNS, on_conflict="update") as lanes:
        await lanes.send_many([("a", "x", 1), ("a", "y", 2)])
    assert await admin.fetch("select id, n from items, t") == [(1, 2)]


async def test_single_rows_store_the_same_values(dsn, admin):
    await admin.execute("""
        create type pair as (a int, b text); create domain short as varchar(3);
        create table t (k int, at timestamptz, p pair, s short, c char(3), b bit(2), j jsonb);
        create unique index on t (abs(k))
    """)
    moment = datetime(2031, 5, 4, tzinfo=UTC)
    rows = [(1, *[None] * 6), (-1, moment, (1, "é"), "abc", "xyz", asyncpg.BitString("10"), "[1]")]
    options = {"on_conflict": "update", "conflict_columns": ["k"]}
    async with open_lanes(dsn, "t", ["k", "at", "p", "s", "c", "b", "j"], **options) as lanes:
        await lanes.send_many(rows)
    assert await admin.fetch("table t") == rows[1:]


async def test_an_index_with_a_collation_of_its_own(pg_dsn, admin):
    if not await admin.fetchval("select count(*) from pg_collation where collprovider = 'i'"):
        pytest.skip("this PostgreSQL has no ICU")
    await admin.execute(f"""
        create collation ci (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        {KEYLESS} create unique index on t (k collate ci)
    """)
    options = {"on_conflict": "update", "conflict_columns": ["k"], "lanes": 3}
    async with open_lanes(pg_dsn, "t", COLUMNS, **options) as lanes:
        await lanes.send_many(rows := mixed_keys())
    wanted = {k.lower(): n for k, _, n in rows}
    assert dict(await admin.fetch("select lower(k), n from t")) == wanted


async def test_keys_that_are_equal_only_to_python_are_both_kept(pg_dsn, admin):
    await admin.execute("create table t (k timetz primary key, n int)")
    rows = [(time(12 + n, tzinfo=timezone(timedelta(hours=n))), n) for n in range(2)]
    async with open_lanes(pg_dsn, "t", ["k", "n"], on_conflict="update") as lanes:
        await lanes.send_many(rows)
    assert await admin.fetchval("select count(*) from t") == 2


async def test_an_ordinary_table_keeps_its_lanes_and_drops_replaced_rows(dsn, admin):
    """The sequence counts the rows that reach the server, and each lane commits once."""
    await admin.execute("""
        create type kind as enum ('a');
        create table t (id serial primary key, k int, kind kind, n int references items,
            unique (k, kind), unique (kind, k, n));
        create unique index on t (k, kind) where n > 0;
        create table child (t int references t);
    """)
    options = {"on_conflict": "update", "conflict_columns": ["k", "kind"], "max_delay": 600}
    async with open_lanes(dsn, "t", ["k", "kind", "n"], **options) as lanes:
        await lanes.send_many([(n % 20, "a", None) for n in range(200)])
    assert await admin.fetchval("select last_value from t_id_seq") == 20
    assert lanes.statistics().batches == 2


async def test_repeats_of_one_key_are_spread_over_transactions(dsn, admin):
    """Within one transaction, each update of a row costs more than the one before."""
    await admin.execute(
        "create table t (k int, v money, a int[]); create unique index on t (abs(k))"
    )
    options = {"on_conflict": "update", "conflict_columns": ["k"], "max_delay": 600}
    async with open_lanes(dsn, "t", ["k", "v", "a"], **options) as lanes:
        await lanes.send_many([(1, str(n), [n]) for n in range(2500)])
    assert await admin.fetch("select k, v::numeric, a from t") == [(1, 2499, [2499])]
    assert (lanes.statistics().batches, lanes.statistics().retries) == (3, 0)


@pytest.mark.parametrize("bad", [("b", None, "many"), ("b", None, -1)])
async def test_a_bad_row_among_single_rows_is_named(dsn, admin, bad):
    await admin.execute(TABLE + trigger("after insert", "t", "assert new.n >= 0"))
    rows = [*new_keys(), bad, ("c", None, 1)]
    with pytest.raises(LaneError) as caught:
        async with open_lanes(dsn, "t", COLUMNS, on_conflict="update") as lanes:
            await lanes.send_many(rows)
    assert (caught.value.bad_row, caught.value.unwritten) == (bad, rows)


async def test_an_ambiguous_or_missing_index_is_refused_at_entry(dsn, admin):
    await admin.execute(f"""{KEYLESS}
        create unique index one on t (k) where v is null; create unique index two on t (lower(k))
    """)
    for key, words in [
        (["k"], "ambiguous, since the unique indexes one and two"),
        (["k", "v"], r"no unique index .* For one, give \['k'\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            async with open_lanes(dsn, "t", COLUMNS, on_conflict="update", conflict_columns=key):
                pytest.fail("the block must not start")


async def test_a_role_that_may_not_read_the_routines_can_upsert(admin, pg_dsn, role):
    await admin.execute(f"{TABLE} grant all on t to {role}; revoke select on pg_proc from public")
    dsn = replace_dsn(pg_dsn, user=role, password="first")
    async with open_lanes(dsn, "t", COLUMNS, on_conflict="update") as lanes:
        await lanes.send_many([("a", "x", 1), ("a", "y", 2)])
    assert await admin.fetch(TAKE_ALL) == [("a", "y", 2)]
