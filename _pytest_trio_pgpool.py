"""The pytest plugin.

pytest loads this into every run of every project that has trio_pgpool installed. So it claims no
name that the project has, and imports and starts nothing until a test asks for a fixture.
"""

from __future__ import annotations

import argparse
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from trio_pgpool import Pool
    from trio_pgpool.testing import FaultProxy, PostgresServer
    from trio_pgpool.testing._databases import Migrate

_OPTION = "--pg-dsn"
_HELP = "make trio_pgpool's test databases on this PostgreSQL server, not on a throwaway one"
_CHANNEL = "trio_pgpool_channel"
_POOL_SIZE = 4
_DSN = pytest.StashKey[str]()
_RUN = pytest.StashKey[Any]()
_COPIES = pytest.StashKey[dict[str, Any]]()  # by the name of their template
_RUN_LOCK = threading.Lock()


def pytest_addoption(parser: pytest.Parser) -> None:
    if "pg_dsn" not in parser._inidict:  # and whoever adds it later replaces ours
        parser.addini("pg_dsn", _HELP)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """Take --pg-dsn out of the arguments, unless the project has added an option of that name.

    We cannot add it as an option: pytest refuses a second one of the same name, and the project
    may add its own as late as collection.
    """
    ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False, fromfile_prefix_chars="@")
    ours.add_argument(_OPTION, nargs="?")
    early = early_config.known_args_namespace
    dsn = ours.parse_known_args(args)[0].pg_dsn
    if dsn in early.file_or_dir and not os.path.exists(dsn):
        early.file_or_dir.remove(dsn)  # taken for a path, it would hide the conftests of testpaths
    yield
    if (dsn is None and not early.help) or _project_has_option(parser):
        return
    if early.help:
        parser.getgroup("trio_pgpool").addoption(_OPTION, dest="pg_dsn", metavar="DSN", help=_HELP)
    else:
        found, args[:] = ours.parse_known_args(args)
        early_config.stash[_DSN] = found.pg_dsn


def pytest_plugin_registered(manager: pytest.PytestPluginManager) -> None:
    """Hand the value over if a conftest that collection finds adds the option after all."""
    config = manager.get_plugin("pytestconfig")
    if config and _DSN in config.stash and _project_has_option(config._parser):
        given = [f"{_OPTION}={config.stash[_DSN]}"]
        del config.stash[_DSN]
        paths = config.option.file_or_dir
        config._parser.parse_known_args(given, config.option).file_or_dir = paths


def _project_has_option(parser: pytest.Parser) -> bool:
    groups = [parser._anonymous, *parser._groups]
    return any(_OPTION in option.names() for group in groups for option in group.options)


def pytest_configure(config: pytest.Config) -> None:
    """Make our fixtures lose to those of the same name in a plugin that was loaded before us.

    The last one read wins, and pytest will read them by replaying this list of registrations.
    """
    history = getattr(config.pluginmanager.hook.pytest_plugin_registered, "_call_history", [])
    history.sort(key=lambda call: call[0]["plugin"] is not sys.modules[__name__])


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """Give a pytest-xdist worker a way to reach the run.

    Only workers collect, so here we cannot know whether a test will need it, and a worker cannot
    open it later. Unused, it is just a number on xdist's own pipe: no thread, and no message.
    """
    channel = node.workerinput[_CHANNEL] = node.gateway.newchannel()

    def receive(request: Any) -> None:
        if request is not None:
            channel.send(_get_run(node.config).answer(*request))
        elif _RUN in node.config.stash:
            node.config.stash[_RUN].lose_worker(node.gateway.id)

    channel.setcallback(receive, endmarker=None)


def _get_run(config: pytest.Config) -> Any:
    from trio_pgpool.testing._run import RemoteRun, Run

    with _RUN_LOCK:  # each worker's requests arrive in a thread of their own
        if _RUN not in config.stash:
            worker = getattr(config, "workerinput", {})
            if _CHANNEL in worker:
                config.stash[_RUN] = RemoteRun(worker[_CHANNEL], worker["workerid"])
            else:
                config.stash[_RUN] = run = Run()
                config.add_cleanup(run.close)
        return config.stash[_RUN]


def _trio_fixture(function: Callable[..., AsyncIterator[Any]]) -> Any:
    # What pytest_trio.trio_fixture does, without importing it: runs that lack it load us too.
    function._force_trio_fixture = True  # type: ignore[attr-defined]
    return pytest.fixture(function)


@pytest.fixture(scope="session")
def pg_server(pytestconfig: pytest.Config) -> PostgresServer:
    """The run's throwaway server, which pytest-xdist's workers share."""
    server: PostgresServer = _get_run(pytestconfig).server()
    return server


@pytest.fixture(scope="session")
def pg_admin_dsn(request: pytest.FixtureRequest) -> str:
    """The DSN by which test databases are made: --pg-dsn, the ini's pg_dsn, or pg_server's."""
    from trio_pgpool.testing._address import HiddenDsn

    config = request.config
    key_is_ours = config._parser._inidict["pg_dsn"][0] == _HELP
    return HiddenDsn(
        config.stash.get(_DSN, "")
        or (key_is_ours and config.getini("pg_dsn"))
        or request.getfixturevalue("pg_server").dsn
    )


@pytest.fixture(scope="session")
def pg_migrate() -> Migrate | None:
    """Override this to return a function, sync or Trio-async, that fills the database at a DSN."""
    return None


@pytest.fixture
def pg_dsn(
    request: pytest.FixtureRequest, pg_admin_dsn: str, pg_migrate: Migrate | None
) -> Iterator[str]:
    """The DSN of this test's own database, a copy of the one that pg_migrate filled."""
    from trio_pgpool.testing._address import HiddenDsn
    from trio_pgpool.testing._databases import Copies, get_template
    from trio_pgpool.testing._origin import origin

    run, admin = _get_run(request.config), HiddenDsn(pg_admin_dsn)
    source = "" if pg_migrate is None else origin(request, "pg_migrate")
    template = get_template(run, admin, pg_migrate, source)
    copies = request.config.stash.setdefault(_COPIES, {})
    if template not in copies:
        copies[template] = Copies(run, admin, template)
    with copies[template].take() as dsn:
        yield dsn


@pytest.fixture
def pg_pool_options() -> dict[str, Any]:
    """Override this to give pg_pool options for open_pool."""
    return {}


@_trio_fixture
async def pg_pool(pg_dsn: str, pg_pool_options: dict[str, Any]) -> AsyncIterator[Pool]:
    """A pool on this test's database."""
    from trio_pgpool import open_pool

    # Most tests use one connection at a time, and each login costs more than a typical test.
    async with open_pool(pg_dsn, **{"size": 1, **pg_pool_options}) as pool:
        if "size" not in pg_pool_options:
            pool._grow_on_demand(_POOL_SIZE)
        yield pool


@_trio_fixture
async def pg_proxy(pg_dsn: str) -> AsyncIterator[FaultProxy]:
    """A fault proxy in front of this test's database."""
    from trio_pgpool.testing import open_fault_proxy

    async with open_fault_proxy(pg_dsn) as proxy:
        yield proxy
