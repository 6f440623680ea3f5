"""PgBouncer keeps its clients logged in while the server behind it changes."""

import contextlib
import dataclasses
from functools import partial

import pytest

from trio_pgpool import PoolTimeout, open_pool
from trio_pgpool._prepared import catalog
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer

from ..support import all_idle, until
from .test_failover import PORT
from .test_replicas import catch_up, insert, paused, read


@contextlib.asynccontextmanager
async def switchable(server, **options):
    """A pool behind PgBouncer, and the proxy that decides which server PgBouncer reaches."""
    settings = {"server_lifetime": 0}  # so that each transaction follows the proxy
    async with open_fault_proxy(server.dsn) as proxy:
        with temporary_pgbouncer(
            Address(proxy.host, proxy.port, server), settings=settings
        ) as bouncer:
            async with open_pool(bouncer.dsn, size=1, **options) as pool:
                await all_idle(pool)
                yield pool, proxy


@dataclasses.dataclass
class Address:
    """A server, as it is reached through a proxy."""

    host: str
    port: int
    server: object

    def __getattr__(self, name):
        return getattr(self.server, name)


async def test_a_token_from_the_new_primary_is_served_there(
    needs_pgbouncer, forked, steady_catalog
):
    async with switchable(forked[0], wait_timeout=2) as (pool, proxy):
        proxy.retarget(forked[1].host, forked[1].port)
        number = await insert(pool)
        assert await read(pool, number, after=await pool.position()) == (forked[1].port, True)


async def test_a_token_is_not_served_by_a_standby_that_lacks_it(
    needs_pgbouncer, shared_pair, steady_catalog
):
    async def is_refused_for(token):
        """The time may also run out in the queue, while the pool follows the switch."""
        with pytest.raises(PoolTimeout) as caught:
            await read(pool, number, after=token)
        return "after=" in str(caught.value)

    primary, standby = shared_pair
    await catch_up(primary, standby)
    async with switchable(primary, wait_timeout=0.3) as (pool, proxy), paused(standby):
        number = await insert(pool)
        before = await pool.position()
        proxy.retarget(standby.host, standby.port)
        for token in (before, await pool.position()):
            await until(partial(is_refused_for, token))


@pytest.mark.parametrize("noticed_by", ["a ping", "a look at the catalog"])
async def test_a_slow_query_on_the_new_primary_is_no_hang_of_the_old_one(
    needs_pgbouncer, forked, steady_catalog, monkeypatch, noticed_by
):
    if noticed_by != "a ping":
        monkeypatch.setattr(catalog, "LOOK_INTERVAL", 0.1)
    health_interval = 0.1 if noticed_by == "a ping" else 600
    async with switchable(forked[0], health_interval=health_interval) as (pool, proxy):
        proxy.retarget(forked[1].host, forked[1].port)
        for _ in range(3):  # pings and looks both ask for this
            await proxy.watch(b"pg_postmaster_start_time").reached()
        # On a busy machine one look would follow another, and the pool would never be idle.
        monkeypatch.setattr(catalog, "LOOK_INTERVAL", 3600)
        await all_idle(pool)
        assert await pool.fetchval(f"{PORT} from pg_sleep(2.5)") == forked[1].port
        assert pool.statistics().logins == 1
