"""A leader that has lost its lock commits nothing once another has entered."""

from contextlib import asynccontextmanager

import pytest
import trio

from trio_pgpool import LockLost, PoolError, Statement, is_retryable, open_lock, open_pool
from trio_pgpool.testing import open_fault_proxy, temporary_server

from .support import COMMIT, all_idle, database_of, meanwhile, stored, until

PUT = "insert into items values ($1)"
END_LEADER = """select pg_terminate_backend(pid, 10000) from pg_stat_activity
    where application_name = 'leader' and datname = current_database()"""


@asynccontextmanager
async def leader_that_hears_nothing(dsn):
    """Like a process that is paused, it does not learn that its lock's session has ended."""
    async with open_fault_proxy(dsn + "?application_name=leader") as proxy:
        async with open_lock(proxy.dsn, "job", health_interval=600) as lock:
            proxy.freeze()
            try:
                yield lock
            finally:
                proxy.thaw()


async def test_a_deposed_leader_commits_nothing(pool, proxy, direct_dsn, admin):
    async def block(**options):
        async with pool.transaction(**options) as tx:
            await tx.execute(PUT, 2)

    async with leader_that_hears_nothing(direct_dsn) as old:
        await pool.execute(PUT, 1, fence=old)
        await admin.execute(END_LEADER)
        async with open_lock(direct_dsn, "job") as new:
            for call in (
                lambda: block(fence=old),
                lambda: block(fence=old, isolation="serializable", role="member"),
                lambda: pool.execute(PUT, 2, fence=old),
                lambda: pool.run_transaction(lambda tx: tx.execute(PUT, 2), fence=old),
                lambda: pool.batch([Statement(PUT, [2])], fence=old),
                lambda: pool.copy_records_to_table("items", records=[(2, "")], fence=old),
                lambda: pool.fetchval("select $1::int", 1, fence=old),
            ):
                with pytest.raises(LockLost, match="'job'") as caught:
                    await call()
                assert not is_retryable(caught.value)
            await pool.execute(PUT, 3, fence=new, role="member")
    assert (await stored(pool), proxy.logins) == ([1, 3], 1)


async def test_a_commit_that_is_delayed_on_its_way_is_refused(pool, proxy, direct_dsn, admin):
    async def take_over():
        await delayed.reached()
        await admin.execute(END_LEADER)
        async with open_lock(direct_dsn, "job"):
            delayed.release()
            await done.wait()

    done = trio.Event()
    async with leader_that_hears_nothing(direct_dsn) as old:
        delayed = proxy.hold_request(COMMIT)
        async with meanwhile(take_over):
            with pytest.raises(LockLost):
                await pool.execute(PUT, 1, fence=old)
            done.set()
    assert await stored(admin) == []


async def test_the_next_leader_waits_for_a_commit_that_has_passed_the_fence(pg_dsn, admin):
    await admin.execute("""
        create function late() returns trigger language plpgsql as $$ begin
            perform pg_advisory_xact_lock(1); return null; end $$;
        create constraint trigger late after insert on items initially deferred
            for each row execute function late()""")
    seen = []

    async def take_over():
        async with open_lock(proxy.dsn, "job"):
            seen.append(await stored(admin))

    async with (
        open_fault_proxy(pg_dsn) as proxy,
        open_pool(pg_dsn, size=1) as pool,
        leader_that_hears_nothing(pg_dsn) as old,
        trio.open_nursery() as nursery,
        admin.transaction() as blocker,
    ):
        await blocker.execute("select pg_advisory_xact_lock(1)")
        nursery.start_soon(lambda: pool.execute(PUT, 1, fence=old))
        await until(lambda: admin.fetchval("select count(*) from pg_locks where not granted"))
        await admin.execute(END_LEADER)
        nursery.start_soon(take_over)
        with trio.fail_after(10):
            for _ in range(3):
                await proxy.watch(b"pg_try_advisory_lock").reached()
    assert seen == [[1]]


async def test_the_next_leader_waits_until_the_last_term_has_ended(pg_dsn, admin):
    """A session that ends frees its locks one by one. Here another holds on to the term's."""
    terms = """select classid::int, objid::int from pg_locks where objsubid = 2
        and database = (select oid from pg_database where datname = current_database())"""
    async with open_lock(pg_dsn, "job"):
        term = await admin.fetchrow(terms)
    entered = []

    async def take_over():
        async with open_lock(proxy.dsn, "job"):
            entered.append(True)

    async with (
        open_fault_proxy(pg_dsn) as proxy,
        trio.open_nursery() as nursery,
        admin.transaction() as tx,
    ):
        await tx.execute("select pg_advisory_xact_lock($1::int, $2::int)", *term)
        nursery.start_soon(take_over)
        with trio.fail_after(10):
            for _ in range(3):
                await proxy.watch(b"pg_try_advisory_lock").reached()
        assert not entered
    assert entered


async def test_a_fence_adds_no_round_trip_and_a_lost_commit_is_settled(pool, proxy, direct_dsn):
    async with open_lock(direct_dsn, "job") as lock:
        await pool.execute(PUT, 1, fence=lock)
        await all_idle(pool)
        before = proxy.round_trips
        await pool.execute(PUT, 2, fence=lock)
        assert proxy.round_trips - before == 2
        await all_idle(pool)
        proxy.lose_reply(COMMIT)
        await pool.execute(PUT, 3, fence=lock)
    with pytest.raises(LockLost):
        await pool.execute(PUT, 4, fence=lock)
    assert await stored(pool) == [1, 2, 3]


async def test_a_fence_that_could_not_hold_is_refused(pg_pool, pg_dsn, pg_server):
    async with open_lock(pg_dsn, "job") as lock:
        with pytest.raises(ValueError, match="replica=True"):
            pg_pool.transaction(fence=lock, replica=True)
        with pytest.raises(ValueError, match="fence needs a transaction"):
            await pg_pool.execute(PUT, 1, fence=lock, autocommit=True)
        with pytest.raises(TypeError, match="open_lock"):
            pg_pool.transaction(fence=lock.token)
    async with open_lock(pg_server.dsn, database_of(pg_dsn)) as elsewhere:
        with pytest.raises(ValueError, match="database 'postgres'"):
            await pg_pool.execute(PUT, 1, fence=elsewhere)
    assert await stored(pg_pool) == []


async def test_the_token_rises_across_a_crash_and_a_failover():
    async def enter(server):
        async with open_lock(server.dsn, "job") as lock:
            tokens.append(lock.token)

    tokens = []
    with temporary_server({"wal_writer_delay": "10s"}) as server, server.standby() as standby:
        standby.sql("alter system set primary_conninfo = ''; select pg_reload_conf()")
        await until(lambda: not standby.sql("select 1 from pg_stat_wal_receiver"))
        for _ in range(3):
            await enter(server)
        server.restart("immediate")
        await enter(server)
        standby.promote()
        await enter(standby)
    assert tokens == sorted(set(tokens))
    assert tokens[0] > 0
    assert tokens[-1] < 2**63


async def test_without_the_wal_functions_there_is_a_fence_but_no_token(
    pg_server, pg_dsn, pg_pool, role
):
    await pg_pool.execute("revoke execute on function pg_walfile_name from public")
    dsn = pg_server.url(user=role, password="first", database=database_of(pg_dsn))
    async with open_lock(dsn, "job") as lock:
        await pg_pool.execute(PUT, 1, fence=lock)
        with pytest.raises(PoolError, match="pg_walfile_name"):
            _ = lock.token
    assert await stored(pg_pool) == [1]
