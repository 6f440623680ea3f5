"""The workloads on trio_pgpool, with no option but its size."""

import contextlib

from trio_pgpool import Statement, open_pool

from .. import workloads as w


@contextlib.asynccontextmanager
async def open_client(dsn, pooler):
    async with open_pool(dsn, size=w.CONNECTIONS) as pool:
        yield Client(pool)


class Client:
    def __init__(self, pool):
        self.pool = pool

    async def tenant(self, tenant, key):
        async with self.pool.transaction(settings={"app.tenant": tenant}) as tx:
            return await tx.fetchval(w.TENANT_READ, key)

    async def reads(self, keys):
        async with self.pool.transaction() as tx:
            return [await tx.fetchval(w.READ, key) for key in keys]

    async def single(self, key):
        return await self.pool.fetchval(w.READ, key)

    async def transfer(self, delta, account, teller, branch):
        async with self.pool.transaction() as tx:
            await tx.execute(w.UPDATE_ACCOUNT, delta, account)
            balance = await tx.fetchval(w.READ_ACCOUNT, account)
            await tx.execute(w.UPDATE_TELLER, delta, teller)
            await tx.execute(w.UPDATE_BRANCH, delta, branch)
            await tx.execute(w.ADD_HISTORY, teller, branch, account, delta)
        return type(balance)

    async def large(self, first, last):
        return w.sample(await self.pool.fetch(w.READ_RANGE, first, last))

    async def batch(self, keys):
        results = await self.pool.batch([Statement(w.READ, (key,)) for key in keys])
        return [result.rows[0][0] for result in results]
