"""When the answer to COMMIT is lost, the caller learns the truth, or that it cannot be known."""

import io
import os
import signal
from contextlib import asynccontextmanager

import asyncpg
import pytest
import trio
import trio.testing

from trio_pgpool import (
    CommitUnknown,
    ConnectionLost,
    PoolTimeout,
    Statement,
    is_retryable,
    open_listener,
    open_pool,
)
from trio_pgpool.testing import ServerError, open_fault_proxy, temporary_server

from ..support import (
    COMMIT,
    all_idle,
    cancelled_at,
    commit_never_arrives,
    database_of,
    meanwhile,
    stored,
    until,
)

PUT = "insert into items values ($1)"
ITEMS = "create table items (id int primary key, note text)"
QUICK = {"size": 1, "reconnect_delay": (0.01, 0.05)}
QUESTION = b"pg_xact_status"
blocking = trio.to_thread.run_sync

pytestmark = pytest.mark.usefixtures("steady_catalog")


async def in_a_savepoint(tx):
    async with tx.savepoint():
        await tx.execute(PUT, 1)


async def by_a_cursor(tx):
    await anext(tx.cursor(PUT + " returning id", 1))


async def after_a_write_that_found_no_row(tx):
    await tx.execute("delete from items where id = $1", 7)
    await tx.execute(PUT, 1)


async def with_a_notice(tx):
    await tx.execute("do $$ begin raise notice 'hello'; insert into items values (1); end $$")


async def with_another_date_style(tx):
    await tx.execute("set datestyle = 'German'; set timezone = 'Asia/Tokyo'")
    await tx.execute(PUT, 1)


async def after_deallocate(tx):
    await tx.execute("deallocate all")
    await tx.execute("insert into items values (1)")


async def in_a_batch_that_ends_with_release(tx):
    await tx.batch([Statement("savepoint a"), Statement(PUT, [1]), Statement("release a")])


WRITES = {
    "statement": lambda tx: tx.execute(PUT, 1),
    "first row": lambda tx: tx.fetchval(PUT + " returning id", 1),
    "no arguments": lambda tx: tx.execute("insert into items values (1)"),
    "script": lambda tx: tx.execute("lock items; insert into items values (1); notify done"),
    "executemany": lambda tx: tx.executemany(PUT, [(1,)]),
    "batch": lambda tx: tx.batch([Statement(PUT, [1]), Statement("notify done")]),
    "records": lambda tx: tx.copy_records_to_table("items", records=[(1, None)]),
    "file": lambda tx: tx.copy_to_table("items", source=io.BytesIO(b"1\t\\N\n")),
    "copy out": lambda tx: tx.copy_from_query(PUT + " returning id", 1, output=io.BytesIO()),
    **{
        write.__name__: write
        for write in (
            in_a_savepoint,
            by_a_cursor,
            after_a_write_that_found_no_row,
            with_a_notice,
            after_deallocate,
            with_another_date_style,
            in_a_batch_that_ends_with_release,
        )
    },
}


async def test_each_kind_of_write_is_settled_both_ways(proxy, admin):
    async with open_pool(proxy.dsn, **QUICK) as pool:
        for name, write in WRITES.items():
            await all_idle(pool)
            with pytest.raises(ConnectionLost, match="rolled it back") as caught:
                async with commit_never_arrives(proxy), pool.transaction() as tx:
                    await write(tx)
            assert is_retryable(caught.value)
            assert await stored(admin) == [], name

            async with pool.transaction() as tx:
                await write(tx)
                proxy.lose_reply(COMMIT)
            assert await admin.fetch("delete from items returning id") == [(1,)], name
        assert pool.statistics().commits_settled == 2 * len(WRITES)
        assert proxy.peak_sessions == 1


async def refused_in_a_savepoint(tx):
    with pytest.raises(asyncpg.NotNullViolationError):
        async with tx.savepoint():
            await tx.execute(PUT, None)


async def refused_in_a_savepoint_in_sql(tx):
    await tx.execute("savepoint a")
    with pytest.raises(asyncpg.NotNullViolationError):
        await tx.execute(PUT, None)
    await tx.execute("rollback to a")


