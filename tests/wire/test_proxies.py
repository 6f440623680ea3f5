"""Poolers and proxies other than a PgBouncer in transaction mode."""

import re
from contextlib import asynccontextmanager

import asyncpg
import pytest
import trio

from trio_pgpool import Server, open_pool
from trio_pgpool._config import Limits, make_endpoint
from trio_pgpool._routes import recognise_proxy
from trio_pgpool._supervisor import LoginHooks, Supervisor
from trio_pgpool.testing import (
    open_fault_proxy,
    temporary_pgbouncer,
    temporary_pgpool,
    temporary_server,
)

from ..support import FOREVER, all_idle, cancelled_at, waiting_for
from ..testing.client import client_of
from .test_login import refusal

TENANT = "select current_setting('app.tenant', true)"


async def found_at(dsn):
    found = []

    async def look(session):
        found.append((session.proxy.name, session.route.orders_cancels))

    endpoint = make_endpoint(dsn, Server(""))
    supervisor = Supervisor("test", [endpoint], Limits(), LoginHooks(look))
    async with supervisor.running():
        await supervisor.require_server()
    return found[0]


async def test_a_login_tells_what_is_in_between_and_leaves_no_error(needs_pgbouncer, logged_server):
    with temporary_pgbouncer(logged_server) as bouncer:
        async with open_fault_proxy(logged_server.dsn) as relay:
            assert await found_at(logged_server.dsn) == await found_at(relay.dsn) == ("none", True)
        assert await found_at(bouncer.dsn) == ("PgBouncer", True)
        for behind in (logged_server, bouncer):
            async with open_fault_proxy(behind.dsn, imitate="proxy") as proxy:
                assert await found_at(proxy.dsn) == ("unknown", False)
        log = logged_server.log_path.read_text() + bouncer.log_path.read_text()
    assert not re.findall(r".* (?:ERROR|WARNING):? .*", log)


def test_neon_is_not_taken_for_the_pgbouncer_behind_it():
    names = "DateStyle client_encoding TimeZone standard_conforming_strings application_name"
    reported = dict.fromkeys(["server_version", *names.split(), "IntervalStyle"], "")
    assert recognise_proxy("db", reported).name == "PgBouncer"
    assert recognise_proxy("ep-a-pooler.aws.neon.tech", reported).name == "Neon"


async def test_statement_mode_is_refused_by_name(needs_pgbouncer, pg_server):
    with temporary_pgbouncer(pg_server, settings={"pool_mode": "statement"}) as bouncer:
        error = await refusal(bouncer.dsn)
    assert ("is in statement mode" in str(error), error.retryable) == (True, False)


async def test_a_failed_commit_after_lock_table_leaves_no_tenant_on_a_freed_session(pg_dsn, admin):
    await admin.execute("""
        create table once (n int unique deferrable initially deferred); grant all on once to member
    """)
    who = f"select current_user || coalesce(({TENANT}), '')"
    async with (
        open_fault_proxy(pg_dsn, imitate="pooler") as proxy,
        client_of(proxy.dsn) as other,
        open_pool(proxy.dsn, size=1) as pool,
    ):
        before = await other.values(who)
        with pytest.raises(asyncpg.UniqueViolationError):
            async with pool.transaction(settings={"app.tenant": "a"}, role="member") as tx:
                await tx.execute("lock once")
                await tx.execute("insert into once values (1), (1)")
        await all_idle(pool)
        assert await other.values(who, who, who) == before * 3


