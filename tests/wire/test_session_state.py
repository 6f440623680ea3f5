"""What a caller sets for later either holds later, or is refused."""

import asyncpg
import pytest

from trio_pgpool import ConnectError, Statement, open_pool

from ..support import stored

LOCKING = """
    create function take() returns bool language sql as 'select pg_try_advisory_lock(4411)';
    create function claim() returns bool language plpgsql as $$ begin
        insert into items values (7); return take();
    end $$;
    create function briefly() returns bool language plpgsql as $$ begin
        perform take(); return pg_advisory_unlock(4411);
    end $$;
"""


async def test_a_call_that_only_sets_session_state_is_refused(pool):
    for sql, *args in [
        ["set role member"],
        ["SET SESSION app.tenant TO 'a'; set time zone 'UTC';"],
        ["listen news"],
        ["select set_config('app.tenant', 'a', false)"],
        ["select pg_catalog.set_config($1, $2::text, $3) as tenant", "app.tenant", "a", False],
        ["select * from set_config('app.tenant', 1::int::text, false) tenant"],
        ["select setseed(0.5)"],
        ["prepare mine as select 1"],
        ["create temporary table scratch as select * from items"],
        ["declare rows cursor with hold for select 1"],
    ]:
        for autocommit in (False, False, True):
            with pytest.raises(ValueError, match="alone would have no effect"):
                await pool.execute(sql, *args, autocommit=autocommit)
    for count in (1, 2):
        with pytest.raises(ValueError, match="settings= or role="):
            await pool.batch([Statement("set role member")] * count)
    assert pool.statistics().logins == 1


async def test_session_state_serves_the_rest_of_its_call(pool):
    await pool.execute("set app.id = 1; insert into items select current_setting('app.id')::int")
    tenant = Statement("select set_config('app.tenant', $1, false)", ["a"])
    _, secrets = await pool.batch([tenant, Statement("select secret from secrets")], role="member")
    assert secrets.rows == [("of a",)]
    assert await pool.fetchval("select set_config('app.x', current_user, true) = current_user")
    assert await pool.fetchrow("select set_config('app.x', '1', false), abs(-2)") == ("1", 2)
    assert await stored(pool) == [1]


async def test_a_call_that_ends_holding_a_session_lock_with_nothing_written_is_refused(pool):
    await pool.execute(LOCKING)
    for call in [
        lambda: pool.fetchval("select take()"),
        lambda: pool.fetchval("select take()", autocommit=True),
        lambda: pool.execute("do $$ begin perform pg_advisory_lock_shared(1, 2); end $$"),
        lambda: pool.execute("select 1; select pg_advisory_lock(1)"),
        lambda: pool.batch([Statement("select take()"), Statement("select 1")]),
    ] * 2:
        with pytest.raises(ValueError, match="open_lock"):
            await call()
    assert await pool.fetchval("select briefly()")
    assert await pool.fetchval("select pg_try_advisory_xact_lock(1) and briefly()")
    assert await pool.fetchval("select claim()")
    assert await stored(pool) == [7]


async def test_a_call_that_writes_under_a_session_lock_runs(pool):
    await pool.execute(
        "create function work() returns void as 'insert into items values (2)' language sql"
    )
    await pool.execute("insert into items select 1 where pg_try_advisory_lock(1)")
    await pool.execute("select work() where pg_try_advisory_lock(1)")
    assert await stored(pool) == [1, 2]


async def test_temp_is_an_ordinary_name(pool):
    for sql in ("schema temp", "table temp.a ()", "table temp (n int)", "index on temp (n)"):
        await pool.execute(f"create {sql}")
    assert await pool.fetch("select from temp, temp.a") == []


