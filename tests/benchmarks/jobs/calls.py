"""The one loop that times every client's calls."""

import contextlib
import pkgutil
from time import perf_counter, process_time

from ..cells import CELLS

PAGE = 500  # rows, for a cursor


@contextlib.asynccontextmanager
async def timed(runtime, client, dsn):
    async def step(cell, seconds):
        call, count, written = CELLS[cell], 0, 0
        deadline, started = perf_counter() + seconds, process_time()
        while perf_counter() < deadline:
            written += await call(opened) or 0
            count += 1
        return {"cpu": (process_time() - started) / count, "written": written}

    async with pkgutil.resolve_name(f"{__package__}.calls_{client}:open_client")(dsn) as opened:
        yield step
