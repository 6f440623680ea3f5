"""A primary that hangs while its packets are still acknowledged, and what must not pass for one.

The pools here have no time limit that could end a wait, so only a failover moves them.
"""

import contextlib
import itertools
import socket
import time
from functools import partial

import pytest
import trio

from trio_pgpool import (
    ConnectionLost,
    Gap,
    LockLost,
    PoolTimeout,
    open_lanes,
    open_listener,
    open_lock,
    open_pool,
)
from trio_pgpool._config.dsn import replace_dsn
from trio_pgpool._supervisor import failover, worker
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer

from ..support import all_idle, meanwhile, until
from .test_failover import PORT, all_at, in_thread, write

PATIENT = {"connect_timeout": 600, "grace": 600, "health_interval": 600}
LONG_ENOUGH = 2.5  # seconds, in which a pool would have failed over


@contextlib.asynccontextmanager
async def proxies(first, second):
    """Before two servers, with a connection string that lists both."""
    async with open_fault_proxy(first.dsn) as one, open_fault_proxy(second.dsn) as two:
        hosts, ports = f"{one.host},{two.host}", f"{one.port},{two.port}"
        yield one, two, replace_dsn(first.dsn, host=hosts, port=ports)


@pytest.fixture
async def hosts(forked):
    async with proxies(*forked) as hosts:
        yield hosts


async def test_a_stall_moves_nothing_until_a_standby_is_promoted(own_pair, caplog):
    primary, standby = own_pair

    async def promote():
        await until(lambda: second.logins >= 4)  # the pool has looked, and has found a standby
        assert pool.statistics().connections_lost == 0
        await in_thread(standby.promote)

    async with (
        proxies(*own_pair) as (first, second, dsn),
        open_pool(dsn, size=2, **PATIENT) as pool,
    ):
        assert await pool.run_transaction(write) == primary.port
        first.freeze()
        async with meanwhile(promote):
            with pytest.raises(ConnectionLost, match="another server has taken its place"):
                await pool.run_transaction(write, attempts=1)
        assert await pool.run_transaction(write) == standby.port
        assert await all_at(pool, standby.port)
    assert f"all connections move to {second.host}:{second.port}" in caplog.text


async def test_a_stall_that_ends_costs_no_connection(forked, hosts):
    first, second, dsn = hosts

    async def thaw():
        await trio.sleep(LONG_ENOUGH)
        first.thaw()

    second.refuse()
    async with open_pool(dsn, size=2, **PATIENT) as pool:
        first.freeze()
        async with meanwhile(thaw):
            assert await pool.run_transaction(write, attempts=1) == forked[0].port
        assert (pool.statistics().connections_lost, pool.statistics().logins) == (0, 2)


@pytest.mark.parametrize("size", [1, 3])
async def test_all_who_wait_for_a_hung_primary_go_on_at_the_new_one(forked, hosts, size):
    first, _, dsn = hosts
    ports = []

    async def caller():
        ports.append(await pool.run_transaction(write))

    async with open_pool(dsn, size=size, **PATIENT) as pool:
        first.freeze()
        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(caller)
    assert ports == [forked[1].port] * 6


async def test_callers_with_short_deadlines_bring_the_move_about_too(forked, hosts):
    first, _, dsn = hosts

    async def writes_in_time():
        with trio.move_on_after(0.3), contextlib.suppress(ConnectionLost):
            return await pool.run_transaction(write, attempts=1) == forked[1].port

    async with open_pool(dsn, size=2, **PATIENT) as pool:
        first.freeze()
        await until(writes_in_time)


async def test_an_open_transaction_on_the_old_primary_never_commits(forked, hosts):
    first, _, dsn = hosts
    async with open_pool(dsn, size=2, **PATIENT) as pool:
        with pytest.raises(ConnectionLost):
            async with pool.transaction() as tx:
                await tx.execute("insert into items values (404)")
                first.freeze()
                assert await pool.run_transaction(write) == forked[1].port
                first.thaw()
    assert forked[0].sql("select count(*) from items where id = 404") == "0"


@pytest.mark.parametrize("new_links_hang", [False, True])
async def test_one_address_comes_to_lead_to_the_new_primary(forked, new_links_hang):
    old, new = forked

    async def retarget():
        await trio.sleep(1.5 * new_links_hang)
        proxy.retarget(new.host, new.port)
        proxy.freeze(new=False)

    async with open_fault_proxy(old.dsn) as proxy, open_pool(proxy.dsn, size=2, **PATIENT) as pool:
        proxy.freeze()
        async with meanwhile(retarget):
            assert await pool.run_transaction(write) == new.port
        assert await all_at(pool, new.port)


