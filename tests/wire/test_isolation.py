"""Promises 4 (nothing carries over) and 5 (no statement runs without its settings)."""

import contextlib
import datetime
import io

import asyncpg
import pytest
import trio

from trio_pgpool import CommitUnknown, Statement, TransactionAborted, open_pool
from trio_pgpool._session import admission
from trio_pgpool._sql.traits import SqlTraits
from trio_pgpool.testing import temporary_server

from ..support import FOREVER, cancelled_at, database_of, stored, until, waiting_for

LITTER = """
    create temp table litter ();
    select nextval('counter'), pg_advisory_lock(1);
    declare held cursor with hold for select;
    listen news;
    prepare mine as select;
    set app.tenant = 'a'; set search_path = nowhere; set timezone = 'Asia/Tokyo';
    set default_transaction_isolation = serializable; set default_transaction_read_only = on;
    set default_transaction_deferrable = on;
    set session authorization member; set role member
"""
STATE = """
    select pg_backend_pid(), current_user, session_user,
        nullif(current_setting('app.tenant', true), ''), current_setting('search_path'),
        current_setting('timezone'), current_setting('transaction_isolation'),
        current_setting('transaction_read_only'), to_regclass('litter')::text,
        (select count(*) from pg_cursors where name <> ''),
        (select count(*) from pg_listening_channels()),
        (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()),
        (select count(*) from pg_prepared_statements where from_sql)
"""


@pytest.mark.parametrize("ending", ["commit", "error", "cancel", "autocommit", "failed commit"])
async def test_nothing_carries_over(pool, admin, ending):
    await pool.execute("""
        create sequence counter;
        create table once (n int unique deferrable initially deferred)
    """)
    before = await pool.fetchrow(STATE)
    if ending == "error":
        with pytest.raises(asyncpg.DivisionByZeroError):
            await pool.execute(LITTER + "; select 1 / 0")
    elif ending == "failed commit":
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.execute("insert into once values (1), (1);" + LITTER)
    elif ending == "cancel":
        async with cancelled_at(waiting_for, admin):
            await pool.execute(f"{LITTER}; {FOREVER}")
    else:
        await pool.execute(LITTER, autocommit=ending == "autocommit")
    assert await pool.fetchrow(STATE) == before
    with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
        await pool.fetchval("select currval('counter')")


async def test_the_everyday_reset_clears_as_much_as_the_one_after_prepare(pool):
    await pool.execute("create sequence counter")
    before = await pool.fetchrow(STATE)
    await pool.execute(LITTER.replace("prepare mine as select;", ""))
    assert await pool.fetchrow(STATE) == before
    with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
        await pool.fetchval("select currval('counter')")


@pytest.mark.parametrize("sql", ["deallocate all", "discard all"])
async def test_dropping_prepared_statements_does_not_break_the_connection(pool, proxy, sql):
    for _ in range(2):
        assert await pool.fetchval("select 1", settings={"app.tenant": "a"}) == 1
        await pool.execute(sql, autocommit=sql == "discard all")
    assert (await pool.fetchval("select 1"), proxy.logins) == (1, 1)


async def test_a_failing_reset_costs_the_connection_and_not_the_commit(pg_proxy):
    async with open_pool(pg_proxy.dsn, size=1) as pool:
        await pool.execute("""
            insert into items values (1); set app.tenant = 'a';
            do $$ begin execute 'deal' || 'locate all'; end $$
        """)
        assert await pool.fetchval("select current_setting('app.tenant', true)") is None
        assert (await stored(pool), pg_proxy.logins) == ([1], 2)


async def test_a_role_given_at_login_survives_the_reset(pg_dsn):
    async with open_pool(pg_dsn + "?options=-c%20role%3Dmember", size=1) as pool:
        assert [await pool.fetchval("select current_user") for _ in range(2)] == ["member"] * 2


async def test_concurrent_tenants_see_only_their_own_rows(dsn):
    async def visit(tenant):
        for _ in range(50):
            settings = {"app.tenant": tenant} if tenant else None
            rows = await pool.fetch("select secret from secrets", settings=settings, role="member")
            assert rows == ([(f"of {tenant}",)] if tenant else [])

    async with open_pool(dsn, size=2) as pool, trio.open_nursery() as nursery:
        for tenant in ["a", "b", None] * 2:
            nursery.start_soon(visit, tenant)


