"""Notifications on a supervised connection, with word of any that may have been missed."""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from ssl import SSLContext
from time import monotonic
from typing import Literal, NamedTuple

import trio

from ._config import Limits, Password, Server, check_count, for_own_connections, make_endpoint
from ._mistakes import opener
from ._session import Session
from ._sql import quote_name
from ._supervisor import LoginHooks, Supervisor, leave_clean, on_a_primary, require_dedicated

_LONGEST_CHANNEL = 63  # bytes; LISTEN would cut a longer name short without an error
_TURN_SECONDS = 0.005


class Notification(NamedTuple):
    """One ``NOTIFY``."""

    channel: str
    """The channel's name."""
    payload: str
    """Empty if the sender gave none."""


@dataclass(frozen=True)
class Gap:
    """Notifications may have been missed before this. Those sent from now on will arrive."""

    reason: Literal["reconnect", "overflow"]
    """The connection was replaced, or the consumer fell a whole buffer behind."""


@opener
async def open_listener(
    dsn: str | Server,
    *channels: str,
    password: Password | None = None,
    ssl: SSLContext | None = None,
    pooler: bool | None = None,
    connect_timeout: float | None = None,
    reconnect_delay: tuple[float, float] = (0.05, 5),
    buffer: int = 10_000,
    health_interval: float = 10,
    grace: float = 5,
) -> AsyncIterator[trio.abc.ReceiveChannel[Notification | Gap]]:
    """Listen on a supervised connection of its own. Entry returns once ``LISTEN`` is active.

    Gives a channel of :class:`Notification`, with a :class:`Gap` wherever some may have been
    missed: after a reconnect, once ``LISTEN`` is active again, and once per overflow.

    Args:
        dsn: A connection string or a :class:`Server` for the primary, directly or through a
            pooler in session mode. A transaction pooler is refused, since it would deliver nothing.
        channels: Names as ``pg_notify`` takes them: exact, with no quoting.
        password: As for :func:`open_pool`.
        ssl: As for :func:`open_pool`.
        pooler: As for :func:`open_pool`.
        connect_timeout: As for :func:`open_pool`.
        reconnect_delay: As for :func:`open_pool`.
        buffer: Notifications to hold for a slow consumer. Past that they are dropped, until the
            consumer has reached the :class:`Gap`.
        health_interval: Time between pings, which find a silent connection.
        grace: The limit on a ping, and on closing.

    Raises:
        ConnectError: If the first login fails.
    """
    if not channels:
        raise ValueError("channels: name at least one to listen on")
    commands = "; ".join(f"LISTEN {quote_name(channel)}" for channel in channels)
    for channel in channels:
        if len(channel.encode()) > _LONGEST_CHANNEL:
            raise ValueError(f"channel {channel!r} is longer than {_LONGEST_CHANNEL} bytes")
    check_count("buffer", buffer)
    server = for_own_connections(dsn, "open_listener")
    defaults = Server("", password=password, ssl=ssl, pooler=pooler)
    endpoint = on_a_primary(make_endpoint(server, defaults, connect_timeout=connect_timeout))
    limits = Limits(reconnect_delay=reconnect_delay, health_interval=health_interval, grace=grace)
    inbox = _Inbox(buffer)
    current: Session | None = None

    async def start_listening(session: Session) -> None:
        nonlocal current
        await require_dedicated(session, endpoint, "open_listener", listens=True)
        await session.listen(commands, inbox.notify)
        current = session
        inbox.listening()

    async def stop_listening() -> None:
        if current is not None and current.pooled:
            await leave_clean(current, "UNLISTEN *")

    supervisor = Supervisor(
        "listener", [endpoint], limits, LoginHooks(start_listening), runs_transactions=False
    )
    try:
        async with supervisor.running(stop_listening):
            await supervisor.require_server()
            yield inbox
    finally:
        inbox.close()


class _Inbox(trio.abc.ReceiveChannel[Notification | Gap]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: deque[Notification | Gap] = deque()
        self._receivers = trio.lowlevel.ParkingLot()
        self._overflow: Gap | None = None  # until the consumer has received it
        self._has_listened = False
        self._closed = False
        self._turn_ends = 0.0

    def notify(self, channel: str, payload: str) -> None:
        if self._overflow is None and len(self._items) >= self._capacity:
            self._overflow = Gap("overflow")
            self._items.append(self._overflow)
        self._put(Notification(channel, payload))

    def listening(self) -> None:
        # An unread Gap at the end already covers this one, and keeps the buffer bounded.
        if self._has_listened and not (self._items and isinstance(self._items[-1], Gap)):
            self._put(Gap("reconnect"))
        self._has_listened = True

    def _put(self, item: Notification | Gap) -> None:
        if self._overflow is None and not self._closed:
            self._items.append(item)
            if self._receivers:
                self._receivers.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def receive(self) -> Notification | Gap:
        # One turn of the scheduler can read thousands, so one must be able to receive as many.
        if self._items and monotonic() < self._turn_ends:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await trio.lowlevel.checkpoint()
            self._turn_ends = monotonic() + _TURN_SECONDS
        while not self._items:
            if self._closed:
                raise trio.ClosedResourceError("the listener has closed")
            await self._receivers.park()
        item = self._items.popleft()
        if item is self._overflow:
            self._overflow = None
        return item

    def close(self) -> None:
        self._closed = True
        self._items.clear()
        self._receivers.unpark_all()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()