async def test_a_write_that_changes_no_row_is_settled_both_ways(proxy, admin):
    async with open_pool(proxy.dsn, **QUICK) as pool:
        for write in (
            lambda tx: tx.execute("update items set note = '' where id = $1", 7),
            lambda tx: tx.execute("select 1; delete from items"),
            lambda tx: tx.fetch("with gone as (delete from items returning id) table gone"),
            lambda tx: tx.executemany("insert into items select $1 where false", [(7,)] * 9),
            lambda tx: tx.copy_records_to_table("items", records=[]),
            refused_in_a_savepoint,
            refused_in_a_savepoint_in_sql,
        ):
            await all_idle(pool)
            with pytest.raises(ConnectionLost, match="rolled it back"):
                async with commit_never_arrives(proxy), pool.transaction() as tx:
                    await write(tx)
            async with pool.transaction() as tx:
                await write(tx)
                proxy.lose_reply(COMMIT)
        assert pool.statistics().commits_settled == 14


async def test_a_trigger_that_notifies_for_no_row_does_so_once(pool, proxy, admin, direct_dsn):
    await admin.execute("""
        create function tell() returns trigger language plpgsql as $$ begin
            perform pg_notify('news', current_setting('app.call')); return null; end $$;
        create trigger tell after update on items execute function tell()""")
    update = lambda tx: tx.execute("update items set note = $1", "")  # noqa: E731
    async with open_listener(direct_dsn, "news") as listener:
        async with commit_never_arrives(proxy):
            await pool.run_transaction(update, settings={"app.call": "repeated"})
        await all_idle(pool)
        proxy.lose_reply(COMMIT)
        await pool.run_transaction(update, settings={"app.call": "committed"})
        await admin.execute("notify news, 'last'")
        heard = [(await listener.receive()).payload for _ in range(3)]
    assert heard == ["repeated", "committed", "last"]


async def test_a_query_takes_no_id_for_the_question(pool):
    async with pool.transaction() as tx:
        await tx.execute("select pg_sleep(0); select from items for update")
        await tx.fetch("with locked as (select 1 as delete from items for update) table locked")
        assert await tx.fetchval("select pg_current_xact_id_if_assigned()") is None


async def test_a_read_only_transaction_that_may_have_notified_is_not_repeated(pool, proxy):
    proxy.lose_reply(COMMIT)
    with pytest.raises(CommitUnknown, match="NOTIFY"):
        await pool.execute("notify news", read_only=True)


async def test_single_calls_batches_and_tickets_are_settled(pool, proxy):
    async def submit():
        return await (await pool.submit([Statement(PUT, [3])])).result()

    for call in (lambda: pool.execute(PUT, 1), lambda: pool.batch([Statement(PUT, [2])]), submit):
        await all_idle(pool)
        proxy.lose_reply(COMMIT)
        assert await call()
    assert (await stored(pool), pool.statistics().commits_settled) == ([1, 2, 3], 3)


async def test_run_transaction_repeats_only_what_was_rolled_back(pool, proxy):
    add = lambda tx: tx.execute("insert into items select count(*) from items")  # noqa: E731
    async with commit_never_arrives(proxy):
        await pool.run_transaction(add)
    await all_idle(pool)
    proxy.lose_reply(COMMIT)
    await pool.run_transaction(add)
    assert (await stored(pool), pool.statistics().commits_settled) == ([0, 1], 2)


async def test_the_question_does_not_wait_in_the_queue(pool, proxy):
    settled = trio.Event()

    async def hog():
        async with pool.transaction():
            await settled.wait()

    async with trio.open_nursery() as nursery:
        async with pool.transaction() as tx:
            await tx.execute(PUT, 1)
            nursery.start_soon(hog)
            await until(lambda: pool.statistics().tasks_waiting)
            proxy.lose_reply(COMMIT)
        settled.set()
    assert await stored(pool) == [1]


async def test_another_connection_asks_if_no_login_succeeds(proxy):
    async with open_pool(proxy.dsn, size=2, grace=2) as pool:
        async with pool.transaction() as tx:
            await tx.execute(PUT, 1)
            proxy.refuse()
            proxy.lose_reply(COMMIT)
        assert await stored(pool) == [1]


async def test_a_question_whose_own_link_is_cut_is_asked_again(pool, proxy):
    async with pool.transaction() as tx:
        await tx.execute(PUT, 1)
        proxy.lose_reply(COMMIT)
        proxy.lose_reply(QUESTION)
    assert (await stored(pool), proxy.logins) == ([1], 3)


