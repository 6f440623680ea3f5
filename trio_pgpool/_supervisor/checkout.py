"""A transaction's request for a session, and then its hold on that session."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Protocol

import trio
from trio.lowlevel import Abort, Task, reschedule, wait_task_rescheduled

from .._config import BeginOptions
from .._session import Session, UnansweredCommit
from .._wake import NOTHING
from .caller import Caller, Site, agent
from .server_state import ServerState
from .wait_queue import Waiter, WaitQueue


class Lender(Protocol):
    """The worker whose session it is."""

    server: ServerState

    @property
    def backend_pid(self) -> int | None: ...
    def take_back(self, checkout: Checkout) -> None: ...
    def wake(self) -> None: ...
    async def settle(self, commit: UnansweredCommit) -> None: ...


class Borrower(Protocol):
    """The transaction that asks for a session."""

    options: BeginOptions
    background: bool  # submitted work, which may still start while the pool closes
    site: Site | None  # where the user's code opened it, if it has taken note of that

    def last_statement(self) -> str | None: ...


class Queued(Protocol):
    """The channel in which a request waits."""

    queue: WaitQueue[Checkout]
    holders: dict[Caller, int]


class Checkout(Waiter):
    """The transaction's own task runs the statements, which saves two task switches for each.

    But that task can be cancelled, and must then leave at once. So whatever has to go on after a
    cancellation or a failure, it asks of the worker's task with `request_cleanup`.
    """

    __slots__ = (
        *("_cleaned", "_is_asleep", "borrower", "caller", "channel", "dropped"),
        *("is_answered", "needs_cleanup", "refusal", "released", "session", "site", "task"),
        "worker",
    )

    # Once it is granted:
    worker: Lender
    session: Session

    def __init__(
        self, channel: Queued, task: Task, borrower: Borrower, now: float, deadline: float
    ) -> None:
        self.channel = channel
        self.task = task
        self.borrower: Borrower | None = borrower
        self.caller: Caller = task
        self.site = borrower.site
        if (acting := agent.get()) is not None and acting.task is task:
            _, self.caller, self.site = acting
        self.key = borrower.options.queue_key
        self.arrived_at = now
        self.deadline = deadline
        self.nested = self.caller in channel.holders
        self.background = borrower.background
        self.is_answered = self._is_asleep = False
        self.refusal: Exception | None = None

    # While it waits.

    def answered(self) -> Awaitable[object]:
        """Call this only if it is not answered yet. A cancellation withdraws the request."""
        self._is_asleep = True
        return wait_task_rescheduled(self.withdraw)  # noqa: ASYNC105 (the caller awaits it)

    def withdraw(self, _: object = None) -> Abort:
        self.channel.queue.discard(self)
        return Abort.SUCCEEDED

    def move_to(self, channel: Queued) -> None:
        self.channel = channel

    def refuse(self, error: Exception) -> None:
        self.withdraw()
        self.is_answered, self.refusal = True, error
        if self._is_asleep:
            reschedule(self.task, NOTHING)

    def take_refusal(self) -> Exception:
        """Its traceback will refer to us, and a cycle would wait for the garbage collector."""
        error, self.refusal = self.refusal, None
        assert error is not None
        return error

    def grant(self, worker: Lender, session: Session) -> None:
        self.worker, self.session, self.is_answered = worker, session, True
        self.released = self.needs_cleanup = False
        self.dropped = False  # a finalizer has scheduled its rollback
        self._cleaned: trio.Event | None = None
        holders, caller = self.channel.holders, self.caller
        holders[caller] = holders.get(caller, 0) + 1
        if self._is_asleep:
            reschedule(self.task, NOTHING)

    # While it holds the session.

    def release(self) -> None:
        """From here on, the session may be another transaction's."""
        self.released = True
        self.borrower = None  # it refers to us, and a cycle would wait for the garbage collector
        holders = self.channel.holders
        if count := holders.pop(self.caller) - 1:
            holders[self.caller] = count
        self.worker.take_back(self)

    def mark_dropped(self) -> None:
        self.dropped = True

    def request_cleanup(self) -> None:
        self.needs_cleanup = True
        self.worker.wake()

    async def cleaned_up(self) -> None:
        """Until the worker has done what was requested, which takes at most `grace`."""
        while self.needs_cleanup and self.session.state != "broken":
            if self._cleaned is None:
                self._cleaned = trio.Event()
            await self._cleaned.wait()

    def finish_cleanup(self) -> None:
        self.needs_cleanup = False
        if self._cleaned is not None:
            self._cleaned.set()
            self._cleaned = None
