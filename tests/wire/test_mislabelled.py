"""No tenant gets another's answer through a function that is wrongly marked IMMUTABLE."""

import collections
import contextlib
import itertools
import re

import pytest
import trio

from trio_pgpool import Statement, open_pool
from trio_pgpool._config import replace_dsn
from trio_pgpool.testing import temporary_pgbouncer

from ..support import all_idle, database_of, until

TENANT = """
    create function tenant() returns text stable language plpgsql
        as $$ begin return current_setting('app.tenant'); end $$;
    create function nested() returns text language plpgsql as $$ begin return tenant(); end $$;
    create function enter(name text) returns text language sql
        as $$ select set_config('app.tenant', name, true) $$;
    alter policy own on secrets using (tenant = tenant());
"""
MISLABEL = "alter function tenant immutable"
READS = ["select 'of ' || tenant()", "select secret from secrets", "select 'of ' || nested()"]
OBSTACLES = {
    "none": "",
    "track_counts off": "alter database {database} set track_counts = off",
    "unreadable pg_proc": "revoke select on pg_proc from public",
    "a scan that fails": "revoke select on pg_policy from public",
    "no counter": "revoke execute on function pg_stat_get_xact_numscans from public",
}


@pytest.fixture
def as_member(pg_server, role):
    pg_server.sql(f"grant member to {role}")
    return lambda dsn: replace_dsn(dsn, user=role, password="first")


@pytest.fixture(params=["direct", "10 on 2 sessions of PgBouncer"])
def crowded(request, pg_server, pg_dsn, role, as_member):
    """A connection string for an ordinary role, and the size of a pool on it."""
    if request.param == "direct":
        yield as_member(pg_dsn), 3
        return
    request.getfixturevalue("needs_pgbouncer")
    with temporary_pgbouncer(
        pg_server, users={role: "first"}, settings={"default_pool_size": 2}
    ) as bouncer:
        yield as_member(bouncer.url(database=database_of(pg_dsn))), 10


@pytest.mark.parametrize("obstacle", OBSTACLES)
async def test_a_function_that_keeps_being_relabelled_leaks_nothing(
    trusting, crowded, pg_dsn, other, obstacle
):
    async def visit(tenant):
        for sql, in_block in itertools.cycle(itertools.product(READS, (False, True))):
            if in_block:
                async with pool.transaction(settings={"app.tenant": tenant}) as tx:
                    answers[tenant, await tx.fetchval(sql)] += 1
            else:
                answers[tenant, await pool.fetchval(sql, settings={"app.tenant": tenant})] += 1

    await other(TENANT + OBSTACLES[obstacle].format(database=database_of(pg_dsn)))
    answers = collections.Counter()
    async with open_pool(crowded[0], size=crowded[1]) as pool, trio.open_nursery() as nursery:
        for tenant in "ab" * 5:
            nursery.start_soon(visit, tenant)
        for label in ["stable", "immutable"] * 3:
            await other(f"alter function tenant {label}")
            enough = answers.total() + 100
            await until(lambda enough=enough: answers.total() > enough)
        nursery.cancel_scope.cancel()
    assert set(answers) == {("a", "of a"), ("b", "of b")}


async def test_one_connection_does_not_use_up_the_news_for_another(
    trusting, needs_pgbouncer, pg_server, pg_dsn, other
):
    await other(TENANT)
    with temporary_pgbouncer(pg_server, settings={"default_pool_size": 1}) as bouncer:
        dsn = bouncer.url(database=database_of(pg_dsn))
        async with open_pool(dsn, size=1) as one:
            await other("alter function tenant stable")  # so that each login meets a change
            async with open_pool(dsn, size=1) as two:
                await other(MISLABEL)
                for pool, name in [(one, "a"), (two, "b"), (two, "a"), (one, "b")]:
                    found = await pool.fetchval("select nested()", settings={"app.tenant": name})
                    assert found == name