async def test_a_long_back_off_does_not_outlast_grace(pg_proxy):
    async with open_pool(pg_proxy.dsn, size=1, reconnect_delay=(600, 600)) as pool:
        pg_proxy.lose_reply(COMMIT)
        assert await pool.execute(PUT, 1) == "INSERT 0 1"


async def test_closing_waits_for_a_verdict(proxy, admin):
    async with trio.open_nursery() as outside, open_pool(proxy.dsn, size=1) as pool:
        lost = proxy.lose_reply(COMMIT)
        outside.start_soon(pool.execute, PUT, 1)
        await lost.reached()
    assert await stored(admin) == [1]


async def test_a_cancelled_commit_that_is_never_answered_is_settled(proxy, admin):
    async with open_pool(proxy.dsn, size=1, grace=2) as pool:
        async with cancelled_at(proxy.hold_reply(COMMIT).reached):
            status = await pool.execute(PUT, 1)
    assert (status, await stored(admin)) == ("INSERT 0 1", [1])


async def test_a_backend_that_never_got_the_commit_is_ended(pg_proxy, admin):
    async with open_pool(pg_proxy.dsn, size=1, grace=2) as pool:
        hold = pg_proxy.hold_request(COMMIT)
        with pytest.raises(ConnectionLost, match="rolled it back"):
            async with cancelled_at(hold.reached):
                await pool.execute(PUT, 1)
        hold.release()
        await pool.execute(PUT, 1)


@pytest.mark.parametrize("succeeds", [True, False])
async def test_a_commit_that_is_still_under_way(pool, proxy, admin, route, succeeds):
    """Behind a pooler it is waited for. Directly, the next login ends its backend."""
    await admin.execute(f"""
        create function late() returns trigger language plpgsql as $$ begin
            perform pg_advisory_xact_lock(1); assert {succeeds}; return null; end $$;
        create constraint trigger late after insert on items initially deferred
            for each row execute function late()""")
    locked, outcome = trio.Event(), "committed"

    async def hold_it_up():
        async with admin.transaction() as tx:
            await tx.execute("select pg_advisory_xact_lock(1)")
            locked.set()
            await until(lambda: tx.fetchval("select count(*) from pg_locks where not granted"))
            proxy.cut()
            for _ in range(1 if route == "direct" else 3):
                await proxy.watch(QUESTION).reached()

    async with meanwhile(hold_it_up):
        await locked.wait()
        try:
            await pool.execute(PUT, 1)
        except ConnectionLost:
            outcome = "rolled back"
    assert (outcome, await stored(admin)) == (
        ("committed", [1]) if succeeds and route != "direct" else ("rolled back", [])
    )


async def test_a_call_that_began_again_after_a_migration_asks_about_its_new_id(pool, proxy, admin):
    many = [Statement(PUT, [n]) for n in range(501)]  # so that one flight has given an id
    batch = [*many, Statement("select * from secrets")]
    await pool.batch(batch)
    await admin.execute("truncate items; alter table secrets alter secret type int using 1")
    await admin.execute("alter table secrets add extra int")
    batch[-1:] = [Statement("select * from secrets"), Statement("delete from items where id > 0")]
    await all_idle(pool)
    async with pool.transaction() as tx:
        await tx.batch(batch)
        proxy.lose_reply(COMMIT)
    assert await stored(admin) == [0]


@pytest.mark.parametrize("first", ["lock items", "lock items; lock secrets", "notify news"])
async def test_the_question_takes_no_snapshot_too_early(pool, admin, first):
    for call in ("execute",) if ";" in first else ("execute", "fetch"):
        async with pool.transaction() as tx:
            await getattr(tx, call)(first)
            await tx.execute("set transaction isolation level repeatable read")
            assert await tx.fetchval("show transaction_isolation") == "repeatable read"


async def test_without_an_id_it_stays_unknown(pool, proxy):
    proxy.lose_reply(COMMIT)
    with pytest.raises(CommitUnknown, match="no transaction id"):
        await pool.execute("notify news")


