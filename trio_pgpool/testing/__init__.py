"""Real servers for tests: throwaway PostgreSQL and poolers, and a proxy that breaks links."""

from ._holds import Hold, Watch
from ._install import install_postgres
from ._keeper import ServerError
from ._pgbouncer import PgBouncer, temporary_pgbouncer
from ._pgpool import Pgpool, temporary_pgpool
from ._programs import find_pgbouncer, find_pgpool
from ._proxy import FaultProxy, open_fault_proxy
from ._server import PostgresServer, temporary_server

__all__ = [
    "FaultProxy",
    "Hold",
    "PgBouncer",
    "Pgpool",
    "PostgresServer",
    "ServerError",
    "Watch",
    "find_pgbouncer",
    "find_pgpool",
    "install_postgres",
    "open_fault_proxy",
    "temporary_pgbouncer",
    "temporary_pgpool",
    "temporary_server",
]
