"""The points in the traffic at which a fault proxy waits, and what each does to a link."""

import enum
from collections.abc import Awaitable, Callable

import trio

from ._framing import LONGEST_PATTERN, Window


class Fault(enum.Enum):
    NONE = enum.auto()
    HOLD_CANCELS = enum.auto()
    HOLD_REQUEST = enum.auto()
    HOLD_REPLY = enum.auto()
    LOSE_REPLY = enum.auto()


class Watch:
    """A point in the traffic that a test can wait for, from :meth:`FaultProxy.watch`."""

    def __init__(self) -> None:
        self._reached = trio.Event()

    async def reached(self) -> None:
        """Wait until the traffic has come to this point."""
        await self._reached.wait()


class Hold(Watch):
    """A point at which a :class:`FaultProxy` keeps traffic back."""

    def __init__(self, armed: list["Hold"], fault: Fault, pattern: bytes, after: int) -> None:
        super().__init__()
        self._armed = armed
        self._fault = fault
        self._pattern = pattern
        self._after = after
        self._released = trio.Event()
        self._cuts: list[Callable[[], None]] = []  # one for each link that it holds

    def release(self) -> None:
        """Let the traffic go on. A hold that was not yet reached is disarmed, and never will be."""
        if self in self._armed:
            self._armed.remove(self)
        self._cuts.clear()
        self._released.set()

    def cut(self) -> None:
        """Close the held link abruptly instead, dropping what was kept back."""
        for cut_link in self._cuts:
            cut_link()
        self.release()

    async def _keep_back(self) -> None:
        if not self._released.is_set():
            self._reached.set()
            await self._released.wait()


class ArmedHolds:
    """A proxy's holds that are waiting for traffic."""

    def __init__(self) -> None:
        self.holds: list[Hold] = []

    def on_cancels(self) -> Hold:
        return self._add(Fault.HOLD_CANCELS, b"", 0)

    def on_pattern(self, fault: Fault, pattern: bytes, after: int = 0) -> Hold:
        if not isinstance(pattern, bytes):
            raise TypeError(f"pattern must be bytes, not {type(pattern).__name__}")
        if not 0 < len(pattern) <= LONGEST_PATTERN:
            raise ValueError(f"pattern must be 1 to {LONGEST_PATTERN} bytes long")
        if after < 0:
            raise ValueError("after must not be negative")
        return self._add(fault, pattern, after)

    def _add(self, fault: Fault, pattern: bytes, after: int) -> Hold:
        hold = Hold(self.holds, fault, pattern, after)
        self.holds.append(hold)
        return hold


class LinkHolds:
    """Applies a proxy's holds to the traffic of one link."""

    def __init__(
        self, armed: ArmedHolds, cut: Callable[[], None], wait_thawed: Callable[[], Awaitable[None]]
    ) -> None:
        self.on_replies: list[Hold] = []
        self._armed = armed.holds
        self._cut = cut
        self._wait_thawed = wait_thawed
        self._window = Window()

    async def pass_cancel(self) -> None:
        for hold in [hold for hold in self._armed if hold._fault is Fault.HOLD_CANCELS]:
            hold._cuts.append(self._cut)
            await hold._keep_back()

    async def pass_request(self, data: bytes) -> None:
        """Spring the holds whose pattern this completes, and wait out those on requests."""
        self._window.feed(data)
        sprung = [hold for hold in self._armed if hold._pattern and hold._pattern in self._window]
        for hold in sprung:
            self._armed.remove(hold)
            hold._cuts.append(self._cut)
            if hold._fault is Fault.NONE:
                hold._reached.set()
        for hold in sprung:
            if hold._fault is Fault.HOLD_REQUEST:
                await hold._keep_back()
        self.on_replies += [
            hold for hold in sprung if hold._fault in (Fault.HOLD_REPLY, Fault.LOSE_REPLY)
        ]

    async def pass_reply(self, holds: list[Hold], ready: bool) -> bool:
        """Wait out the holds on one piece of a reply, and say whether to deliver it."""
        deliver = True
        for hold in holds:
            if hold._released.is_set():
                if hold in self.on_replies:
                    self.on_replies.remove(hold)
            elif hold._after:
                hold._after -= ready
            elif hold._fault is Fault.HOLD_REPLY:
                await hold._keep_back()
            else:
                deliver = False
                if ready:
                    await self._wait_thawed()
                    hold._reached.set()
                    hold.cut()
        return deliver
