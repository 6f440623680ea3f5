"""Tasks that keep writing until one of them reaches the new primary, on any of three pools."""

import asyncio
import contextlib
import logging
import math
from time import monotonic

SIZE = 4
DEADLINE, CONNECT_TIMEOUT = 1, 2  # for the runs with time limits
_PAUSE = 0.05

_WRITE = "insert into writes default values returning inet_server_port()"


# Each gives a function that writes once, and returns the server's port.


@contextlib.asynccontextmanager
async def ours(dsn, has_limits):
    import trio

    from trio_pgpool import open_pool

    async def write():
        with trio.fail_after(DEADLINE if has_limits else math.inf):
            return await pool.fetchval(_WRITE)

    options = {"connect_timeout": CONNECT_TIMEOUT} if has_limits else {}
    async with open_pool(dsn, size=SIZE, **options) as pool:
        yield write


@contextlib.asynccontextmanager
async def asyncpg(dsn, has_limits):
    from asyncpg import create_pool

    async def write():
        async with asyncio.timeout(DEADLINE if has_limits else None):
            return await pool.fetchval(_WRITE)

    options = {"timeout": CONNECT_TIMEOUT} if has_limits else {}
    pool = await create_pool(dsn, min_size=SIZE, max_size=SIZE, **options)
    try:
        yield write
    finally:
        pool.terminate()


@contextlib.asynccontextmanager
async def psycopg(dsn, has_limits):
    from psycopg_pool import AsyncConnectionPool

    async def write():
        async with asyncio.timeout(DEADLINE if has_limits else None), pool.connection() as conn:
            return (await (await conn.execute(_WRITE)).fetchone())[0]

    kwargs = {"autocommit": True} | ({"connect_timeout": CONNECT_TIMEOUT} if has_limits else {})
    async with AsyncConnectionPool(dsn, min_size=SIZE, kwargs=kwargs, open=False) as pool:
        await pool.wait()
        yield write


@contextlib.asynccontextmanager
async def writers(runtime, pool, dsn, has_limits):
    logging.disable()  # every pool has much to say about an outage

    async def keep_writing(port, give_up_at):
        """The moment of the first write at that port. All processes share the monotonic clock."""
        moments = []

        async def task():
            while not moments and monotonic() < give_up_at:
                with contextlib.suppress(Exception):
                    if await write() == port:
                        moments.append(monotonic())
                await runtime.sleep(_PAUSE)

        await runtime.gather([task] * SIZE)
        return min((moment for moment in moments if moment < give_up_at), default=None)

    async with globals()[pool](dsn, has_limits) as write:
        await write()
        yield keep_writing
