"""`max_lag`, `pool.position()` and `after=`, with real standbys whose replay is paused."""

import contextlib
import itertools
import sys

import pytest
import trio
from sqlalchemy import text

from trio_pgpool import PoolClosed, PoolTimeout, Server, open_pool
from trio_pgpool._config import replace_dsn
from trio_pgpool._connect import Position, position
from trio_pgpool._protocol import messages
from trio_pgpool.sqlalchemy import Session, create_engine
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer

from ..support import all_idle, cancelled_at, held, until
from .test_failover import PORT, in_thread, listing

SEES = "select inet_server_port(), exists (select from items where id = $1)"
numbers = itertools.count(1000)


async def catch_up(primary, standby):
    lsn = await in_thread(primary.sql, "select pg_current_wal_flush_lsn()")
    question = f"select pg_last_wal_replay_lsn() >= '{lsn}'"
    await until(lambda: standby.sql(question) == "t")


@contextlib.asynccontextmanager
async def paused(standby):
    await in_thread(standby.sql, "select pg_wal_replay_pause()")
    try:
        await until(lambda: standby.sql("select pg_get_wal_replay_pause_state()") == "paused")
        yield
    finally:
        standby.sql("select pg_wal_replay_resume()")


async def insert(pool, **options):
    number = next(numbers)
    await pool.execute("insert into items values ($1)", number, **options)
    return number


async def read(pool, number, **options):
    return tuple(await pool.fetchrow(SEES, number, replica=True, **options))


async def is_served_by(pool, server, **options):
    return await pool.fetchval(PORT, replica=True, **options) == server.port


@pytest.fixture
async def both(shared_pair):
    await catch_up(*shared_pair)
    return shared_pair


@pytest.fixture
def replica_dsn(request, route, shared_pair):
    if route == "direct":
        yield shared_pair[1].dsn
    else:
        request.getfixturevalue("needs_pgbouncer")
        with temporary_pgbouncer(shared_pair[1]) as bouncer:
            yield bouncer.dsn


def open_both(primary_dsn, replica_dsn, max_lag=30, **options):
    replica = Server(replica_dsn, replica=True, max_lag=max_lag)
    return open_pool(primary_dsn, replica, **{"size": 1, **options})


# max_lag


async def test_a_late_replica_serves_nothing_until_it_has_caught_up(both, replica_dsn, caplog):
    primary, standby = both
    async with open_both(primary.dsn, replica_dsn, 0.5, size=2) as pool:
        await until(lambda: is_served_by(pool, standby))
        async with paused(standby):
            number = await insert(pool)
            too_old_at = trio.current_time() + 0.5
            while (now := trio.current_time()) < too_old_at + 0.7:
                answer = await read(pool, number)
                assert now < too_old_at or answer == (primary.port, True)
        await until(lambda: is_served_by(pool, standby))
        assert await read(pool, number) == (standby.port, True)
        assert pool.statistics().connections_lost == 0
    assert caplog.text.count("more than 0.5 s behind (max_lag)") == 1


@pytest.mark.parametrize("opens", ["before", "after", "and rests"])
async def test_the_first_read_after_a_quiet_time_is_not_stale(both, opens):
    primary, standby = both
    options = {"idle_timeout": 0.1} if opens == "and rests" else {}
    async with open_both(primary.dsn, standby.dsn, 0.3, **options) as early:
        await until(lambda: is_served_by(early, standby))
        async with paused(standby):
            number = await insert(early)
            await trio.sleep(0.4)
            async with open_both(primary.dsn, standby.dsn, 0.3) as late:
                assert await read(late if opens == "after" else early, number) == (
                    primary.port,
                    True,
                )


async def has_rested(pool):
    await until(lambda: pool.statistics().servers[0].closed == 1)


async def test_lag_is_measured_when_connections_that_choose_their_own_host_have_rested(both):
    primary, standby = both
    dsn = replace_dsn(primary.dsn, target_session_attrs="any")
    async with open_both(dsn, standby.dsn, 0.05, idle_timeout=0.1) as pool, paused(standby):
        number = await insert(pool)
        await has_rested(pool)
        assert await read(pool, number) == (primary.port, True)