async def test_a_name_comes_to_lead_to_the_new_primary(forked, hosts):
    first, second, _ = hosts

    class Resolver(trio.abc.HostnameResolver):
        port = first.port

        async def getaddrinfo(self, host, *args):
            assert host == b"db.test"
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", self.port))]

        async def getnameinfo(self, *args):
            raise NotImplementedError

    async def move_name():
        await trio.sleep(1.5)
        Resolver.port = second.port

    trio.socket.set_custom_hostname_resolver(Resolver())
    async with open_pool(forked[0].url(host="db.test"), size=2, **PATIENT) as pool:
        first.freeze()
        async with meanwhile(move_name):
            assert await pool.run_transaction(write) == forked[1].port


async def test_a_hung_primary_behind_pgbouncer_is_left(needs_pgbouncer, forked):
    with temporary_pgbouncer(forked[0]) as one, temporary_pgbouncer(forked[1]) as two:
        async with proxies(one, two) as (first, _, dsn), open_pool(dsn, size=2, **PATIENT) as pool:
            first.freeze()
            assert await pool.run_transaction(write) == forked[1].port


async def test_a_silent_first_host_does_not_hold_up_the_entry(forked, hosts):
    first, _, dsn = hosts
    first.freeze()
    async with open_pool(dsn, size=2, **PATIENT) as pool:
        assert await all_at(pool, forked[1].port)
        assert pool.statistics().failed_logins == 0


async def test_waiting_callers_cut_the_back_off_short_after_a_long_outage(forked, monkeypatch):
    old, new = forked
    monkeypatch.setattr(worker, "delays", lambda first, longest: iter(lambda: 600, None))
    async with open_fault_proxy(old.dsn) as proxy, open_pool(proxy.dsn, size=2) as pool:
        proxy.retarget(new.host, new.port)
        proxy.cut()
        await until(lambda: pool.statistics().connections_lost == 2)
        await trio.sleep(1.5)
        assert pool.statistics().logins == 2  # nobody waits
        async with pool.transaction() as one, pool.transaction() as two:
            assert await write(one) == await write(two) == new.port


async def test_the_pool_does_not_return_to_an_older_timeline(forked, hosts):
    first, second, dsn = hosts
    async with open_pool(dsn, size=1, wait_timeout=1) as pool:
        first.freeze()
        await until(lambda: is_at(pool, forked[1]))
        first.thaw()
        second.refuse()
        second.cut()
        await until(lambda: pool.statistics().failed_logins)
        with pytest.raises(PoolTimeout, match="former primary"):
            await pool.execute("select")
        pool.recycle()
        await until(lambda: is_at(pool, forked[0]))


async def is_at(pool, server):
    with contextlib.suppress(ConnectionLost, PoolTimeout):
        return await pool.fetchval(PORT) == server.port


# What moves nothing.


async def test_a_slow_query_beside_a_promoted_copy_moves_nothing(forked, hosts):
    first, _, dsn = hosts
    async with open_pool(dsn, size=1, **PATIENT) as pool:
        assert await pool.fetchval(f"{PORT} from pg_sleep(3)") == forked[0].port
        assert pool.statistics().connections_lost == 0
    assert 1 <= first.logins - 1 <= 2  # the pauses between the extra logins grow


async def test_an_idle_connection_vouches_for_the_server_with_no_login(hosts, monkeypatch):
    first, second, dsn = hosts
    monkeypatch.setattr(failover, "_PING_SECONDS", 600)  # however busy the machine is
    async with open_pool(dsn, size=2, **PATIENT) as pool:
        await pool.execute("select pg_sleep(2)")
    assert (first.logins, second.logins) == (2, 0)


async def test_a_reply_that_is_not_yet_overdue_is_awaited_before_any_login(hosts, monkeypatch):
    """As when the only other session has just begun a look at the catalog."""
    first, second, dsn = hosts
    monkeypatch.setattr(failover, "_PING_SECONDS", 600)
    monkeypatch.setattr(failover, "OVERDUE_SECONDS", 600)
    async with open_pool(dsn, size=2, **PATIENT) as pool, pool.transaction() as tx:
        await write(tx)
        workers = pool._supervisor._workers
        holds = first.hold_request(b"overdue"), first.hold_request(b"recent")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pool.execute, "select 'overdue'")
            await holds[0].reached()
            nursery.start_soon(tx.execute, "select 'recent'")
            await holds[1].reached()
            # The sessions' records are moved into the past, so that no real wait decides the test.
            overdue, recent = sorted(
                (one.session.stream for one in workers), key=lambda stream: stream.waiting_since
            )
            overdue.heard_at = recent.heard_at = overdue.fresh_until = time.monotonic() - 1000
            await until(lambda: workers[0].server.errands.waiting or first.logins > 2)
            for hold in holds:
                hold.release()
    assert (first.logins, second.logins) == (2, 0)


