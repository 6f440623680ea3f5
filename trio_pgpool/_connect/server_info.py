"""Asks a session what its server is, which also shows that it still answers."""

import contextlib
import ssl
from collections.abc import Mapping
from dataclasses import dataclass

import asyncpg

from .._config import Host
from .._protocol import messages
from .._routes import (
    BEGIN_READ_COMMITTED,
    NO_PROXY,
    ON_PRIMARY,
    PGBOUNCER,
    PGPOOL,
    PGPOOL_RAW,
    UNKNOWN,
    Proxy,
    recognise_proxy,
)
from .._session import Session

_SERVER_INFO = (
    f"{ON_PRIMARY}SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(),"
    " pg_catalog.current_setting('transaction_read_only'),"
    " pg_catalog.current_setting('role'),"
    " extract(epoch FROM pg_catalog.now()),"
    " extract(epoch FROM pg_catalog.pg_postmaster_start_time())"
)
# A pooler that spreads reads over replicas sends a transaction to the primary.
BEGIN = messages.command(BEGIN_READ_COMMITTED)
_INFO, _ROLLBACK = messages.command(_SERVER_INFO), messages.command("ROLLBACK")
# Pgpool-II passes the server's own process id on, and its SHOW commands would leave an error in
# the log of a plain server. But it gives itself away quietly: it answers the Close of a portal
# that it has not seen bound, and the cursor stays open.
_CURSORS_LEFT = (
    messages.command("DECLARE trio_pgpool_probe CURSOR FOR SELECT")
    + messages.close_portal("trio_pgpool_probe")
    + messages.command(
        f"{ON_PRIMARY}SELECT pg_catalog.count(*) FROM pg_catalog.pg_cursor()"
        " WHERE name = 'trio_pgpool_probe'"
    )
)
# Pgpool-II slips a query of its own into the first transaction, too early for one that names its
# isolation level.
_FIRST_QUESTION = messages.command("BEGIN") + _ROLLBACK + BEGIN + _INFO + _CURSORS_LEFT + _ROLLBACK
# The two times rule out another server, and a later session that was given the same pid.
_END_SESSION = (
    "SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity"
    " WHERE pid = $1 AND extract(epoch FROM backend_start) <= $2"
    " AND extract(epoch FROM pg_catalog.pg_postmaster_start_time()) = $3"
)
_not_pgpool: set[Host] = set()


@dataclass(frozen=True)
class ServerInfo:
    pid: str
    proxy: Proxy  # what stands in between, unless it only passes bytes on
    standby: bool
    read_only: bool
    has_role: bool
    read_at: str
    server_started_at: str

    @property
    def behind_pooler(self) -> bool:
        return self.proxy is not NO_PROXY

    def mismatch(self, session_attrs: str) -> str | None:
        """Why this is not what target_session_attrs asks for, if it is not."""
        if session_attrs in ("read-write", "primary") and self.standby:
            return "it is a standby"
        if session_attrs == "read-write" and self.read_only:
            return "it is read-only"
        if session_attrs == "read-only" and not self.read_only:
            return "it is writable, and target_session_attrs is read-only"
        if session_attrs == "standby" and not self.standby:
            return "it is a primary, and target_session_attrs is standby"
        return None


async def identify(session: Session, reported: Mapping[str, str]) -> ServerInfo:
    """A login's first question. `reported` has the parameters that came with the login."""
    *info, cursors = await session.query_values(_FIRST_QUESTION, 7)
    proxy = NO_PROXY
    if int(info[0]) != int.from_bytes(session.stream.cancel_key[:4]):
        proxy = recognise_proxy(session.host.name, reported)
    if cursors != "0" and proxy in (NO_PROXY, UNKNOWN):
        proxy = await _which_pgpool(session) if await _is_pgpool(session) else UNKNOWN
    return _server_info(info, proxy)


async def _is_pgpool(session: Session) -> bool:
    """PgDog keeps a Close to itself, too. There this leaves an error in the log, so ask once."""
    if session.host not in _not_pgpool:
        try:
            await session.query("SHOW pool_version")
        except asyncpg.UndefinedObjectError:
            _not_pgpool.add(session.host)
    return session.host not in _not_pgpool


async def _which_pgpool(session: Session) -> Proxy:
    """A `ValueError` is a refusal that waiting will not mend."""
    if await session.query_values("PGPOOL SHOW memory_cache_enabled", 1) != ["off"]:
        raise ValueError(
            "this Pgpool-II caches results whatever a transaction's settings and role, so it "
            "would give one tenant's rows to another; set memory_cache_enabled = off"
        )
    (mode,) = await session.query_values("PGPOOL SHOW backend_clustering_mode", 1)
    if mode not in ("raw", "streaming_replication", "logical_replication"):
        raise ValueError(
            f"this Pgpool-II is in {mode} mode, where it hangs up on the reset that keeps one "
            "tenant's state from the next; set backend_clustering_mode to streaming_replication, "
            "logical_replication or raw"
        )
    return PGPOOL_RAW if mode == "raw" else PGPOOL


async def read_server_info(session: Session) -> ServerInfo:
    proxy = session.proxy
    is_plain = proxy in (NO_PROXY, PGBOUNCER)
    question = _SERVER_INFO if is_plain else BEGIN + _INFO + _ROLLBACK
    return _server_info(await session.query_values(question, 6), proxy)


def _server_info(values: list[str], proxy: Proxy) -> ServerInfo:
    pid, standby, read_only, role, now, started = values
    return ServerInfo(pid, proxy, standby == "t", read_only == "on", role != "none", now, started)


async def end_stray_session(session: Session, stray: ServerInfo) -> None:
    """End an earlier session of ours that the server may not know to be dead, and its locks."""
    with contextlib.suppress(asyncpg.PostgresError):  # not every role may look or signal
        await session.query(_END_SESSION, stray.pid, stray.read_at, stray.server_started_at)


async def encryption(session: Session) -> tuple[str | None, ssl.SSLContext] | None:
    """The session's TLS version, and the context that it was made with."""
    tls, make_context = session.stream.tls, session.stream.address.tls
    return (tls.version, await make_context()) if tls and make_context else None
