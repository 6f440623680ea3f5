"""What people who know another pool try first, and what to tell them."""

import functools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NoReturn, ParamSpec, TypeVar

import trio

P = ParamSpec("P")
T = TypeVar("T")

_SIZE = "the pool has one size=, and with idle_timeout= it logs out the connections that are unused"
_LOGIN = "put it in the connection string"
_POOL_OPTIONS = {
    **dict.fromkeys(["min_size", "max_size", "pool_size", "max_overflow"], _SIZE),
    **dict.fromkeys(["dsn", "conninfo"], "give the connection string as the first argument"),
    **dict.fromkeys(["host", "port", "user", "database", "dbname"], _LOGIN),
    "command_timeout": 'use a cancel scope, or settings={"statement_timeout": "5s"}',
    "init": "register codecs with setup=, and give settings=",
    "max_inactive_connection_lifetime": "use idle_timeout=",
    "server_settings": "use settings=",
    "statement_cache_size": "leave it out, since the pool finds out whether a pooler is in between",
    "timeout": "use connect_timeout= for a login, and wait_timeout= for a free connection",
}
OPTIONS_ELSEWHERE = {"open_pool": _POOL_OPTIONS}

POOL_METHODS = {
    **dict.fromkeys(
        ["acquire", "release", "connection", "getconn", "putconn", "cursor"],
        "use `async with pool.transaction() as tx`, or a single call such as `pool.fetch(...)`",
    ),
    **dict.fromkeys(["close", "aclose", "terminate"], "it closes when open_pool's block ends"),
    **dict.fromkeys(["get_size", "get_idle_size", "get_stats"], "see `pool.statistics()`"),
}
TRANSACTION_METHODS = {
    "transaction": "it is a transaction already; to nest one, use `async with tx.savepoint()`",
    "commit": "it commits when its block ends normally",
    "rollback": "raise an exception out of its block, or out of `async with tx.savepoint()`",
    "prepare": "just run the statement, which the pool prepares by itself",
    "add_listener": "use open_listener",
}


def explaining(cures: Mapping[str, str]) -> Callable[[object, str], NoReturn]:
    """A `__getattr__` that gives the cure for each of these names.

    Define it under `if not TYPE_CHECKING`, or a type checker would accept any name.
    """

    def refuse(self: object, name: str) -> NoReturn:
        message = f"{type(self).__name__!r} object has no attribute {name!r}"
        if name in cures:
            raise AttributeError(f"{message}: {cures[name]}")
        raise AttributeError(message, name=name, obj=self)

    return refuse


def opener(
    function: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """`asynccontextmanager`, for the `open_*` functions."""
    make, name = asynccontextmanager(function), function.__name__

    @functools.wraps(function)
    def open_it(*args: P.args, **options: P.kwargs) -> AbstractAsyncContextManager[T]:
        for option, cure in OPTIONS_ELSEWHERE.get(name, {}).items():
            if option in options:
                raise TypeError(f"{name}() has no option {option}=; {cure}")
        return _Opening(name, make(*args, **options))

    return open_it


class _Opening:
    def __init__(self, name: str, block: AbstractAsyncContextManager[Any]) -> None:
        self._name, self._block = name, block

    def __aenter__(self) -> Any:
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(
                f"trio_pgpool.{self._name} runs only under Trio. Under asyncio, as in Uvicorn, use "
                f"trio_pgpool.asyncio.{self._name}. Or start the program with trio.run, or with "
                "`hypercorn --worker-class trio`"
            )
        return self._block.__aenter__()

    def __aexit__(self, *exception: Any) -> Any:
        return self._block.__aexit__(*exception)

    def __await__(self) -> NoReturn:
        raise TypeError(
            f"{self._name}() is not awaited; write `async with {self._name}(...) as ...:` around "
            "the code that uses it, such as in a web application's lifespan"
        )

    def __enter__(self) -> NoReturn:
        raise TypeError(
            f"write `async with {self._name}(...)`; in code that is not async, use "
            f"trio_pgpool.sync.{self._name}"
        )

    def __exit__(self, *exception: object) -> None:
        """Python looks for this before it calls `__enter__`."""
