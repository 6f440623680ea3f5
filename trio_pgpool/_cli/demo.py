"""The ``demo`` command."""

import os
import signal

import trio

from .. import open_pool
from ..testing import temporary_server
from .claims import heading
from .lost_commit_scene import lose_commit
from .scenes import cancel_slow_transaction, heal, isolate_tenants, overload
from .scratch import open_scratch


def demo(dsn: str | None) -> None:
    if dsn is not None:
        trio.run(_until_interrupted, dsn)
    else:
        # They describe some other server, and would fill the gaps in this one's DSN.
        for name in [name for name in os.environ if name.startswith("PG")]:
            del os.environ[name]
        print("Starting a throwaway PostgreSQL", flush=True)
        with temporary_server() as server:
            trio.run(_until_interrupted, server.dsn)
    heading("All checks passed, and nothing is left behind.")


async def _until_interrupted(dsn: str) -> None:
    """Signals become a cancellation, so that none can land in the middle of the clean-up."""
    finished = False

    async def perform() -> None:
        nonlocal finished
        await _perform(dsn)
        finished = True
        nursery.cancel_scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(perform)
            async for _ in signals:
                nursery.cancel_scope.cancel()
    if not finished:
        raise KeyboardInterrupt


async def _perform(dsn: str) -> None:
    # Only `admin` has the login's own rights, which may bypass row-level security.
    async with (
        open_pool(dsn, size=1) as admin,
        open_scratch(admin) as scratch,
        open_pool(dsn, size=4, role=scratch.role) as pool,
    ):
        version = await pool.fetchval("show server_version")
        print(f"PostgreSQL {version} at {pool.statistics().servers[0].name}")
        print(f"Scratch table under row-level security: {scratch.table}", flush=True)
        await isolate_tenants(pool, scratch)
        await cancel_slow_transaction(admin, scratch, dsn)
        await heal(pool, scratch)
        await lose_commit(pool, scratch, dsn)
        await overload(pool, scratch)
