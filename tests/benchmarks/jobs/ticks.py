"""The one loop that drives and times every way to write ticks."""

import contextlib
import datetime
import itertools
import math
import pkgutil
from time import perf_counter

from ..checks import expect
from ..workloads import BATCH_ROWS, READ, WORKLOADS
from .meters import Stopwatch, peak_memory

COLUMNS = ["symbol", "at", "price", "volume"]
READ_PAUSE = 0.002


def make_batch():
    now = datetime.datetime.now(datetime.UTC)
    return [(f"SYM{n % 64}", now, n / 4, n) for n in range(BATCH_ROWS)]


@contextlib.asynccontextmanager
async def writes(runtime, writer, dsn):
    """`writer` gives a pool, and a function that returns once its batches are all committed."""
    batch = make_batch()
    cases = itertools.cycle(WORKLOADS["single"].cases())

    async def step(seconds=math.inf, rows=math.inf, write=True, read=False):
        deadline = perf_counter() + seconds
        result = {"count": 0, "latencies": []}

        def batches():
            while perf_counter() < deadline and result["count"] < rows:
                result["count"] += BATCH_ROWS
                # New rows when memory is measured, so that any that are kept would show.
                yield batch if rows == math.inf else make_batch()

        async def writing():
            watch = Stopwatch()
            await write_all(batches())
            result.update(watch.read(result["count"]))

        async def reading():
            # From when the read was due, or a stall during the pause would go unseen.
            while (due := perf_counter() + READ_PAUSE) < deadline:
                await runtime.sleep(READ_PAUSE)
                args, expected = next(cases)
                found = await pool.fetchval(READ, *args)
                result["latencies"].append(perf_counter() - due)
                expect(f"read {args}", found, expected)

        await runtime.gather([writing] * write + [reading] * read)
        return result | {"peak": peak_memory()}

    async with pkgutil.resolve_name(f"{__package__}.{writer}")(dsn) as (pool, write_all):
        yield step
