"""Brief logins at all of an endpoint's addresses side by side, to learn what answers there."""

from collections.abc import Callable
from typing import NamedTuple

import trio

from .._config import Endpoint, Host
from .._transport import Address, Poller
from .hosts import addresses_of, is_alive, log_in_briefly
from .server_info import ServerInfo

_PAUSE = 0.4  # between two visits to one address, and two look-ups of one name
_GOODBYE_SECONDS = 0.25


class Visit(NamedTuple):
    place: Address
    server: ServerInfo | None  # None if the login failed
    is_refused: bool  # it failed in a way that only a running server causes, as when that is full
    seconds: float


async def visit_address(
    endpoint: Endpoint, poller: Poller, place: Address, report: Callable[[Visit], object]
) -> None:
    """It reports before it logs out, since that may take time too."""
    started = trio.current_time()
    outcome = await log_in_briefly(endpoint, poller, place)
    seconds = trio.current_time() - started
    if isinstance(outcome, BaseException):
        report(Visit(place, None, is_alive(outcome), seconds))
        return
    try:
        report(Visit(place, outcome.server, False, seconds))
    finally:
        with trio.move_on_after(_GOODBYE_SECONDS, shield=True):
            await outcome.session.aclose()


async def keep_visiting(
    endpoint: Endpoint,
    poller: Poller,
    report: Callable[[Visit], object],
    time_limit: Callable[[Address], float],
) -> None:
    """Until it is cancelled. An address whose `time_limit` is 0 is left out."""
    under_way: set[Address] = set()

    async def visit_once(place: Address) -> None:
        with trio.move_on_after(time_limit(place)):
            await visit_address(endpoint, poller, place, report)
            await trio.sleep(_PAUSE)
        under_way.remove(place)

    async def follow_name(host: Host) -> None:
        while True:
            for place in await addresses_of(endpoint, host):
                if place not in under_way and time_limit(place):
                    under_way.add(place)
                    nursery.start_soon(visit_once, place)
            await trio.sleep(_PAUSE)

    async with trio.open_nursery() as nursery:
        for host in endpoint.target.hosts:
            nursery.start_soon(follow_name, host)
