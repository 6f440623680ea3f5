"""Lanes, a listener and a lock take a `Server`, and the login options of a pool."""

import pytest
import trio

from trio_pgpool import ConnectError, Server, open_lanes, open_listener, open_lock
from trio_pgpool._config.dsn import replace_dsn

from ..support import OTHERS

OPENERS = {
    "open_lanes": lambda server, **options: open_lanes(server, "items", ["id"], lanes=1, **options),
    "open_listener": lambda server, **options: open_listener(server, "news", **options),
    "open_lock": lambda server, **options: open_lock(server, "job", **options),
}


@pytest.fixture(params=OPENERS)
def opener(request):
    return OPENERS[request.param]


async def test_a_servers_own_password_wins_and_its_size_is_the_pools_alone(
    opener, pg_server, pg_dsn, pg_pool
):
    dsn = replace_dsn(pg_dsn, password="wrong", application_name="own")
    async with opener(Server(dsn, size=5, password=pg_server.password), password="also wrong"):
        assert await pg_pool.fetchval(f"select count(*) {OTHERS} and application_name = 'own'") == 1


async def test_a_replica_is_refused(opener, pg_dsn):
    with pytest.raises(ValueError, match="needs the primary, but this Server has replica=True"):
        async with opener(Server(pg_dsn, replica=True)):
            pass


@pytest.mark.parametrize("name", ["pooler", "connect_timeout", "reconnect_delay"])
async def test_a_bad_login_option_is_refused(opener, pg_dsn, name):
    with pytest.raises(TypeError, match=name):
        async with opener(pg_dsn, **{name: "1"}):
            pass


@pytest.mark.parametrize("name", ["open_lanes", "open_listener"])  # a lock would wait
async def test_connect_timeout_bounds_a_login(name, pg_proxy):
    pg_proxy.freeze()
    with pytest.raises(ConnectError, match=r"no answer within 0\.1 s"):
        async with OPENERS[name](pg_proxy.dsn, connect_timeout=0.1):
            pass


@pytest.mark.parametrize("name", ["open_lanes", "open_listener"])  # a lock would be lost
async def test_reconnect_delay_paces_the_logins(name, pg_proxy):
    async with OPENERS[name](pg_proxy.dsn, reconnect_delay=(600, 600)):
        pg_proxy.cut()
        await trio.sleep(0.3)
        assert pg_proxy.logins == 1