async def test_track_counts_may_be_turned_off_under_a_session(trusting, logged_server, caplog):
    logged_server.sql(TENANT.partition("alter policy")[0])
    async with open_pool(logged_server.dsn, size=1) as pool:
        logged_server.sql("alter system set track_counts = off; select pg_reload_conf()")
        await until(lambda: pool.fetchval("select current_setting('track_counts') = 'off'"))
        logged_server.sql(MISLABEL)
        for tenant in "abab":
            assert await pool.fetchval("select nested()", settings={"app.tenant": tenant}) == tenant
    assert "track_counts is off" in caplog.text


SWITCHES = {
    "SET": lambda tx, name: tx.execute(f"set local app.tenant = '{name}'"),
    "set_config": lambda tx, name: tx.execute("select set_config('app.tenant', $1, true)", name),
    "a function": lambda tx, name: tx.execute("select enter($1)", name),
    "a script": lambda tx, name: tx.execute(f"set local app.tenant = '{name}'; select nested()"),
    "a DO block": lambda tx, name: tx.execute(f"do $$ begin perform enter('{name}'); end $$"),
}


@pytest.mark.parametrize("when", ["before the login", "inside the block", "unreadable"])
async def test_a_block_may_change_its_tenant(trusting, pg_dsn, other, as_member, when):
    async def check(tenant):
        assert [await tx.fetchval(sql) for sql in READS] == [f"of {tenant}"] * len(READS)

    await other(TENANT + OBSTACLES["unreadable pg_proc"] * (when == "unreadable"))
    for switch in SWITCHES.values():
        await other("alter function tenant stable" if when == "inside the block" else MISLABEL)
        async with open_pool(as_member(pg_dsn), size=1) as pool, pool.transaction() as tx:
            await other(MISLABEL)
            for tenant in "aba":
                await switch(tx, tenant)
                await check(tenant)
            with contextlib.suppress(KeyError):
                async with tx.savepoint():
                    await switch(tx, "b")
                    await check("b")
                    raise KeyError
            await check("a")
            await tx.execute("savepoint mine")
            await switch(tx, "b")
            await check("b")
            await tx.execute("rollback to mine")
            await check("a")


async def test_a_prepared_statement_may_change_the_tenant(trusting, pool, other):
    await other(TENANT)
    await pool.execute("create view for_a_look as select")
    await all_idle(pool)
    async with pool.transaction(settings={"app.tenant": "a"}) as tx:
        await other(MISLABEL)
        await tx.execute("prepare switch as select enter('b')")
        assert await tx.fetchval("select nested()") == "a"
        await tx.execute("execute switch")
        assert await tx.fetchval("select nested()") == "b"


async def test_no_statement_of_a_block_uses_the_plans_of_an_earlier_one(trusting, dsn, other):
    await other(f"""{TENANT} {MISLABEL};
        create function as_b() returns text set app.tenant = 'b' return nested();
        create table switches (entered text default enter('b'));
        create function is_boss() returns bool immutable return current_user <> 'member';
        create function report() returns text language plpgsql
            as $$ begin return case when is_boss() then 'all' else 'own' end; end $$;
        create function audit() returns text security definer return report();
        create function highest() returns int immutable return (select max(id) from items);
        create function highest_now() returns int language plpgsql
            as $$ begin return highest(); end $$;
        grant all on switches to member""")
    steps = [
        ("select as_b()", "b"),
        ("select nested()", "a"),
        ("insert into switches default values returning entered", "b"),
        ("select nested()", "b"),
        ("select audit()", "all"),
        ("select report()", "own"),
        ("select highest_now()", None),
        ("insert into items select coalesce(max(id), 0) + 1 from items returning id", 1),
        ("select highest_now()", 1),
        ("delete from items", None),
    ]
    async with open_pool(dsn, size=1) as pool:
        for _ in range(2):
            async with pool.transaction(settings={"app.tenant": "a"}, role="member") as tx:
                assert [(sql, await tx.fetchval(sql)) for sql, _ in steps] == steps


async def test_a_batch_may_change_its_tenant(trusting, pool, proxy, other):
    await pool.execute(TENANT)
    batch = [
        statement
        for tenant in "abab"
        for statement in (Statement("select enter($1)", [tenant]), Statement("select nested()"))
    ]
    for change in ("select", MISLABEL, "select"):
        await all_idle(pool)
        await other(change)
        assert [result.rows[0][0] for result in await pool.batch(batch)] == list("aabbaabb")
    await all_idle(pool)
    before = proxy.round_trips
    await pool.batch(batch)
    assert proxy.round_trips - before == 2


