"""The round trip that a connection really has."""

import contextlib
from time import perf_counter

import asyncpg

from .meters import percentiles


@contextlib.asynccontextmanager
async def round_trips(runtime):
    async def step(dsn):
        conn = await asyncpg.connect(dsn)
        times = []
        for _ in range(300):
            began = perf_counter()
            await conn.execute("select")
            times.append(perf_counter() - began)
        await conn.close()
        return percentiles(times)

    yield step