async def test_lag_is_measured_against_a_primary_that_was_promoted_while_the_pool_rested(own_pair):
    old, new = own_pair
    with old.standby() as follower:
        async with open_both(listing(old, new), follower.dsn, 0.05, idle_timeout=0.1) as pool:
            await has_rested(pool)
            await in_thread(old.stop)
            await in_thread(new.promote)
            await in_thread(new.sql, "insert into items values (1)")
            await trio.sleep(0.05)  # so that the commit is older than max_lag
            assert await read(pool, 1) == (new.port, True)


@pytest.mark.parametrize("max_lag", [None, 600])
async def test_a_replica_within_its_limit_serves(both, max_lag):
    primary, standby = both
    primary.sql("insert into items values (0)")
    await catch_up(*both)
    async with paused(standby), open_both(primary.dsn, standby.dsn, max_lag) as pool:
        assert await read(pool, await insert(pool)) == (standby.port, False)


async def test_an_idle_primary_does_not_make_a_replica_look_late(both, caplog):
    primary, standby = both
    async with open_both(primary.dsn, standby.dsn, 1) as pool:
        await insert(pool)
        for _ in range(2):
            await trio.sleep(1.1)
            await catch_up(*both)
            assert await is_served_by(pool, standby)
    assert "max_lag" not in caplog.text


async def test_a_replica_that_has_replayed_all_it_got_over_a_dead_link_is_late(both):
    primary, standby = both
    link = standby.sql("show primary_conninfo").replace("'", "''")
    async with open_both(primary.dsn, standby.dsn, 0.3) as pool:
        try:
            standby.sql("alter system set primary_conninfo = ''; select pg_reload_conf()")
            await until(lambda: not standby.sql("select pid from pg_stat_wal_receiver"))
            number = await insert(pool)
            await trio.sleep(0.4)
            assert await read(pool, number) == (primary.port, True)
        finally:
            standby.sql(f"alter system set primary_conninfo = '{link}'; select pg_reload_conf()")


async def test_only_the_late_one_of_two_replicas_is_passed_over(both):
    primary, standby = both
    with primary.standby() as other:
        replicas = [Server(server.dsn, replica=True, max_lag=1) for server in (standby, other)]
        async with paused(standby), open_pool(primary.dsn, *replicas, size=1) as pool:
            number = await insert(pool)
            await trio.sleep(1.1)
            await catch_up(primary, other)
            assert {await read(pool, number) for _ in range(10)} == {(other.port, True)}


async def test_a_failed_question_does_not_lift_the_limit(both, monkeypatch):
    """A conflict with recovery can cancel any statement on a standby."""
    primary, standby = both
    async with paused(standby), open_both(primary.dsn, standby.dsn, 0.3) as pool:
        number = await insert(pool)
        await trio.sleep(0.4)
        sql = position._PROGRESS + " WHERE 1 / (NOT standby)::int = 1"
        monkeypatch.setattr(position, "_QUESTION", position.BEGIN + messages.command(sql))
        assert await read(pool, number) == (primary.port, True)
        monkeypatch.undo()
        await all_idle(pool)
        assert await read(pool, number) == (primary.port, True)


async def test_a_replica_serves_while_the_primary_cannot_be_asked(both):
    primary, standby = both
    async with open_fault_proxy(primary.dsn) as proxy:
        async with open_both(proxy.dsn, standby.dsn, 0.3, grace=1) as pool:
            proxy.refuse()
            proxy.cut()
            for _ in range(2):
                await trio.sleep(0.4)
                assert await is_served_by(pool, standby)


async def test_a_copy_with_another_history_serves_with_one_warning(both, pg_server, caplog):
    """As a logical replica has."""
    async with open_both(both[0].dsn, pg_server.dsn, 0.1, size=2) as pool:
        for _ in range(3):
            assert await is_served_by(pool, pg_server)
            await trio.sleep(0.1)
        assert await is_served_by(pool, both[0], after=await pool.position())
    assert caplog.text.count("max_lag does not apply") == 1


