"""The task that owns one connection: log in, park, serve, clean up, restart."""

import contextlib
from collections.abc import Awaitable, Callable
from math import inf
from typing import Literal, TypeAlias

import trio

from .. import _wire as wire
from .._backoff import delays
from .._config import Limits
from .._errors import ConnectError, PoolClosed, PoolError
from .channel import Receiver, Request, RequestChannel
from .checkout import Checkout
from .connection import Connection
from .server_state import ServerState

_FRESH = 0.002  # seconds
_LOOKS_AFTER_USE = 60  # seconds. Then the catalog is left alone, so that the database can suspend.

State: TypeAlias = Literal["closed", "resting", "connecting", "idle", "pinging", "busy", "cleaning"]

TRANSITIONS: dict[State, tuple[State, ...]] = {
    "closed": ("connecting", "resting"),
    "resting": ("connecting",),
    "connecting": ("idle", "closed"),
    "idle": ("busy", "pinging", "closed"),
    "pinging": ("idle", "closed"),
    "busy": ("cleaning", "closed"),  # and stays busy when it passes straight to the next request
    "cleaning": ("idle", "closed"),
}


class Worker:
    def __init__(
        self,
        name: str,
        server: ServerState,
        connection: Connection,
        channel: RequestChannel,
        limits: Limits,
        on_change: Callable[[], None],
    ) -> None:
        self.name = name
        self.server = server
        self.channel = channel
        self.state: State = "connecting"
        self.checkout: Checkout | None = None
        self.used_at = inf
        self.tried = False  # its first login has succeeded or failed
        self.failing = False  # its last login failed
        self.dormant = False  # it logged out for lack of use, and no login has ended since
        self.retiring = False  # its task ends as soon as no transaction needs it
        self.stop = connection.abort
        self._connection = connection
        self._limits = limits
        self._on_change = on_change
        self._now = trio.lowlevel.current_clock().current_time
        self._send, self._receive = trio.open_memory_channel[None](0)
        self._session: wire.Session | None = None
        self._life = trio.CancelScope()
        self._pauses = delays(*limits.reconnect_delay)
        self._steady_at = inf
        self._resetting_since = inf  # the block is over, and only the reset's reply is owed

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        with self._life:
            while True:
                pause = 0.0  # unless it failed, a connection is replaced at once
                try:
                    session = await self._log_in()
                    while await self._park(session):
                        await self._serve(session)
                        await self._clean_up(session)
                except PoolError as error:
                    pause = self._back_off(error)
                finally:
                    await self._log_out()
                if self.dormant:
                    await self._rest()
                else:
                    await trio.sleep(pause)
                self._enter("connecting")

    def _enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state
        self._on_change()

    async def _log_in(self) -> wire.Session:
        self._session = session = await self._connection.log_in()
        session.watch(self._on_broken)
        now = self._now()
        # A session that dies straight after each login must not defeat the back-off.
        self._steady_at = now + self._limits.reconnect_delay[1]
        if self.dormant or self.failing or not self.tried:  # a mere replacement is no use
            self.used_at = now
        self.tried, self.failing, self.dormant = True, False, False
        self._enter("idle")
        return session

    async def _park(self, session: wire.Session) -> bool:
        """Until it has lent the session out. False when it is time to log out."""
        connection, channel, limits = self._connection, self.channel, self._limits
        ping_at = self._now() + limits.health_interval
        rest_at = self.used_at + (limits.idle_timeout or inf)
        has_looked = has_checked = False
        while self.checkout is None:
            if channel.queue.waiters:
                session.poll()  # its death may be on the socket, and not yet seen
            if session.state == "broken":
                raise session.error()
            now = self._now()
            if self._must_log_out(session, now):
                return False
            look_at = now + max(0, session.next_look_in)
            if look_at > self.used_at + _LOOKS_AFTER_USE:
                look_at = inf
            # Each once before a request, since on a slow link it would be due again at once.
            if look_at == now and not has_looked:
                has_looked = True
                await self._ping(connection.look_at_catalog)
                continue
            if channel.queue.waiters and session.must_check_types and not has_checked:
                has_checked = True
                await self._ping(connection.check_types)
                continue
            has_looked = has_checked = False
            if request := channel.queue.pop(now):
                self._check_out(session, request)
            elif now >= rest_at:
                self.dormant = True
                return False
            elif now >= ping_at:
                await self._ping(connection.ping)
                ping_at = self._now() + limits.health_interval
            else:
                with trio.move_on_at(min(ping_at, rest_at, look_at, connection.retire_at)):
                    await self._wait_among(channel.parked)
        return True

    async def _ping(self, ask: Callable[[], Awaitable[None]]) -> None:
        self._enter("pinging")
        await ask()
        self._enter("idle")

    async def _serve(self, session: wire.Session) -> None:
        """Until a transaction releases the session, and it cannot be passed straight on."""
        self._enter("busy")
        grace = self._limits.grace
        while checkout := self.checkout:
            now = self._now()
            if checkout.needs_cleanup and checkout.released:
                return
            if checkout.needs_cleanup:
                await self._within_grace(wire.recover, session)
                if not checkout.released:
                    checkout.finish_cleanup()
            elif now >= self._resetting_since + grace:
                raise self._give_up(session)
            else:
                # Looking once in each `grace` is enough to end any reset on time, and costs
                # less than a cancel scope for each.
                with trio.move_on_at(min(now, self._resetting_since) + grace):
                    del checkout  # the session may serve thousands before we wake
                    await self._receive.receive()

    async def _clean_up(self, session: wire.Session) -> None:
        """Outside the transaction's cancel scope, so that a cancellation cannot skip it."""
        self._enter("cleaning")
        if session.state != "clean":
            await self._within_grace(wire.clean_up, session)
        session.stop_noting()
        self._steady_at = -inf
        self._end_checkout()
        self._enter("idle")

    def _back_off(self, error: PoolError) -> float:
        if self.state == "connecting":
            self.failing, self.dormant = True, False
            refusal = error if isinstance(error, ConnectError) else ConnectError(str(error))
            self.server.login_failed(refusal)
        elif not isinstance(error, PoolClosed):
            self.server.lost(error)
        if self._now() >= self._steady_at:
            self._pauses = delays(*self._limits.reconnect_delay)
        self._steady_at = inf
        return next(self._pauses)

    async def _log_out(self) -> None:
        self.tried, self._session = True, None
        self._connection.abort()
        self._end_checkout()
        self._enter("closed")
        await self._connection.log_out()

    async def _rest(self) -> None:
        """Logged out, until a request finds no free connection."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.channel.resting[self] = None
        self._enter("resting")
        if self in self.channel.resting:
            await self._wait_among(self.channel.resting)

    async def _wait_among(self, others: dict[Receiver, None]) -> None:
        others[self] = None
        try:
            await self._receive.receive()
        finally:
            others.pop(self, None)

    async def _within_grace(
        self, step: Callable[[wire.Session], Awaitable[None]], session: wire.Session
    ) -> None:
        with trio.move_on_after(self._limits.grace):
            return await step(session)
        raise self._give_up(session)

    def _give_up(self, session: wire.Session) -> PoolError:
        session.hang_up(f"cleaning up took more than {self._limits.grace:g} s (grace)")
        return session.error()

    def _must_log_out(self, session: wire.Session, now: float) -> bool:
        return session.state != "clean" or self.retiring or self._connection.is_due(now)

    def _can_serve(self, session: wire.Session, now: float) -> bool:
        """At once. Otherwise `_park` sees to what is in the way."""
        return not (self._must_log_out(session, now) or session.must_check_types)

    def _check_out(self, session: wire.Session, request: Request) -> None:
        holders, task = self.channel.holders, request.task
        self.checkout = checkout = Checkout(self, session, request, task)
        self._resetting_since = inf
        self.server.transactions += 1
        holders[task] = holders.get(task, 0) + 1
        request.answer(checkout)

    def _end_checkout(self) -> None:
        checkout, self.checkout = self.checkout, None
        if checkout is not None:
            self.used_at = self._now()
            self.channel.queue.release(checkout.request, self.used_at)
            checkout.finish_cleanup()
        if self.retiring:
            self._life.cancel()

    # What other tasks call.

    @property
    def is_up(self) -> bool:
        return self.state not in ("closed", "resting", "connecting")

    @property
    def is_nearly_free(self) -> bool:
        """Is it only resetting or pinging its session, or coming back from rest?"""
        if self.retiring:
            return False
        if self.checkout is not None:
            return self.checkout.released
        return self.is_up or (self.dormant and self not in self.channel.resting)

    @property
    def counts_as(self) -> Literal["idle", "busy", "connecting", "closed"]:
        held = self.checkout
        if held is None:
            return (
                "idle" if self.is_up else "connecting" if self.state == "connecting" else "closed"
            )
        if held.released and held.session.state == "broken":
            return "closed"
        return "busy" if self._resetting_since == inf else "idle"

    def serve_next(self) -> bool:
        """Leave the parked workers, with the next request if we can. False if none may be served.

        The request's own task does this, so it need not wait for ours to wake.
        """
        session = self._session
        assert session is not None
        session.poll()  # its death may be on the socket, and not yet seen
        if self._can_serve(session, now := self._now()):
            request = self.channel.queue.pop(now)
            if request is None:
                return False
            self._check_out(session, request)
        self.unpark()
        return True

    def take_back(self, checkout: Checkout) -> None:
        holders, task = self.channel.holders, checkout.task
        if count := holders.pop(task) - 1:
            holders[task] = count
        if checkout is not self.checkout or checkout.needs_cleanup:
            return  # our task is at work on it, or its session broke and we have moved on
        session = checkout.session
        if session.state == "clean":
            self._resetting_since = checkout.request.served_at
            self._pass_on(checkout, self._now())
        elif session.call_when_reset(self._on_reset):
            self._resetting_since = self._now()
        else:
            checkout.request_cleanup()

    def _on_reset(self) -> None:
        checkout, now = self.checkout, self._now()
        if checkout is None or checkout.needs_cleanup:
            return
        if now < self._resetting_since + _FRESH:
            self._pass_on(checkout, now)
        else:
            # News of the session's death may lie behind so old a reply. Our task looks for that.
            checkout.request_cleanup()

    def _pass_on(self, checkout: Checkout, now: float) -> None:
        """A clean session goes straight to the next request, which saves waking our task."""
        queue, session = self.channel.queue, checkout.session
        if not (queue.waiters and self._can_serve(session, now) and session.next_look_in > 0):
            checkout.request_cleanup()
            return
        queue.release(checkout.request, now)
        if request := queue.pop(now):
            self._check_out(session, request)
        else:  # all who wait are at max_per_key
            self.checkout, self.used_at = None, now
            self.wake()
        if queue.max_per_key:
            self._on_change()  # the key's next waiter may now have another worker's session

    def wake(self) -> None:
        with contextlib.suppress(trio.WouldBlock):  # it is awake, and will look before it sleeps
            self._send.send_nowait(None)

    def unpark(self) -> None:
        """Wake it if it is parked or resting, and see that it is asked for nothing meanwhile."""
        self.channel.parked.pop(self, None)
        self.channel.resting.pop(self, None)
        self.wake()

    def retire(self) -> None:
        self.retiring = True
        if self.checkout is None:
            self._life.cancel()
            self.unpark()

    def wake_if_parked(self) -> None:
        """Something has changed that it looks at before it parks."""
        if self in self.channel.parked:
            self.unpark()

    def _on_broken(self) -> None:
        self.wake_if_parked()
        if self.checkout is not None:
            self.checkout.request_cleanup()
