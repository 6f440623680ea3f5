"""Opens a pool, lanes, a listener or a lock in a Trio thread of its own, or attaches to a pool."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from .._config import Server
from .._pool import Pool
from .._threads import in_thread
from .bridge import Bridge
from .call import Call
from .handles import PoolHandle, hold

P = TypeVar("P", bound=PoolHandle)


def opener(
    kind: type[Bridge],
    function: Callable[..., AbstractAsyncContextManager[Any]],
    wrap: Callable[[Any, Bridge], object],
    module: str,
) -> Callable[..., Any]:
    """`function` for that kind of caller. The value of its block goes through `wrap`."""

    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def open_in_thread(*args: Any, **options: Any) -> Any:
        bridge = kind()
        args = tuple(_with_password(bridge, value) for value in args)
        options = {name: _with_password(bridge, value, name) for name, value in options.items()}

        async def run(call: Call) -> None:
            await hold(function(*args, **options), lambda value: call.ask(wrap(value, bridge)))

        def prepare() -> Call:
            call = bridge.call(run)
            call.start_thread()
            return call

        return bridge.block(prepare)

    open_in_thread.__doc__ = f"As :func:`trio_pgpool.{function.__name__}`, in a thread of its own."
    open_in_thread.__module__ = module
    return open_in_thread


def _with_password(bridge: Bridge, value: Any, name: str = "") -> Any:
    """An argument, in which a password's function may block, or be written for asyncio."""

    async def ask() -> Any:
        answer = await in_thread(value)
        return await bridge.awaited(answer) if inspect.isawaitable(answer) else answer

    if isinstance(value, Server):
        password = _with_password(bridge, value.password, "password")
        return dataclasses.replace(value, password=password)
    return ask if name == "password" and callable(value) else value


def attached(kind: type[Bridge], pool: Pool, handle: type[P]) -> P:
    if not isinstance(pool, Pool):
        raise TypeError(
            f"attach takes what trio_pgpool.open_pool gives, not {type(pool).__qualname__} "
            f"of {type(pool).__module__}"
        )
    bridge = kind()
    dispatcher = pool._supervisor.dispatcher
    bridge.connect(dispatcher.thread, dispatcher.token)
    return handle(pool, bridge)
