"""Real servers for tests: a throwaway PostgreSQL and PgBouncer, and a proxy that breaks links."""

from ._install import install_postgres
from ._keeper import ServerError
from ._pgbouncer import PgBouncer, temporary_pgbouncer
from ._programs import find_pgbouncer
from ._proxy import FaultProxy, Hold, Watch, open_fault_proxy
from ._server import PostgresServer, temporary_server

__all__ = [
    "FaultProxy",
    "Hold",
    "PgBouncer",
    "PostgresServer",
    "ServerError",
    "Watch",
    "find_pgbouncer",
    "install_postgres",
    "open_fault_proxy",
    "temporary_pgbouncer",
    "temporary_server",
]
