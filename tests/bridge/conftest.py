"""The proxy and the direct view run in a Trio thread of the test's own, behind a portal."""

import anyio.from_thread
import pytest

from trio_pgpool import open_pool
from trio_pgpool.testing import open_fault_proxy

from ..support import stored
from .callers import Asyncio, Threads


@pytest.fixture(params=[Asyncio, Threads], ids=["asyncio", "threads"])
def api(request):
    return request.param()


@pytest.fixture
def portal():
    with anyio.from_thread.start_blocking_portal("trio") as portal:
        yield portal


@pytest.fixture
def proxy(portal, pg_dsn):
    with portal.wrap_async_context_manager(open_fault_proxy(pg_dsn)) as proxy:
        yield proxy


@pytest.fixture
def admin(portal, pg_dsn):
    opening = open_pool(pg_dsn + "?application_name=admin", size=1)
    with portal.wrap_async_context_manager(opening) as pool:
        yield pool


@pytest.fixture
def ids(portal, admin):
    """Gives what is committed in the table `items`."""
    return lambda: portal.call(stored, admin)
