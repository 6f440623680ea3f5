"""Inserts that race with `asyncio.timeout`, and what each one's caller was told."""

import asyncio
import contextlib
import importlib
import random
from time import perf_counter

INSERT = "insert into raced values ($1)"


@contextlib.asynccontextmanager
async def writes(runtime, client, dsn):
    open_client = importlib.import_module(f"{__package__}.{client}").open_client

    async def write(number, in_block):
        if not in_block:
            await pool.execute(INSERT, number)
        elif client == "client_asyncpg":
            async with pool.acquire() as connection, connection.transaction():
                await connection.execute(INSERT, number)
        else:
            async with pool.transaction() as tx:
                await tx.execute(INSERT, number)

    async def expire(limit, at):
        """The loop's own timers count whole milliseconds, which is longer than a write takes."""
        while perf_counter() < at:  # noqa: ASYNC110
            await asyncio.sleep(0)
        limit.reschedule(0)

    async def step(count, in_block):
        told, rng, usual = {"done": [], "cancelled": []}, random.Random(0), 0.001
        for number in range(count):
            try:
                async with asyncio.timeout(None) as timeout:
                    at = perf_counter() + rng.uniform(0, 2 * usual)
                    timer = asyncio.create_task(expire(timeout, at))
                    try:
                        await write(number, in_block)
                    finally:
                        timer.cancel()
            except TimeoutError:
                told["cancelled"].append(number)
                usual *= 1.05  # so that about half get through
            else:
                told["done"].append(number)
                usual /= 1.05
        return told

    async with open_client(dsn, False) as opened:
        pool = opened.pool
        yield step
