"""The task that owns one connection: it logs in, parks, cleans up, and restarts itself.

A transaction that ends cleanly does not wake this task. Its session is lent and taken back by
methods that other tasks call, which saves two task switches for each transaction.
"""

import contextlib
from collections.abc import Awaitable, Callable
from math import inf
from typing import Literal

import trio

from .._backoff import delays
from .._config import Limits
from .._errors import ConnectError, PoolClosed, PoolError
from .._log import logger
from .._session import Session, UnansweredCommit, clean_up, recover
from .channel import RequestChannel
from .checkout import Checkout
from .connection import Connection
from .dispatcher import Dispatcher
from .holders import holder_of
from .server_state import ServerState
from .worker_states import DORMANT, LOGGING_IN, RETIRING, TRANSITIONS, UP, State

_LOOKS_AFTER_USE = 60  # seconds. Then the catalog is left alone, so that the database can suspend.


class Worker:
    session: Session  # while it is logged in

    def __init__(
        self,
        name: str,
        server: ServerState,
        connection: Connection,
        dispatcher: Dispatcher,
        channel: RequestChannel,
        limits: Limits,
        on_change: Callable[[], None],
        *,
        on_demand: bool,  # it first logs in when a request needs it
    ) -> None:
        self.name = name
        self.server = server
        self.channel = channel
        self.state: State = "expiring" if on_demand else "starting"
        self.checkout: Checkout | None = None
        self.used_at = inf
        self.stop = connection.abort
        self._connection = connection
        self._dispatcher = dispatcher
        self._limits = limits
        self._on_change = on_change
        self._now = trio.lowlevel.current_clock().current_time
        self._send, self._receive = trio.open_memory_channel[None](0)
        self._life = trio.CancelScope()
        self._pauses = delays(*limits.reconnect_delay)
        self._steady_at = inf  # a session that is lost after this starts the back-off afresh
        self._pinged_at = -inf
        self.replace_at = -inf  # from then on, our task must see the session before it is lent
        self._reset_due_at = inf
        # While it serves, our task looks this often for what has become due.
        self._period = min(
            limits.grace,
            limits.health_interval,
            limits.idle_timeout or inf,
            limits.warn_after or inf,
        )
        self._warned_of = -inf  # when the last transaction that was logged as long began
        self._alarm, self._alarm_at = trio.CancelScope(), -inf

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        with self._life:
            if self.state == "expiring":
                await self._rest()
            while self.state != "retired":
                pause = 0.0  # unless it failed, a connection is replaced at once
                try:
                    await self._log_in()
                    await self._supervise()
                except PoolError as error:
                    pause = self._back_off(error)
                finally:
                    await self._log_out()
                if self.state == "expiring":
                    await self._rest()
                else:
                    if self._connection.has_lost_commit:  # its caller waits only for `grace`
                        pause = min(pause, self._limits.grace / 10)
                    await self.server.outage.back_off(pause, lambda: self.channel.queue.waiters)
                    self._enter("retrying" if self.state == "failed" else "connecting")

    def _enter(self, state: State) -> None:
        if self.state == "retired":  # its task has been cancelled, and has yet to notice
            return
        assert state in TRANSITIONS[self.state], (self.state, state)
        self.state = state
        self._on_change()

    async def _log_in(self) -> None:
        self.session = await self._connection.log_in()
        self.session.watch(self._on_broken)
        self._pinged_at = now = self._now()
        # A session that dies straight after each login must not defeat the back-off.
        self._steady_at = now + self._limits.reconnect_delay[1]
        if self.state != "connecting":  # replacing a session must not restart `idle_timeout`
            self.used_at = now
        self._enter("idle")

    async def _supervise(self) -> None:
        """Until it is time to log out."""
        while self.state in UP:
            now = self._now()
            if self.checkout is None:
                await self._park()
            elif self.checkout.needs_cleanup:
                await self._clean_up(self.checkout)
            elif now >= self._reset_due_at:
                raise self._give_up()
            else:
                warn_at = self._warn_if_long(self.checkout, now)
                # The session may come back unseen, and must then not miss what falls due.
                later = (warn_at, self._connection.retire_at, now + self.session.next_look_in)
                upcoming = [moment for moment in later if moment > now]
                await self._sleep_until(min(now + self._period, self._reset_due_at, *upcoming))

    def _warn_if_long(self, checkout: Checkout, now: float) -> float:
        """Gives the moment at which to call this again."""
        seconds = self._limits.warn_after
        if seconds is None or checkout.released or checkout.served_at == self._warned_of:
            return inf
        if now < checkout.served_at + seconds:
            return checkout.served_at + seconds
        self._warned_of = checkout.served_at
        logger.warning(
            "%s: a transaction is open for more than %g s (warn_after). It is held by %s",
            self.server.endpoint.name,
            seconds,
            str(holder_of(checkout)),
        )
        return inf

    async def _park(self) -> None:
        """See to what is due, offer the session, and sleep until more may be due."""
        session, connection, queue = self.session, self._connection, self.channel.queue
        self.channel.parked.pop(self, None)
        if connection.has_lost_commit:
            await self._ping(connection.ask_about_lost_commit)
            if session.state == "clean":  # it has served, so the back-off starts afresh
                self._steady_at = -inf
        if not queue.waiters and self._now() >= self._ping_at:
            await self._ping(connection.ping)
            self._pinged_at = self._now()
        if self.server.errands.waiting:
            await self._ping(connection.run_errand)
        # Each at most once before a request, since on a slow link it would be due again at once.
        if self._look_at() <= self._now():
            await self._ping(connection.look_at_catalog)
        if queue.waiters and session.must_check_types:
            await self._ping(connection.check_types)
        if (freshness := connection.freshness) and freshness.is_due(
            self._now(), self.used_at, self.channel.wanted_at, has_waiters=bool(queue.waiters)
        ):
            await self._ping(connection.check_lag)
        if self.state == "retired":  # just as an answer came, so the cancellation has yet to strike
            return None
        if queue.waiters:
            session.poll()  # its death may be on the socket, and not yet seen
        if session.state == "broken":
            raise session.error()
        if self._must_be_replaced():
            return self._enter("closed")
        now, rest_at = self._now(), self.used_at + (self._limits.idle_timeout or inf)
        if freshness and freshness.is_late and now < rest_at:
            # It is not offered. Its task wakes by the clock, to see if replicas are still wanted.
            return await self._sleep_until(now + freshness.recheck_seconds)
        self.replace_at = min(connection.retire_at, freshness.check_at if freshness else inf)
        if self.server.errands.waiting:  # it came while we were awake, and so has not woken us
            self.replace_at = -inf
            if not queue.waiters:
                return await trio.lowlevel.checkpoint()
        self.channel.parked[self] = None
        if not self.is_late:
            self._dispatcher.lend(self.channel, now, self)
        if self.checkout is not None:
            return None
        if now >= rest_at:
            del self.channel.parked[self]
            return self._enter("expiring")
        ping_at = max(self._ping_at, now + self._period) if queue.waiters else self._ping_at
        return await self._sleep_until(min(ping_at, rest_at, self._look_at(), connection.retire_at))

    @property
    def _ping_at(self) -> float:
        return max(self._pinged_at, self.used_at) + self._limits.health_interval

    def _look_at(self) -> float:
        look_at = self._now() + self.session.next_look_in
        return look_at if max(look_at, self._now()) <= self.used_at + _LOOKS_AFTER_USE else inf

    def _must_be_replaced(self) -> bool:
        return self.session.state != "clean" or self._connection.is_due(self._now())

    async def _ping(self, ask: Callable[[], Awaitable[None]]) -> None:
        if not self._must_be_replaced():
            self._enter("pinging")
            await ask()
            self._enter("idle")

    async def _sleep_until(self, moment: float) -> None:
        self._alarm_at = moment
        with trio.CancelScope(deadline=moment) as self._alarm:
            await self._receive.receive()
        self._alarm_at = -inf

    async def _clean_up(self, checkout: Checkout) -> None:
        """Outside the transaction's cancel scope, so that a cancellation cannot skip it."""
        if not checkout.released:
            await self._within_grace(recover)
            if not checkout.released:
                checkout.finish_cleanup()
            return
        if self.state not in ("cleaning", "draining"):
            self._enter("cleaning")
        if self.session.state != "clean":
            await self._within_grace(clean_up)
        self._steady_at = -inf
        self._end_checkout(self._now())
        self._enter("idle")

    async def _within_grace(self, step: Callable[[Session], Awaitable[None]]) -> None:
        with trio.move_on_after(self._limits.grace):
            return await step(self.session)
        raise self._give_up()

    def _give_up(self) -> PoolError:
        self.session.hang_up(f"cleaning up took more than {self._limits.grace:g} s (grace)")
        return self.session.error()

    def _end_checkout(self, now: float) -> None:
        checkout, self.checkout = self.checkout, None
        if checkout is not None:
            self.used_at, self._reset_due_at = now, inf
            self.channel.queue.release(checkout, now)
            checkout.finish_cleanup()
        if self.state == "draining":
            self.retire()

    def _back_off(self, error: PoolError) -> float:
        if self.state in LOGGING_IN:
            refusal = error if isinstance(error, ConnectError) else ConnectError(str(error))
            self.server.login_failed(refusal)
            self._enter("failed")
        elif not isinstance(error, PoolClosed):
            self.server.lost(error)
        if self._now() >= self._steady_at:
            self._pauses = delays(*self._limits.reconnect_delay)
        self._steady_at = inf
        return next(self._pauses)

    async def _log_out(self) -> None:
        self.channel.parked.pop(self, None)
        self._connection.abort()
        self._end_checkout(self._now())
        if self.state in UP:
            self._enter("closed")
        vars(self).pop("session", None)
        await self._connection.log_out()

    async def _rest(self) -> None:
        """Logged out, until a request or an errand finds no free connection."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self.channel.resting[self] = None
        self._enter("resting")
        try:
            if self in self.channel.resting and not self.server.errands.waiting:
                await self._receive.receive()
        finally:
            self.channel.resting.pop(self, None)
        self._enter("waking")

    # What other tasks call.

    @property
    def is_late(self) -> bool:
        """Is its session on a replica that is more than `max_lag` behind?"""
        freshness = self._connection.freshness
        return freshness is not None and freshness.is_late

    @property
    def backend_pid(self) -> int | None:
        """None where a pooler may give each transaction another backend."""
        member = self.server.primary.members.get(self.session)
        return None if member is None or self.session.pooled else int(member.login.server.pid)

    @property
    def is_nearly_free(self) -> bool:
        """Is it only resetting or pinging its session, or coming back from rest?"""
        if self.state in RETIRING or self.is_late:
            return False
        if self.checkout is not None:
            return self.checkout.released
        return self.state in UP or (self.state in DORMANT and self not in self.channel.resting)

    @property
    def counts_as(self) -> Literal["idle", "busy", "connecting", "closed"]:
        held = self.checkout
        if held is None:
            is_logging_in = self.state in LOGGING_IN
            return "idle" if self.state in UP else "connecting" if is_logging_in else "closed"
        if held.released and held.session.state == "broken":
            return "closed"
        return "busy" if self._reset_due_at == inf else "idle"

    def serve(self, checkout: Checkout, now: float) -> None:
        self.state, self.checkout = "busy", checkout
        checkout.grant(self, self.session)
        if self._alarm_at > now + self._period:
            self._alarm.deadline = self._alarm_at = now + self._period

    def take_back(self, checkout: Checkout) -> None:
        """When its transaction is over, and again when the reset is answered."""
        if checkout is not self.checkout or checkout.needs_cleanup:
            return  # our task is at work on it, or its session broke and we have moved on
        session, channel, now = checkout.session, self.channel, self._now()
        if session.state != "clean" and session.call_when_reset(self.take_back, checkout):
            self._reset_due_at = now + self._limits.grace
            if self.state == "busy":
                self.state = "resetting"
        elif self.state == "draining" or not (
            session.is_ready(yields_to_look=True) and now < self.replace_at
        ):
            checkout.request_cleanup()
        else:
            self.state, self.checkout, self.used_at = "idle", None, now
            self._reset_due_at, self._steady_at = inf, -inf
            channel.queue.release(checkout, now)
            channel.parked[self] = None
            if channel.queue.waiters:
                self._dispatcher.lend(channel, now, self)
            # Its key's waiters may now be served elsewhere, or the pool may be waiting to close.
            if self._limits.max_per_key or self._dispatcher.closing:
                self._on_change()

    async def settle(self, commit: UnansweredCommit) -> None:
        """For the transaction whose session has just broken. Returns if it has committed."""
        await self._connection.settle(commit)

    def wake(self) -> None:
        """It is lent to nobody until its task has run."""
        self.channel.parked.pop(self, None)
        self.channel.resting.pop(self, None)
        with contextlib.suppress(trio.WouldBlock):  # it is awake, and will look before it sleeps
            self._send.send_nowait(None)

    def review(self) -> None:
        """Something has changed that decides whether its session is to be kept."""
        self.replace_at = -inf
        if self.state in UP and self.checkout is None:
            self.wake()

    def retire(self) -> None:
        """Its task ends as soon as no transaction needs it."""
        if self.checkout is None:
            self.wake()
            self._life.cancel()
        if self.state != "draining" or self.checkout is None:
            self._enter("draining" if self.checkout else "retired")

    def keep(self) -> None:
        """Take back a `retire` that has yet to take effect."""
        if self.state == "draining":
            assert self.checkout is not None
            self._enter(
                "cleaning" if self.checkout.needs_cleanup and self.checkout.released else "busy"
            )

    def _on_broken(self) -> None:
        if self.checkout is None:
            self.review()
        else:
            self.checkout.request_cleanup()