async def test_an_idle_pool_asks_nothing_and_logs_out(both, steady_catalog):
    primary, standby = both
    async with open_fault_proxy(primary.dsn) as one, open_fault_proxy(standby.dsn) as two:
        async with paused(standby), open_both(one.dsn, two.dsn, 0.2, idle_timeout=2) as pool:
            await insert(pool)
            await until(lambda: is_served_by(pool, primary))
            await trio.sleep(0.5)  # for the check that the last read has asked for
            await all_idle(pool)
            round_trips = one.round_trips, two.round_trips
            await trio.sleep(0.5)
            assert (one.round_trips, two.round_trips) == round_trips
            await until(lambda: one.sessions == two.sessions == 0)


async def test_reads_between_two_checks_cost_no_further_round_trip(both, steady_catalog):
    primary, standby = both
    async with open_fault_proxy(standby.dsn) as proxy:
        async with open_both(primary.dsn, proxy.dsn, 600, health_interval=600) as pool:
            token = await pool.position()
            await until(lambda: is_served_by(pool, standby, after=token))
            await read(pool, 1)
            await all_idle(pool)
            before = proxy.round_trips
            for after in (None, token) * 5:
                assert (await read(pool, 1, after=after))[0] == standby.port
            assert proxy.round_trips - before == 10


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (-1, ValueError), ("3", TypeError)])
def test_a_bad_max_lag_is_refused(value, error):
    with pytest.raises(error, match="max_lag"):
        Server("", replica=True, max_lag=value)


# position() and after=


@pytest.mark.parametrize("synchronous_commit", ["on", "off"])
async def test_a_read_with_a_token_never_misses_its_write(both, replica_dsn, synchronous_commit):
    primary, standby = both
    settings = {"synchronous_commit": synchronous_commit}
    async with open_both(primary.dsn, replica_dsn, settings=settings) as pool:
        for isolation in [None, "read_committed", "repeatable_read"] * 15:
            number = await insert(pool)
            token = await pool.position()
            assert (await read(pool, number, after=token, isolation=isolation))[1]
        await until(lambda: is_served_by(pool, standby, after=token))
        async with paused(standby):
            number = await insert(pool)
            assert await read(pool, number, after=await pool.position()) == (primary.port, True)
            assert await read(pool, number, after=token) == (standby.port, False)


async def test_a_serializable_read_with_a_token_goes_to_the_primary(both):
    """A standby has no such level."""
    primary, standby = both
    async with open_both(primary.dsn, standby.dsn) as pool:
        number = await insert(pool)
        token = await pool.position()
        await until(lambda: is_served_by(pool, standby, after=token))
        answer = await read(pool, number, after=token, isolation="serializable")
        assert answer == (primary.port, True)


async def test_the_snapshot_is_taken_after_the_position_was_checked(both, replica_dsn):
    primary, standby = both
    async with open_fault_proxy(replica_dsn) as proxy:
        async with open_both(primary.dsn, proxy.dsn, None) as pool, trio.open_nursery() as nursery:

            async def reader():
                answer = await read(pool, number, after=token, isolation="repeatable_read")
                assert answer == (standby.port, True)

            async with paused(standby):
                number = await insert(pool)
                token = await pool.position()
                hold = proxy.hold_request(b"pg_last_xact_replay_timestamp")
                nursery.start_soon(reader)
                await hold.reached()
            await catch_up(*both)
            hold.release()


