"""psycopg's binary COPY on connections of its own, beside a pool of two."""

import asyncio
import contextlib

import psycopg
from psycopg_pool import AsyncConnectionPool

from ..workloads import LANES
from .calls_psycopg import OPTIONS, Client
from .ticks import COLUMNS


@contextlib.asynccontextmanager
async def write_row(dsn):
    async def write(conn, batches):
        sql = f"copy ticks ({', '.join(COLUMNS)}) from stdin (format binary)"
        for batch in batches:
            async with conn.cursor().copy(sql) as copy:
                copy.set_types(types)
                for row in batch:
                    await copy.write_row(row)

    async def write_all(batches):
        await asyncio.gather(*(write(conn, batches) for conn in connections))

    connections = [await psycopg.AsyncConnection.connect(dsn, **OPTIONS) for _ in range(LANES)]
    empty = await connections[0].execute(f"select {', '.join(COLUMNS)} from ticks limit 0")
    types = [column.type_code for column in empty.description]
    async with AsyncConnectionPool(dsn, min_size=2, open=False, kwargs=OPTIONS) as pool:
        yield Client(dsn, pool, None), write_all
    for conn in connections:
        await conn.close()
