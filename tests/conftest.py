"""Fixtures for tests against a real server. Those that use `dsn` also run through PgBouncer.

Those listed in `pgpool_route` run a third time, through a Pgpool-II that balances each statement.
"""

import gc
import os
import signal
import uuid

import pytest

from trio_pgpool import open_pool
from trio_pgpool._prepared import catalog
from trio_pgpool._supervisor import failover, supervisor
from trio_pgpool.testing import (
    find_pgbouncer,
    find_pgpool,
    open_fault_proxy,
    temporary_pgbouncer,
    temporary_pgpool,
    temporary_server,
)

from .pgpool_route import THROUGH_PGPOOL
from .support import database_of

SCHEMA = """
    create table items (id int primary key, note text);
    create role member;
    create table secrets (tenant text not null, secret text not null);
    insert into secrets values ('a', 'of a'), ('b', 'of b');
    alter table secrets enable row level security;
    create policy own on secrets using (tenant = nullif(current_setting('app.tenant', true), ''));
    grant all on items, secrets to member;
"""

# A shell's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """The modules live to the end, and it is slow to look through them after each test."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def collect_garbage():
    """So that a socket left open fails the test that left it, and not some later one."""
    yield
    gc.collect()


@pytest.fixture
def steady_catalog(monkeypatch):
    """The pool looks at the catalog at entry and after each change that it sees, and only then.

    A test with a short `wait_timeout` needs this, since a request may have to wait for a look.
    """
    monkeypatch.setattr(catalog, "LOOK_INTERVAL", 3600)
    monkeypatch.setattr(catalog, "SHARE_OF_A_CORE", float("inf"))
    monkeypatch.setattr(supervisor, "_SECONDS_FOR_CATALOG", 30)


@pytest.fixture(autouse=True)
def no_stray_round_trips(request, monkeypatch):
    """A test with a proxy counts or holds round trips, so none may come by the clock."""
    if {"proxy", "pg_proxy"} & {*request.fixturenames}:
        request.getfixturevalue("steady_catalog")
        monkeypatch.setattr(failover, "OVERDUE_SECONDS", float("inf"))


@pytest.fixture(scope="session")
def pg_migrate():
    async def migrate(dsn):
        async with open_pool(dsn, size=1) as pool:
            await pool.execute(SCHEMA)

    return migrate


@pytest.fixture(scope="session")
def needs_pgbouncer():
    if find_pgbouncer() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PgBouncer is not installed")


@pytest.fixture(scope="session")
def needs_pgpool():
    if find_pgpool() is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Pgpool-II is not installed")


@pytest.fixture(scope="session")
def bouncer(needs_pgbouncer, pg_server):
    with temporary_pgbouncer(pg_server) as bouncer:
        yield bouncer


@pytest.fixture(scope="session")
def balanced(needs_pgpool):
    """A primary of its own, and Pgpool-II before it and a standby that has every commit."""
    with temporary_server({"synchronous_commit": "remote_apply"}) as primary:
        primary.sql("create database template")
        primary.sql(SCHEMA, "template")
        with primary.standby() as standby, temporary_pgpool(primary, standby=standby) as pgpool:
            primary.sql("alter system set synchronous_standby_names = '*'; select pg_reload_conf()")
            yield primary, pgpool


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        return route_of(item) != "pgpool" or item.originalname in THROUGH_PGPOOL

    items[:] = filter(is_wanted, items)


def route_of(item):
    return item.callspec.params.get("route") if hasattr(item, "callspec") else None


@pytest.fixture(params=["direct", "pgbouncer", "pgpool"])
def route(request):
    return request.param


@pytest.fixture
def direct_dsn(request, pg_dsn):
    """The test's database, with nothing in between."""
    if route_of(request.node) != "pgpool":
        yield pg_dsn
        return
    primary, _ = request.getfixturevalue("balanced")
    name = database_of(pg_dsn)
    primary.sql(f"create database {name} template template")
    yield primary.url(database=name)
    primary.sql(f"set synchronous_commit = local; drop database {name} with (force)")


@pytest.fixture
def dsn(request, route, direct_dsn):
    if route == "direct":
        return direct_dsn
    if route == "pgpool":
        return request.getfixturevalue("balanced")[1].url(database=database_of(direct_dsn))
    return request.getfixturevalue("bouncer").url(database=database_of(direct_dsn))


@pytest.fixture
async def proxy(dsn):
    async with open_fault_proxy(dsn) as proxy:
        yield proxy


@pytest.fixture
async def pool(proxy):
    """One connection, so that each transaction meets whatever the last one left."""
    async with open_pool(proxy.dsn, size=1, health_interval=600, grace=30) as pool:
        yield pool


@pytest.fixture
async def admin(direct_dsn):
    """A direct view of the same database."""
    async with open_pool(direct_dsn + "?application_name=admin", size=2) as pool:
        yield pool


@pytest.fixture
def role(pg_server):
    """An ordinary role, with the password "first"."""
    name = f"role_{uuid.uuid4().hex}"
    pg_server.sql(f"create role {name} login password 'first'")
    return name


@pytest.fixture
def logged_server():
    """For a test that reads the log, since other workers' tests write to `pg_server`'s."""
    with temporary_server({"log_statement": "all"}) as server:
        yield server
