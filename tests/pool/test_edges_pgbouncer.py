"""What PgBouncer's other clients could suffer from us."""

import contextlib

import asyncpg
import pytest
import trio

from trio_pgpool import ConnectError, open_pool
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer

from .support import OTHERS, database_of, meanwhile, until, waiting_for


@pytest.mark.parametrize("ending", ["commit", "rollback", "failed commit", "autocommit"])
async def test_hanging_up_during_the_reset_ends_the_session(
    bouncer, pg_server, pg_dsn, admin, ending
):
    """Or PgBouncer would lend it out with our replies still to come."""
    dsn = bouncer.url(database=database_of(pg_dsn))
    await admin.execute("create table once (n int unique deferrable initially deferred)")

    async def end():
        with contextlib.suppress(Exception):
            if ending == "autocommit":
                await pool.execute("select", autocommit=True)
                return
            async with pool.transaction() as tx:
                await tx.execute("insert into once values (1), ($1)", 1 + (ending == "commit"))
                if ending == "rollback":
                    raise KeyError

    async with open_fault_proxy(dsn) as proxy, open_pool(proxy.dsn, size=1, grace=30) as pool:
        # With this, the reset's DISCARD TEMP has a table to drop, and waits for our lock on it.
        psql = [pg_server.bindir / "psql", "-Xq", "-c", "create temp table litter ()", dsn]
        await trio.run_process(psql)
        table = await admin.fetchval(
            "select oid::regclass::text from pg_class where relname = 'litter'"
        )
        pid = await admin.fetchval(f"select pid {OTHERS}")
        async with admin.transaction() as locker, meanwhile(end):
            await locker.execute(f"lock {table}")
            await waiting_for(admin, "relation")
            await pool_hangs_up(proxy, bouncer)
        await until(lambda: admin.fetchval(f"select count(*) = 0 {OTHERS} and pid = $1", pid))


async def pool_hangs_up(proxy, bouncer):
    seen = bouncer.log_path.read_text().count("client unexpected eof")
    proxy.cut()
    await until(lambda: bouncer.log_path.read_text().count("client unexpected eof") > seen)


async def test_a_failed_commit_leaves_no_notice_of_ours(pool):
    await pool.execute("create table once (n int unique deferrable initially deferred)")
    with pytest.raises(asyncpg.UniqueViolationError):
        async with pool.transaction() as tx:
            await tx.execute("insert into once values (1), (1)")
    await pool.execute("select")
    assert tx.notices == []


@pytest.mark.parametrize("preset", ["role member", "work_mem = '7MB'", "role none"])
async def test_what_a_session_came_with_is_not_dropped_silently(
    needs_pgbouncer, pg_server, pg_dsn, caplog, preset
):
    with temporary_pgbouncer(pg_server, settings={"default_pool_size": 1}) as bouncer:
        dsn = bouncer.url(database=database_of(pg_dsn))
        await trio.run_process([pg_server.bindir / "psql", "-Xq", "-c", f"set {preset}", dsn])
        refusal = pytest.raises(ConnectError, match="came with the role 'member'")
        with refusal if "member" in preset else contextlib.nullcontext():
            async with open_pool(dsn, size=2):
                pass
    assert caplog.text.count("set, which the reset drops") == ("work_mem" in preset)
