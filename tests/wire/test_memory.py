"""What the pool remembers never changes a result: it gives what a fresh session would."""

from datetime import UTC, datetime
from decimal import Decimal

import asyncpg
import pytest
import trio

from trio_pgpool import Statement, is_retryable, open_pool

from ..support import meanwhile, until, waiting_for

INSERT = "insert into t values ($1)"


async def column(pool, sql="table t"):
    return [row[0] for row in await pool.fetch(sql)]


WRITES = {
    "execute": lambda pool, value: pool.execute(INSERT, value),
    "executemany": lambda pool, value: pool.executemany(INSERT, [(value,)]),
    "batch": lambda pool, value: pool.batch([Statement(INSERT, (value,))]),
    "autocommit": lambda pool, value: pool.execute(INSERT, value, autocommit=True),
    "copy": lambda pool, value: pool.copy_records_to_table("t", records=[(value,)]),
}


@pytest.mark.parametrize("how", WRITES)
async def test_a_write_right_after_an_alter_keeps_every_digit(trusting, pool, other, how):
    changes = [("int", "numeric", Decimal("19.99")), ("real", "float8", 0.1)]
    for former, wider, value in changes:
        await pool.execute(f"drop table if exists t; create table t (price {former})")
        for _ in range(3):
            await WRITES[how](pool, 1)
        await other(f"truncate t; alter table t alter price type {wider}")
        await WRITES[how](pool, value)
        assert await column(pool) == [value]


async def test_a_later_write_that_was_misread_fails_and_stores_nothing(trusting, pool, other):
    async def work(tx, value):
        await tx.execute("insert into items values ($1)", 1)
        await tx.execute("delete from items")
        await tx.execute(INSERT, value)

    await pool.execute("create table t (x float8)")
    await pool.run_transaction(work, 1.0)
    await other("truncate t; alter table t alter x type bigint")  # as wide, so Bind takes it
    with pytest.raises(asyncpg.InvalidCachedStatementError) as caught:
        await pool.run_transaction(work, 2.0, attempts=1)
    assert is_retryable(caught.value)
    await pool.run_transaction(work, 2.0, attempts=1)
    assert await column(pool) == [2]


@pytest.mark.parametrize("path", ["acme, public", '"$user", public'])
async def test_a_new_table_shadows_the_old_one_at_once(trusting, pool, other, path):
    own = "acme" if "acme" in path else "member"
    tenant = {"settings": {"search_path": path}, "role": "member"}
    await other(
        f"""create schema {own} authorization member;
        create table docs (x int); grant all on docs to member;
        create function put(x int) returns void language plpgsql
            as $$ begin insert into docs values (x); end $$"""
    )
    for n in range(3):
        await pool.execute("insert into docs values ($1)", n, **tenant)
        await pool.execute("select put($1)", n, **tenant)
        assert await pool.fetchval("select count(*) from docs", **tenant) == 2 * n + 2
    await other(f"create table {own}.docs (x int); grant all on {own}.docs to member")
    assert await pool.fetchval("select count(*) from docs", **tenant) == 0
    await pool.execute("insert into docs values ($1)", 7, **tenant)
    await pool.execute("select put($1)", 8, **tenant)
    assert await column(pool, f"table {own}.docs") == [7, 8]


@pytest.mark.parametrize("through", ["rows_of_tenant", "(select * from listed()) s"])
@pytest.mark.parametrize("made", ["before the login", "through the pool"])
async def test_a_tenant_function_marked_immutable_leaks_nothing(
    trusting, dsn, other, caplog, made, through
):
    migration = """
        create function raw() returns text stable language sql
            as $$ select current_setting('app.tenant') $$;
        create function tenant() returns text immutable language plpgsql
            as $$ begin return raw(); end $$;
        alter policy own on secrets using (tenant = tenant());
        alter table secrets rename to rows_of_tenant;
        create function listed() returns table (secret text) stable language plpgsql
            as $$ begin return query select r.secret from rows_of_tenant r; end $$
    """
    if made == "before the login":
        await other(migration)
    async with open_pool(dsn, size=1) as pool:
        if made == "through the pool":
            await pool.execute(migration)
        for tenant in "aaaaaaabab":
            options = {"settings": {"app.tenant": tenant}, "role": "member"}
            assert await pool.fetchval(f"select secret from {through}", **options) == f"of {tenant}"
            async with pool.transaction(**options) as tx:
                assert await tx.fetchval(f"select secret from {through}") == f"of {tenant}"
    assert (
        "marked IMMUTABLE, but read a setting, a table, the time or the current user: tenant."
        in caplog.text
    )


