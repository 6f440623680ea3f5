"""Blocking work in a thread that ends with it.

Trio keeps its worker threads for ten seconds, so they would outlive a pool that has closed.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import trio

T = TypeVar("T")


async def in_thread(function: Callable[[], T]) -> T:
    """A cancellation leaves the thread to finish by itself."""

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    future: Future[T] = Future()
    threading.Thread(target=run, name="trio_pgpool blocking call", daemon=True).start()
    return await result_of(future)


async def result_of(future: Future[T]) -> T:
    """Wait for a future that another thread completes. A cancellation cancels it."""

    def wake(_: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    future.add_done_callback(wake)
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()