@pytest.mark.parametrize("first", ["select", "lock items"])
@pytest.mark.parametrize("value", ["'; commit; --", "\\", "$1 $$", "é\U0001f418", "", " a, b\n"])
async def test_the_value_of_a_setting_stays_data(pool, value, first):
    async with pool.transaction(settings={"app.x": value}, isolation="serializable") as tx:
        await tx.execute(first)
        assert await tx.fetchval("show app.x") == value


@pytest.mark.parametrize("isolation", [None, "repeatable_read", "serializable"])
@pytest.mark.parametrize("first", ["select", "lock items"])
async def test_a_list_setting_means_the_same_at_every_isolation(pool, isolation, first):
    await pool.execute("create schema a")
    async with pool.transaction(settings={"search_path": "a, public"}, isolation=isolation) as tx:
        await tx.execute(first)
        assert await tx.fetchval("select current_schemas(false)") == ["a", "public"]


async def test_settings_take_no_snapshot_when_the_default_isolation_has_changed():
    with temporary_server() as server:
        server.sql("create table items (id int)")
        async with open_pool(server.dsn, size=1) as pool:
            server.sql("alter system set default_transaction_isolation = 'repeatable read'")
            server.sql("select pg_reload_conf()")
            level = "select current_setting('transaction_isolation') = 'repeatable read'"
            await until(lambda: pool.fetchval(level))
            async with pool.transaction(settings={"app.tenant": "a"}) as tx:
                await tx.execute("lock items in row share mode")
                server.sql("insert into items values (1)")
                assert await stored(tx) == [1]


async def test_set_transaction_may_follow_other_commands_that_take_no_snapshot(pool):
    async with pool.transaction(settings={"app.tenant": "a"}) as tx:
        await tx.execute("set local lock_timeout = '1s'")
        await tx.execute("set transaction isolation level serializable")
        assert await tx.fetchval("show app.tenant") == "a"


@pytest.mark.parametrize("by_default", [False, True])
async def test_settings_do_not_take_the_snapshot_ahead_of_lock_table(dsn, admin, by_default):
    if by_default:
        await admin.execute(
            f"alter database {database_of(dsn)} set default_transaction_isolation = serializable"
        )
    isolation = None if by_default else "repeatable_read"
    async with open_pool(dsn, size=1, settings={"app.tenant": "a"}) as pool:
        async with pool.transaction(role="member", isolation=isolation) as tx:
            await tx.execute("lock secrets")
            await admin.execute("insert into items values (1)")
            assert await stored(tx) == [1]
            await admin.execute("insert into items values (2)")
            assert await stored(tx) == [1]
            assert await tx.fetch("select secret from secrets") == [("of a",)]
        assert await pool.fetchval("select current_user") != "member"


async def test_set_transaction_may_come_first(pool, admin):
    async with admin.transaction(isolation="repeatable_read") as exporter:
        snapshot = await exporter.fetchval("select pg_export_snapshot()")
        await pool.execute("insert into items values (1)")
        async with pool.transaction(settings={"app.x": 1}, isolation="repeatable_read") as tx:
            await tx.execute(f"set transaction snapshot '{snapshot}'")
            assert await stored(tx) == []


RUNS = "select nextval('runs')"  # a rollback does not undo it
CALLS = {
    "fetch": lambda tx: tx.fetch(RUNS),
    "execute": lambda tx: tx.execute(RUNS),
    "script": lambda tx: tx.execute(f"select; {RUNS}"),
    "lock first": lambda tx: tx.execute(f"lock items; {RUNS}"),
    "executemany": lambda tx: tx.executemany(RUNS, [(), ()]),
    "cursor": lambda tx: anext(tx.cursor(RUNS)),
    "copy": lambda tx: tx.copy_from_query(RUNS, output=io.BytesIO()),
}


@pytest.mark.parametrize("call", CALLS)
async def test_a_statement_does_not_run_if_a_setting_fails(pool, call):
    await pool.execute("create sequence runs")
    await pool.fetch(RUNS)  # prepared now, so it travels right behind the settings
    for options in ({"settings": {"work_mem": "lots"}}, {"role": "nobody"}):
        with pytest.raises(TransactionAborted):
            async with pool.transaction(isolation="serializable", **options) as tx:
                with pytest.raises(asyncpg.InvalidParameterValueError):
                    await CALLS[call](tx)
                with pytest.raises(TransactionAborted):
                    await CALLS[call](tx)
    with pytest.raises(asyncpg.InvalidParameterValueError):
        await pool.batch([Statement(RUNS)] * 2, settings={"work_mem": "lots"})
    assert await pool.fetchval(RUNS) == 2


