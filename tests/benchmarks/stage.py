"""The server, and the routes by which contenders reach it."""

import contextlib
import json
import secrets
from urllib.parse import urlencode

from trio_pgpool.testing import temporary_pgbouncer, temporary_server

from .checks import expect
from .workers import open_worker, spawn
from .workloads import CONNECTIONS, ITEMS

DELAY = 0.001
SETTINGS = {
    "max_connections": 150,
    "shared_buffers": "256MB",
    # No background work that would land in one contender's turn.
    "autovacuum": "off",
    "checkpoint_timeout": "1h",
    "max_wal_size": "4GB",
}


@contextlib.contextmanager
def open_stage():
    with temporary_server(SETTINGS) as server:
        yield Stage(server)


class Stage:
    def __init__(self, server):
        self.server = server
        self.sql = server.sql
        self._password = secrets.token_hex(16)
        self.sql(f"""
            create role app login password '{self._password}';
            alter default privileges grant select, insert, update on tables to app;
            {ITEMS}
        """)

    def dsn(self, name="benchmark", port=None):
        """For an ordinary role: row-level security binds neither a superuser nor an owner."""
        query = {"application_name": name, "sslmode": "disable"}
        url = self.server.url(user="app", password=self._password, port=port)
        return f"{url}?{urlencode(query)}"

    def check_sessions(self, name, tasks=CONNECTIONS):
        """Take the server's word for how many connections a contender has.

        psqlpy opens a connection only when a task needs it, so with few tasks it has fewer.
        """
        count = f"select count(*) from pg_stat_activity where application_name = '{name}'"
        if not tasks <= (sessions := int(self.sql(count))) <= CONNECTIONS:
            expect(f"{name}: sessions", sessions, CONNECTIONS)

    @contextlib.contextmanager
    def open_route(self, route, notes):
        """Gives the port to connect to, and adds to `notes` what a reader should know of it."""
        if route == "pgbouncer":
            users, settings = {"app": self._password}, {"default_pool_size": CONNECTIONS}
            with temporary_pgbouncer(self.server, users=users, settings=settings) as bouncer:
                yield bouncer.port
            notes.append(f"PgBouncer is in transaction mode, with {CONNECTIONS} connections.")
        elif route == "delayed":
            with spawn("relay", self.server.host, self.server.port, DELAY) as relay:
                port = int(relay.stdout.readline())
                with open_worker("probe", "asyncio", "probe:round_trips") as probe:
                    direct, relayed = (probe.ask(dsn=self.dsn(port=p)) for p in (None, port))
                yield port
                relay.stdin.close()
                held = json.loads(relay.stdout.readline())
            notes.append(
                f"With no load, an empty query's median round trip is {relayed['p50'] * 1e3:.2f} "
                f"ms through the relay and {direct['p50'] * 1e3:.2f} ms without. Over all rounds "
                f"the relay held data for {held['p50'] * 1e3:.2f} ms (p99 {held['p99'] * 1e3:.2f})."
            )
        else:
            yield self.server.port
