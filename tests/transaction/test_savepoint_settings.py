"""`tx.savepoint(settings=, role=)`, and the same through `Session(within=)`."""

import io

import asyncpg
import pytest
import trio
from sqlalchemy import exc, text

from trio_pgpool import TransactionAborted, open_pool
from trio_pgpool.sqlalchemy import Session, create_engine

from ..support import FOREVER, all_idle, cancelled_at, waiting_for

SECRETS = "select string_agg(secret, ',') from secrets"
WHO = "select concat_ws(' ', current_user, nullif(current_setting('app.tenant', true), ''))"


def tenant(name):
    return {"settings": {"app.tenant": name}, "role": "member"}


async def test_they_apply_inside_and_the_earlier_ones_after_it(pool, admin):
    async with pool.transaction() as tx:
        async with tx.savepoint(**tenant("a")):
            assert await tx.fetchval(SECRETS) == "of a"
            async with tx.savepoint(settings={"app.tenant": "b"}):
                assert await tx.fetchval(SECRETS) == "of b"
            assert await tx.fetchval(SECRETS) == "of a"
        assert await tx.fetchval(WHO) == "postgres"

        await tx.execute("set local app.tenant = 'by sql'")
        async with tx.savepoint(settings={"app.tenant": "a", "session_authorization": "member"}):
            assert await tx.fetchval(WHO) == "member a"
        assert await tx.fetchval(WHO) == "postgres by sql"

        with pytest.raises(KeyError):
            async with tx.savepoint(**tenant("b")):
                raise KeyError
        assert await tx.fetchval(WHO) == "postgres by sql"
        async with cancelled_at(waiting_for, admin), tx.savepoint(**tenant("b")):
            await tx.execute(FOREVER)
        assert await tx.fetchval(WHO) == "postgres by sql"
    assert await pool.fetchval(WHO) == "postgres"


async def test_commit_runs_its_triggers_with_the_earlier_ones(pool):
    await pool.execute("""
        create function mark() returns trigger language plpgsql as $$ begin
            update items set note = current_setting('app.tenant'); return null;
        end $$;
        create constraint trigger mark after insert on items initially deferred
            for each row execute function mark()""")
    async with pool.transaction(settings={"app.tenant": "a"}) as tx, tx.savepoint(**tenant("b")):
        await tx.execute("insert into items values (1)")
    assert await pool.fetchval("select note from items") == "a"


async def test_one_that_fails_keeps_its_block_from_running_and_aborts_nothing(pool):
    await pool.execute("create schema closed")
    async with pool.transaction(settings={"app.tenant": "a", "search_path": ["closed"]}) as tx:
        for options, error in [
            ({"role": "nobody"}, asyncpg.InvalidParameterValueError),
            ({"settings": {"app.tenant": "b", "nonsense": 1}}, asyncpg.UndefinedObjectError),
            ({"settings": {"search_path": ["missing", "public"]}}, asyncpg.InvalidSchemaNameError),
            ({"role": "member"}, asyncpg.InsufficientPrivilegeError),  # for the schema
            ({"settings": {"search_path": "Acme"}}, ValueError),
            ({"settings": {"transaction_timeout": 1}}, ValueError),
            ({"role": "none"}, ValueError),
        ]:
            with pytest.raises(error):
                async with tx.savepoint(**options):
                    pytest.fail("it ran")
            assert await tx.fetchval(WHO) == "postgres a"


async def test_each_schema_gives_its_own_rows_and_types(pool):
    await pool.execute("""
        create schema "A"; create table "A".t as select 1 as v;
        create schema b; create table b.t as select 'two' as v""")
    for _ in range(3):
        async with pool.transaction(settings={"search_path": ["A"]}) as tx:
            assert await tx.fetchval("table t") == 1
            async with tx.savepoint(settings={"search_path": ["b"]}):
                assert await tx.fetchval("table t") == "two"
            assert await tx.fetchval("table t") == 1


async def test_no_kept_plan_gives_another_tenants_answer(pool, admin):
    await all_idle(pool)
    # By another client, so that the first transaction does not yet know of the wrong label.
    await admin.execute("""
        create function tenant() returns text immutable language plpgsql
            as $$ begin return current_setting('app.tenant'); end $$;
        create function whose() returns text stable language plpgsql
            as $$ begin return (select tenant()); end $$""")
    for _ in range(3):
        async with pool.transaction(settings={"app.tenant": "a"}) as tx:
            assert await tx.fetchval("select whose()") == "a"
            async with tx.savepoint(settings={"app.tenant": "b"}):
                assert await tx.fetchval("select whose()") == "b"
            assert await tx.fetchval("select whose()") == "a"


@pytest.mark.parametrize(
    ("expression", "name", "value", "usual", "changed"),
    [
        ("date_part('epoch', '1970-01-01'::timestamptz)", "timezone", "-1", "0", "3600"),
        ("'A'::bytea::text", "bytea_output", "escape", r"\x41", "A"),
    ],
)
async def test_no_routine_keeps_a_constant_that_another_setting_has_shaped(
    pool, expression, name, value, usual, changed
):
    await pool.execute(f"""create function constant() returns text stable language plpgsql
        as $$ begin return {expression}; end $$""")
    await all_idle(pool)
    for _ in range(3):
        assert await pool.fetchval("select constant()") == usual
        async with pool.transaction() as tx, tx.savepoint(settings={name: value}):
            assert await tx.fetchval("select constant()") == changed
        assert await pool.fetchval("select constant()") == usual
        async with pool.transaction() as tx:
            await tx.execute(f"set local {name} = '{value}'")
            assert await tx.fetchval("select constant()") == changed


