"""The one loop that drives, times and checks every contender."""

import contextlib
import cProfile
import importlib
import io
import itertools
import pstats
from time import perf_counter

from ..checks import expect
from ..workloads import TASKS, WORKLOADS
from .meters import Stopwatch, percentiles


@contextlib.asynccontextmanager
async def transactions(runtime, client, workload, dsn, pooler, tasks=TASKS):
    workload = WORKLOADS[workload]
    cases = itertools.cycle(workload.cases())
    open_client = importlib.import_module(f"{__package__}.{client}").open_client

    async def run_round(seconds, tasks):
        latencies = []

        async def task():
            while (began := perf_counter()) < deadline:
                args, expected = next(cases)
                found = await transact(*args)
                latencies.append(perf_counter() - began)
                if found != expected:
                    expect(f"{workload.title} {args}", found, expected)

        deadline = perf_counter() + seconds
        watch = Stopwatch()
        await runtime.gather([task] * tasks)
        return watch.read(len(latencies)) | percentiles(latencies)

    async def step(seconds, tasks=tasks, profile=False):
        if not profile:
            return await run_round(seconds, tasks)
        with cProfile.Profile() as profiler:
            result = await run_round(seconds, tasks)
        text = io.StringIO()
        pstats.Stats(profiler, stream=text).strip_dirs().sort_stats("tottime").print_stats(45)
        return result | {"profile": text.getvalue().strip("\n")}

    async with open_client(dsn, pooler) as opened:
        transact = getattr(opened, workload.method)
        yield step
