"""The workloads on trio_pgpool.sync, for `threads.py`."""

import contextlib

from trio_pgpool.sync import open_pool

from .. import workloads as w


@contextlib.asynccontextmanager
async def open_client(dsn, pooler):
    with open_pool(dsn, size=w.CONNECTIONS) as pool:
        yield Client(pool)


class Client:
    def __init__(self, pool):
        self.pool = pool

    async def tenant(self, tenant, key, sql=w.TENANT_READ):
        with self.pool.transaction(settings={"app.tenant": tenant}) as tx:
            return tx.fetchval(sql, key)

    async def reads(self, keys):
        with self.pool.transaction() as tx:
            return [tx.fetchval(w.READ, key) for key in keys]

    async def single(self, key):
        return self.pool.fetchval(w.READ, key)

    async def tenant_call(self, tenant, key):
        return self.pool.fetchval(w.TENANT_READ, key, settings={"app.tenant": tenant})

    def tenant_write(self, tenant, key):
        return self.tenant(tenant, key, w.TENANT_WRITE)