async def test_each_kind_of_call_takes_a_token(both, replica_dsn):
    primary, standby = both
    async with open_both(primary.dsn, replica_dsn) as pool:
        token = await pool.position()
        options = {"replica": True, "after": token, "settings": {"app.tenant": "a"}}
        await until(lambda: is_served_by(pool, standby, after=token))
        sql = f"{PORT}, current_setting('app.tenant'), current_setting('transaction_isolation')"
        expected = (standby.port, "a", "repeatable read")
        options["isolation"] = "repeatable_read"
        for _ in range(3):
            assert tuple(await pool.fetchrow(sql, **options)) == expected
        async with pool.transaction(**options):
            pass
        async with pool.transaction(**options) as tx, tx.savepoint():
            assert tuple(await tx.fetchrow(sql + " as new")) == expected
        async with pool.transaction(**options) as tx:
            assert [tuple(row) async for row in tx.cursor(sql)] == [expected]
        assert tuple(await pool.run_transaction(lambda tx: tx.fetchrow(sql), **options)) == expected
        assert await pool.execute(f"{sql}; select", **options) == "SELECT 1"
        assert not await pool.fetchval("select current_setting('app.tenant', true)", replica=True)
        assert pool.statistics().connections_lost == 0


async def test_a_read_cancelled_during_the_check_leaves_the_connection_usable(both, replica_dsn):
    primary, standby = both
    async with open_fault_proxy(replica_dsn) as proxy:
        async with open_both(primary.dsn, proxy.dsn, None) as pool:
            token = await pool.position()
            hold = proxy.hold_reply(b"pg_last_xact_replay_timestamp")
            async with cancelled_at(hold.reached, then=hold.release):
                await read(pool, 1, after=token)
            await until(lambda: is_served_by(pool, standby, after=token))


async def test_a_replica_that_is_lost_during_the_check_means_the_primary(both, replica_dsn):
    primary, _ = both
    async with open_fault_proxy(replica_dsn) as proxy:
        async with open_both(primary.dsn, proxy.dsn, None) as pool:
            proxy.lose_reply(b"pg_last_xact_replay_timestamp")
            assert await is_served_by(pool, primary, after=await pool.position())


WRITER = """
import sys, trio, trio_pgpool

async def main():
    async with trio_pgpool.open_pool(sys.stdin.read(), size=1) as pool:
        await pool.execute("insert into items values (-1)")
        print(await pool.position())

trio.run(main)
"""


async def test_a_token_works_in_another_process(both):
    primary, standby = both
    async with open_both(primary.dsn, standby.dsn, None) as pool:
        async with paused(standby):
            command, dsn = [sys.executable, "-c", WRITER], primary.dsn.encode()
            done = await trio.run_process(command, stdin=dsn, capture_stdout=True)
            token = done.stdout.decode().strip()
            assert len(token) < 50 and token.replace("-", "").isalnum()  # it fits a cookie as it is
            assert await read(pool, -1, after=token) == (primary.port, True)
        await catch_up(*both)
        await until(lambda: is_served_by(pool, standby, after=token))


async def test_a_bad_or_foreign_token_means_the_primary(both, pg_dsn):
    primary, standby = both
    async with open_pool(pg_dsn, size=1) as other, open_both(primary.dsn, standby.dsn) as pool:
        good = await pool.position()
        await until(lambda: is_served_by(pool, standby, after=good))
        cluster, timeline, lsn, checksum = good.split("-")
        damaged = f"{cluster}-{timeline}-{lsn[:-1]}-{checksum}"
        for token in ["", "x", "'; --", "\0\ud800", good[:-1], damaged, await other.position()]:
            assert await is_served_by(pool, primary, after=token)
        with pytest.raises(TypeError, match="after must be a str"):
            await pool.execute("select", replica=True, after=5)


async def test_a_position_at_the_start_of_a_wal_segment_is_reached(both):
    primary, standby = both
    async with open_both(primary.dsn, standby.dsn) as pool:
        await insert(pool)
        await pool.execute("select pg_switch_wal()")
        token = await pool.position()
        assert Position.from_token(token).lsn % 2**24 != 40  # behind the segment's header
        await until(lambda: is_served_by(pool, standby, after=token))


async def test_position_does_not_wait_in_the_queue(both):
    primary, standby = both
    async with open_both(primary.dsn, standby.dsn, wait_timeout=600) as pool:
        async with held(pool):
            token = await pool.position()
        await until(lambda: is_served_by(pool, standby, after=token))
    with pytest.raises(PoolClosed):
        await pool.position()