async def test_a_clerk_does_not_get_the_rows_of_the_boss(trusting, dsn, other, role, caplog):
    await other("""
        create function is_admin() returns bool immutable language sql
            as $$ select pg_has_role('member', 'member') $$;
        create function report() returns text language plpgsql
            as $$ begin return case when is_admin() then 'all' else 'own' end; end $$""")
    async with open_pool(dsn, size=1) as pool:
        for who, rows in [("member", "all"), (role, "own")] * 2:
            assert await pool.fetchval("select report()", role=who) == rows
    assert "the current user: is_admin." in caplog.text


LONG_NAME = "é" * 40  # of which the server keeps 31 letters
HELPERS = f"""
    set check_function_bodies = off;
    create function setting(text) returns text stable language internal as 'show_config_by_name';
    create function with_default(t text default current_user) returns text immutable return t;
    create operator @# (function = setting, rightarg = text);
    create type label as (name text);
    create function to_label(int) returns label stable return row(current_user)::label;
    create cast (int as label) with function to_label;
    create function tenant_id() returns int stable return current_setting('app.id')::int;
    create function unlabelled(n int) returns int language plpgsql as 'begin return n + 1; end';
    create function owner(items) returns text stable return current_user;
    create function note(int) returns text stable return current_user;
    create function {LONG_NAME}() returns text stable return current_user;
    create function "🐘"() returns text stable return current_user;
    create function owns(int, label) returns bool stable return current_user = 'boss';
    create operator <=> (function = owns, leftarg = int, rightarg = label);
    create function {"x" * 63}(items) returns text stable return current_user;
    create operator ~~ (function = owns, leftarg = int, rightarg = label);
    create extension pg_trgm; create extension unaccent; create extension citext;
"""
WRONG = {
    "setting": "select current_setting('app.tenant')",
    "keyword": "select session_user",
    "role": "select has_table_privilege('items', 'select')",
    "clock": "select statement_timestamp()",
    "alias": "select setting('app.tenant')",
    "default": "select with_default()",
    "operator": "select @# 'app.tenant'",
    "cast": "select 1::label",
    "table": "select note from items",
    "later_table": "select note from not_there_yet",
    "joined": "select note from unnest(array[1]) id join public.items using (id)",
    "listed": "select note from generate_series(1, 2) n, items",
    "shadowed": "with items as (select * from items) select note from items",
    "out_of_scope": "select (with items as (select 1) table items), (select note from items)",
    "keyword_table": "select note from rows",
    "loop_table": "select note from loop",
    "as_column": "select i.owner from unnest(null::items[]) i",
    "overload": "select ts_rewrite('a', 'select note::tsquery, note::tsquery from items')",
    "shown": "show search_path",
    "quoted": 'select "tenant_id" ()',
    "long_name": f"select {LONG_NAME}()",
    "escaped": r'select U&"tenant\005F\+000069d"()',
    "escaped_pair": r'select U&"\D83D\DC18"()',
    "own_escape": """select U&"tenant!005Fid" uescape '!' ()""",
    "signed": "select 1<=>-tenant_id",
    "commented": "select @#/* no space */-1",
    "like": "select 1 like null",
    "long_column": f"select i.{'x' * 63} from unnest(null::items[]) i",
    "assigned": "select f(x:=@#'app.tenant')",
}
HONEST = {
    "parameter": "select (tenant_id % 16)::text",
    "helper": "select unlabelled(tenant_id)",
    "formats": "select format('%s', to_char(tenant_id, '99')) || concat(1, to_jsonb(2))",
    "parts": "select extract(year from day) || substring(note from tenant_id) || trim(from note)",
    "compares": "select note is distinct from note",
    "rows": "select max(n) from unnest(array[1]) n, lateral (values (1), (2)) v where 1 in (n, 2)",
    "with": "with a as (select 1 n), b (n) as (select n from a) select a.n from a, b",
    "recursive": "with recursive r as (select 1 n union select n from r) select n from r",
    "columns": "select t.user, t.note from rows from (unnest(array[1], array[2])) t",
    "words": "select 'current_user from items' -- now()",
    "unaccent": "select unaccent('unaccent', note)",
}


