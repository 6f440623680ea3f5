"""The demo's output, in which a claim is printed as true only once it is seen to be."""

from collections.abc import Awaitable, Callable

import trio

_PATIENCE = 10


class DemoError(Exception):
    """The demo cannot go on."""


def heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def note(text: str) -> None:
    print(f"      {text}", flush=True)


def claim(text: str, found: object, expected: object) -> None:
    if found != expected:
        print(f"FAIL  {text}", flush=True)
        raise DemoError(f"a check failed: {text}: expected {expected!r}, found {found!r}")
    print(f"  ok  {text}", flush=True)


async def claim_soon(text: str, look: Callable[[], Awaitable[object]], expected: object) -> None:
    """A claim about what happens in the background, out of the caller's sight."""
    found: object = "no answer"
    with trio.move_on_after(_PATIENCE):
        while (found := await look()) != expected:  # noqa: ASYNC110 (the server sends no event)
            await trio.sleep(0.01)
    claim(text, found, expected)
