"""One call from outside Trio, and the queue by which calls reach Trio's thread.

Each call has a Trio task and a cancel scope to itself. Its caller always waits for the call
to end, even after cancelling it, because only then is it known whether a COMMIT had left.

A call can *ask* its caller something, and wait for the answer. That is how the caller's own code
runs in the caller's own task or thread: a COPY's source, or the body of a `with` block. So a block
is one long call, and cancelling that call at any moment frees whatever the block holds.
"""

from __future__ import annotations

import itertools
import os
import socket
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextvars import Context, ContextVar, copy_context
from math import inf
from operator import attrgetter
from threading import Thread, get_ident
from time import monotonic
from types import FrameType
from typing import Any, ClassVar, TypeAlias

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

from .._errors import PoolClosed, is_only
from .._fork import inherited_by_fork
from .._supervisor import Agent, act_for, call_site
from .._threads import in_thread

Function: TypeAlias = Callable[["Call"], Awaitable[Any]]

_LONGEST_DELAY = 0.001  # seconds for which a busy Trio keeps news from its callers
_MOST_IDLE_TASKS = 100
_NO_CONTEXT = Context()

# The current task or thread, and the object that stands for it in each Trio thread. A thread pool
# that gives each job a new context, as FastAPI's does, thus makes each job a caller of its own.
_callers: ContextVar[tuple[weakref.ref[Any], dict[int, Caller]] | None] = ContextVar(
    "trio_pgpool callers", default=None
)


class Caller:
    """An asyncio task or a thread, as the holder of connections. See `_supervisor/caller.py`."""

    custom_sleep_data: Any = None

    def __init__(self, owner: Any, name: str) -> None:
        self._owner = weakref.ref(owner)
        self.name = name

    def iter_await_frames(self) -> Iterator[tuple[FrameType, int]]:
        raise NotImplementedError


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
        self._news: list[Call] = []
        self._news_due = inf
        self._idle_tasks: dict[Task, None] = {}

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
        if self.token is not None and not self._is_awake:
            try:
                self._is_awake = True
                self._wake(self.token)
            except BaseException:  # Ctrl-C, while other threads already count on this wake-up
                self._wake(self.token)
                raise

    def _wake(self, token: TrioToken) -> None:
        try:
            token.run_sync_soon(self._woken)
        except trio.RunFinishedError:
            self.end()

    def _woken(self) -> None:
        self._is_awake = self._has_own_run
        self._deliver()

    def end(self) -> None:
        self._has_ended, self._has_own_run, self._is_awake = True, False, False
        self._wake_callers()
        self._deliver()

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

    async def _serve(self, call: Call | None) -> None:
        def withdraw(_: object) -> Abort:
            del self._idle_tasks[task]
            return Abort.SUCCEEDED

        task = current_task()
        with trio.CancelScope() as scope:
            while call is not None:
                await call.run_in(scope)
                call = None
                is_wanted = self._has_own_run and len(self._idle_tasks) < _MOST_IDLE_TASKS
                if is_wanted and not scope.cancel_called:
                    task.context, self._idle_tasks[task] = _NO_CONTEXT, None
                    call = await wait_task_rescheduled(withdraw)

    def caller(self, owner: object, kind: Callable[[Any], Caller]) -> Caller:
        known = _callers.get()
        if known is None or known[0]() is not owner:
            _callers.set(known := (weakref.ref(owner), {}))
        if (caller := known[1].get(self.thread)) is None:
            caller = known[1][self.thread] = kind(owner)
        return caller


