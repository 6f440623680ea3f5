"""asyncpg's COPY on connections of its own, beside a pool of two."""

import asyncio
import contextlib

import asyncpg

from ..workloads import LANES
from .ticks import COLUMNS


@contextlib.asynccontextmanager
async def copy(dsn):
    async def write(conn, batches):
        for batch in batches:
            await conn.copy_records_to_table("ticks", records=batch, columns=COLUMNS)

    async def write_all(batches):
        await asyncio.gather(*(write(conn, batches) for conn in connections))

    connections = [await asyncpg.connect(dsn) for _ in range(LANES)]
    async with asyncpg.create_pool(dsn, min_size=2, max_size=2) as pool:
        yield pool, write_all
    for conn in connections:
        await conn.close()
