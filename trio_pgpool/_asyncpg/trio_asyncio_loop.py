"""A trio-asyncio loop that leaves the program's asyncio as it is.

`import trio_asyncio` rebinds names in asyncio for the whole process, so that within Trio they find
only its own loops. That breaks `asyncio.run` inside a Trio task, and guest mode. Its loop class
needs none of that. So we load only that class's modules, under a package name of our own, and a
program can still import trio-asyncio itself, before or after.
"""

import asyncio
import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import trio


def new_loop() -> Any:
    return _loop_class()()


@functools.cache
def _loop_class() -> Any:
    found = importlib.util.find_spec("trio_asyncio")
    assert found and found.submodule_search_locations, "trio-asyncio is a dependency"
    package = importlib.machinery.ModuleSpec(f"{__name__}_package", None)
    package.submodule_search_locations = list(found.submodule_search_locations)
    sys.modules[package.name] = importlib.util.module_from_spec(package)
    base: Any = importlib.import_module(f"{package.name}._async").TrioEventLoop

    class Loop(base):  # type: ignore[misc]
        """Runs only within `run_until_blocked`, in the caller's task, and does no I/O."""

        def _make_self_pipe(self) -> None:
            """No thread or signal has to wake it."""

        _close_self_pipe = _make_self_pipe

        @trio.lowlevel.enable_ki_protection
        async def run_until_blocked(self) -> None:
            """Never yields to Trio, so no other task can see this loop as the running one."""
            with _as_running(self), contextlib.suppress(trio.WouldBlock):
                while True:
                    await self._main_loop_one(no_wait=True)

    return Loop


@contextlib.contextmanager
def _as_running(loop: Any) -> Iterator[None]:
    # Where the program has imported trio-asyncio, asyncio's Python names read its variable, and
    # only the C functions read the thread's.
    variable = getattr(sys.modules.get("trio_asyncio"), "current_loop", None)
    token = variable and variable.set(loop)
    previous = sys.modules["_asyncio"]._get_running_loop()
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(previous)
        if variable:
            variable.reset(token)