@pytest.mark.parametrize(
    "function",
    [
        "tenant(text) returns text immutable language sql as 'select name from public.who'",
        "tenant(text) returns text immutable language sql begin atomic table who; end",
        "tenant(text) returns text immutable language internal as 'show_config_by_name'",
        """tenant(text) returns text immutable language plpgsql
            as $$ begin return current_setting('app.tenant'); end $$;
        alter extension plpgsql add function tenant""",
    ],
    ids=["table", "atomic", "internal", "extension"],
)
async def test_other_functions_that_are_wrongly_immutable(trusting, pg_dsn, other, function):
    await other(f"create table who as select 'a'::text as name; create function {function}")
    async with open_pool(pg_dsn, size=1) as pool:
        for name in "abab":
            await pool.execute("update who set name = $1", name)
            found = await pool.fetchval(
                "select tenant('app.tenant')", settings={"app.tenant": name}
            )
            assert found == name


@pytest.mark.parametrize("set_by", ["the function", "the block"])
async def test_a_routine_sees_a_new_table_on_a_path_set_elsewhere(trusting, dsn, other, set_by):
    path = "search_path = acme, public"
    await other(
        f"""create schema acme; create table docs (x int);
        create function put(x int) returns void language plpgsql
            {f"set {path}" * (set_by == "the function")}
            as $$ begin insert into docs values (x); end $$"""
    )
    async with open_pool(dsn, size=1) as pool:
        for n in range(4):
            if n == 3:
                await other("create table acme.docs (x int)")
            async with pool.transaction() as tx:
                if set_by == "the block":
                    await tx.execute(f"set local {path}")
                await tx.execute("select put($1)", n)
        assert await column(pool, "table acme.docs") == [3]


@pytest.mark.parametrize(
    "sql",
    ["select u from users u", "select (row(u, 1)) from users u", "select array[u] from users u"],
)
async def test_a_row_keeps_its_fields_apart_after_a_migration(trusting, pool, other, sql):
    def user(value):
        return dict(value if isinstance(value, asyncpg.Record) else value[0])

    await other("create table users (nick text, email text); insert into users values ('n', 'e')")
    for _ in range(3):
        assert user(await pool.fetchval(sql)) == {"nick": "n", "email": "e"}
    await other("alter table users drop nick, add password_hash text default 'h'")
    assert user(await pool.fetchval(sql)) == {"email": "e", "password_hash": "h"}


async def test_a_row_is_written_to_the_right_fields_after_a_migration(trusting, pool, other):
    sql = "insert into users select ($1::users).*"
    await other("create table users (nick text, email text)")
    for _ in range(3):
        await pool.execute(sql, {"email": "e"})
    await other("truncate users; alter table users drop nick, add password_hash text")
    await pool.execute(sql, {"email": "e"})
    assert await pool.fetch("table users") == [("e", None)]


async def test_a_cursor_of_the_same_name_is_read_by_its_own_types(pool):
    for literal, value in [("1::int4", 1), ("1.5::float4", 1.5)] * 2:
        async with pool.transaction() as tx:
            await tx.execute(f"declare c cursor for select {literal}")
            assert await tx.fetchval("fetch c") == value
            await tx.execute(f"prepare p as select {literal}")
            assert await tx.fetchval("execute p") == value


@pytest.mark.parametrize("by", ["the pool", "another program"])
async def test_an_enum_label_means_what_it_does_now(expired, pool, other, by):
    sql = "insert into t values ('pro', $1) returning x"
    await other("create type plan as enum ('pro'); create table t (x plan, n int)")
    for n in range(8):
        assert await pool.fetchval(sql, n) == "pro"
    for change in ("rename value 'pro' to 'legacy'", "add value 'pro'"):
        await (pool.execute if by == "the pool" else other)(f"alter type plan {change}")
    if by == "another program":
        expired()
    assert await pool.fetchval(sql, 9) == "pro"


@pytest.mark.parametrize(
    "switch",
    ["select enter($1)", "select set_config('search_path', $1, true)", "insert into v values ($1)"],
)
async def test_a_function_may_change_the_search_path(trusting, dsn, other, switch):
    await other(
        """create schema a; create table a.t (x real); create schema b; create table b.t (x float8);
        create function enter(s text) returns text language sql
            as $$ select set_config('search_path', s, true) $$;
        create table v (s text);
        create function fired() returns trigger language plpgsql
            as $$ begin perform public.enter(new.s); return null; end $$;
        create trigger fired before insert on v for each row execute function fired()"""
    )
    async with open_pool(dsn, size=1) as pool:
        for name in "aaab":
            async with pool.transaction() as tx:
                await tx.execute(switch, name)
                await tx.execute(INSERT, 0.1)
        assert await column(pool, "table b.t") == [0.1]


async def test_a_kept_statement_follows_the_planners_settings(trusting, pool):
    await pool.execute(
        "insert into items select generate_series(1, 5000); analyze items; create sequence calls"
    )
    # A scan of the table calls the function for each row, and one of the index for none.
    sql = "select count(*) from (select nextval('calls') from items where id = 7) found"
    scans = "select pg_stat_get_xact_numscans('items'::regclass)"
    for _ in range(8):
        await pool.fetchval(sql)
    off = {"enable_indexscan": False, "enable_bitmapscan": False, "enable_indexonlyscan": False}
    for settings, tables_scanned in [(off, 1), ({}, 0), (off, 1)]:
        async with pool.transaction(settings=settings) as tx:
            before = await tx.fetchval(scans)
            await tx.fetchval(sql)
            assert await tx.fetchval(scans) - before == tables_scanned


