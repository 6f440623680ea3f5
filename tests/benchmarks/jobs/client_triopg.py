"""The workloads on triopg, which has asyncpg's interface."""

import contextlib

import trio_asyncio
import triopg

from .client_asyncpg import Client, pool_options


@contextlib.asynccontextmanager
async def open_client(dsn, pooler):
    async with trio_asyncio.open_loop(), triopg.create_pool(dsn, **pool_options(pooler)) as pool:
        yield Client(pool)