async def test_one_dead_link_to_a_primary_that_answers_moves_nothing(forked, hosts):
    first, _, dsn = hosts

    async def thaw():
        await trio.sleep(LONG_ENOUGH)
        first.thaw()

    async with open_pool(dsn, size=1, **PATIENT) as pool:
        first.freeze(new=False)
        async with meanwhile(thaw):
            assert await pool.run_transaction(write, attempts=1) == forked[0].port


async def test_a_primary_that_refuses_further_logins_is_not_left(forked, hosts):
    forked[0].sql("create role limited login password 'x' connection limit 1")
    forked[1].sql("create role limited login password 'x'")
    dsn = replace_dsn(hosts[2], user="limited", password="x")
    async with open_pool(dsn, size=1, **PATIENT) as pool:
        assert await pool.fetchval(f"{PORT} from pg_sleep({LONG_ENOUGH})") == forked[0].port


async def test_a_server_of_another_cluster_is_no_successor(forked, pg_server, role):
    forked[0].sql(f"create role {role} login password 'first'")

    async def thaw():
        await until(lambda: second.logins >= 4)
        first.thaw()

    async with proxies(forked[0], pg_server) as (first, second, dsn):
        dsn = replace_dsn(dsn, user=role, password="first")
        async with open_pool(dsn, size=1, **PATIENT) as pool:
            first.freeze()
            async with meanwhile(thaw):
                assert await pool.fetchval(PORT) == forked[0].port


async def test_a_slow_query_behind_a_load_balancer_moves_nothing(forked):
    primary, copy = forked
    turns = itertools.cycle([primary, copy, copy, copy])

    async def pump(source, sink):
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async with sink:
                async for data in source:
                    await sink.send_all(data)

    async def balance(client):
        server = next(turns)
        async with await trio.open_tcp_stream(server.host, server.port) as upstream:
            async with meanwhile(pump, client, upstream):
                await pump(upstream, client)

    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(partial(trio.serve_tcp, balance, 0, host=primary.host))
        dsn = primary.url(port=listener.socket.getsockname()[1])
        async with open_pool(dsn, size=1, **PATIENT) as pool, pool.transaction() as tx:
            assert await tx.fetchval(f"{PORT} from pg_sleep(3)") == primary.port
        nursery.cancel_scope.cancel()


async def test_prompt_replies_and_idleness_cost_no_login(hosts, monkeypatch):
    first, second, dsn = hosts
    monkeypatch.setattr(failover, "OVERDUE_SECONDS", 1.5)  # what is prompt on a busy machine
    async with open_pool(dsn, size=2, health_interval=0.2) as pool:
        with trio.move_on_after(0.5):
            while True:
                await pool.execute("select")
        await all_idle(pool)
        async with pool.transaction() as tx:
            await write(tx)
            await trio.sleep(2)  # no reply is owed
    assert (first.logins, second.logins) == (2, 0)


# The others that log in.


async def test_lanes_follow(forked, hosts):
    first, _, dsn = hosts
    async with open_lanes(dsn + "?connect_timeout=600", "items", ["id"], grace=600) as lanes:
        first.freeze()
        await lanes.send_many([(700 + n,) for n in range(10)])
    count = "select count(*) from items where id between 700 and 709"
    assert [server.sql(count) for server in forked] == ["0", "10"]


async def test_a_listener_follows_at_its_next_ping(forked, hosts):
    first, _, dsn = hosts
    dsn += "?connect_timeout=600"
    async with open_listener(dsn, "news", health_interval=0.2, grace=600) as events:
        first.freeze()
        assert await events.receive() == Gap("reconnect")
        await in_thread(forked[1].sql, "notify news, 'moved'")
        assert await events.receive() == ("news", "moved")


async def test_a_lock_is_lost_with_its_primary_and_a_waiter_takes_it_at_the_new_one(forked, hosts):
    first, _, dsn = hosts
    options = PATIENT | {"health_interval": 0.2}
    locks = "select count(*) > 0 from pg_locks where locktype = 'advisory'"

    async def wait():
        async with open_lock(dsn, "job", **options):
            assert await in_thread(forked[1].sql, locks) == "t"

    async with trio.open_nursery() as nursery:
        with pytest.raises(LockLost, match="another server has taken its place"):
            async with open_lock(dsn, "job", **options):
                nursery.start_soon(wait)
                waiting = first.watch(b"pg_try_advisory_lock")
                await waiting.reached()
                first.freeze()
                await trio.sleep_forever()
