"""One primary at a time, and what goes on while no host takes writes."""

import functools
import socket

import asyncpg
import pytest
import trio

from trio_pgpool import (
    ConnectionLost,
    LaneError,
    ServerReadOnly,
    is_retryable,
    open_lanes,
    open_pool,
)
from trio_pgpool._config.dsn import replace_dsn
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer, temporary_server

from ..support import all_idle, stored, until
from .test_failover import PORT, all_at, in_thread, listing, write

QUICK = {"reconnect_delay": (0.02, 0.05)}


@pytest.fixture(scope="module")
def two():
    """Two servers that take writes, as after a promotion with no fence."""
    with temporary_server() as first, temporary_server() as second:
        for server in (first, second):
            server.sql("create table items (id int)")
        yield first, second


@pytest.fixture
def switch(two):
    async def switch(read_only):
        value = "on" if read_only else "off"
        await in_thread(two[0].sql, f"alter system set default_transaction_read_only = {value}")
        await in_thread(two[0].sql, "select pg_reload_conf()")
        await until(lambda: two[0].sql("show transaction_read_only").strip() == value)

    yield switch
    two[0].sql("alter system reset default_transaction_read_only")
    two[0].sql("select pg_reload_conf()")
    two[0].sql("begin read write; truncate items; commit")


async def writes(pool):
    try:
        return await pool.run_transaction(write, attempts=1)
    except (ServerReadOnly, ConnectionLost):
        return None


async def drop_one(pool):
    logins = pool.statistics().logins
    with pytest.raises(ConnectionLost):
        await pool.execute("select pg_terminate_backend(pg_backend_pid())")
    await until(lambda: pool.statistics().logins > logins)


@pytest.fixture
def first_dsn(request, route, two):
    if route == "direct":
        yield two[0].dsn
    else:
        request.getfixturevalue("needs_pgbouncer")
        with temporary_pgbouncer(two[0]) as bouncer:
            yield bouncer.dsn


async def test_the_only_server_turns_read_only_and_back(first_dsn, switch):
    async with open_pool(first_dsn, size=2) as pool:
        await switch(True)
        for _ in range(3):
            with pytest.raises(ServerReadOnly, match="no host takes writes") as caught:
                await pool.execute("insert into items values (1)")
            assert await stored(pool) == []
        assert isinstance(caught.value, asyncpg.ReadOnlySQLTransactionError)
        assert (caught.value.sqlstate, is_retryable(caught.value)) == ("25006", True)
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError) as part:
            await pool.execute("insert into items values (1)", autocommit=True)
        assert not is_retryable(part.value)
        await switch(False)
        await until(lambda: writes(pool))
        statistics = pool.statistics()
        assert (statistics.connections_lost, statistics.failed_logins) == (0, 0)


async def test_a_write_finds_it_out_when_another_client_got_the_poolers_news(
    needs_pgbouncer, two, switch
):
    with temporary_pgbouncer(two[0]) as bouncer:
        async with open_pool(bouncer.dsn, size=1) as pool:
            await switch(True)
            await trio.run_process(
                [two[0].bindir / "psql", "-Xqo/dev/null", "-cselect", bouncer.dsn]
            )
            with pytest.raises(ServerReadOnly):
                await pool.execute("insert into items values (1)")


async def test_lanes_wait_until_writes_resume(two, switch):
    async with open_lanes(two[0].dsn, "items", columns=["id"], lanes=1) as lanes:
        await switch(True)
        await lanes.send((7,))
        await until(lambda: lanes.statistics().retries > 1)
        await switch(False)
    assert two[0].sql("select id from items").split() == ["7"]


async def test_a_read_only_role_reads_and_later_writes(pg_dsn, admin, role):
    await admin.execute(f"grant all on items to {role}")
    await admin.execute(f"alter role {role} set default_transaction_read_only = on")
    async with open_pool(replace_dsn(pg_dsn, user=role, password="first"), size=2, **QUICK) as pool:
        assert await stored(pool) == []
        await trio.sleep(0.2)  # several looks, which must leave a mere reader's sessions alone
        assert pool.statistics().logins == 2
        assert not await writes(pool)
        await admin.execute(f"alter role {role} reset default_transaction_read_only")
        await until(lambda: writes(pool))  # which only a new session can


async def test_a_standby_alone_reads(shared_pair):
    async with open_pool(shared_pair[1].dsn, size=1) as pool:
        assert await pool.fetchval(PORT) == shared_pair[1].port
        with pytest.raises(ServerReadOnly):
            await pool.run_transaction(write)


async def test_a_standby_reads_while_the_primary_is_away(shared_pair):
    primary, standby = shared_pair
    async with open_fault_proxy(primary.dsn) as proxy:
        dsn = replace_dsn(listing(primary, standby), port=f"{proxy.port},{standby.port}")
        async with open_pool(dsn, size=2, grace=0.5, **QUICK) as pool:
            proxy.refuse()
            proxy.cut()
            await until(lambda: pool.statistics().logins >= 4)
            assert await pool.fetchval(PORT) == standby.port
            assert not await writes(pool)
            proxy.accept()
            await until(lambda: all_at(pool, primary.port))