@pytest.mark.parametrize(
    "failure",
    [asyncpg.UniqueViolationError, asyncpg.SerializationError, asyncpg.DivisionByZeroError],
)
async def test_a_failed_commit_leaves_nothing_on_a_freed_session(pg_dsn, admin, failure):
    await admin.execute("create table once (id serial, n int unique deferrable initially deferred)")
    locks = "select count(*) from pg_locks where locktype = 'advisory' and database = "
    locks += "(select oid from pg_database where datname = current_database())"
    async with (
        open_fault_proxy(pg_dsn, imitate="pooler") as proxy,
        open_pool(proxy.dsn, size=2) as pool,
    ):
        with pytest.raises(failure):
            isolation = "serializable" if failure is asyncpg.SerializationError else None
            async with pool.transaction(isolation=isolation) as tx:
                await tx.execute("""
                    prepare litter as select 1; insert into once (n) values (1); table items;
                    select pg_advisory_lock(-1), pg_advisory_lock_shared(-2, 3)
                """)
                if failure is asyncpg.UniqueViolationError:
                    await tx.execute("insert into once (n) values (1)")
                elif failure is asyncpg.DivisionByZeroError:
                    await tx.execute("declare c cursor with hold for select 1 / (random() * 0)")
                else:
                    skew = "table once; insert into items values (1)"
                    await admin.execute(skew, isolation="serializable")
        await all_idle(pool)
        assert await admin.fetchval(locks) == 0
        async with pool.transaction() as one, pool.transaction() as two:
            for tx in (one, two):
                assert not await tx.fetch("select from pg_prepared_statements where from_sql")
                with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
                    async with tx.savepoint():
                        await tx.fetchval("select currval('once_id_seq')")


async def test_autocommit_leaves_no_state_on_a_session_that_may_be_freed(pg_dsn):
    async with (
        open_fault_proxy(pg_dsn, imitate="pooler") as proxy,
        open_pool(proxy.dsn, size=1) as pool,
    ):
        for sql in (
            "set role member",
            "create temp table t ()",
            "select set_config('a.b', '1', false)",
        ):
            with pytest.raises(ValueError, match="direct connection"):
                await pool.execute(f"{sql}; select 1", autocommit=True)
        script = "begin; set local role member; update items set id = 1; commit"
        assert await pool.execute(script, autocommit=True) == "COMMIT"
        with pytest.raises(ValueError, match="may lend"):
            await pool.execute("select", autocommit=True, role="member")


async def test_an_advisory_lock_is_held_until_commit_behind_a_pooler_that_frees(pg_dsn, admin):
    async with open_fault_proxy(pg_dsn, imitate="pooler") as proxy:
        async with open_pool(proxy.dsn, size=1) as pool:
            # A held cursor's query runs at COMMIT, after all that the pool sends before it.
            await admin.execute("""
                create function note_locks() returns void language plpgsql as $$ begin
                    raise notice '%', (select string_agg(concat_ws(' ', classid, objid, mode), ', '
                        order by objsubid) from pg_locks
                        where locktype = 'advisory' and pid = pg_backend_pid());
                end $$
            """)
            async with pool.transaction(isolation="serializable") as tx:
                await tx.execute("select pg_advisory_lock(-1), pg_advisory_lock_shared(-2, 3)")
                await tx.execute("select note_locks()")
                await tx.execute("declare at_commit cursor with hold for select note_locks()")
            before, at_commit = (notice.message for notice in tx.notices)
            assert before == at_commit != "<NULL>"


@asynccontextmanager
async def behind_late_cancels(dsn):
    async with open_fault_proxy(dsn, imitate="proxy") as proxy:
        proxy.forward_cancels_late(0)
        async with open_pool(proxy.dsn, size=1, grace=30) as pool:
            yield proxy, pool


@pytest.mark.parametrize("call", ["fetch", "execute"])
async def test_a_late_cancel_that_lands_keeps_the_connection(pg_dsn, admin, call):
    async with behind_late_cancels(pg_dsn) as (proxy, pool):
        async with cancelled_at(waiting_for, admin):
            await getattr(pool, call)(FOREVER)
        assert await pool.fetchval("select 1") == 1
        # A machine too busy to answer within the pause gets a second request.
        assert pool.statistics().logins == 1 or proxy.cancels > 1


