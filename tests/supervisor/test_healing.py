"""Promise 6: the pool heals."""

import json
import logging

import asyncpg
import pytest
import trio
import trio.testing

from trio_pgpool import ConnectionLost, Statement, is_retryable, open_pool
from trio_pgpool._config.dsn import replace_dsn
from trio_pgpool.testing import temporary_server

from ..support import (
    FOREVER,
    all_idle,
    kill_sessions,
    meanwhile,
    stored,
    until,
    waiting_for,
)

PID = "select pg_backend_pid()"


async def test_a_session_killed_while_idle_is_replaced_with_no_query_or_ping(pg_dsn, admin):
    async with open_pool(pg_dsn, size=3, health_interval=600) as pool:
        await kill_sessions(admin)
        await until(lambda: pool.statistics().logins == 6)
        assert (pool.statistics().connections_lost, pool.statistics().transactions) == (3, 0)


async def test_a_death_that_is_still_unread_does_not_reach_the_caller(pg_dsn, pg_server):
    async with open_pool(pg_dsn, size=1) as pool:
        for _ in range(6):
            pid = await pool.fetchval(PID)
            await all_idle(pool)
            pg_server.sql(f"select pg_terminate_backend({pid}, 10000)")  # blocks the event loop
            assert await pool.fetchval(PID) != pid


@pytest.mark.parametrize("turns", range(3))
async def test_a_death_around_a_hand_over_fails_at_most_one_waiter(pg_dsn, pg_server, turns):
    async def wait():
        try:
            answers.append(await pool.fetchval(PID))
        except ConnectionLost:
            answers.append(None)

    async with open_pool(pg_dsn, size=1) as pool:
        for _ in range(5):  # the order of tasks within a turn is random
            pid, answers = await pool.fetchval(PID), []
            async with trio.open_nursery() as nursery, pool.transaction():
                for _ in range(3):
                    nursery.start_soon(wait)
                await until(lambda: pool.statistics().tasks_waiting == 3)
                pg_server.sql(f"select pg_terminate_backend({pid}, 10000)")  # blocks the event loop
                for _ in range(turns):
                    await trio.lowlevel.checkpoint()
            assert pid not in answers
            assert None not in answers[1:]
            await all_idle(pool)


async def test_a_ping_finds_a_silent_connection(proxy):
    async with open_pool(proxy.dsn, size=1, health_interval=0.05, grace=0.5) as pool:
        proxy.freeze(new=False)
        await until(lambda: pool.statistics().logins == 2)
        assert await stored(pool) == []


@pytest.mark.parametrize("call", ["fetch", "execute"])
async def test_a_session_killed_mid_statement_is_a_lost_connection(pool, admin, call):
    async def kill_it():
        await waiting_for(admin)
        await kill_sessions(admin)

    with pytest.raises(ConnectionLost, match="server ended the session") as caught:
        async with meanwhile(kill_it), pool.transaction() as tx:
            await tx.execute("insert into items values (1)")
            await getattr(tx, call)(FOREVER)
    assert caught.value.retryable
    assert isinstance(caught.value.__cause__, asyncpg.PostgresError)
    assert await stored(pool) == []


async def test_a_connection_that_dies_in_a_holders_hands_is_replaced_at_once(pool, proxy):
    with pytest.raises(ConnectionLost):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (1)")
            proxy.cut()
            await until(lambda: pool.statistics().logins == 2)
            assert await stored(pool) == []
            await tx.execute("select")  # must not land on the new session


async def test_the_pool_comes_back_after_a_restart_with_a_quiet_log(caplog):
    caplog.set_level(logging.INFO, "trio_pgpool")
    with temporary_server() as server:
        async with open_pool(server.dsn, reconnect_delay=(0.001, 0.01)) as pool:
            await trio.to_thread.run_sync(server.stop)
            await until(lambda: pool.statistics().failed_logins > 100)
            async with meanwhile(trio.to_thread.run_sync, server.start):
                assert await pool.fetchval("select 1") == 1
            await all_idle(pool)
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING", "INFO"]
    assert "lost a connection" in caplog.messages[0]
    assert server.password not in caplog.text


async def test_a_pool_can_start_with_the_database_down(pg_proxy):
    pg_proxy.refuse()
    async with open_pool(pg_proxy.dsn, size=1, require_server=False) as pool:
        await until(lambda: pool.statistics().failed_logins > 1)
        pg_proxy.accept()
        await pool.wait_ready()
        async with pool.transaction():
            await pool.wait_ready()  # busy counts too


async def test_the_back_off_grows_and_never_gives_up(pg_proxy, mock_clock):
    pg_proxy.refuse()
    async with open_pool(
        pg_proxy.dsn, size=1, reconnect_delay=(1, 4), require_server=False
    ) as pool:
        for tries, limit in enumerate([1, 2, 4, 4, 4], 1):
            while pool.statistics().failed_logins < tries:
                await trio.testing.wait_all_tasks_blocked(0.01)
            mock_clock.jump(limit * 0.49)
            await trio.testing.wait_all_tasks_blocked()
            assert (pool.statistics().closed, pool.statistics().failed_logins) == (1, tries)
            mock_clock.jump(limit * 0.52)