async def test_the_pool_keeps_looking_for_a_name_that_moves_later(two, switch):
    class Resolver(trio.abc.HostnameResolver):
        port = two[0].port

        async def getaddrinfo(self, *args):
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", self.port))]

        async def getnameinfo(self, *args):
            raise NotImplementedError

    trio.socket.set_custom_hostname_resolver(Resolver())
    same_password(two)
    async with open_pool(two[0].url(host="db.test"), size=2, **QUICK) as pool:
        await switch(True)
        assert not await writes(pool)
        Resolver.port = two[1].port
        await until(lambda: all_at(pool, two[1].port))


RAISES = "raise exception 'archived' using errcode = '25006'"
SETS = "set local transaction_read_only = on; insert into items values (1)"


@pytest.mark.parametrize("body", [RAISES, SETS])
async def test_25006_on_a_healthy_primary_is_only_that_statements_error(dsn, admin, body):
    await admin.execute(f"""
        create table archive (id int);
        create function refuse() returns trigger language plpgsql as $$ begin {body}; end $$;
        create trigger refuse before insert on archive for each row execute function refuse()
    """)
    async with open_pool(dsn, size=2) as pool:
        async with pool.transaction() as tx:
            with pytest.raises(asyncpg.ReadOnlySQLTransactionError) as caught:
                async with tx.savepoint():
                    await tx.execute("insert into archive values (1)")
            await tx.execute("insert into items values (2)")
        assert not is_retryable(caught.value)
        await all_idle(pool)
        assert (await stored(pool), pool.statistics().logins) == ([2], 2)
    with pytest.raises(LaneError):
        async with open_lanes(dsn, "archive", ["id"], lanes=1) as lanes:
            await lanes.send((1,))


def same_password(two):
    two[1].sql(f"alter role {two[1].user} password '{two[0].password}'")
    two[1].password = two[0].password


@pytest.fixture
async def relays(two):
    same_password(two)
    async with open_fault_proxy(two[0].dsn) as first, open_fault_proxy(two[1].dsn) as second:
        yield first, second, replace_dsn(listing(*two), port=f"{first.port},{second.port}")


async def test_the_pool_stays_with_its_primary_until_it_is_recycled(two, relays):
    first, _, dsn = relays
    first.refuse()
    async with open_pool(dsn, size=2) as pool:
        first.accept()  # a standby that is listed first has been promoted
        await drop_one(pool)
        assert await all_at(pool, two[1].port)
        assert pool.statistics().logins == 3
        pool.recycle()
        await until(lambda: pool.statistics().logins == 5)
        assert await all_at(pool, two[0].port)


@pytest.mark.parametrize("why", ["it takes no logins", "its address leads elsewhere"])
async def test_when_one_connection_must_move_all_do(two, relays, why):
    first, _, dsn = relays
    async with open_pool(dsn, size=2) as pool:
        if why == "it takes no logins":
            first.refuse()
        else:
            first.retarget(two[1].host, two[1].port)
        await drop_one(pool)
        assert await all_at(pool, two[1].port)


async def test_a_full_primary_is_not_left(two, relays):
    for server in two:
        server.sql("create role few login password 'few' connection limit 2")
    dsn = replace_dsn(relays[2], user="few", password="few")
    async with open_pool(dsn, size=2, **QUICK) as pool:
        await in_thread(two[0].sql, "alter role few connection limit 1")
        with pytest.raises(ConnectionLost):
            await pool.execute("select pg_terminate_backend(pg_backend_pid())")
        await until(lambda: pool.statistics().failed_logins > 1)
        assert (await pool.fetchval(PORT), relays[1].peak_sessions) == (two[0].port, 0)


async def test_load_balance_hosts_spreads_the_connections(relays):
    first, second, dsn = relays
    async with open_pool(dsn + "?load_balance_hosts=random", size=24) as pool:
        await all_idle(pool)
        assert first.sessions > 0 < second.sessions
        assert pool.statistics().logins == 24


async def test_a_read_only_server_leaves_the_writes_to_another_beside_it(two, switch):
    async with open_pool(two[0].dsn, two[1].dsn, size=1, health_interval=0.05, **QUICK) as pool:
        await switch(True)
        await until(lambda: pool.statistics().failed_logins > 1)
        assert [await writes(pool) for _ in range(4)] == [two[1].port] * 4
        await switch(False)
        await all_idle(pool)


async def test_all_connections_follow_one_address_there_and_back(two):
    for server in two:
        server.sql("create role mover login password 'mover'")
    async with open_fault_proxy(replace_dsn(two[0].dsn, user="mover", password="mover")) as address:
        async with open_pool(address.dsn, size=3, **QUICK) as pool:
            for server in (two[1], two[0]):
                await all_idle(pool)
                address.retarget(server.host, server.port)
                with pytest.raises(ConnectionLost):
                    await pool.execute("select pg_terminate_backend(pg_backend_pid())")
                await until(functools.partial(all_at, pool, server.port))