@pytest.mark.parametrize(
    "sql",
    ["commit", "ROLLBACK AND CHAIN", "insert into items values (1); /* x */ end; select"],
)
async def test_sql_that_would_end_the_transaction_is_not_sent(pool, proxy, sql):
    async with pool.transaction(settings={"app.tenant": "a"}, role="member") as tx:
        await tx.execute("select")
        before = proxy.round_trips
        for call in (tx.execute, tx.fetch, lambda sql: tx.executemany(sql, [()])):
            with pytest.raises(ValueError, match=r"tx\.savepoint.*autocommit=True"):
                await call(sql)
        assert proxy.round_trips == before
        assert await tx.fetch("select secret from secrets") == [("of a",)]


async def test_the_guard_reads_strings_as_the_session_does(pool):
    hidden = "select '\\''; commit; --'"
    async with pool.transaction() as tx:
        assert await tx.execute(hidden) == "SELECT 1"
        await tx.execute("set standard_conforming_strings = off")
        with pytest.raises(ValueError, match="COMMIT"):
            await tx.execute(hidden)


async def test_a_routine_with_a_body_is_allowed(pool):
    await pool.execute("""
        create function f(n int) returns int begin atomic
            select 0; select case when n > 0 then 1 end;
        end
    """)
    assert await pool.fetchval("select f(1)") == 1


async def test_if_the_transaction_ends_all_the_same_nothing_more_runs(pool, monkeypatch):
    async def blind(session, sql):
        return SqlTraits(statements=1)

    monkeypatch.setattr(admission, "traits_of", blind)
    with pytest.raises(TransactionAborted, match="is over"):
        async with pool.transaction(role="member") as tx:
            await tx.execute("rollback")
            with pytest.raises(TransactionAborted):
                await tx.execute("insert into items values (1)")
    assert await stored(pool) == []


SHAPES = """
    create schema a; create table a.t (v int); insert into a.t values (1);
    create schema member; create table member.t (v text); insert into member.t values ('1');
    grant usage on schema member to member; grant select on member.t to member;
    create table t (v bool); insert into t values (true)
"""


async def test_a_cached_statement_is_not_shaped_by_another_tenants_schema(pool):
    await pool.execute(SHAPES)
    match = "select v from t where v = $1"
    for _ in range(2):
        assert await pool.fetchval(match, True) is True
        assert await pool.fetchval(match, 1, settings={"search_path": "a"}) == 1
        assert await pool.fetchval(match, "1", role="member") == "1"
        for switch in ("set search_path = a", "select set_config('search_path', 'a', true)"):
            async with pool.transaction() as tx:
                await tx.execute(switch)
                assert await tx.fetch("select v from t") == [(1,)]
            assert await pool.fetchval("select v from t") is True


async def test_a_cached_statement_is_not_shaped_by_another_tenants_temporary_table(pool):
    for literal, value in [("1", 1), ("'one'::text", "one")]:
        async with pool.transaction() as tx:
            await tx.execute(f"create temp table t as select {literal} as v")
            assert await tx.fetchval("select v from t") == value


async def test_a_cached_literal_is_not_read_in_another_tenants_zone_or_style(pool):
    await pool.execute("""
        create function enter(zone text) returns text
            language sql as $$ select set_config('timezone', zone, true) $$
    """)
    noon, day = "select timestamptz '2020-01-01 12:00'", "select date '01/02/2020'"
    for zone, hour in [("UTC", 12), ("Asia/Tokyo", 3)] * 2:
        assert (await pool.fetchval(noon, settings={"TimeZone": zone})).hour == hour
        async with pool.transaction() as tx:
            await tx.execute("select enter($1)", zone)
            assert (await tx.fetchval(noon)).hour == hour
    for style, month_and_day in [("MDY", (1, 2)), ("DMY", (2, 1))]:
        expected = datetime.date(2020, *month_and_day)
        assert await pool.fetchval(day, settings={"DateStyle": style}) == expected


async def test_autocommit_runs_what_a_block_forbids(pool):
    assert await pool.execute("vacuum items", autocommit=True) == "VACUUM"
    await pool.execute("begin; insert into items values (1); commit", autocommit=True)
    await pool.execute("""
        create procedure put(n int[]) language plpgsql as
            $$ begin insert into items values (n[1]); commit; end $$
    """)
    assert await pool.execute("call put($1)", [2], autocommit=True) == "CALL"
    assert await stored(pool) == [1, 2]