async def test_the_others_serve_while_some_cannot_log_in(pg_dsn, admin, role):
    await admin.execute(f"alter role {role} connection limit 2")
    async with open_pool(replace_dsn(pg_dsn, user=role, password="first"), size=3) as pool:
        await until(lambda: pool.statistics().idle == 2)
        assert await pool.fetchval("select 1") == 1
        await admin.execute(f"alter role {role} connection limit 3")
        await all_idle(pool)


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_password_is_asked_anew_at_each_login(pg_dsn, admin, role, is_async):
    current = "first"

    async def fetch_password():
        await trio.lowlevel.checkpoint()
        return current

    password = fetch_password if is_async else lambda: current
    async with open_pool(replace_dsn(pg_dsn, user=role), size=1, password=password) as pool:
        await admin.execute(f"alter role {role} password 'second'")
        await kill_sessions(admin)
        await until(lambda: pool.statistics().failed_logins)
        current = "second"
        assert await pool.fetchval("select current_user") == role


async def test_recycle_replaces_each_connection_between_transactions(pg_proxy):
    async with open_pool(pg_proxy.dsn, size=2) as pool:
        async with pool.transaction() as tx:
            before = await tx.fetchval(PID)
            pool.recycle()
            await until(lambda: pool.statistics().logins == 3)
            assert await tx.fetchval(PID) == before
        assert await pool.fetchval(PID) != before
        await until(lambda: pool.statistics().logins == 4)
        assert (pool.statistics().connections_lost, pg_proxy.peak_sessions) == (0, 2)


async def test_max_lifetime_replaces_idle_and_always_busy_connections(pg_dsn, admin):
    async def work():
        while pool.statistics().logins < 5:
            await pool.execute("select")

    async with open_pool(pg_dsn, size=1, max_lifetime=0.05) as pool:
        await until(lambda: pool.statistics().logins >= 2)
        async with meanwhile(work):
            await work()
        assert pool.statistics().connections_lost == 0


async def test_setup_runs_for_each_connection(dsn):
    kept = []

    async def setup(types):
        kept.append(types)
        await types.set_type_codec(
            "json", schema="pg_catalog", encoder=json.dumps, decoder=json.loads
        )
        await types.set_builtin_type_codec("hstore", codec_name="pg_contrib.hstore")

    async with open_pool(dsn, size=1) as pool:
        await pool.execute("create extension hstore")
    async with open_pool(dsn, size=1, setup=setup) as pool:
        for _ in range(2):
            pool.recycle()
            both = await pool.fetchrow("select $1::json, $2::hstore", [1], {"a": "b"})
            assert both == ([1], {"a": "b"})
    assert len(kept) == 3
    with pytest.raises(trio.ClosedResourceError):
        await kept[0].set_builtin_type_codec("hstore", codec_name="pg_contrib.hstore")


MIGRATIONS = {
    "new column": ("select * from t", (), "alter table t add extra int", ()),
    "parameter type": (
        "select 1 from t where v = $1",
        (1,),
        "alter table t alter v type text",
        ("1",),
    ),
    "composite": ("select t from t", (), "alter table t add extra int", ()),
    "enum made anew": (
        "select 1 from t where $1::mood is not null",
        ("ok",),
        "drop type mood; create type mood as enum ('ok')",
        ("ok",),
    ),
    "operator gone": (
        "select 1 from t where v = $1",
        (1,),
        "alter table t alter v type text",
        (1,),
    ),
}


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", MIGRATIONS)
async def test_a_migration_fails_at_most_one_transaction(dsn, admin, name, batched):
    sql, old_args, migration, new_args = MIGRATIONS[name]
    await admin.execute("create table t as select 1 v; create type mood as enum ('ok')")

    async def read(args):
        if batched:
            return (await pool.batch([Statement(sql, args)]))[0].rows
        return await pool.fetch(sql, *args)

    async with open_pool(dsn, size=3) as pool:
        for _ in range(6):
            await all_idle(pool)
            await read(old_args)
        await admin.execute(migration)
        failures = []
        for _ in range(6):
            await all_idle(pool)
            try:
                assert len(await read(new_args)) == 1
            except Exception as error:
                failures.append(error)
                if name == "operator gone":  # a client that has seen the failure adapts
                    new_args = ("1",)
    assert len(failures) <= 1
    assert all(is_retryable(error) or type(error) is asyncpg.DataError for error in failures)


async def test_a_statement_deallocated_behind_our_back_is_prepared_again(steady_catalog, pg_dsn):
    async with open_pool(pg_dsn, size=1) as pool:
        await pool.execute("""
            create function forget() returns void language plpgsql as $$ begin
                execute 'deallocate ' || (
                    select name from pg_prepared_statements where statement = 'select 42');
            end $$
        """)
        await all_idle(pool)
        await pool.fetch("select 42")
        await pool.execute("select forget()")  # which fails unless there is one to forget
        assert await pool.fetchval("select 42") == 42
