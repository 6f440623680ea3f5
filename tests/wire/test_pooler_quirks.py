"""The promises hold behind each behaviour of Odyssey, PgCat and PgBouncer that is imitated."""

import contextlib
from contextlib import asynccontextmanager

import asyncpg
import pytest
import trio
import trustme

from trio_pgpool import (
    ConnectError,
    PoolError,
    TransactionAborted,
    open_listener,
    open_lock,
    open_pool,
)
from trio_pgpool._transport import cancel
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer

from ..support import (
    FOREVER,
    OTHERS,
    all_idle,
    cancelled_at,
    database_of,
    quiet,
    stored,
    until,
    waiting_for,
)
from ..testing.client import client_of
from ..testing.test_quirks import PID, ask, execute, parse, sqlstate
from .test_login import refusal

pytestmark = pytest.mark.usefixtures("steady_catalog")

LOCKS = """select count(*) from pg_locks where locktype = 'advisory'
    and database = (select oid from pg_database where datname = current_database())"""


@pytest.fixture
def narrow_dsn(needs_pgbouncer, pg_server, pg_dsn):
    """One server session, which all clients must share."""
    with temporary_pgbouncer(pg_server, settings={"default_pool_size": 1}) as bouncer:
        yield bouncer.url(database=database_of(pg_dsn))


@asynccontextmanager
async def behind(dsn, *quirks, kind="pooler", tls=None):
    async with (
        open_fault_proxy(dsn, imitate=kind, quirks=quirks, tls=tls) as proxy,
        open_pool(proxy.dsn, size=1, grace=30) as pool,
    ):
        await all_idle(pool)
        yield proxy, pool


@asynccontextmanager
async def cancelled_too_late(proxy, pattern):
    """The block is cancelled after its query has finished, but before the answer has come."""
    reply, cancels = proxy.hold_reply(pattern), proxy.cancels
    async with cancelled_at(reply.reached):
        yield
    await until(lambda: proxy.cancels > cancels)
    reply.release()


async def test_a_pooler_that_caches_unnamed_statements_is_refused_with_its_option(pg_dsn):
    async with open_fault_proxy(pg_dsn, imitate="pooler", quirks=["caches_statements"]) as proxy:
        error = await refusal(proxy.dsn)
    assert not error.retryable
    assert "pool_reserve_prepared_statement no" in str(error)
    assert "prepared_statements_cache_size = 0" in str(error)


async def test_the_full_reset_spares_the_statements_that_a_pooler_has_prepared(narrow_dsn):
    """The other client's statement stands for the pooler's, which is prepared in the same way."""
    async with behind(narrow_dsn, kind="proxy") as (_, pool), client_of(narrow_dsn) as other:
        await ask(other, parse("select 1", name="kept"))
        await other.values("prepare __pgdog_1 as select 2")
        await pool.execute("select setseed(0.5); prepare ours as select; select")
        await all_idle(pool)
        assert sqlstate(await ask(other, execute(name="kept"))) is None
        left = "select string_agg(name, ' ') from pg_prepared_statements where from_sql"
        assert await other.values(left) == ["__pgdog_1"]


@pytest.mark.parametrize("drops", [True, False])
async def test_a_cancel_request_goes_without_tls_only_after_one_has_had_no_effect(
    pg_dsn, admin, drops
):
    certificate = trustme.CA().issue_cert("db")
    tls = certificate.cert_chain_pems[0].bytes(), certificate.private_key_pem.bytes()
    async with behind(pg_dsn, *["drops_tls_cancels"] * drops, tls=tls) as (proxy, pool):
        async with cancelled_at(waiting_for, admin):
            await pool.execute(f"lock items; {FOREVER}")
        with trio.fail_after(20):
            assert await stored(admin) == await stored(pool) == []
        # A key that was sent in the clear is not kept. A busy machine may need a second request.
        assert pool.statistics().logins == (2 if drops or proxy.cancels > 1 else 1)


async def test_a_late_cancel_request_hits_no_other_transaction(pg_dsn, admin):
    async with behind(pg_dsn, "late_cancels", "reuses_sessions") as (proxy, pool):
        async with client_of(proxy.dsn) as other:
            async with cancelled_too_late(proxy, b"insert"):
                await pool.execute("insert into items values (1)")
            proxy.refuse()  # or the pool's next login could be the one that is hit
            await quiet(admin)
            assert await other.values("select 1", "select 1", "select 1") == ["1"] * 3
            proxy.accept()
        assert await stored(pool) == []