async def test_a_rollback_says_nothing_of_a_foreign_table(pool, proxy, admin):
    await admin.execute("""create foreign data wrapper elsewhere;
        create server other foreign data wrapper elsewhere;
        create foreign table remote (id int) server other""")
    with pytest.raises(CommitUnknown, match="foreign table"):
        async with commit_never_arrives(proxy):
            await pool.execute(PUT, 1)


async def test_it_is_unknown_if_the_server_cannot_be_reached_within_grace(proxy):
    async with open_pool(proxy.dsn, size=1, grace=0.2) as pool:
        proxy.refuse()
        proxy.lose_reply(COMMIT)
        with pytest.raises(CommitUnknown, match="no connection could ask") as caught:
            await pool.execute(PUT, 1)
        assert not is_retryable(caught.value)
        assert pool.statistics().commits_settled == 0


@pytest.mark.parametrize(
    ("function", "after_commit", "after_rollback"),
    [
        (None, None, "rolled it back"),
        ("pg_control_system", None, "rolled it back"),
        ("pg_current_wal_insert_lsn", "refuses pg_current_wal", "rolled it back"),
        ("pg_xact_status", "refused the question", "refused the question"),
    ],
)
async def test_an_ordinary_role_and_a_function_that_is_refused(
    pg_server, pg_dsn, admin, role, function, after_commit, after_rollback
):
    await admin.execute(f"grant member to {role}")
    if function:
        await admin.execute(f"revoke execute on function {function} from public")
    dsn = pg_server.url(user=role, password="first", database=database_of(pg_dsn))
    async with open_fault_proxy(dsn) as proxy, open_pool(proxy.dsn, **QUICK) as pool:
        with pytest.raises((ConnectionLost, CommitUnknown), match=after_rollback):
            async with commit_never_arrives(proxy):
                await pool.execute(PUT, 1)
        await all_idle(pool)
        proxy.lose_reply(COMMIT)
        if after_commit is None:
            await pool.execute(PUT, 2)
        else:
            with pytest.raises(CommitUnknown, match=after_commit):
                await pool.execute(PUT, 2)
    assert await stored(admin) == [2]


# Servers that crash, restart and fail over.


@pytest.fixture(scope="module")
def own_server():
    # So that nothing reaches the disk, or a standby, until a commit flushes it.
    settings = {"wal_writer_delay": "10s", "bgwriter_lru_maxpages": 0, "autovacuum": "off"}
    with temporary_server(settings) as server:
        server.sql(ITEMS)
        yield server


@pytest.fixture
def server(own_server):
    own_server.sql("truncate items")
    return own_server


async def lose_commit(proxy, then, *, arrives, grace=30, sql="insert into items values (1)"):
    """Write, lose the COMMIT or its answer, and keep the pool out while `then(its id)` runs."""
    async with open_pool(proxy.dsn, grace=grace, **QUICK) as pool:

        async def interfere(hold, number):
            await hold.reached()
            proxy.refuse()
            hold.cut()
            await blocking(then, number)
            proxy.accept()

        async with trio.open_nursery() as nursery:
            try:
                async with pool.transaction() as tx:
                    await tx.execute(sql)
                    number = await tx.fetchval("select pg_current_xact_id()::text")
                    hold = (proxy.hold_reply if arrives else proxy.hold_request)(COMMIT)
                    nursery.start_soon(interfere, hold, number)
            except (ConnectionLost, CommitUnknown) as error:
                return error
    return None


def reuse(server, number):
    """Have another transaction commit under this id."""
    while int(given := server.sql("select pg_current_xact_id()")) < int(number):
        pass
    assert given == number
    assert server.sql(f"select pg_xact_status('{number}')") == "committed"


def crash_a_backend(server):
    before = server.sql("select pg_last_wal_replay_lsn()")
    pid = server.sql("select pid from pg_stat_activity where backend_type = 'background writer'")
    os.kill(int(pid), signal.SIGKILL)
    while True:
        try:
            if server.sql("select pg_last_wal_replay_lsn()") != before:
                return
        except ServerError:
            continue


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("crash", [lambda server: server.restart("immediate"), crash_a_backend])
async def test_a_crash_that_loses_the_transaction_is_a_rollback(server, crash, is_reused):
    def then(number):
        crash(server)
        if is_reused:
            reuse(server, number)

    async with open_fault_proxy(server.dsn) as proxy:
        error = await lose_commit(proxy, then, arrives=False)
    assert isinstance(error, ConnectionLost)
    assert server.sql("table items") == ""


