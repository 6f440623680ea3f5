"""The workloads on psycopg_pool's pool for threads, as `client_psycopg.py` has them."""

import contextlib

from psycopg_pool import ConnectionPool

from ..workloads import CONNECTIONS
from .client_psycopg import READ, SET_TENANT, TENANT_READ, TENANT_WRITE


@contextlib.asynccontextmanager
async def open_client(dsn, pooler):
    with ConnectionPool(dsn, min_size=CONNECTIONS, kwargs={"autocommit": True}, open=False) as pool:
        pool.wait()
        yield Client(pool)


def fetchval(cursor, query, key):
    row = cursor.execute(query, (key,)).fetchone()
    return row and row[0]


class Client:
    def __init__(self, pool):
        self.pool = pool

    async def tenant(self, tenant, key, sql=TENANT_READ):
        with self.pool.connection() as conn, conn.transaction():
            return fetchval(conn.execute(SET_TENANT, (tenant,)), sql, key)

    async def reads(self, keys):
        with self.pool.connection() as conn, conn.transaction():
            cursor = conn.cursor()
            return [fetchval(cursor, READ, key) for key in keys]

    async def single(self, key):
        with self.pool.connection() as conn:
            return fetchval(conn.cursor(), READ, key)

    tenant_call = tenant

    def tenant_write(self, tenant, key):
        return self.tenant(tenant, key, TENANT_WRITE)