async def test_the_transaction_stays_open_while_a_cancel_request_may_be_under_way(pg_dsn):
    async with behind(pg_dsn, "reuses_sessions") as (proxy, pool):
        started, rollback = trio.current_time(), proxy.watch(b"ROLLBACK AND CHAIN")
        async with cancelled_too_late(proxy, b"insert"):
            await pool.execute("insert into items values (1)")
        with trio.fail_after(20):
            await rollback.reached()
        assert trio.current_time() - started >= 0.2


@pytest.mark.parametrize("commits", [False, True])
async def test_a_session_that_a_cancel_request_may_yet_hit_is_not_freed(pg_dsn, admin, commits):
    """The pooler may have chosen the request's backend already, and be slow to signal it."""
    async with behind(pg_dsn, "drops_cancels") as (proxy, pool):
        with contextlib.suppress(LookupError):
            async with pool.transaction() as tx:
                pid = await tx.fetchval("insert into items values (1) returning pg_backend_pid()")
                async with cancelled_too_late(proxy, b"values (2)"), tx.savepoint():
                    await tx.execute("insert into items values (2)")
                if not commits:
                    raise LookupError
        assert await stored(pool) == [1] * commits
        # The imitation, like most poolers, ends a session that its client leaves in a transaction.
        await until(lambda: admin.fetchval(f"select count(*) = 0 {OTHERS} and pid = $1", pid))


@pytest.mark.parametrize("quirk", ["late_cancels", "drops_cancels"])
async def test_a_timeout_around_a_savepoint_keeps_the_transaction(pg_dsn, quirk):
    async with behind(pg_dsn, quirk) as (proxy, pool):
        async with pool.transaction() as tx:
            await tx.execute("insert into items values (1)")
            async with cancelled_too_late(proxy, b"values (2)"), tx.savepoint():
                await tx.execute("insert into items values (2)")
            await tx.execute("insert into items values (3)")
        assert await stored(pool) == [1, 3]
        # Only a request that is still unaccounted for costs the connection.
        has_stray = quirk == "drops_cancels" or proxy.cancels > 1
        assert pool.statistics().logins == 1 + has_stray


async def test_work_that_ends_at_once_gets_no_unconfirmed_cancel_request(pg_dsn, monkeypatch):
    async def source():
        yield b"1\tnote\n"
        raise KeyError

    monkeypatch.setattr(cancel, "_PATIENCE_SECONDS", 20)  # however busy the machine is
    async with behind(pg_dsn) as (proxy, pool):
        with pytest.raises(KeyError):
            async with pool.transaction() as tx:
                await tx.copy_to_table("items", source=source())
        assert (await stored(pool), proxy.cancels, proxy.logins) == ([], 0, 1)


async def test_a_commit_of_a_failed_transaction_is_reported_as_a_rollback(pg_dsn):
    async with behind(pg_dsn) as (_, pool):
        with pytest.raises(TransactionAborted, match="server rolled it back"):
            async with pool.transaction() as tx:
                await tx.execute("insert into items values (1); savepoint outer_one")
                with pytest.raises(KeyError):
                    async with tx.savepoint():
                        await tx.execute("release outer_one")  # so the block's own rollback fails
                        raise KeyError
        assert await stored(pool) == []


async def test_what_a_lost_link_leaves_does_not_reach_our_next_transaction(pg_dsn, admin):
    await admin.execute("create sequence counter")
    left = f"select ({LOCKS}), count(*) from pg_prepared_statements"
    async with behind(pg_dsn, "reuses_sessions") as (proxy, pool):
        # As another process, whose next login would otherwise clean the session for us.
        async with client_of(proxy.dsn) as lost:
            litter = "prepare mine as select; select nextval('counter'), pg_advisory_lock(1)"
            *_, pid = await lost.values("begin", litter, PID)
        await quiet(admin)
        assert await admin.fetchval(LOCKS) == 1
        async with pool.transaction() as tx:
            assert await tx.fetchval(PID) == int(pid)
            assert await tx.fetchrow(left) == (0, 0)
            with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
                async with tx.savepoint():
                    await tx.fetchval("select currval('counter')")