@pytest.mark.parametrize("ends_by", ["itself", "statement_timeout"])
async def test_a_cancel_that_a_proxy_still_holds_never_hits_the_next_query(pg_dsn, admin, ends_by):
    async def lock_and_release():
        await waiting_for(admin, "advisory")
        hold.release()
        await trio.sleep(0.2)  # nothing announces that a signal has missed
        await locker.execute("select pg_advisory_unlock(2)")

    settings = {"statement_timeout": 700} if ends_by == "statement_timeout" else {}
    async with behind_late_cancels(pg_dsn) as (proxy, pool), admin.transaction() as locker:
        await locker.execute("select pg_advisory_lock(1), pg_advisory_lock(2)")
        hold = proxy.hold_cancels()
        async with cancelled_at(proxy.watch(b"xact_lock").reached):
            await pool.execute("select pg_advisory_xact_lock(1)", settings=settings)
        await hold.reached()
        if ends_by == "itself":
            await locker.execute("select pg_advisory_unlock(1)")
        async with pool.transaction() as tx, trio.open_nursery() as nursery:
            nursery.start_soon(lock_and_release)
            await tx.execute("select pg_advisory_xact_lock(2)")
        assert pool.statistics().logins == 2


# Pgpool-II, at its most eager to use the standby.
EAGER = {
    "backend_weight0": 0,
    "write_function_list": "nextval",
    "disable_load_balance_on_write": "off",
    "num_init_children": 8,
}


@pytest.fixture(scope="module")
def nodes(needs_pgpool):
    with temporary_server() as primary:
        primary.sql("create table notes (tenant text); create role member; create schema shop")
        with primary.standby() as standby:
            yield primary, standby


@pytest.fixture(scope="module")
def eager(nodes):
    with temporary_pgpool(nodes[0], standby=nodes[1], settings=EAGER) as pgpool:
        yield pgpool


async def test_pgpool_is_recognised_though_it_passes_the_process_id_on(nodes, eager):
    assert await found_at(eager.dsn) == ("Pgpool-II", False)
    assert "ERROR" not in nodes[0].log_path.read_text() + eager.log_path.read_text()


async def test_a_tenant_reaches_every_node_of_pgpool(nodes, eager):
    read = """select current_user::text, current_setting('app.tenant', true),
        current_schemas(false)::text, inet_server_port()"""
    async with open_pool(eager.dsn, size=1) as pool:
        for tenant in ("a", "it's \\ b"):
            settings = {"app.tenant": tenant, "search_path": "shop, public"}
            async with pool.transaction(settings=settings) as tx:
                assert await tx.fetchval(f"insert into notes {TENANT} returning tenant") == tenant
                await tx.execute("set local role member")
                assert await tx.fetchrow(read) == ("member", tenant, "{public}", nodes[1].port)
            assert await pool.fetchval(TENANT) == ""
        await pool.execute(f"insert into notes {TENANT}", autocommit=True, settings=settings)
    assert nodes[0].sql("select count(*) from notes where tenant like 'it%'").strip() == "2"


async def test_pgpool_keeps_reads_on_the_primary_after_a_savepoint_and_in_autocommit(nodes):
    port = "select inet_server_port()"
    with temporary_pgpool(nodes[0], standby=nodes[1], settings={"num_init_children": 2}) as pgpool:
        async with open_pool(pgpool.dsn, size=1) as pool:
            seen = [await pool.fetchval(port, autocommit=True) for _ in range(20)]
            async with pool.transaction() as tx:
                with pytest.raises(KeyError):
                    async with tx.savepoint():
                        raise KeyError
                seen += [await tx.fetchval(port) for _ in range(20)]
    assert set(seen) == {nodes[0].port}


async def test_a_savepoints_rollback_reaches_every_node_of_pgpool(nodes, eager):
    read = "select current_setting('app.tenant'), inet_server_port()"
    async with open_pool(eager.dsn, size=1) as pool:
        async with pool.transaction(settings={"app.tenant": "a"}, replica=True) as tx:
            with pytest.raises(KeyError):
                async with tx.savepoint(settings={"app.tenant": "b"}):
                    raise KeyError
            assert await tx.fetchrow(read) == ("a", nodes[1].port)


