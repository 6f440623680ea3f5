"""How a thread waits for a call, and what becomes of Ctrl-C.

An exception from a signal handler, such as `KeyboardInterrupt`, cancels the call, and the thread
goes on waiting. If the call then ends as cancelled, that exception is raised. If it was too late,
as when COMMIT had left, the call's own outcome stands. The exception is then raised by the thread's
next call, or after a moment wherever the thread has got to.

Python runs signal handlers when it enters a function, returns from a built-in one, or loops. So
between a call's end and the return of its result, this module does none of those.
"""

from __future__ import annotations

import functools
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from math import inf
from queue import SimpleQueue
from types import FrameType
from typing import Any

import outcome

from .._fork import inherited_by_fork
from .bridge import Bridge
from .call import Call, Caller, Carrier, Function

_SECONDS_POSTPONED = 0.1  # enough for the caller to take note of its commit


class ThreadBridge(Bridge):
    is_async = False

    def call(self, function: Function, deadline: float = inf) -> ThreadCall:
        return ThreadCall(self, function, deadline)

    def run(self, function: Function, deadline: float = inf, *, sets_context: bool = False) -> Any:
        return ThreadCall(self, function, deadline).run(sets_context=sets_context)

    def block(self, prepare: Callable[[], Call], *, sets_context: bool = False) -> ThreadBlock:
        return ThreadBlock(prepare, sets_context=sets_context)


class _Thread(Caller):
    def iter_await_frames(self) -> Iterator[tuple[FrameType, int]]:
        thread = self._owner()
        frame = sys._current_frames().get(thread.ident) if thread else None
        return reversed(list(traceback.walk_stack(frame)) if frame else [])


class ThreadCall(Call):
    is_async = False
    interrupt: BaseException | None = None

    def __init__(self, bridge: Bridge, function: Function, deadline: float) -> None:
        if (refusal := _why_not_wait(bridge)) is not None:
            raise RuntimeError(refusal)
        self._news: SimpleQueue[None] = SimpleQueue()
        thread = threading.current_thread()
        super().__init__(bridge, function, deadline, _Thread.of(thread, thread.name, bridge.thread))

    def wake_callers(self, calls: list[ThreadCall]) -> None:
        for call in calls:
            call._news.put(None)

    def run(self, *, sets_context: bool = False) -> Any:
        try:
            question = self.wait(self.start, sets_context=sets_context)
            while question is not None:
                question = self.wait(functools.partial(self._respond, question[0]))
        except BaseException:
            self.abandon()
            raise
        return self.result

    def abandon(self) -> None:
        """For Ctrl-C between two waits, when the call cannot be committing."""
        self.cancel()
        while not (self.is_done or self.bridge.is_inherited or _why_not_wait(self.bridge)):
            self._news.get()

    def _respond(self, function: Callable[[], Any]) -> None:
        try:
            value = function()
        except Exception as error:
            self.answer(outcome.Error(error))
        else:
            self.answer(outcome.Value(value))

    def wait(
        self,
        send: Callable[[], object],
        leaving_with: BaseException | None = None,
        *,
        sets_context: bool = False,
    ) -> tuple[Any] | None:
        """Send something to the call. Gives its next question, or None once it has succeeded."""
        while True:
            try:
                if self.interrupt is None:
                    for postponed in _postponed:
                        self.interrupt = postponed.take()
                if self.interrupt is None:
                    send()
                else:
                    self.cancel()
                while not self.is_done:
                    if (question := self.question) is not None and self.interrupt is None:
                        return question
                    self._news.get()
                self.join_thread()
                if sets_context:
                    self.set_context()
                is_late = not self.was_cancelled or leaving_with is not None
                if self.interrupt is not None and is_late and _can_postpone(self):
                    _Postponed(self.interrupt)
                    self.interrupt = None
                break
            except BaseException as error:
                if self.interrupt is not None and isinstance(error, RecursionError | MemoryError):
                    raise  # it is no signal, and would come again
                self.interrupt = self.interrupt or error
        if (interrupt := self.interrupt) is not None:
            self.interrupt = None
            try:
                if self.error is not None and not self.was_cancelled:
                    raise interrupt from self.take_error()
                raise interrupt
            finally:
                del interrupt  # its traceback holds this frame
        if self.error is not None and not (self.was_cancelled and leaving_with is not None):
            raise self.take_error()
        return None


def _why_not_wait(bridge: Carrier) -> str | None:
    """The garbage collector can run the caller's code where Trio would never answer it."""
    if sys.is_finalizing():
        return "Python is shutting down, and has stopped the thread that runs the pool"
    if bridge.is_here:
        return (
            "trio_pgpool.sync would block the thread that runs the pool; call it from another "
            "thread, as with trio.to_thread.run_sync"
        )
    return None


def _can_postpone(call: Call) -> bool:
    """Not past closing, after which the program may end before the signal comes."""
    return (
        threading.current_thread() is threading.main_thread()
        and not call.has_thread
        and signal.getsignal(signal.SIGINT) is not None  # we could not put that handler back
    )


_postponed: list[_Postponed] = []  # at most one


class _Postponed:
    """An exception for the main thread. A signal is the only way to raise it there later."""

    def __init__(self, error: BaseException) -> None:
        if _postponed:
            return
        self._error = error
        self._unsent = threading.Lock()
        self._timer = threading.Timer(_SECONDS_POSTPONED, self._send)
        self._handler = signal.signal(signal.SIGINT, self._raise)
        _postponed.append(self)
        self._timer.start()

    def take(self) -> BaseException | None:
        """For a call to raise, unless the signal is already on its way."""
        if threading.current_thread() is threading.main_thread() and self._unsent.acquire(False):
            return self._end()
        return None

    def _send(self) -> None:
        if self._unsent.acquire(False):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _raise(self, *_: object) -> None:
        self._unsent.acquire(False)
        raise self._end()

    def _end(self) -> BaseException:
        signal.signal(signal.SIGINT, self._handler)
        _postponed.clear()
        self._timer.cancel()
        return self._error


class ThreadBlock:
    _call: ThreadCall | None = None

    def __init__(self, prepare: Callable[[], Any], *, sets_context: bool) -> None:
        self._prepare = prepare
        self._sets_context = sets_context

    def __enter__(self) -> Any:
        if self._call is not None:
            raise RuntimeError("this block is entered only once; make another for each `with`")
        call = self._call = self._prepare()
        try:
            question = call.wait(call.start)
            if self._sets_context:
                call.set_context()
        except BaseException:
            call.abandon()
            raise
        assert question is not None  # a call that ends before its body raises
        return question[0]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        call = self._call
        assert call is not None
        try:
            if call.bridge.is_inherited:
                if error is None and not call.has_thread:
                    raise inherited_by_fork()
            elif (refusal := _why_not_wait(call.bridge)) is None:
                call.wait(lambda: call.answer(outcome.Value(error)), error)
            elif error is None:
                raise RuntimeError(refusal)
            else:  # as when an abandoned generator is closed
                call.cancel()
        except BaseException:
            call.abandon()
            raise
        finally:
            if self._sets_context:
                call.set_context()

    def __del__(self) -> None:
        """It was abandoned, or Ctrl-C came just as Python entered `__exit__`."""
        if self._call is not None:
            self._call.cancel()
