"""The calls of psycopg_pool, in autocommit and in binary format, which are its fastest."""

import contextlib

import psycopg
from psycopg.rows import class_row
from psycopg.types.json import JsonbBinaryDumper
from psycopg_pool import AsyncConnectionPool

from ..cells import COLUMNS, Item
from .calls import PAGE

OPTIONS = {"autocommit": True, "cursor_factory": psycopg.AsyncRawCursor}


class Client:
    def __init__(self, dsn, pool, listener):
        self.dsn, self.pool, self.listener = dsn, pool, listener

    async def fetch(self, sql, *args):
        async with self.pool.connection() as conn:
            return await (await conn.execute(sql, args, binary=True)).fetchall()

    async def fetchrow(self, sql, *args):
        async with self.pool.connection() as conn:
            return await (await conn.execute(sql, args, binary=True)).fetchone()

    async def fetchval(self, sql, *args):
        return (await self.fetchrow(sql, *args))[0]

    async def into(self, sql, *args):
        async with self.pool.connection() as conn:
            cursor = conn.cursor(binary=True, row_factory=class_row(Item))
            return await (await cursor.execute(sql, args)).fetchall()

    async def cursor(self, sql, *args):
        async with (
            self.pool.connection() as conn,
            conn.transaction(),
            psycopg.AsyncRawServerCursor(conn, "page") as cursor,
        ):
            cursor.itersize = PAGE
            return [row async for row in await cursor.execute(sql, args, binary=True)]

    async def execute(self, sql, *args):
        async with self.pool.connection() as conn:
            await conn.execute(sql, args or None)

    async def in_savepoint(self, sql, *args):
        async with self.pool.connection() as conn, conn.transaction(), conn.transaction():
            await conn.execute(sql, args)

    async def executemany(self, sql, rows):
        async with self.pool.connection() as conn:
            await conn.cursor().executemany(sql, rows)

    async def fetchmany(self, sql, rows):
        async with self.pool.connection() as conn:
            cursor = conn.cursor(binary=True)
            await cursor.executemany(sql, rows, returning=True)
            return [await result.fetchone() async for result in cursor.results()]

    async def copy_records(self, names, rows):
        sql = f"copy sink ({', '.join(names)}) from stdin (format binary)"
        async with self.pool.connection() as conn, conn.cursor().copy(sql) as copy:
            copy.set_types([COLUMNS[name][0] for name in names])
            for row in rows:
                await copy.write_row(row)

    async def copy_in(self, names, data):
        sql = f"copy sink ({', '.join(names)}) from stdin (format csv)"
        async with self.pool.connection() as conn, conn.cursor().copy(sql) as copy:
            await copy.write(data)

    async def copy_out(self, query):
        sql = f"copy ({query}) to stdout (format csv)"
        async with self.pool.connection() as conn, conn.cursor().copy(sql) as copy:
            return b"".join([data async for data in copy])

    async def notify_and_receive(self, sql, count):
        await self.fetchval(sql, "psycopg", count)
        return [one async for one in self.listener.notifies(stop_after=count)][-1].payload

    async def open_and_read(self, sql):
        async with AsyncConnectionPool(self.dsn, min_size=4, open=False, kwargs=OPTIONS) as pool:
            await pool.wait()
            return await Client(self.dsn, pool, None).fetchval(sql)


@contextlib.asynccontextmanager
async def open_client(dsn):
    psycopg.adapters.register_dumper(dict, JsonbBinaryDumper)
    async with (
        AsyncConnectionPool(dsn, min_size=1, open=False, kwargs=OPTIONS) as pool,
        await psycopg.AsyncConnection.connect(dsn, autocommit=True) as listener,
    ):
        await listener.execute("listen psycopg")
        yield Client(dsn, pool, listener)