async def test_an_autocommit_script_that_leaves_a_transaction_open_is_rolled_back(pool, proxy):
    with pytest.raises(TransactionAborted, match="left a transaction open"):
        await pool.execute("begin; insert into items values (1)", autocommit=True)
    with pytest.raises(asyncpg.DivisionByZeroError):
        await pool.execute("begin; insert into items values (2); select 1/0; end", autocommit=True)
    assert (await stored(pool), proxy.logins) == ([], 1)


async def test_autocommit_applies_settings(pool):
    insert = "insert into items values (1, current_setting('app.x') || current_user)"
    options = {"autocommit": True, "settings": {"app.x": "by "}, "role": "member"}
    assert await pool.execute("vacuum items", **options) == "VACUUM"
    assert await pool.fetchval("select current_user || $1", "!", **options) == "member!"
    with pytest.raises(asyncpg.InvalidParameterValueError):
        await pool.execute(insert, **options | {"role": "nobody"})
    await pool.execute(insert, **options)
    after = "select note, current_setting('app.x'), current_user = session_user from items"
    assert await pool.fetch(after) == [("by member", "", True)]


async def test_autocommit_can_be_cancelled_and_its_lost_reply_is_unknown(pool, proxy, admin):
    async with cancelled_at(waiting_for, admin):
        await pool.execute(FOREVER, autocommit=True)
    assert (await stored(pool), proxy.logins) == ([], 1)
    proxy.lose_reply(b"insert")
    with pytest.raises(CommitUnknown):
        await pool.execute("insert into items values (1)", autocommit=True)
    assert await stored(pool) == [1]


async def test_a_default_left_behind_cannot_make_the_reset_wait_for_a_safe_snapshot(proxy, admin):
    async with (
        open_pool(proxy.dsn, size=1) as pool,
        admin.transaction(isolation="serializable") as writer,
    ):
        await writer.execute("insert into items values (1)")
        await pool.execute(
            "set session characteristics as transaction"
            " isolation level serializable, read only, deferrable; select"
        )
        assert (await stored(pool), proxy.logins) == ([], 1)


@pytest.mark.parametrize("ending", ["error", "failed reset"])
async def test_nothing_carries_over_to_a_transaction_that_already_waits(pg_dsn, ending):
    async def next_in_line():
        assert not await pool.fetchval("select current_setting('app.tenant', true)")

    async with open_pool(pg_dsn, size=1) as pool, trio.open_nursery() as nursery:
        with contextlib.suppress(KeyError):
            async with pool.transaction() as tx:
                await tx.execute("set app.tenant = 'a'")
                nursery.start_soon(next_in_line)
                await until(lambda: pool.statistics().tasks_waiting)
                if ending == "error":
                    raise KeyError
                await tx.execute("do $$ begin execute 'deal' || 'locate all'; end $$")


async def test_a_cached_literal_is_not_read_in_a_style_that_a_function_set(pool):
    await pool.execute("""
        create function enter(style text) returns text
            language sql as $$ select set_config('datestyle', style, true) $$
    """)
    for style, month in [("MDY", 1), ("DMY", 2)]:
        async with pool.transaction() as tx:
            await tx.execute("select enter($1)", style)
            assert (await tx.fetchval("select date '01/02/2020'")).month == month


async def test_a_statement_cached_for_one_role_is_not_used_for_another(pool):
    await pool.execute(SHAPES)
    for role, value in [(None, True), ("member", "1")] * 2:
        assert await pool.fetchval("select v from t", role=role) == value


async def test_a_notice_in_another_encoding_does_not_harm_the_next_transaction(pool):
    await pool.execute(
        "set client_encoding = latin1; do $$ begin raise notice '%', chr(233); end $$"
    )
    assert await pool.fetchval("select $1::text", "é") == "é"


async def test_a_failed_commit_is_followed_by_a_reset(trusting, pool, admin):
    await admin.execute("create table once (id serial, n int unique deferrable initially deferred)")
    for _ in range(3):  # the first ending may be an unusual one, with a check of the catalog
        with pytest.raises(asyncpg.UniqueViolationError):
            async with pool.transaction() as tx:
                await tx.execute("select pg_advisory_lock(3)")
                await tx.execute("insert into once (n) values (1), (1)")
        with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
            await pool.execute("select lastval()")
        assert await admin.fetchval("select pg_try_advisory_xact_lock(3)")
    assert pool.statistics().logins == 1
