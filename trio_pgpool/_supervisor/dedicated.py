"""Finds out whether a session is a primary's and stays ours, as LISTEN and a lock both need.

A made-up process id shows that something is in between, but not whether it shares sessions. A
second connection tells: first by comparing process ids, which leaves nothing on a session, and
then by sending a notification, which arrives only at a client that keeps its session while idle.
PgCat reads from the server only during a request, so there more process ids must decide.
"""

import contextlib
import math
import secrets
from dataclasses import replace
from typing import Literal, TypeAlias

import asyncpg
import trio

from .._config import Endpoint, Limits
from .._connect import read_server_info
from .._errors import PoolError
from .._routes import ON_PRIMARY
from .._session import Session
from .connection import LoginHooks
from .supervisor import Supervisor

_ONE_TRY = Limits(reconnect_delay=(3600, 3600), health_interval=math.inf, grace=1)
_LONGEST_DELIVERY = 3
_USUAL_DELIVERY = 0.25
_COMPARISONS = 5
_UNLISTEN_TRIES = 50

# With "delays notifications" the session is ours, but they come only with the next reply.
Sharing: TypeAlias = Literal["shares sessions", "delays notifications", "keeps sessions"]


def on_a_primary(endpoint: Endpoint) -> Endpoint:
    """Among several hosts, pass over standbys. `require_dedicated` refuses a lone one."""
    target = endpoint.target
    wanted = "primary" if target.session_attrs == "primary" else "read-write"
    attrs = wanted if len(target.hosts) > 1 else None
    return replace(endpoint, target=replace(target, session_attrs=attrs))


async def ask_primary(session: Session, expression: str) -> str:
    """One value, as text. The comment keeps Pgpool-II from asking a standby."""
    (value,) = await session.query_values(f"{ON_PRIMARY}SELECT {expression}", 1)
    return value


async def process_id(session: Session) -> str:
    return await ask_primary(session, "pg_catalog.pg_backend_pid()")


async def leave_clean(session: Session, sql: str) -> None:
    """Before logging out of a pooler, since not every one resets a session that it takes back."""
    with contextlib.suppress(PoolError, asyncpg.PostgresError):
        while session.is_running:  # noqa: ASYNC110 (a ping's reply wakes only its sender)
            await trio.sleep(0.005)
        await session.query_values(sql, 0)


async def require_dedicated(
    session: Session, endpoint: Endpoint, caller: str, *, listens: bool
) -> None:
    """As a login's last step, where a `ValueError` is a refusal that waiting will not mend."""
    if (await read_server_info(session)).standby:
        raise ValueError(f"it is a standby, and {caller} needs the primary")
    if not session.pooled:
        return
    sharing = await find_sharing(session, endpoint, listens=listens)
    if sharing == "shares sessions":
        raise ValueError(
            f"this is a pooler that shares its sessions between transactions; give {caller} the "
            "server's own address, or a pooler in session mode"
        )
    if listens and sharing == "delays notifications":
        raise ValueError(
            "this pooler holds notifications back until its client's next query, as PgCat does; "
            f"give {caller} the server's own address"
        )


async def find_sharing(session: Session, endpoint: Endpoint, *, listens: bool) -> Sharing:
    """Does whatever is in between keep this client on one session? Logs in once more to see.

    Only a caller that `listens` waits long enough to tell a slow notification from a delayed one.
    """
    channel = f"trio_pgpool_{secrets.token_hex(8)}"
    # RDS Proxy stops sharing a session once it has seen a LISTEN. Rolled back, this has no effect.
    await session.query_values(f"BEGIN; LISTEN {channel}; ROLLBACK", 0)
    pid = await process_id(session)
    # A pooler that takes its sessions in turn shows itself here.
    if await process_id(session) != pid:
        return "shares sessions"
    sharing: Sharing = "shares sessions"

    async def compare(other: Session) -> None:
        nonlocal sharing
        # A quiet one that prefers the session used last gives ours to the other client.
        if await process_id(other) != pid and await process_id(session) == pid:
            patience = min(endpoint.connect_timeout / 3, _LONGEST_DELIVERY)
            wait = patience if listens else min(patience, _USUAL_DELIVERY)
            with trio.fail_after(3 * patience) as scope:
                scope.shield = True  # so that a LISTEN that was sent is also taken back
                sharing = await _notify(session, pid, other, channel, wait)
            if sharing == "delays notifications" and not await _stay_apart(session, pid, other):
                sharing = "shares sessions"

    same_host = replace(endpoint.target, hosts=(session.host,))
    second = replace(endpoint, target=same_host, size=1)
    supervisor = Supervisor(
        "probe", [second], _ONE_TRY, LoginHooks(compare), runs_transactions=False
    )
    async with supervisor.running():
        await supervisor.require_server()
    return sharing


async def _notify(
    session: Session, pid: str, sender: Session, channel: str, wait: float
) -> Sharing:
    heard = trio.Event()
    await session.listen(f"LISTEN {channel}", lambda *_: heard.set())
    try:
        await sender.query_values(f"NOTIFY {channel}", 0)
        with trio.move_on_after(wait):
            await heard.wait()
            return "keeps sessions"
    finally:
        # So far we have had the same session each time, so the first try nearly always does.
        for _ in range(_UNLISTEN_TRIES):
            await session.query_values(f"BEGIN; UNLISTEN {channel}", 0)
            reached = await process_id(session)
            await session.query_values("COMMIT", 0)
            if reached == pid:
                break
    return "delays notifications" if heard.is_set() else "shares sessions"


async def _stay_apart(session: Session, pid: str, other: Session) -> bool:
    """Our next request could bring a notification from a shared session too, by chance.

    Each client asks twice in a row, since two that take turns could each keep one of two sessions.
    """
    others_pid = await process_id(other)
    turns = [(session, pid)] * 2 + [(other, others_pid)] * 2
    for client, expected in turns * _COMPARISONS:
        if await process_id(client) != expected:
            return False
    return others_pid != pid