async def test_the_pools_role_holds_for_each_transaction_that_names_none(dsn):
    async with open_pool(dsn, size=1, role="member") as pool:
        assert await pool.fetch("select * from secrets") == []
        assert await pool.fetchval("select current_user", autocommit=True) == "member"
        async with pool.transaction(settings={"app.tenant": "a"}) as tx:
            assert await tx.fetch("select secret from secrets") == [("of a",)]
        login = await pool.fetchval("select session_user")
        assert await pool.fetchval("select current_user", role=login) == login


SCHEMAS = """
    create schema "Acme"; create table "Acme".items as select 'upper' as note;
    create schema acme; create table acme.items as select 'lower' as note;
    create schema "a,""b"; create table "a,""b".items as select 'odd' as note;
    insert into items values (1, 'public')
"""


async def test_a_list_names_schemas_exactly(pool):
    await pool.execute(SCHEMAS)
    for schema, note in [("Acme", "upper"), ("acme", "lower"), ('a,"b', "odd")] * 2:
        settings = {"search_path": [schema, "public"]}
        assert await pool.fetchval("select note from items", settings=settings) == note
        async with pool.transaction(settings=settings) as tx:
            await tx.execute("set transaction isolation level serializable")
            assert await tx.fetchval("select note from items") == note
    for path in ("Acme", "public, Acme", ["$user"], [], [""], ["x" * 64], [None]):
        with pytest.raises((ValueError, TypeError), match="search_path"):
            await pool.fetchval("select note from items", settings={"search_path": path})
    quoted = {"search_path": '"Acme"'}
    assert await pool.fetchval("select note from items", settings=quoted) == "upper"


async def test_nothing_runs_if_the_first_schema_is_missing_or_forbidden(pool):
    await pool.execute(SCHEMAS)
    for schema, error in [
        ("ACME", asyncpg.InvalidSchemaNameError),
        ("Acme", asyncpg.InsufficientPrivilegeError),
    ]:
        options = {"settings": {"search_path": (schema, "public")}, "role": "member"}
        for sql in ("delete from items", "lock items; delete from items", "table items"):
            for autocommit in (False, True):
                with pytest.raises(error, match=schema):
                    await pool.fetch(sql.rpartition(";")[2], autocommit=autocommit, **options)
                with pytest.raises(error, match=schema):
                    await pool.execute(sql, autocommit=autocommit, **options)
    assert await stored(pool) == [1]


async def test_a_parameter_in_a_conflict_target_always_finds_its_index(pool):
    await pool.execute("create unique index on items (note) where id > 0")
    sql = "insert into items values ($1, 'same') on conflict (note) where id > $2 do nothing"
    for number in range(1, 9):
        await pool.execute(sql, number, 0)
    await pool.executemany(sql, [(number, 0) for number in range(9, 30)])
    await pool.batch([Statement(sql, (number, 0)) for number in range(30, 50)])
    assert await stored(pool) == [1]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("set role member", "role"),
        ("perform set_tenant()", "app.tenant"),
        ("set search_path = nowhere", "search_path"),
        ("perform set_config('app.' || 'x', 'a', false)", "any setting"),
        ("update pg_settings set setting = '9216' where name = 'work_mem'", "any setting"),
        ("perform set_config('app.tenant', 'a', true)", None),
        ("update items -- all of them\n set note = 'set up'", None),
    ],
)
async def test_a_login_trigger_that_sets_session_state_is_refused(dsn, admin, body, name):
    if int(await admin.fetchval("show server_version_num")) < 170000:
        pytest.skip("login triggers came with PostgreSQL 17")
    await admin.execute(f"""
        create function set_tenant() returns text language sql
            return set_config('app.tenant', 'a', false);
        create function on_login() returns event_trigger language plpgsql as $$ begin
            {body};
        end $$;
        create event trigger greeter on login execute function on_login()
    """)
    opening = open_pool(dsn, size=1)
    if name is None:
        async with opening as pool:
            assert await pool.fetchval("select current_user") == "postgres"
    else:
        with pytest.raises(ConnectError, match=f"greeter may set {name}.*ALTER ROLE") as caught:
            async with opening:
                pass
        assert not caught.value.retryable
