"""Several servers, with a real streaming standby and a real promotion."""

import socket

import asyncpg
import pytest
import trio

from trio_pgpool import ConnectError, ConnectionLost, PoolDeadlock, Server, open_pool
from trio_pgpool._config.dsn import replace_dsn
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer

from ..support import all_idle, held, meanwhile, until

PORT = "select inet_server_port()"
in_thread = trio.to_thread.run_sync


def listing(*servers):
    hosts = ",".join(server.host for server in servers)
    return replace_dsn(servers[0].dsn, host=hosts, port=",".join(str(s.port) for s in servers))


async def turn_read_only(server):
    """Have its successor ready first: the pool may notice at once, and then searches seldom."""
    await in_thread(server.sql, "alter system set default_transaction_read_only = on")
    await in_thread(server.sql, "select pg_reload_conf()")
    await until(lambda: server.sql("show transaction_read_only").strip() == "on")


async def all_at(pool, port):
    await all_idle(pool)
    async with pool.transaction() as one, pool.transaction() as two:
        return await one.fetchval(PORT) == await two.fetchval(PORT) == port


async def write(tx):
    return await tx.fetchval("insert into items values (1) returning inet_server_port()")


@pytest.mark.parametrize(
    ("attrs", "wants_standby"),
    [
        ("", False),
        ("read-write", False),
        ("primary", False),
        ("standby", True),
        ("read-only", True),
        ("prefer-standby", True),
    ],
)
async def test_target_session_attrs_picks_the_host(shared_pair, attrs, wants_standby):
    wanted, other = reversed(shared_pair) if wants_standby else shared_pair
    dsn = listing(other, wanted) + (attrs and f"?target_session_attrs={attrs}")
    async with open_pool(dsn, size=1) as pool:
        assert await pool.fetchval(PORT) == wanted.port


async def test_a_standby_alone_is_refused_where_a_primary_is_asked_for(shared_pair):
    primary, standby = shared_pair
    with pytest.raises(ConnectError, match="it is a standby") as caught:
        async with open_pool(standby.dsn + "?target_session_attrs=read-write"):
            pass
    assert caught.value.retryable
    async with open_pool(primary.dsn + "?target_session_attrs=prefer-standby", size=1) as pool:
        assert await pool.fetchval(PORT) == primary.port
    async with open_pool(standby.dsn + "?target_session_attrs=any", size=1) as pool:
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await pool.run_transaction(write)


async def test_only_replica_transactions_go_to_a_replica(shared_pair):
    primary, standby = shared_pair
    async with open_pool(primary.dsn, Server(standby.dsn, replica=True, size=3), size=1) as pool:
        assert await pool.fetchval(PORT, replica=True) == standby.port
        assert await pool.fetchval(PORT, read_only=True) == primary.port
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await pool.run_transaction(write, replica=True)
        with pytest.raises(asyncpg.FeatureNotSupportedError):  # BEGIN itself fails
            await pool.execute("select", replica=True, isolation="serializable")
        servers = pool.statistics().servers
        assert [(s.replica, s.size, s.transactions) for s in servers] == [
            (False, 1, 1),
            (True, 3, 3),
        ]
        assert pool.statistics().size == pool.statistics().logins == 4


async def test_replica_reads_fall_back_and_return(shared_pair):
    primary, standby = shared_pair

    async def waiting_read():
        assert await pool.fetchval(PORT, replica=True) == primary.port

    async with (
        open_fault_proxy(standby.dsn) as proxy,
        open_pool(primary.dsn, Server(proxy.dsn, replica=True), size=1) as pool,
    ):
        async with held(pool, replica=True), meanwhile(waiting_read):
            await until(lambda: pool.statistics().servers[1].tasks_waiting)
            proxy.refuse()
            proxy.cut()
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await pool.run_transaction(write, replica=True)
        proxy.accept()
        await all_idle(pool)
        assert await pool.fetchval(PORT, replica=True) == standby.port


