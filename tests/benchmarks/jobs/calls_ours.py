"""trio_pgpool's calls."""

import contextlib
import json

import trio_pgpool

from ..cells import Item
from .calls import PAGE
from .calls_common import CommonCalls


class Client(CommonCalls):
    async def into(self, sql, *args):
        return await self.pool.fetch(sql, *args, into=Item)

    async def cursor(self, sql, *args):
        async with self.pool.transaction() as tx:
            return [row async for row in tx.cursor(sql, *args, prefetch=PAGE)]

    async def in_savepoint(self, sql, *args):
        async with self.pool.transaction() as tx, tx.savepoint():
            await tx.execute(sql, *args)

    async def notify_and_receive(self, sql, count):
        await self.fetchval(sql, "ours", count)
        return [await self.notifications.receive() for _ in range(count)][-1].payload

    async def open_and_read(self, sql):
        async with trio_pgpool.open_pool(self.dsn, size=4) as pool:
            await pool.wait_ready()
            return await pool.fetchval(sql)


@contextlib.asynccontextmanager
async def open_client(dsn):
    async with (
        trio_pgpool.open_pool(dsn, size=1, json=json) as pool,
        trio_pgpool.open_listener(dsn, "ours") as notifications,
    ):
        yield Client(dsn, pool, notifications)