async def test_a_scripts_settings_and_savepoints_reach_every_node_of_pgpool(nodes, eager):
    read = "select current_setting('app.tenant'), inet_server_port()"
    async with open_pool(eager.dsn, size=1) as pool:
        async with pool.transaction(settings={"app.tenant": "a"}, replica=True) as tx:
            await tx.execute("select 1; set local app.tenant = 'b'")
            assert await tx.fetchrow(read) == ("b", nodes[1].port)
            await tx.execute("savepoint mine")
            with pytest.raises(asyncpg.UndefinedObjectError):
                await tx.execute("set local nonsense = 1")
            assert await tx.execute("rollback to mine; release mine") == "RELEASE"
            assert await tx.fetchrow(read) == ("b", nodes[1].port)


async def test_the_reset_reaches_every_node_of_pgpool(nodes, eager):
    def locks():
        count = "select count(*) from pg_locks where locktype = 'advisory'"
        return [int(node.sql(count)) for node in nodes]

    async with open_pool(eager.dsn, size=1) as pool:
        async with pool.transaction() as tx:
            await tx.execute("select pg_advisory_lock(1), set_config('app.tenant', 'a', false)")
            await tx.execute("/*NO LOAD BALANCE*/ select pg_advisory_lock(1)")
            assert locks() == [1, 1]
        assert await pool.fetchval(TENANT) == ""
        assert (locks(), pool.statistics().logins) == ([0, 0], 1)


async def test_a_pgpool_that_caches_results_is_refused(nodes):
    settings = {
        "memory_cache_enabled": "on",
        "memqcache_oiddir": "/nonexistent",
        "num_init_children": 2,
    }
    with temporary_pgpool(nodes[0], settings=settings) as pgpool:
        error = await refusal(pgpool.dsn)
    assert ("memory_cache_enabled" in str(error), error.retryable) == (True, False)


async def test_a_pgpool_in_raw_mode_keeps_tenants_apart(nodes):
    settings = {"backend_clustering_mode": "raw", "num_init_children": 3}
    left = f"select ({TENANT}), current_user::text, count(*) from pg_locks where objid = 7"
    with temporary_pgpool(nodes[0], settings=settings) as pgpool:
        async with open_pool(pgpool.dsn, size=1) as pool:
            for tenant in "ab":
                async with pool.transaction(settings={"app.tenant": tenant}, role="member") as tx:
                    await tx.execute("select pg_advisory_lock(7); set app.tenant = 'left'")
                    assert await tx.fetchrow(left) == ("left", "member", 1)
                assert await pool.fetchrow(left) == ("", pgpool.user, 0)
                assert await pool.fetchval(TENANT, settings={"app.tenant": tenant}) == tenant
            with pytest.raises(ValueError, match="raw mode"):
                await pool.execute("insert into notes values ($1)", "raw", autocommit=True)
            await pool.execute("insert into notes values ('raw')", autocommit=True)
            assert await pool.fetchval("select count(*) from notes where tenant = 'raw'") == 1
            assert pool.statistics().logins == 1


@pytest.mark.parametrize("mode", ["native_replication", "snapshot_isolation", "slony"])
async def test_a_pgpool_that_cannot_carry_the_reset_is_refused(nodes, mode):
    settings = {"backend_clustering_mode": mode, "num_init_children": 2}
    with temporary_pgpool(nodes[0], settings=settings) as pgpool:
        error = await refusal(pgpool.dsn)
    assert (f"is in {mode} mode" in str(error), error.retryable) == (True, False)


async def test_an_unknown_pooler_gets_nothing_that_pgdog_mishandles(logged_server):
    async with (
        open_fault_proxy(logged_server.dsn, imitate="pooler") as proxy,
        open_pool(proxy.dsn, size=1) as pool,
    ):
        async with pool.transaction() as tx:
            await tx.execute("create temp table litter ()")
        assert await pool.fetchval("select count(*) from pg_class where relname = 'litter'") == 0
    log = logged_server.log_path.read_text()
    assert not re.search(r"statement: .*;|(statement|<unnamed>): (UNLISTEN|DISCARD)", log)
    assert "UNLISTEN" in log
