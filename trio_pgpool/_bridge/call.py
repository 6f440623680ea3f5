"""One call from outside Trio.

Each call has a Trio task and a cancel scope to itself. Its caller always waits for the call
to end, even after cancelling it, because only then is it known whether a COMMIT had left.

A call can *ask* its caller something, and wait for the answer. That is how the caller's own code
runs in the caller's own task or thread: a COPY's source, or the body of a `with` block. So a block
is one long call, and cancelling that call at any moment frees whatever the block holds.
"""

from __future__ import annotations

import socket
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextvars import Context, ContextVar, copy_context
from math import inf
from threading import Thread
from time import monotonic
from types import FrameType
from typing import Any, ClassVar, Protocol, TypeAlias

import outcome
import trio
from trio.lowlevel import (
    Abort,
    Task,
    current_task,
    reschedule,
    wait_task_rescheduled,
)

from .._errors import PoolClosed, is_only
from .._fork import inherited_by_fork
from .._supervisor import Agent, act_for, call_site
from .._threads import in_thread

Function: TypeAlias = Callable[["Call"], Awaitable[Any]]


class Caller:
    """An asyncio task or a thread, as the holder of connections. See `_supervisor/caller.py`."""

    custom_sleep_data: Any = None
    # The current task or thread, and the object that stands for it in each Trio thread. A thread
    # pool that gives each job a new context, as FastAPI's does, thus makes each job a caller of its
    # own. Each subclass has its own variable, since a task may also make a call that blocks.
    _known: ClassVar[ContextVar[tuple[weakref.ref[Any], dict[int, Caller]]]]

    def __init_subclass__(cls) -> None:
        cls._known = ContextVar("trio_pgpool callers")

    @classmethod
    def of(cls, owner: Any, name: str, trio_thread: int) -> Caller:
        known = cls._known.get(None)
        if known is None or known[0]() is not owner:
            cls._known.set(known := (weakref.ref(owner), {}))
        if (caller := known[1].get(trio_thread)) is None:
            caller = known[1][trio_thread] = cls(owner, name)
        return caller

    def __init__(self, owner: Any, name: str) -> None:
        self._owner = weakref.ref(owner)
        self.name = name

    def iter_await_frames(self) -> Iterator[tuple[FrameType, int]]:
        raise NotImplementedError


class Carrier(Protocol):
    """What a call needs of its `Bridge`."""

    @property
    def is_inherited(self) -> bool: ...
    @property
    def is_here(self) -> bool: ...
    def post(self, call: Call, message: Callable[[], object]) -> None: ...
    def wake_trio(self) -> None: ...
    def start_task(self, call: Call) -> None: ...
    def notify(self, call: Call) -> None: ...
    def own_the_run(self) -> None: ...
    def end_own_run(self) -> None: ...


class Call:
    question: tuple[Any] | None = None  # what it waits for its caller to answer
    is_async: bool  # its caller is an asyncio task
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
    _context_given = Context()  # as it was at the last `set_context`

    def __init__(
        self, bridge: Carrier, function: Function, deadline: float, caller: Caller
    ) -> None:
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
            self.bridge.end_own_run()
            self.finish(error)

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
        """So that the caller, and the tasks that it starts, are seen to be inside a savepoint.

        A block calls it again at its end, and must not undo what the caller has set meanwhile.
        """
        earlier, self._context_given = self._context_given, self.context.copy()
        for variable, value in self._context_given.items():
            is_new = earlier.get(variable) is not value and variable.get(None) is not value
            if is_new and not isinstance(value, Agent):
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
            self.finish(_closed())

    async def run_in(self, scope: trio.CancelScope) -> None:
        act_for(self._caller, self._site)
        self.finish(await self._execute(scope))

    async def _execute(self, scope: trio.CancelScope) -> BaseException | None:
        """`scope` is entered, and is this call's alone until it returns."""
        self.scope = scope
        if self._is_cancelled:
            scope.cancel()
        if self.deadline != inf:
            # In this order, a pause between reading the two clocks can only make it late.
            remaining = self.deadline - monotonic()
            scope.deadline = trio.current_time() + remaining
            if remaining <= 0:  # Trio would notice only at its next turn, after a COMMIT had left
                scope.cancel()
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

    def finish(self, error: BaseException | None) -> None:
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
