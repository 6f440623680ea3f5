"""The workloads on psycopg_pool, which by default resets no session."""

import contextlib
import re
from types import SimpleNamespace

from psycopg_pool import AsyncConnectionPool

from .. import workloads as w

# Every statement uses its parameters once each, in order.
sql = SimpleNamespace(
    **{
        name: re.sub(r"\$\d", "%s", text)
        for name, text in vars(w).items()
        if isinstance(text, str) and "$1" in text
    }
)


@contextlib.asynccontextmanager
async def open_client(dsn, pooler):
    # Autocommit with explicit blocks, so that a lone statement costs one round trip.
    kwargs = {"autocommit": True} | ({"prepare_threshold": None} if pooler else {})
    async with AsyncConnectionPool(dsn, min_size=w.CONNECTIONS, kwargs=kwargs, open=False) as pool:
        await pool.wait()
        yield Client(pool)


async def fetchval(cursor, query, key):
    await cursor.execute(query, (key,))
    row = await cursor.fetchone()
    return row and row[0]


class Client:
    """One cursor serves a whole transaction: each new one has to look up its adapters again."""

    def __init__(self, pool):
        self.pool = pool

    async def tenant(self, tenant, key):
        async with self.pool.connection() as conn, conn.transaction():
            cursor = await conn.execute(sql.SET_TENANT, (tenant,))
            return await fetchval(cursor, sql.TENANT_READ, key)

    async def reads(self, keys):
        async with self.pool.connection() as conn, conn.transaction():
            cursor = conn.cursor()
            return [await fetchval(cursor, sql.READ, key) for key in keys]

    async def single(self, key):
        async with self.pool.connection() as conn:
            return await fetchval(conn.cursor(), sql.READ, key)

    async def transfer(self, delta, account, teller, branch):
        async with self.pool.connection() as conn, conn.transaction():
            cursor = await conn.execute(sql.UPDATE_ACCOUNT, (delta, account))
            balance = await fetchval(cursor, sql.READ_ACCOUNT, account)
            await cursor.execute(sql.UPDATE_TELLER, (delta, teller))
            await cursor.execute(sql.UPDATE_BRANCH, (delta, branch))
            await cursor.execute(sql.ADD_HISTORY, (teller, branch, account, delta))
        return type(balance)

    async def large(self, first, last):
        async with self.pool.connection() as conn:
            cursor = await conn.execute(sql.READ_RANGE, (first, last), binary=True)
            return w.sample(await cursor.fetchall())

    async def batch(self, keys):
        # executemany enters pipeline mode by itself, and up to its Sync is one transaction.
        async with self.pool.connection() as conn:
            cursor = conn.cursor()
            await cursor.executemany(sql.READ, [(key,) for key in keys], returning=True)
            return [(await cursor.fetchone())[0] async for _ in cursor.results()]