def immutable(prefix, bodies):
    return "".join(
        f"""create function {prefix}_{name}(tenant_id int, day date, note text) returns text
            immutable language sql as $$ {body} $$;"""
        for name, body in bodies.items()
    )


async def test_exactly_the_mislabelled_functions_are_named(trusting, pg_dsn, other, caplog):
    await other(f"""{HELPERS} {immutable("wrong", WRONG)} {immutable("honest", HONEST)}
        create function wrong_dynamic(q text) returns text immutable language plpgsql
            as $$ begin execute q into q; return q; end $$;
        create function wrong_standard() returns text immutable return @# 'app.tenant';
        create function honest_standard(n int) returns text immutable return n || format('%s', n);
    """)
    async with open_pool(pg_dsn, size=1) as pool:
        await all_idle(pool)
    named = caplog.text.partition("the current user: ")[2].partition(".")[0].split(", ")
    expected = [*WRONG, "dynamic", "standard"]
    assert named == sorted(f"wrong_{name}" for name in expected)


async def test_only_a_keyword_that_compares_counts_as_an_operator(trusting, pg_dsn, other, caplog):
    wrong = {"case": "select case 1 when null then 2 end", "list": "select 1 in (null)"}
    honest = {"case": "select case when position('a' in note) > 0 then 1 end"}
    helpers = HELPERS.partition("create extension")[0]
    await other(f"""{helpers} create operator = (function = owns, leftarg = int, rightarg = label);
        {immutable("wrong", wrong)} {immutable("honest", honest)}""")
    async with open_pool(pg_dsn, size=1) as pool:
        await all_idle(pool)
    assert re.findall(r"(?:wrong|honest)_\w+", caplog.text) == ["wrong_case", "wrong_list"]


SEEDS = """
    create function seeds() returns int language plpgsql
        as $$ begin perform setseed(0.5); return 1; end $$;
    create function seeding() returns trigger language plpgsql
        as $$ begin perform seeds(); return null; end $$;
"""
CASCADE = """
    create table child (id int references items on delete cascade);
    create trigger seeding after delete on child execute function seeding()
"""


@pytest.mark.parametrize(
    ("objects", "sql"),
    [
        ("", "do $x$ begin perform seeds(); end $x$"),
        ("", "do 'begin perform ''--'', seeds(); end'"),
        ("", r"do language plpgsql E'begin perform \'--\',\nseeds(); end'"),
        ("create table t (n int default seeds())", "insert into t default values"),
        ("create table t (n int check (n = seeds()))", "insert into t values (1)"),
        ("create domain d int default seeds(); create table t (n d)", "insert into t select"),
        (CASCADE, "insert into items values (1); delete from items"),
    ],
)
async def test_a_seed_that_is_set_indirectly_reaches_nobody(trusting, pg_dsn, other, objects, sql):
    await other(SEEDS + objects)
    numbers = set()
    async with open_pool(pg_dsn, size=1) as pool:
        for _ in range(2):
            await all_idle(pool)
            await pool.execute(sql)
            numbers.add(await pool.fetchval("select random()"))
    assert len(numbers) == 2


@pytest.mark.parametrize("obstacle", ["none", "unreadable pg_proc", "a scan that fails"])
async def test_what_a_brand_new_function_leaves_reaches_nobody(
    trusting, pg_dsn, other, as_member, obstacle
):
    await other(f"create function f() returns void language sql as ''; {OBSTACLES[obstacle]}")
    async with open_pool(as_member(pg_dsn), size=1) as pool:
        await pool.fetch("select f()")
        await other("""create or replace function f() returns void language plpgsql as $$
            begin perform setseed(0.5); execute 'prepare mine as select'; end $$""")
        numbers = set()
        for _ in range(3):
            await pool.fetch("select f()")
            numbers.add(await pool.fetchval("select random()"))
            assert not await pool.fetch("select from pg_prepared_statements where from_sql")
        assert (len(numbers), pool.statistics().logins) == (3, 1)
