"""The servers under the run, and the way in that does not depend on the pool."""

import contextlib
import secrets
from dataclasses import dataclass, field
from pathlib import Path

import trio

from trio_pgpool import Pool
from trio_pgpool.testing import (
    FaultProxy,
    PgBouncer,
    PostgresServer,
    temporary_pgbouncer,
    temporary_server,
)

TENANTS = 8
ACCOUNTS = 20
OPENING_BALANCE = 1000
POOL_SIZE = 4
MAX_WAITING = 24
# Short, so that a fault of under a second can outlast it.
GRACE = 0.5
# Far beyond any fault, also on a loaded machine. What takes longer has hung.
PATIENCE = 30

_SERVER = {
    "max_connections": 200,
    "synchronous_commit": "on",  # or a crash may lose what was acknowledged
    "deadlock_timeout": "50ms",
    "log_min_error_statement": "panic",
}
_BOUNCER = {
    "default_pool_size": POOL_SIZE,  # one fewer than its clients, so that sessions change hands
    "server_login_retry": 0.1,
}


@dataclass
class Rig:
    server: PostgresServer
    bouncer: PgBouncer | None
    password: str = field(repr=False)

    def url(self, address, user, name):
        return f"{address.url(user=user, password=self.password)}?application_name={name}"

    async def rows(self, script):
        """Run a script through psql, as the superuser."""
        limit = f"set statement_timeout = '{PATIENCE}s';"
        output = await trio.to_thread.run_sync(self.server.sql, limit + script)
        return [line.split("|") for line in output.splitlines()]


@dataclass
class Route:
    """One pool, and the proxy in front of it."""

    name: str
    proxy: FaultProxy
    pool: Pool
    settles_at: int  # how many connections stay logged in when nothing runs
    forwards_cancels_late: bool = False
    # Whether transfers stay long on the server, so that a late cancel request would hit one.
    lingering: bool = False
    has_outages: bool = False  # whether the server restarts in this round


@contextlib.contextmanager
def open_rig(with_bouncer):
    password = secrets.token_hex(16)
    values = {
        "password": password,
        "tenants": TENANTS,
        "accounts": ACCOUNTS,
        "opening": OPENING_BALANCE,
    }
    variables = "".join(f"\\set {name} {value}\n" for name, value in values.items())
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(temporary_server(_SERVER))
        server.sql(variables + Path(__file__).with_name("schema.sql").read_text())
        bouncer = None
        if with_bouncer:
            bouncer = stack.enter_context(
                temporary_pgbouncer(server, users={"app": password}, settings=_BOUNCER)
            )
        yield Rig(server, bouncer, password)