async def test_nothing_else_runs_with_them(pool):
    async def outsider(task_status):
        task_status.started()
        await entered.wait()
        with pytest.raises(trio.BusyResourceError, match="other settings"):
            await tx.fetchval(SECRETS)
        refused.set()

    entered, refused = trio.Event(), trio.Event()
    async with pool.transaction(**tenant("a")) as tx, trio.open_nursery() as nursery:
        await nursery.start(outsider)
        outer = tx.cursor("table secrets")
        async with tx.savepoint(**tenant("b")):
            entered.set()
            await refused.wait()
            inner = tx.cursor("table secrets")
            with pytest.raises(RuntimeError, match="since this cursor was made"):
                await anext(outer)
        with pytest.raises(RuntimeError, match="since this cursor was made"):
            await anext(inner)
        assert [row["secret"] async for row in outer] == ["of a"]

    with pytest.raises(TransactionAborted, match="undid an open savepoint's settings"):
        async with pool.transaction(**tenant("a")) as tx:
            await tx.execute("savepoint early")
            async with tx.savepoint(**tenant("b")):
                await tx.execute("rollback to early")
                await tx.fetchval(SECRETS)


async def test_a_session_within_a_transaction_has_its_own(pool):
    engine = create_engine(pool)
    async with pool.transaction(settings={"app.tenant": "a"}) as tx:
        async with Session(engine, within=tx, **tenant("b")) as session:
            for end in (session.commit, session.rollback):
                async with session.begin_nested():
                    assert await session.scalar(text(SECRETS)) == "of b"
                with pytest.raises(trio.BusyResourceError, match="commit or close"):
                    await tx.fetchval(SECRETS)
                await end()
                assert await tx.fetchval(WHO) == "postgres a"
        async with engine.connect(within=tx, **tenant("b")) as connection:
            driver, output = (await connection.get_raw_connection()).driver_connection, io.BytesIO()
            await driver.copy_from_table("secrets", output=output)
            assert output.getvalue() == b"b\tof b\n"
        async with Session(engine, within=tx, role="nobody") as session:
            with pytest.raises(exc.DBAPIError, match="nobody"):
                await session.scalar(text(SECRETS))
        assert await tx.fetchval(WHO) == "postgres a"


async def test_a_handles_engine_keeps_its_tenant_within_any_transaction(pool):
    a = pool.with_options(**tenant("a"), queue_key="a")
    engine = create_engine(a)
    async with pool.transaction(**tenant("b")) as tx, Session(engine, within=tx) as session:
        assert await session.scalar(text(SECRETS)) == "of a"
    async with a.transaction() as tx, Session(engine, within=tx) as session:
        assert await session.scalar(text(SECRETS)) == await tx.fetchval(SECRETS) == "of a"


async def test_a_task_that_outlives_its_savepoint_does_not_run_as_another(pool):
    async def late():
        await left.wait()
        with pytest.raises(RuntimeError, match="was started inside a savepoint"):
            await tx.fetchval(SECRETS)

    async def started_afterwards():
        assert await tx.fetchval(WHO) == "postgres"

    left = trio.Event()
    async with pool.transaction() as tx:
        async with trio.open_nursery() as nursery:
            async with tx.savepoint(**tenant("b")):
                nursery.start_soon(late)
            left.set()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(started_afterwards)


async def test_a_session_does_not_run_in_a_later_savepoint_of_another_tenant(pool):
    engine = create_engine(pool)
    async with pool.transaction(**tenant("a")) as tx:
        async with Session(engine, within=tx, **tenant("a")) as session:
            assert await session.scalar(text(SECRETS)) == "of a"
            async with tx.savepoint(**tenant("b")):
                with pytest.raises(trio.BusyResourceError, match="leave that savepoint"):
                    await session.scalar(text(SECRETS))
            assert await session.scalar(text(SECRETS)) == "of a"
        async with tx.savepoint(**tenant("b")), Session(engine, within=tx, **tenant("b")) as inner:
            assert await inner.scalar(text(SECRETS)) == "of b"


async def test_a_setting_of_an_extension_that_loads_inside_it_is_restored(pool):
    name = "auto_explain.log_min_duration"
    async with pool.transaction() as tx:
        async with tx.savepoint(settings={name: "1h"}):
            await tx.execute("load 'auto_explain'")
            assert await tx.fetchval(f"show {name}") == "1h"
        assert await tx.fetchval(f"show {name}") == "-1"


async def test_an_empty_value_is_restored_and_not_the_default(pg_dsn):
    async with open_pool(f"{pg_dsn}?app.tenant=default", size=1) as pool:
        async with pool.transaction(settings={"app.tenant": ""}) as tx:
            async with tx.savepoint(**tenant("b")):
                pass
            assert await tx.fetchval(WHO) == "postgres"


@pytest.mark.parametrize("method", ["execute", "fetch"])
async def test_a_failed_set_in_a_savepoint_gives_the_servers_error(pool, method):
    async with pool.transaction(**tenant("a")) as tx:
        with pytest.raises(asyncpg.UndefinedObjectError):
            async with tx.savepoint():
                await getattr(tx, method)("set local nonsense = 1")
        assert await tx.fetchval(WHO) == "member a"
