"""The demo's scene in which the answer to a COMMIT is lost."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import trio

from .. import CommitUnknown, ConnectError, Pool, open_pool
from .._config import parse_dsn, replace_dsn
from ..testing import FaultProxy, open_fault_proxy
from .claims import claim, claim_soon, heading, note
from .scratch import Scratch

_IS_BLOCKED = "select cardinality(pg_blocking_pids($1)) > 0"


async def lose_commit(pool: Pool, scratch: Scratch, dsn: str) -> None:
    heading("Losing the answer to a COMMIT")
    async with AsyncExitStack() as stack:
        try:
            relay, relayed = await stack.enter_async_context(_behind_a_relay(dsn, scratch))
        except ConnectError as error:
            note(f"left out, since a local relay cannot reach this server: {error}")
            return
        note("a relay lets the COMMIT through, drops its answer and cuts the link")
        try:
            await _lose_commit(pool, scratch, relay, relayed)
        except* CommitUnknown as errors:
            note(f"this server cannot tell, so CommitUnknown: {errors.exceptions[0]}")
        else:
            settled = relayed.statistics().commits_settled
            claim("the pool asked the server, and the block exited normally", settled, 1)


@asynccontextmanager
async def _behind_a_relay(dsn: str, scratch: Scratch) -> AsyncIterator[tuple[FaultProxy, Pool]]:
    """The host keeps its name, which its certificate and the password file go by."""
    target = parse_dsn(dsn)
    host = target.hosts[0]
    async with open_fault_proxy(dsn) as relay:
        name = relay.host if host.is_socket else host.name
        relayed_dsn = replace_dsn(
            dsn,
            host=name,
            hostaddr=relay.host,
            port=str(relay.port),
            target_session_attrs="read-write",
        )
        password = target.password_for(host)
        async with open_pool(relayed_dsn, size=1, role=scratch.role, password=password) as relayed:
            yield relay, relayed


async def _lose_commit(pool: Pool, scratch: Scratch, relay: FaultProxy, relayed: Pool) -> None:
    """The relay cannot see a COMMIT inside TLS, so a rival's order holds it up on the server."""
    tenant = scratch.tenant("cut off")
    order = f"insert into {scratch.table} (id, item) values (1, 'ordered twice')"
    count = f"select count(*) from {scratch.table}"

    async def interfere(pid: int, task_status: trio.TaskStatus[None]) -> None:
        with trio.CancelScope() as rival:
            async with pool.transaction(**tenant) as tx:
                await tx.execute(order)
                task_status.started()
                is_blocked = partial(tx.fetchval, _IS_BLOCKED, pid)
                await claim_soon("the COMMIT has reached the server", is_blocked, True)
                relay.freeze(new=False)
                rival.cancel()
        await claim_soon("the order is stored", partial(pool.fetchval, count, **tenant), 1)
        relay.cut()

    async with trio.open_nursery() as nursery, relayed.transaction(**tenant) as tx:
        await nursery.start(interfere, await tx.fetchval("select pg_backend_pid()"))
        await tx.execute(order)  # its key is checked at COMMIT, which waits for the rival
