"""Runs the loop of `load.py` in threads, on clients whose coroutines block and never suspend."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from . import load


def _drive(function):
    with contextlib.suppress(StopIteration):
        function().send(None)


class InThreads:
    async def gather(self, functions):
        with ThreadPoolExecutor(len(functions)) as threads:
            list(threads.map(_drive, functions))


def transactions(runtime, **options):
    return load.transactions(InThreads(), **options)
