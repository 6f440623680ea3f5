"""The queue by which calls reach Trio's thread, and the tasks that run them there."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from math import inf
from operator import attrgetter
from threading import get_ident
from time import monotonic
from typing import Any, ClassVar

import outcome
import trio
from trio.lowlevel import (
    Abort,
    Task,
    TrioToken,
    current_task,
    reschedule,
    spawn_system_task,
    wait_task_rescheduled,
)

from .._errors import CommitUnknown
from .call import Call, Function

_LONGEST_DELAY = 0.001  # seconds for which a busy Trio keeps news from its callers
_MOST_IDLE_TASKS = 100
_NO_CONTEXT = Context()


class Bridge(trio.abc.Instrument):
    """The way into one Trio run. A subclass says how its callers wait."""

    is_async: ClassVar[bool]

    def __init__(self) -> None:
        self.token: TrioToken | None = None  # until the run has started
        self.thread = 0
        self._process = os.getpid()
        self._has_ended = False
        self._messages: deque[tuple[Call, Callable[[], object]]] = deque()
        self._is_awake = False  # or about to be, so Trio will see a message that is posted now
        self._has_own_run = False
        self._wakeup: tuple[socket.socket, socket.socket] | None = None
        self._news: list[Call] = []
        self._news_due = inf
        self._idle_tasks: dict[Task, None] = {}
        self._running: set[Call] = set()

    def run(self, function: Function, deadline: float = inf, *, sets_context: bool = False) -> Any:
        """`function`'s result, or an awaitable of it.

        With `sets_context`, the context variables that it sets are set for the caller too.
        """
        raise NotImplementedError

    def block(self, prepare: Callable[[], Call], *, sets_context: bool = False) -> Any:
        """A context manager, whose body is the question of the call that `prepare` gives."""
        raise NotImplementedError

    def call(self, function: Function, deadline: float = inf) -> Call:
        """One that has not been started."""
        raise NotImplementedError

    async def awaited(self, awaitable: Awaitable[Any]) -> Any:
        """In Trio's thread: the result of what a function of the user's has returned."""
        return await awaitable

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    @property
    def is_here(self) -> bool:
        """Is this Trio's own thread? The id of one that has ended may be another's by now."""
        return (
            get_ident() == self.thread
            and trio.lowlevel.in_trio_run()
            and trio.lowlevel.current_trio_token() is self.token
        )

    @property
    def is_usable(self) -> bool:
        return not (self._has_ended or self.is_inherited)

    def connect(self, thread: int, token: TrioToken) -> None:
        self.thread, self.token = thread, token
        self._deliver()  # a cancellation may have come before the run had started

    def post(self, call: Call, message: Callable[[], object]) -> None:
        """Have `message` called in Trio's thread, once `wake_trio` has been called."""
        self._messages.append((call, message))

    def wake_trio(self) -> None:
        """Messages that arrive together share one wake-up."""
        if self._has_ended:
            self._deliver()
        elif self.token is not None and not self._is_awake:
            try:
                self._is_awake = True
                self._wake(self.token)
            except BaseException:  # Ctrl-C, while other threads already count on this wake-up
                self._wake(self.token)
                raise

    def _wake(self, token: TrioToken) -> None:
        # Trio's own way takes a lock, which Ctrl-C can leave locked from Python 3.14. So a run of
        # our own, whose callers include the main thread, is woken through a socket.
        if self._wakeup is not None:
            with contextlib.suppress(OSError):  # it is full, or the run has ended
                self._wakeup[1].send(b"!")
            return
        try:
            token.run_sync_soon(self._woken)
        except trio.RunFinishedError:
            self.end()

    def _woken(self) -> None:
        self._is_awake = False
        self._deliver()

    def end(self) -> None:
        self._has_ended, self._has_own_run, self._is_awake = True, False, False
        self._wake_callers()
        self._deliver()

    def end_own_run(self) -> None:
        """Only a crash of Trio itself leaves calls running. Their callers must not hang."""
        self.end()
        for sock in self._wakeup or ():
            sock.close()
        for call in self._running:
            call.finish(CommitUnknown("the pool's thread has crashed in the middle of this call"))

    def _deliver(self) -> None:
        while self._messages:
            try:
                call, message = self._messages.popleft()
            except IndexError:  # once the run has ended, any thread may be here
                return
            if self._has_ended:
                call.refuse()
            else:
                message()

    def notify(self, call: Call) -> None:
        """In Trio's thread: the call has news for its caller."""
        if not self._has_own_run:
            return call.wake_callers([call])
        if not self._news:
            self._news_due = monotonic() + _LONGEST_DELAY
        return self._news.append(call)

    def _wake_callers(self) -> None:
        news, self._news = self._news, []
        for _, group in itertools.groupby(news, attrgetter("loop")):
            calls = list(group)
            calls[0].wake_callers(calls)

    # Two threads that both have work pass the GIL to and fro at each system call, which costs more
    # than the work. So in a run of our own, callers are woken only when Trio is about to sleep, and
    # while it is awake it takes their messages unasked.

    def own_the_run(self) -> None:
        async def listen() -> None:
            while True:
                await trio.lowlevel.wait_readable(receiving)
                receiving.recv(4096)

        receiving, sending = self._wakeup = socket.socketpair()
        sending.setblocking(False)
        spawn_system_task(listen, name="trio_pgpool wake-ups")
        self._has_own_run = True
        trio.lowlevel.add_instrument(self)
        self.connect(get_ident(), trio.lowlevel.current_trio_token())

    def before_io_wait(self, timeout: float) -> None:
        if self._news and (timeout or monotonic() > self._news_due):
            self._wake_callers()
        if timeout:
            self._is_awake = False
            if self._messages:
                self.wake_trio()

    def after_io_wait(self, timeout: float) -> None:
        if self._has_own_run:
            self._is_awake = True
            self._deliver()

    def start_task(self, call: Call) -> None:
        """In a run of our own, a task that has finished a call waits for another."""
        if self._idle_tasks:
            task, _ = self._idle_tasks.popitem()
            task.context = call.context
            reschedule(task, outcome.Value(call))
        else:
            spawn_system_task(self._serve, call, name="trio_pgpool call", context=call.context)
        self._running.add(call)

    async def _serve(self, call: Call | None) -> None:
        def withdraw(_: object) -> Abort:
            del self._idle_tasks[task]
            return Abort.SUCCEEDED

        task = current_task()
        with trio.CancelScope() as scope:
            while call is not None:
                await call.run_in(scope)
                self._running.remove(call)
                call = None
                is_wanted = self._has_own_run and len(self._idle_tasks) < _MOST_IDLE_TASKS
                if is_wanted and not scope.cancel_called:
                    task.context, self._idle_tasks[task] = _NO_CONTEXT, None
                    call = await wait_task_rescheduled(withdraw)
