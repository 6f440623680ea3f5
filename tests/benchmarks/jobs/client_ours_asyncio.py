"""The workloads on trio_pgpool.asyncio. They are written as for Trio."""

import contextlib

from trio_pgpool.asyncio import open_pool

from ..workloads import CONNECTIONS
from .client_ours import Client


@contextlib.asynccontextmanager
async def open_client(dsn, pooler):
    async with open_pool(dsn, size=CONNECTIONS) as pool:
        yield Client(pool)