async def test_without_the_primary_the_token_is_one_that_no_replica_reaches(both):
    primary, standby = both
    async with open_fault_proxy(primary.dsn) as proxy, open_both(proxy.dsn, standby.dsn) as pool:
        proxy.refuse()
        proxy.cut()
        await until(lambda: pool.statistics().connections_lost)
        token = await pool.position()
        proxy.accept()
        assert await is_served_by(pool, primary, after=token)


async def test_a_standby_that_stands_in_for_the_primary_must_have_reached_the_token(both):
    primary, standby = both
    async with open_fault_proxy(primary.dsn) as proxy:
        dsn = listing(proxy, standby)
        async with open_pool(dsn, size=1, wait_timeout=0.5, grace=0.5) as pool:
            async with paused(standby):
                number = await insert(pool)
                token = await pool.position()
                proxy.refuse()
                proxy.cut()
                await until(lambda: pool.statistics().logins == 2)
                for after in (token, await pool.position()):
                    with pytest.raises(PoolTimeout, match="no server reached the position"):
                        await read(pool, number, after=after)
            await catch_up(*both)
            assert await read(pool, number, after=token) == (standby.port, True)


async def test_tokens_hold_across_a_failover(own_pair):
    old, new = own_pair
    with old.standby() as follower:
        async with open_both(old.dsn, follower.dsn, None, wait_timeout=0.5) as left_behind:
            early = await insert(left_behind)
            early_token = await left_behind.position()
            await catch_up(old, new)
            await in_thread(new.promote)
            async with open_both(new.dsn, follower.dsn, None) as pool:
                number = await insert(pool)
                token = await pool.position()
                # The old timeline gets further than the token's position on the new one.
                await left_behind.execute(
                    "insert into items select 0 from generate_series(1, 9999)"
                )
                await catch_up(old, follower)
                assert await read(pool, number, after=token) == (new.port, True)
                assert (await read(pool, early, after=early_token))[1]
                with pytest.raises(PoolTimeout, match="a primary from before a failover"):
                    await read(left_behind, number, after=token)
    with new.standby() as follower:
        async with open_both(new.dsn, follower.dsn) as pool:
            await catch_up(new, follower)
            assert await read(pool, number, after=token) == (follower.port, True)
            assert await read(pool, early, after=early_token) == (follower.port, True)


async def test_a_replica_that_follows_the_new_primary_serves_after_a_restartpoint(own_pair):
    old, new = own_pair
    with old.standby() as follower:
        await catch_up(old, new)
        await in_thread(old.stop)
        await in_thread(new.promote)
        link = follower.sql("show primary_conninfo").replace("'", "''")
        link += f" host={new.host} port={new.port}"
        follower.sql(f"alter system set primary_conninfo = '{link}'; select pg_reload_conf()")
        async with open_both(new.dsn, follower.dsn) as pool:
            number = await insert(pool)
            token = await pool.position()
            assert (await read(pool, number, after=token))[1]
            new.sql("checkpoint")
            await catch_up(new, follower)
            follower.sql("checkpoint")
            await until(lambda: is_served_by(pool, follower, after=token))


async def test_handles_and_sqlalchemy_take_a_token(both):
    primary, standby = both
    async with paused(standby), open_both(primary.dsn, standby.dsn, None) as pool:
        await insert(pool)
        for token, server in [(None, standby), (await pool.position(), primary)]:
            assert await pool.with_options(replica=True, after=token).fetchval(PORT) == server.port
            async with Session(create_engine(pool), replica=True, after=token) as session:
                assert await session.scalar(text(PORT)) == server.port


async def test_a_token_keeps_pgpool_from_choosing_a_standby(balanced):
    primary, pgpool = balanced
    async with open_pool(pgpool.dsn, size=1) as pool:
        sql = "select current_setting('port')::int"
        for after, count in [(None, 2), (await pool.position(), 1)]:
            ports = {await pool.fetchval(sql, replica=True, after=after) for _ in range(40)}
            assert primary.port in ports and len(ports) == count