async def test_an_id_that_is_reused_before_a_second_restart_is_not_taken_for_ours(server):
    def then(number):
        server.restart("immediate")
        reuse(server, number)
        server.restart()

    async with open_fault_proxy(server.dsn) as proxy:
        error = await lose_commit(proxy, then, arrives=False)
    assert isinstance(error, CommitUnknown)
    assert server.sql("table items") == ""


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_a_commit_that_survives_a_restart_is_never_called_rolled_back(server, mode):
    async with open_fault_proxy(server.dsn) as proxy:
        error = await lose_commit(proxy, lambda _: server.restart(mode), arrives=True)
    assert isinstance(error, CommitUnknown)
    assert "restarted or failed over" in str(error)
    assert server.sql("select id from items") == "1"


@pytest.mark.parametrize("was_replicated", [False, True])
async def test_after_a_promotion_the_new_primary_decides(server, was_replicated):
    with server.standby() as standby:
        if not was_replicated:
            standby.sql("alter system set primary_conninfo = ''; select pg_reload_conf()")
            await until(lambda: not standby.sql("select 1 from pg_stat_wal_receiver"))

        def then(number):
            while was_replicated and not standby.sql("table items"):
                pass
            standby.promote()
            if not was_replicated:
                reuse(standby, number)
            proxy.retarget(standby.host, standby.port)

        async with open_fault_proxy(server.dsn) as proxy:
            error = await lose_commit(proxy, then, arrives=True)
        assert isinstance(error, CommitUnknown if was_replicated else ConnectionLost)
        assert bool(standby.sql("table items")) == was_replicated


async def test_a_commit_that_a_hung_primary_swallows_is_repeated_on_its_successor(server):
    async def promote():
        await commit.reached()
        proxy.freeze()
        await blocking(standby.promote)

    with server.standby() as standby:
        async with open_fault_proxy(server.dsn) as proxy:
            hosts = f"host={proxy.host},{standby.host} port={proxy.port},{standby.port}"
            dsn = f"{hosts} user={server.user} dbname=postgres"
            async with open_pool(dsn, password=server.password, size=1, grace=30) as pool:
                commit = proxy.hold_request(COMMIT)
                async with meanwhile(promote):
                    await pool.run_transaction(lambda tx: tx.execute(PUT, 1))
                assert pool.statistics().commits_settled == 1
        assert (standby.sql("select id from items"), server.sql("table items")) == ("1", "")


async def test_a_standby_gives_no_verdict_and_runs_what_might_have_written(server):
    with server.standby() as standby:
        async with open_pool(standby.dsn, size=1) as pool:
            assert await pool.fetchval("select pg_sleep($1) is null", 0) is False
            assert await pool.fetchval("with t (update) as (select 1) table t") == 1
        standby.sql("select pg_wal_replay_pause()")
        async with open_fault_proxy(server.dsn) as proxy:
            leave = lambda _: proxy.retarget(standby.host, standby.port)  # noqa: E731
            error = await lose_commit(proxy, leave, arrives=True, grace=1.5)
    assert isinstance(error, CommitUnknown)
    assert "only a standby" in str(error)


async def test_a_writable_copy_gives_no_verdict(server):
    with server.standby() as copy:
        copy.stop()
        (copy.data_dir / "standby.signal").unlink()
        copy.start()
        async with open_fault_proxy(server.dsn) as proxy:
            leave = lambda _: proxy.retarget(copy.host, copy.port)  # noqa: E731
            error = await lose_commit(proxy, leave, arrives=True)
    assert isinstance(error, CommitUnknown)
    assert "a copy" in str(error)


async def test_another_cluster_gives_no_verdict(server, pg_server):
    pg_server.sql(f"create role twin login superuser password '{server.password}'")
    server.sql(f"create role twin login superuser password '{server.password}'")
    async with open_fault_proxy(server.url(user="twin", password=server.password)) as proxy:
        leave = lambda _: proxy.retarget(pg_server.host, pg_server.port)  # noqa: E731
        error = await lose_commit(proxy, leave, arrives=True)
    pg_server.sql("drop role twin")
    assert isinstance(error, CommitUnknown)
    assert "another cluster" in str(error)


# A synchronous standby that does not answer.

WAITING = "select pid from pg_stat_activity where wait_event = 'SyncRep'"


