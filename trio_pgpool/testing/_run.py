"""What one pytest run shares: its server, its template database and the clean-up.

The main process holds the one `Run`. A pytest-xdist worker reaches it through a `RemoteRun`, so
the server outlives whichever worker asked first, and no password is written to disk.
"""

import contextlib
import dataclasses
import secrets
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import asyncpg
import trio

from .._config import BeginOptions, Limits, Server, make_endpoint
from .._pool import Pool, Submissions
from .._supervisor import Supervisor
from ._address import HiddenDsn
from ._keeper import ServerError
from ._server import PostgresServer, temporary_server

# Why there is no template, and whether its tests are to be skipped rather than failed.
Problem = tuple[str, bool]

_PATHS = ("bindir", "data_dir", "log_path")


def administer(dsn: HiddenDsn, *statements: str) -> list[asyncpg.Record]:
    """Run statements outside a transaction, in one login. Gives the last SELECT's rows."""
    return trio.run(_administer, dsn, statements)


async def _administer(dsn: HiddenDsn, statements: Sequence[str]) -> list[asyncpg.Record]:
    # Unlike `open_pool`, this does not read the catalog, which would cost more than the login.
    endpoint = make_endpoint(dsn, Server(""))
    supervisor = Supervisor("pool", [endpoint], Limits(), runs_transactions=False)
    pool, rows = Pool(supervisor, Submissions(supervisor), BeginOptions({})), []
    async with supervisor.running():
        await supervisor.require_server()
        for sql in statements:
            if sql.startswith("select"):
                rows = await pool.fetch(sql)
            else:
                await pool.execute(sql, autocommit=True)
    return rows


def drop_database(dsn: HiddenDsn, name: str, *then: str) -> None:
    administer(dsn, f'drop database if exists "{name}" with (force)', *then)


class Run:
    """Each worker calls in from a thread of its own."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._server: PostgresServer | None = None
        self._token = secrets.token_hex(6)
        self._named = 0
        self._databases: dict[str, HiddenDsn] = {}
        self._templates: dict[str, _Template] = {}

    def server(self) -> PostgresServer:
        with self._lock:
            if self._server is None:
                self._server = self._stack.enter_context(temporary_server({"max_connections": 300}))
            return self._server

    def name_database(self, admin_dsn: str) -> str:
        """Name a database that is about to be made, and drop it at the end unless forgotten."""
        with self._lock:
            self._named += 1
            name = f"pgpool_test_{self._token}_{self._named}"
            if self._server is None or admin_dsn != self._server.dsn:
                self._databases[name] = HiddenDsn(admin_dsn)
            return name

    def forget_database(self, name: str) -> None:
        with self._lock:
            self._databases.pop(name, None)

    def claim_template(self, key: str, caller: str = "") -> tuple[str | None, Problem | None]:
        """Wait for a template's name or its error. With neither, the caller must make it."""
        mine = _Template(caller)
        template = self._templates.setdefault(key, mine)
        if template is not mine:
            template.settled.wait()
        return template.name, template.error

    def settle_template(self, key: str, name: str | None, error: Problem | None) -> None:
        template = self._templates[key]
        template.name, template.error = name, error
        template.settled.set()

    def close(self) -> None:
        with self._lock, self._stack:
            for name, dsn in self._databases.items():
                self._stack.callback(drop_database, dsn, name)

    def answer(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, str | None]:
        """Answer a worker's `RemoteRun`, in the thread that receives from that worker."""
        try:
            result = getattr(self, method)(*arguments)
        except Exception as error:
            return None, str(error)
        return _pack(result) if method == "server" else result, None

    def lose_worker(self, worker: str) -> None:
        for key, template in list(self._templates.items()):
            if template.maker == worker and not template.settled.is_set():
                self.settle_template(key, None, (f"worker {worker} died while migrating", False))


class RemoteRun:
    """`Run`'s methods, over an execnet channel."""

    def __init__(self, channel: Any, worker: str) -> None:
        self._channel = channel
        self._worker = worker

    def server(self) -> PostgresServer:
        fields = self._call("server")
        return PostgresServer(**fields | {name: Path(fields[name]) for name in _PATHS})

    def name_database(self, admin_dsn: str) -> str:
        return str(self._call("name_database", str(admin_dsn)))

    def forget_database(self, name: str) -> None:
        self._call("forget_database", name)

    def claim_template(self, key: str) -> tuple[str | None, Problem | None]:
        name, error = self._call("claim_template", key, self._worker)
        return name, error

    def settle_template(self, key: str, name: str | None, error: Problem | None) -> None:
        self._call("settle_template", key, name, error)

    def _call(self, method: str, *arguments: object) -> Any:
        __tracebackhide__ = True  # the arguments may hold a password
        self._channel.send((method, arguments))
        result, error = self._channel.receive()
        if error is not None:
            raise ServerError(error)
        return result


@dataclasses.dataclass
class _Template:
    maker: str
    name: str | None = None
    error: Problem | None = None
    settled: threading.Event = dataclasses.field(default_factory=threading.Event)


def _pack(server: PostgresServer) -> dict[str, Any]:
    return vars(server) | {name: str(getattr(server, name)) for name in _PATHS} | {"_keeper": None}