async def test_a_deadlock_across_primary_and_replica_is_found(shared_pair):
    primary, standby = shared_pair

    async def replica_then_primary():
        async with pool.transaction(replica=True):
            await pool.execute("select")

    async with open_pool(primary.dsn, Server(standby.dsn, replica=True), size=1) as pool:
        async with trio.open_nursery() as nursery, pool.transaction():
            nursery.start_soon(replica_then_primary)
            await until(lambda: pool.statistics().servers[0].tasks_waiting)
            with pytest.raises(PoolDeadlock):
                await pool.execute("select", replica=True)


async def test_writable_servers_work_side_by_side(shared_pair, pg_server, pg_proxy):
    primary, _ = shared_pair
    async with open_pool(primary.dsn, pg_proxy.dsn, size=1) as pool:
        async with pool.transaction() as one, pool.transaction() as two:
            ports = {await one.fetchval(PORT), await two.fetchval(PORT)}
        assert ports == {primary.port, pg_server.port}
        pg_proxy.refuse()
        pg_proxy.cut()
        await until(lambda: pool.statistics().connections_lost)
        assert [await pool.fetchval(PORT) for _ in range(4)] == [primary.port] * 4


async def test_connections_follow_a_promotion_after_the_primary_dies(own_pair):
    primary, standby = own_pair
    async with open_pool(listing(primary, standby), size=2) as pool:
        await in_thread(primary.stop, "immediate")
        async with meanwhile(in_thread, standby.promote):
            assert await pool.run_transaction(write) == standby.port
        assert await all_at(pool, standby.port)


@pytest.mark.parametrize("found_by", ["write", "read", "ping"])
async def test_all_connections_leave_a_primary_that_turns_read_only(
    own_pair, steady_catalog, found_by
):
    primary, standby = own_pair
    interval = 0.05 if found_by == "ping" else 600
    async with open_pool(listing(primary, standby), size=2, health_interval=interval) as pool:
        await in_thread(standby.promote)
        await turn_read_only(primary)
        if found_by == "write":
            with pytest.raises(ConnectionLost, match="stopped being writable"):
                await pool.run_transaction(write, attempts=1)
        elif found_by == "read":
            await pool.execute("select")
        await until(lambda: pool.statistics().logins == 4)
        assert await all_at(pool, standby.port)


async def test_connections_follow_a_name_that_moves(own_pair):
    primary, standby = own_pair

    class Resolver(trio.abc.HostnameResolver):
        server = primary

        async def getaddrinfo(self, host, *args):
            assert host == b"db.test"
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", self.server.port))]

        async def getnameinfo(self, *args):
            raise NotImplementedError

    trio.socket.set_custom_hostname_resolver(Resolver())
    async with open_pool(primary.url(host="db.test"), size=2) as pool:
        assert await pool.run_transaction(write) == primary.port
        await in_thread(standby.promote)
        Resolver.server = standby
        await turn_read_only(primary)
        assert await pool.run_transaction(write) == standby.port
        assert await all_at(pool, standby.port)


async def test_failover_works_between_two_pgbouncers(needs_pgbouncer, own_pair):
    primary, standby = own_pair
    with temporary_pgbouncer(primary) as first, temporary_pgbouncer(standby) as second:
        async with open_pool(listing(first, second), size=2) as pool:
            await in_thread(standby.promote)
            await turn_read_only(primary)
            assert await pool.run_transaction(write) == standby.port
            assert await all_at(pool, standby.port)


async def test_a_read_that_falls_back_keeps_its_place_by_age(shared_pair):
    primary, standby = shared_pair
    served = []

    async def wait(number):
        async with pool.transaction(replica=number == 1):
            served.append(number)

    async with (
        open_fault_proxy(standby.dsn) as proxy,
        open_pool(primary.dsn, Server(proxy.dsn, replica=True), size=1) as pool,
        trio.open_nursery() as nursery,
        held(pool),
        held(pool, replica=True),
    ):
        for number in range(3):
            nursery.start_soon(wait, number)
            await until(lambda number=number: pool.statistics().tasks_waiting > number)
        proxy.refuse()
        proxy.cut()
        await until(lambda: pool.statistics().servers[0].tasks_waiting == 3)
    assert served == [0, 1, 2]