@asynccontextmanager
async def standby_missing(server):
    def require(names):
        server.sql(f"alter system set synchronous_standby_names = '{names}'")
        server.sql("select pg_reload_conf()")

    async def is_required():
        # Backends wait only once the checkpointer has read the setting, which is before this.
        await blocking(server.sql, "checkpoint")
        return server.sql("show synchronous_standby_names") == "gone"

    require("gone")
    try:
        await until(is_required)
        yield
    finally:
        require("")


@pytest.mark.parametrize("autocommit", [False, True])
async def test_a_backend_that_waits_for_a_standby_is_left_alone(server, autocommit):
    async def cut():
        await until(lambda: blocking(server.sql, WAITING))
        proxy.cut()

    async with (
        open_fault_proxy(server.dsn) as proxy,
        open_pool(proxy.dsn, grace=1, **QUICK) as pool,
        standby_missing(server),
    ):
        with pytest.raises(CommitUnknown):
            async with meanwhile(cut):
                await pool.execute(PUT, 1, autocommit=autocommit)
        assert await stored(pool) == []
        assert server.sql(WAITING)


async def test_a_commit_that_shows_early_counts_only_once_the_standbys_have_it(server):
    events = []

    async def write():
        await pool.execute(PUT, 1)
        events.append("acknowledged")

    async with (
        open_fault_proxy(server.dsn) as proxy,
        open_pool(proxy.dsn, grace=30, **QUICK) as pool,
        trio.open_nursery() as nursery,
        standby_missing(server),
    ):
        nursery.start_soon(write)
        await until(lambda: blocking(server.sql, WAITING))
        first = server.sql(WAITING)
        server.sql(f"select pg_terminate_backend({first}, 10000)")
        assert server.sql("select id from items") == "1"
        await until(lambda: events or server.sql(WAITING))
        events.append("replicated")
    assert events == ["replicated", "acknowledged"]


# Reads.


async def test_a_single_read_whose_link_is_cut_is_repeated_once(pool, proxy):
    seven = b"\0\0\0\x04\0\0\0\x07"
    for call in (pool.fetchval, pool.fetch, lambda sql, n: pool.batch([Statement(sql, [n])])):
        expected = await call("select $1::int", 7)
        await all_idle(pool)
        lost = proxy.lose_reply(seven)
        assert await call("select $1::int", 7) == expected
        await lost.reached()

    async def cut_twice():
        await proxy.lose_reply(seven).reached()
        await proxy.lose_reply(seven).reached()

    await all_idle(pool)
    with pytest.raises(ConnectionLost):
        async with meanwhile(cut_twice):
            await trio.testing.wait_all_tasks_blocked()
            await pool.fetchval("select $1::int", 7)
    assert await pool.fetchval("select 1") == 1


async def test_a_read_that_gets_no_second_connection_leaves_the_pool_whole(proxy):
    async with open_pool(proxy.dsn, wait_timeout=0.2, **QUICK) as pool:
        proxy.refuse()
        proxy.lose_reply(b"select")
        with pytest.raises(PoolTimeout):
            await pool.fetchval("select 1")
        proxy.accept()
        await all_idle(pool)
        assert await pool.fetchval("select 1") == 1


async def test_a_single_call_that_may_have_had_an_effect_is_not_repeated(pool, proxy):
    await pool.execute("create sequence numbers")
    assert await pool.fetchval("select nextval('numbers') + $1::int", 0) == 1
    proxy.lose_reply(b"\0\0\0\x04\0\0\0\x07")
    with pytest.raises(ConnectionLost):
        await pool.fetchval("select nextval('numbers') + $1::int", 7)
    assert await pool.fetchval("select last_value from numbers") == 2


async def test_a_read_that_the_server_ended_is_not_repeated(pool, admin):
    async def end_it():
        end_waiter = """select pg_terminate_backend(pid) from pg_locks
            where relation = 'items'::regclass and not granted"""
        await until(lambda: admin.fetchval(end_waiter))

    await stored(pool)
    async with admin.transaction() as tx:
        await tx.execute("lock items")
        with pytest.raises(ConnectionLost) as caught:
            async with meanwhile(end_it):
                await stored(pool)
    assert isinstance(caught.value.__cause__, asyncpg.PostgresError)