async def test_a_pool_that_closes_in_a_transaction_resets_the_session_first(pg_dsn, admin):
    async def hold(pool, task_status):
        with contextlib.suppress(PoolError):
            async with pool.transaction() as tx:
                await tx.execute("select pg_advisory_lock(1)")
                task_status.started()
                await closed.wait()

    closed = trio.Event()
    async with (
        open_fault_proxy(pg_dsn, imitate="pooler", quirks=["reuses_sessions"]) as proxy,
        trio.open_nursery() as nursery,
    ):
        with trio.CancelScope() as scope:
            async with open_pool(proxy.dsn, size=1, grace=1) as pool:
                await nursery.start(hold, pool)
                scope.cancel()
        closed.set()
        await quiet(admin)
        assert await admin.fetchval(f"select count(*) {OTHERS}") == 1
        assert await admin.fetchval(LOCKS) == 0


async def test_a_role_that_another_client_left_does_not_block_every_login(narrow_dsn):
    async with open_fault_proxy(narrow_dsn, imitate="proxy", quirks=["reuses_sessions"]) as proxy:
        async with client_of(narrow_dsn) as other:
            await other.values("set role member")
            async with open_pool(proxy.dsn, size=1) as pool:
                assert await pool.fetchval("select current_user") == "postgres"


@pytest.mark.parametrize("crossing", ["CopyDone", "CopyFail"])
async def test_a_refused_copy_does_not_pin_a_session(pg_dsn, admin, crossing):
    """The server's error is kept back until the pool has sent the COPY's end."""
    end = b"c\0\0\0\4" if crossing == "CopyDone" else b"the client gave up"
    refused = f"select count(*) {OTHERS} and state like '%aborted%'"

    async def source():
        errors.append(proxy.hold_reply(b"bad row"))
        yield b"bad row\n"
        await errors[0].reached()
        await until(lambda: admin.fetchval(refused))
        nursery.start_soon(release_after, proxy.watch(end))
        if crossing == "CopyFail":
            raise KeyError

    async def release_after(watch):
        await watch.reached()
        errors[0].release()

    errors = []
    async with behind(pg_dsn, "pins_failed_copy") as (proxy, pool), client_of(proxy.dsn) as other:
        for _ in range(4):  # the first reset on each session fails, which would free it by chance
            await pool.execute("select")
            await all_idle(pool)
        async with trio.open_nursery() as nursery:
            with pytest.raises((asyncpg.DataError, KeyError)):
                async with pool.transaction() as tx:
                    await tx.execute("insert into items values (1)")
                    pid = await tx.fetchval(PID)
                    await tx.copy_to_table("items", source=source())
        await all_idle(pool)
        assert str(pid) in await other.values(PID, PID)


async def test_a_session_pooler_that_delays_notifications_serves_only_the_lock(pg_dsn, admin):
    async with open_fault_proxy(pg_dsn, imitate="proxy", quirks=["defers_notifications"]) as proxy:
        async with open_lock(proxy.dsn, 1):
            assert await admin.fetchval(LOCKS) > 0
        assert await admin.fetchval(LOCKS) == 0
        with pytest.raises(ConnectError, match="holds notifications back") as caught:
            async with open_listener(proxy.dsn + "?connect_timeout=4", "news"):
                pass
    assert not caught.value.retryable


async def test_a_transaction_pooler_that_delays_notifications_gets_no_lock(pg_dsn):
    async with open_fault_proxy(pg_dsn, imitate="pooler", quirks=["defers_notifications"]) as proxy:
        with pytest.raises(ConnectError, match="shares its sessions"):
            async with open_lock(proxy.dsn, 1):
                pass


async def test_a_lock_does_not_wait_for_a_database_that_pgcat_does_not_know(pg_server):
    missing, quirks = pg_server.url(database="gone"), ["hides_missing_database"]
    async with open_fault_proxy(missing, imitate="proxy", quirks=quirks) as proxy:
        with trio.fail_after(20), pytest.raises(ConnectError, match="No pool configured"):
            async with open_lock(proxy.dsn, 1):
                pass
