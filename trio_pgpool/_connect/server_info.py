"""Asks a session what its server is, which also shows that it still answers."""

import contextlib
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, replace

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
_SYSTEM_ID = "(pg_catalog.pg_control_system()).system_identifier"
# A primary's control file lags behind its promotion, but the name of its WAL file does not. The
# last column is for transactions that take another role, with which the same calls must work.
_WAL = """CASE WHEN pg_catalog.pg_is_in_recovery()
        THEN pg_catalog.to_hex((pg_catalog.pg_control_checkpoint()).timeline_id)
        ELSE pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_insert_lsn()), 8)
    END, pg_catalog.pg_last_wal_replay_lsn(),
    (SELECT pg_catalog.bool_and(pg_catalog.has_function_privilege('public', name, 'EXECUTE'))
        FROM (VALUES ('pg_catalog.pg_current_wal_insert_lsn()'),
            ('pg_catalog.pg_last_wal_replay_lsn()'),
            ('pg_catalog.pg_postmaster_start_time()')) AS functions (name))"""
# Some services refuse these functions, and an administrator may revoke them.
_NO_SYSTEM_ID, _NO_WAL = "NULL", "NULL, NULL, false"
_IDENTITIES = [
    f"{system_id}, {wal}" for wal in (_WAL, _NO_WAL) for system_id in (_SYSTEM_ID, _NO_SYSTEM_ID)
]
_COLUMNS = 10
# A pooler that spreads reads over replicas sends a transaction to the primary.
BEGIN = messages.command(BEGIN_READ_COMMITTED)
_ROLLBACK = messages.command("ROLLBACK")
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
_FIRST_BEGIN = messages.command("BEGIN") + _ROLLBACK + BEGIN
# The two times rule out another server, and a later session that was given the same pid. Ending a
# backend that waits for a synchronous standby, or is about to, would show everyone a commit that no
# standby has. So where one may be committing, it must be seen to wait for something else.
_END_SESSION = """SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity
    WHERE pid = $1 AND extract(epoch FROM backend_start) <= $2
    AND extract(epoch FROM pg_catalog.pg_postmaster_start_time()) = $3
    AND (NOT $4 OR wait_event_type IN ('Client', 'Lock', 'Timeout')
        OR pg_catalog.current_setting('synchronous_standby_names') = '')"""
# Another client of a pooler may have left the session read-only, which says nothing of the server.
_READ_ONLY_BY_DEFAULT = messages.command(
    "SET LOCAL default_transaction_read_only TO DEFAULT"
) + messages.command("SELECT pg_catalog.current_setting('default_transaction_read_only')")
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
    system_id: str  # shared by a primary and its physical copies; empty if it is refused
    timeline: int  # 0 if it is refused. A standby shows a new one only after a restartpoint
    replayed_to: str  # on a primary, where its recovery ended; empty after a clean start
    has_wal_functions: bool  # every role may ask for positions in the WAL

    @property
    def incarnation(self) -> tuple[str, str]:
        """Of a primary. A backend's crash restarts it too, which moves only the second part."""
        return self.server_started_at, self.replayed_to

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
    *info, cursors = await _ask_first_question(session)
    proxy = NO_PROXY
    if int(info[0]) != int.from_bytes(session.stream.cancels.key[:4]):
        proxy = recognise_proxy(session.host.name, reported)
    if cursors != "0" and proxy in (NO_PROXY, UNKNOWN):
        proxy = await _which_pgpool(session) if await _is_pgpool(session) else UNKNOWN
    return await _without_others_settings(session, _server_info(info, proxy))


async def _ask_first_question(session: Session) -> list[str]:
    """For as much of the server's identity as it will tell."""

    async def ask(identity: str) -> list[str]:
        info = messages.command(f"{_SERVER_INFO}, {identity}")
        question = _FIRST_BEGIN + info + _CURSORS_LEFT + _ROLLBACK
        return await session.query_values(question, _COLUMNS + 1)

    for identity in _IDENTITIES[:-1]:
        try:
            return await ask(identity)
        except asyncpg.PostgresError:
            await session.query(_ROLLBACK)
    return await ask(_IDENTITIES[-1])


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


async def read_server_info(
    session: Session, earlier: ServerInfo | None = None, *, stays_in_transaction: bool = False
) -> ServerInfo:
    """Of the server's identity, this asks only for what it has told `earlier`."""
    system_id = _SYSTEM_ID if earlier and earlier.system_id else _NO_SYSTEM_ID
    wal = _WAL if earlier and earlier.timeline else _NO_WAL
    sql, proxy = f"{_SERVER_INFO}, {system_id}, {wal}", session.proxy
    question: str | bytes = sql
    if stays_in_transaction:  # the questions that follow need our own role
        question = session.route.clean_start.request + BEGIN + messages.command(sql)
    elif proxy not in (NO_PROXY, PGBOUNCER):
        question = BEGIN + messages.command(sql) + _ROLLBACK
    info = _server_info(await session.query_values(question, _COLUMNS), proxy)
    return info if stays_in_transaction else await _without_others_settings(session, info)


async def _without_others_settings(session: Session, info: ServerInfo) -> ServerInfo:
    if not (info.read_only and info.behind_pooler) or info.standby or info.proxy.dedicates_session:
        return info
    (default,) = await session.query_values(BEGIN + _READ_ONLY_BY_DEFAULT + _ROLLBACK, 1)
    return replace(info, read_only=default == "on")


def _server_info(values: list[str], proxy: Proxy) -> ServerInfo:
    pid, standby, read_only, role, now, started, system_id, timeline, replayed_to, has_wal = values
    return ServerInfo(
        pid=pid,
        proxy=proxy,
        standby=standby == "t",
        read_only=read_only == "on",
        has_role=role != "none",
        read_at=now,
        server_started_at=started,
        system_id=system_id,
        timeline=int(timeline or "0", 16),
        replayed_to=replayed_to,
        has_wal_functions=has_wal == "t",
    )


async def end_stray_session(session: Session, stray: ServerInfo, *, may_commit: bool) -> None:
    """End an earlier session of ours that the server may not know to be dead, and its locks."""
    values = stray.pid, stray.read_at, stray.server_started_at, str(may_commit)
    with contextlib.suppress(asyncpg.PostgresError):  # not every role may look or signal
        await session.query(_END_SESSION, *values)


async def encryption(session: Session) -> tuple[str | None, ssl.SSLContext] | None:
    """The session's TLS version, and the context that it was made with."""
    tls, make_context = session.stream.tls, session.stream.address.tls
    return (tls.version, await make_context()) if tls and make_context else None
