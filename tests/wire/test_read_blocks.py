"""A block that only read exits without waiting for its COMMIT. Any other block waits."""

import pytest
import trio

from trio_pgpool import CommitUnknown, ConnectionLost, Statement, open_pool

from ..support import COMMIT, all_idle, kill_sessions, quiet, until

READ = "select secret from secrets where secret > $1"
TENANT = {"settings": {"app.tenant": "a"}, "role": "member"}
OBJECTS = """
    create function notify() returns int language sql as $$ select 1 from pg_notify('news', '') $$;
    create view notifying as select notify();
    create function write() returns int language sql as $$
        insert into items select coalesce(max(id), 0) + 1 from items returning id $$;
    create view writing as select write()
"""


async def block(pool, *statements, **options):
    async with pool.transaction(**options) as tx:
        assert await tx.fetchval(READ, "") == "of a"
        for sql in statements:
            await tx.fetch(sql)


async def test_a_block_that_only_read_exits_once_its_commit_is_sent(pool, proxy, admin):
    for _ in range(3):
        await block(pool, "table items", **TENANT)
    await all_idle(pool)
    fault = proxy.hold_reply(COMMIT)
    await block(pool, "table items", **TENANT)
    # The server has the COMMIT already, so even code that blocks the event loop frees its locks.
    await fault.reached()
    await admin.execute("lock table items")
    fault.release()
    assert await pool.fetchval("select current_user = session_user")


async def test_a_read_of_anonymous_records_does_not_wait_for_its_commit(other, proxy):
    await other("create type mood as enum ('calm')")
    sql = "select (1, 'calm'::mood)"
    async with open_pool(proxy.dsn, size=1) as pool:
        for _ in range(3):
            assert await pool.fetchval(sql) == (1, "calm")
        await all_idle(pool)
        fault = proxy.lose_reply(COMMIT)
        assert await pool.fetchval(sql) == (1, "calm")
        await fault.reached()


@pytest.mark.parametrize(
    ("sql", "options"),
    [
        ("select write()", {}),
        ("table writing", {}),
        ("table notifying", {}),
        ("select pg_notify('news', '')", {}),
        ("select pg_current_xact_id()", {}),
        ("select from secrets for share", {}),
        ("select pg_advisory_xact_lock(1)", {}),
        ("lock table items in access share mode", {}),
        ("declare held cursor with hold for select 1", {}),
        ("select 1", {"isolation": "serializable"}),
    ],
)
async def test_any_other_block_waits(other, dsn, proxy, sql, options):
    await other(OBJECTS)
    async with open_pool(proxy.dsn, size=1) as pool:
        for _ in range(2):
            await block(pool, sql, **options)
        await all_idle(pool)
        proxy.lose_reply(COMMIT)
        try:
            await block(pool, sql, **options)
        except CommitUnknown:  # it had no transaction id
            return
        assert pool.statistics().commits_settled == 1


async def test_a_block_that_is_serializable_by_default_waits(pg_proxy):
    async with open_pool(
        pg_proxy.dsn + "?default_transaction_isolation=serializable", size=1
    ) as pool:
        await block(pool)
        await all_idle(pool)
        pg_proxy.lose_reply(COMMIT)
        with pytest.raises(CommitUnknown):
            await block(pool)


async def test_a_block_waits_if_a_view_has_only_just_come_to_write(trusting, pg_proxy, other):
    await other(f"{OBJECTS}; create view changing as select 1 as write")
    async with open_pool(pg_proxy.dsn, size=1) as pool:
        await block(pool, "table changing")
        await other("create or replace view changing as select write()")
        await all_idle(pool)
        pg_proxy.lose_reply(COMMIT)
        with pytest.raises(CommitUnknown):
            await block(pool, "table changing")


async def test_a_connection_that_is_known_to_be_lost_still_raises(pg_dsn, admin):
    async with open_pool(pg_dsn, size=1) as pool:
        with pytest.raises(ConnectionLost):
            async with pool.transaction() as tx:
                await tx.fetch(READ, "")
                await kill_sessions(admin)


async def read_by_cursor(tx):
    return [row async for row in tx.cursor("select 1")]


@pytest.mark.parametrize(
    "read",
    [
        lambda tx: tx.fetch("select 1"),
        lambda tx: tx.batch([Statement("select 1")] * 2),
        lambda tx: tx.fetchmany("select 1", [(), ()]),
        read_by_cursor,
    ],
)
async def test_a_reply_counts_though_the_link_closes_just_behind_it(pg_dsn, admin, pg_server, read):
    async def end_session_behind_reply():
        # The loop stands still meanwhile, so the reply and the session's end are read together.
        pg_server.sql(f"""do $$ begin
            while (select state <> 'idle in transaction' or query_start = '{started}'
                from pg_stat_activity where pid = {pid}) loop perform pg_stat_clear_snapshot();
            end loop;
            perform pg_terminate_backend({pid}, 30000);
        end $$""")

    async with open_pool(pg_dsn, size=1) as pool:
        await pool.run_transaction(read)
        await quiet(admin)
        with pytest.raises(ConnectionLost):
            async with pool.transaction() as tx:
                pid = await tx.fetchval("select pg_backend_pid()")
                started = await admin.fetchval(
                    "select query_start::text from pg_stat_activity where pid = $1", pid
                )
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(end_session_behind_reply)
                    rows = await read(tx)
        assert rows
        await until(lambda: pool.statistics().idle)
