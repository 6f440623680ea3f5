"""The calls of asyncpg's pool."""

import asyncio
import contextlib
import json

import asyncpg

from ..cells import Item
from .calls import PAGE
from .calls_common import CommonCalls


class Client(CommonCalls):
    async def into(self, sql, *args):
        return [Item(**row) for row in await self.pool.fetch(sql, *args)]

    async def cursor(self, sql, *args):
        async with self.pool.acquire() as conn, conn.transaction():
            return [row async for row in conn.cursor(sql, *args, prefetch=PAGE)]

    async def in_savepoint(self, sql, *args):
        async with self.pool.acquire() as conn, conn.transaction(), conn.transaction():
            await conn.execute(sql, *args)

    async def notify_and_receive(self, sql, count):
        await self.fetchval(sql, "asyncpg", count)
        return [await self.notifications.get() for _ in range(count)][-1]

    async def open_and_read(self, sql):
        async with asyncpg.create_pool(self.dsn, min_size=4, max_size=4) as pool:
            return await pool.fetchval(sql)


async def _use_json(conn):
    """In binary format, which COPY needs."""
    await conn.set_type_codec(
        "jsonb",
        schema="pg_catalog",
        encoder=lambda value: b"\1" + json.dumps(value).encode(),
        decoder=lambda data: json.loads(data[1:].decode()),
        format="binary",
    )


@contextlib.asynccontextmanager
async def open_client(dsn):
    listener, payloads = await asyncpg.connect(dsn), asyncio.Queue()
    await listener.add_listener("asyncpg", lambda *news: payloads.put_nowait(news[-1]))
    async with asyncpg.create_pool(dsn, min_size=1, max_size=1, init=_use_json) as pool:
        yield Client(dsn, pool, payloads)
    await listener.close()
