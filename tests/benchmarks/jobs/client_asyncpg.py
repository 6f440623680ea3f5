"""The workloads on asyncpg's pool, with its default reset."""

import contextlib

import asyncpg

from .. import workloads as w


def pool_options(pooler):
    sizes = {"min_size": w.CONNECTIONS, "max_size": w.CONNECTIONS}
    return sizes | ({"statement_cache_size": 0} if pooler else {})


@contextlib.asynccontextmanager
async def open_client(dsn, pooler):
    async with asyncpg.create_pool(dsn, **pool_options(pooler)) as pool:
        yield Client(pool)


class Client:
    def __init__(self, pool):
        self.pool = pool

    async def tenant(self, tenant, key):
        async with self.pool.acquire() as conn, conn.transaction():
            await conn.execute(w.SET_TENANT, tenant)
            return await conn.fetchval(w.TENANT_READ, key)

    async def reads(self, keys):
        async with self.pool.acquire() as conn, conn.transaction():
            return [await conn.fetchval(w.READ, key) for key in keys]

    async def single(self, key):
        return await self.pool.fetchval(w.READ, key)

    async def transfer(self, delta, account, teller, branch):
        async with self.pool.acquire() as conn, conn.transaction():
            await conn.execute(w.UPDATE_ACCOUNT, delta, account)
            balance = await conn.fetchval(w.READ_ACCOUNT, account)
            await conn.execute(w.UPDATE_TELLER, delta, teller)
            await conn.execute(w.UPDATE_BRANCH, delta, branch)
            await conn.execute(w.ADD_HISTORY, teller, branch, account, delta)
        return type(balance)

    async def large(self, first, last):
        return w.sample(await self.pool.fetch(w.READ_RANGE, first, last))

    async def batch(self, keys):
        # executemany with results: one round trip, and atomic without a BEGIN.
        async with self.pool.acquire() as conn:
            return [row[0] for row in await conn.fetchmany(w.READ, [(key,) for key in keys])]
