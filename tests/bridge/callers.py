"""Lets one `async def` test run as an asyncio task, and as a plain thread.

For `trio_pgpool.sync`, each blocking call is dressed as a coroutine that never suspends. The test
itself runs in the main thread, so that Ctrl-C is a real signal.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import signal
import threading
import time
from concurrent.futures import Future

import trio_pgpool.asyncio
import trio_pgpool.sync

_NOT_AWAITED = {
    *("transaction", "savepoint", "cursor", "with_options", "statistics", "holders", "resize"),
    *("recycle", "send_nowait", "attach", "open_pool", "open_lanes", "open_listener", "open_lock"),
}
_DRESSED = {"Pool", "Transaction", "Cursor", "Ticket", "Lanes", "Listener", "ThreadBlock"}


def through_both(test):
    """For a test with the fixture `api`."""

    @functools.wraps(test)
    def run(**fixtures):
        return fixtures["api"].run(test(**fixtures))

    return run


def drive(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a blocking call has suspended")


def _dress(value):
    return Blocking(value) if type(value).__name__ in _DRESSED else value


def _undress(value):
    if inspect.iscoroutinefunction(value):
        return lambda *args: drive(value(*map(_dress, args)))
    return value


class Blocking:
    def __init__(self, plain):
        self.plain = plain

    def __getattr__(self, name):
        method = getattr(self.plain, "close" if name == "aclose" else name)
        if not callable(method):
            return method

        def call(*args, **options):
            options = {name: _undress(value) for name, value in options.items()}
            return _dress(method(*map(_undress, args), **options))

        async def awaited(*args, **options):
            return call(*args, **options)

        return call if name in _NOT_AWAITED else awaited

    async def __aenter__(self):
        return _dress(self.plain.__enter__())

    async def __aexit__(self, *error):
        return self.plain.__exit__(*error)

    def __aiter__(self):
        return self

    async def __anext__(self):
        try:
            return next(self.plain)
        except StopIteration:
            raise StopAsyncIteration from None


class Api:
    async def until(self, condition):
        """For states that announce no event, such as the pool's queue."""
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            await self.sleep(0.002)


class Asyncio(Api):
    module = trio_pgpool.asyncio
    run = staticmethod(asyncio.run)
    sleep = staticmethod(asyncio.sleep)

    def start(self, function, *args, name=None):
        return asyncio.create_task(function(*args), name=name)

    async def result(self, job):
        return await job

    def current(self):
        return asyncio.current_task()


class Threads(Api):
    module = Blocking(trio_pgpool.sync)
    run = staticmethod(drive)

    async def sleep(self, seconds):
        time.sleep(seconds)  # noqa: ASYNC251

    def start(self, function, *args, name=None):
        def run():
            try:
                job.set_result(drive(function(*args)))
            except BaseException as error:
                job.set_exception(error)

        job, context = Future(), contextvars.copy_context()  # as a task inherits it
        threading.Thread(target=context.run, args=[run], name=name, daemon=True).start()
        return job

    async def result(self, job):
        return job.result(60)

    def current(self):
        return threading.current_thread()


# The ways to cancel. Each runs `work(**options)`, and first hands `arm` a function with which any
# thread can cancel it. It returns whether the work ended in that cancellation.


async def by_asyncio_timeout(work, arm):
    def expire():
        with contextlib.suppress(RuntimeError):  # it has been left
            timeout.reschedule(0)

    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(None) as timeout:
            arm(lambda: loop.call_soon_threadsafe(expire))
            await work()
    except TimeoutError:
        assert not asyncio.current_task().cancelling()
        return True
    return False


async def by_task_cancel(work, arm):
    task = asyncio.create_task(work())
    arm(lambda: task.get_loop().call_soon_threadsafe(task.cancel))
    await asyncio.wait([task])
    return task.cancelled() or task.result()


async def by_task_group(work, arm):
    async def fail():
        await failing.wait()
        raise LookupError

    loop, failing = asyncio.get_running_loop(), asyncio.Event()
    with contextlib.suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(work())
            group.create_task(fail())
            arm(lambda: loop.call_soon_threadsafe(failing.set))
    return task.cancelled() or task.result()


async def by_ctrl_c(work, arm):
    try:
        arm(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
        await work()
    except KeyboardInterrupt:
        return True
    return False


SECONDS = 0.4


async def by_timeout_option(work, arm):
    deadline = time.monotonic() + SECONDS
    arm(lambda: time.sleep(max(0, deadline - time.monotonic())))
    try:
        await work(timeout=SECONDS)
    except TimeoutError:
        return True
    return False


WAYS = {
    "asyncio.timeout": (Asyncio, by_asyncio_timeout),
    "Task.cancel": (Asyncio, by_task_cancel),
    "TaskGroup": (Asyncio, by_task_group),
    "asyncio, timeout=": (Asyncio, by_timeout_option),
    "Ctrl-C": (Threads, by_ctrl_c),
    "threads, timeout=": (Threads, by_timeout_option),
}
