"""Who uses a connection, and from which line of their own code.

The caller is normally the Trio task that asks for the connection. A task that runs transactions
for someone else, such as a thread, says so with `act_for`.
"""

import sys
import sysconfig
from collections.abc import Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol, TypeAlias

from trio.lowlevel import Task, current_task

# A place in the user's code: its package, its function, and an offset in that function's bytecode.
# The frame would keep its variables alive, and finding the line takes too long to do each time.
Site: TypeAlias = tuple[str, CodeType, int]

# These open a transaction only because their own caller asked for one.
_INTERMEDIARIES = frozenset(
    {"trio_pgpool", "sqlalchemy", "sqlmodel", "contextlib", "trio", "asyncio", "threading"}
)
# The frames beyond these belong to whoever started the event loop, and not to the task.
_EVENT_LOOPS = frozenset({"trio._core._run", "asyncio.events", "asyncio.runners"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Caller(Protocol):
    """The part of a Trio task that the pool uses. It must be one object for each caller.

    That is how the pool sees that a caller who waits for a connection already holds one.
    """

    name: str
    custom_sleep_data: Any  # the pool puts the request here for which the caller waits

    def iter_await_frames(self) -> Iterator[tuple[FrameType, int]]:
        """Its frames at this moment, outermost first, each with its line. It may give none."""


class Agent(NamedTuple):
    """A Trio task that acts for a caller. It is named, since its children inherit its context."""

    task: Task
    caller: Caller
    site: Site | None


agent: ContextVar[Agent | None] = ContextVar("trio_pgpool agent", default=None)


def act_for(caller: Caller, site: Site | None) -> None:
    """The current task's next transactions are that caller's, who asked for them at `site`."""
    agent.set(Agent(current_task(), caller, site))


def call_site() -> Site | None:
    """The innermost place in the user's code that has led to this call. It works in any thread."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package not in _INTERMEDIARIES:
            return package, frame.f_code, frame.f_lasti
        if module in _EVENT_LOOPS:
            break
        frame = frame.f_back
    acting = agent.get()
    return None if acting is None else acting.site


def suspended_in(caller: Caller) -> list[Site]:
    """Where a caller that is not running has got to, innermost first, less the intermediaries."""
    sites = [
        (frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code, frame.f_lasti)
        for frame, _ in caller.iter_await_frames()
    ]
    return [site for site in reversed(sites) if site[0] not in _INTERMEDIARIES]


def is_installed(site: Site) -> bool:
    """Is it in the standard library or an installed package, and so probably not the user's?"""
    path = site[1].co_filename
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


def describe_site(site: Site) -> str:
    _, code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return f"{code.co_filename}:{next(lines, None) or code.co_firstlineno} in {code.co_name}"