class Call:
    question: tuple[Any] | None = None  # what it waits for its caller to answer
    loop: Any = None  # its caller's event loop, if it has one
    is_withdrawn = False  # it was cancelled while it waited for that
    is_done = False
    result: Any = None
    error: BaseException | None = None
    was_cancelled = False  # by its caller, or by its deadline

    scope: trio.CancelScope | None = None  # while it runs

    _on_cancel: Callable[[], object] | None = None
    _is_started = _is_cancelled = False
    _thread: Thread | None = None  # if it has one of its own
    _asking: Task | None = None

    def __init__(self, bridge: Bridge, function: Function, deadline: float, caller: Caller) -> None:
        if bridge.is_inherited:
            raise inherited_by_fork()
        self.bridge = bridge
        self.deadline = deadline  # by `time.monotonic`
        self._function = function
        self._caller, self._site = caller, call_site()
        self.context = copy_context()

    def wake_callers(self, calls: list[Any]) -> None:
        """Of these calls, which have this one's class and `loop`."""
        raise NotImplementedError

    def _send(self, message: Callable[[], object]) -> None:
        self.bridge.post(self, message)
        self.bridge.wake_trio()

    # In the caller's thread.

    def start(self) -> None:
        self._send(self._spawn)

    def start_thread(self) -> None:
        """Be the main task of a new Trio run, which then serves the bridge's other calls."""

        async def main() -> BaseException | None:
            trio.socket.set_custom_hostname_resolver(_Resolver())
            self.bridge.own_the_run()
            with trio.CancelScope() as scope:
                return await self._execute(scope)
            raise AssertionError("`_execute` catches each cancellation")

        def run() -> None:
            try:
                error = trio.run(main)
            except BaseException as problem:  # such as having no descriptor left
                error = problem
            self.bridge.end()
            self._finish(error)

        self._is_started = True
        # A daemon, so that a program which never leaves the block can still end.
        self._thread = Thread(target=self.context.run, args=(run,), name="trio_pgpool", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self.cancel()
            raise

    @property
    def has_thread(self) -> bool:
        return self._thread is not None

    def join_thread(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def answer(self, answer: outcome.Outcome[Any]) -> None:
        self.question = None
        self._send(lambda: self._resume(answer))

    def cancel(self) -> None:
        """It may be repeated, also from a finalizer. A call that has not started yet starts."""
        if not (self.is_done or self.bridge.is_inherited):
            Call._send(self, self._cancel)

    def set_context(self) -> None:
        """So that the caller, and the tasks that it starts, are seen to be inside a savepoint."""
        for variable, value in self.context.items():
            if variable.get(None) is not value and not isinstance(value, Agent):
                variable.set(value)

    def take_error(self) -> BaseException:
        """Its traceback refers to this call, and a cycle would wait for the garbage collector."""
        error, self.error = self.error, None
        assert error is not None
        return error

    # In Trio's thread.

    def on_cancel(self, function: Callable[[], object]) -> None:
        self._on_cancel = function

    async def ask(self, question: object) -> Any:
        self._asking, self.question = current_task(), (question,)
        self.bridge.notify(self)
        return await wait_task_rescheduled(self._withdraw)

    def _withdraw(self, _: object) -> Abort:
        self._asking, self.question, self.is_withdrawn = None, None, True
        self.bridge.notify(self)
        return Abort.SUCCEEDED

    def _resume(self, answer: outcome.Outcome[Any]) -> None:
        if (task := self._asking) is not None:
            self._asking = None
            reschedule(task, answer)

    def _cancel(self) -> None:
        self._is_cancelled = True
        if self._on_cancel is not None:
            self._on_cancel()
        if self.scope is not None:
            self.scope.cancel()
        self._spawn()

    def _spawn(self) -> None:
        if not self._is_started:
            try:
                self.bridge.start_task(self)
            except RuntimeError:  # the run is ending
                self.refuse()
            self._is_started = True

    def refuse(self) -> None:
        """The run has ended. A call that had started is ended by that run's own cancellation."""
        if not self._is_started:
            self._is_started = True
            self._finish(_closed())

    async def run_in(self, scope: trio.CancelScope) -> None:
        act_for(self._caller, self._site)
        self._finish(await self._execute(scope))

    async def _execute(self, scope: trio.CancelScope) -> BaseException | None:
        """`scope` is entered, and is this call's alone until it returns."""
        self.scope = scope
        if self._is_cancelled:
            scope.cancel()
        if self.deadline != inf:
            # In this order, a pause between reading the two clocks can only make it late.
            remaining = self.deadline - monotonic()
            scope.deadline = trio.current_time() + remaining
        try:
            self.result = await self._function(self)
        except BaseException as error:
            # A transaction may have closed only because its deadline, which is ours, has passed.
            is_cancelled = is_only(error, trio.Cancelled)
            if scope.cancel_called and (is_cancelled or type(error) is trio.ClosedResourceError):
                self.was_cancelled = True
                return TimeoutError("timeout= has run out, so the work was cancelled")
            return _closed() if is_cancelled else error
        finally:
            self.scope = None
            if self.deadline != inf:
                scope.deadline = inf
        return None

    def _finish(self, error: BaseException | None) -> None:
        self.error, self.is_done = error, True
        self.bridge.notify(self)


def _closed() -> PoolClosed:
    return PoolClosed("this has closed: it is usable only inside the `with` block that opened it")


class _Resolver(trio.abc.HostnameResolver):
    """Trio's own would leave a worker thread behind."""

    async def getaddrinfo(self, *args: Any) -> Any:
        return await in_thread(lambda: socket.getaddrinfo(*args))

    async def getnameinfo(self, *args: Any) -> Any:
        return await in_thread(lambda: socket.getnameinfo(*args))