@pytest.mark.parametrize("now", ["$$now$$", "'now'", "E'\\x6eow'", "' NOW '", "U&'\\006eow'"])
async def test_a_literal_now_does_not_stand_still(trusting, pool, now):
    for _ in range(3):
        assert await pool.fetchval(f"select {now}::timestamptz = now()")


async def test_a_literal_is_read_in_the_transactions_own_zone(trusting, pool):
    for zone, hour in [("UTC", 12), ("Asia/Tokyo", 3)] * 2:
        noon = await pool.fetchval(
            "select '2020-01-01 12:00'::timestamptz", settings={"TimeZone": zone}
        )
        assert noon == datetime(2020, 1, 1, hour, tzinfo=UTC)


async def test_autocommit_converts_an_argument_whose_column_changes_meanwhile(pool, proxy, admin):
    await admin.execute("create table t (x bigint)")
    described = proxy.hold_request(b"ROLLBACK")
    waiters = """select count(*) from pg_stat_activity
        where datname = current_database() and wait_event = 'relation'"""

    async def alter():
        await described.reached()
        async with meanwhile(admin.execute, "alter table t alter x type float8"):
            await until(lambda: admin.fetchval(waiters))
            described.release()

    async with meanwhile(alter):
        await pool.execute(INSERT, 42, autocommit=True)
    assert await column(pool) == [42.0]


async def test_a_write_that_waits_for_an_alter_is_not_rounded(trusting, pool, admin):
    await admin.execute("create table t (x real)")
    for _ in range(3):
        await pool.execute(INSERT, 1)
    async with trio.open_nursery() as nursery, admin.transaction() as tx:
        await tx.execute("truncate t; alter table t alter x type float8")
        nursery.start_soon(pool.execute, INSERT, 0.1)
        await waiting_for(admin, "relation")
    assert await column(pool) == [0.1]


async def first_in_a_block(pool, sql):
    async with pool.transaction() as tx:
        return await tx.fetch(sql)


async def in_a_batch(pool, sql):
    return (await pool.batch([Statement("select 1"), Statement(sql)]))[1].rows


@pytest.mark.parametrize("call", [lambda pool, sql: pool.fetch(sql), first_in_a_block, in_a_batch])
async def test_a_stale_statement_is_replayed_unseen(trusting, pool, other, call):
    await other("create table t (x int); create table log (x int); insert into t values (1)")
    logged = "with noted as (insert into log values (1)) select * from t"
    for number, (change, row) in enumerate(
        [("add y text default 'y'", (1, "y")), ("alter x type float4 using 1.5", (1.5, "y"))], 1
    ):
        for sql in ("select * from t", logged) * 2:
            await call(pool, sql)
        await other(f"alter table t {change}")
        assert await call(pool, logged) == await call(pool, "select * from t") == [row]
        assert len(await column(pool, "table log")) == 3 * number
    assert pool.statistics().logins == 1


async def test_a_users_mistake_costs_no_other_statement_its_memory(pool, proxy):
    sql = "select $1::int"
    await pool.fetchval(sql, 1)
    with pytest.raises(asyncpg.DataError):
        await pool.fetchval(sql, "one")
    with pytest.raises(asyncpg.DataError):
        await pool.executemany(sql, [(1,), ("one",)])
    with pytest.raises(asyncpg.InvalidSQLStatementNameError) as caught:
        await pool.fetchval("execute typo")
    assert not is_retryable(caught.value)
    await until(lambda: pool.statistics().idle)
    before = proxy.round_trips
    assert await pool.fetchval(sql, 2) == 2
    assert proxy.round_trips - before == 1


@pytest.mark.parametrize("known", [False, True])
async def test_a_bad_executemany_argument_does_the_same_known_or_not(pool, known):
    sql = "insert into items values ($1)"
    if known:
        await pool.executemany(sql, [(0,)])
    async with pool.transaction() as tx:
        with pytest.raises(asyncpg.DataError):
            await tx.executemany(sql, [(1,), (2,), ("three",)])
        await tx.execute(sql, 4)
    assert await column(pool, "select id from items where id > 0") == [4]


async def test_a_record_may_hold_any_type_on_a_fresh_connection(pool):
    await pool.execute("create type mood as enum ('sad'); create type pair as (a mood, b int[])")
    assert await pool.fetchval("select row(1, array[2])") == (1, [2])
    assert await pool.fetchval("select row('sad'::mood, int4range(1, 3))") == (
        "sad",
        asyncpg.Range(1, 3),
    )
    (result,) = await pool.batch([Statement("select array[row(row('sad', '{1}')::pair)]")])
    assert dict(result.rows[0][0][0][0]) == {"a": "sad", "b": [1]}
    assert await pool.fetchval("select row(array['sad'::mood])", autocommit=True) == (["sad"],)
