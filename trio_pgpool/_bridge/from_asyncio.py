"""How an asyncio task waits for a call, and what becomes of its cancellation.

asyncio delivers a cancellation once, at whatever the task awaits. Here it cancels the call, and the
task goes on waiting. If the call then ends as cancelled, `CancelledError` is raised. If it was too
late, as when COMMIT had left, the call's own outcome stands, and the task is cancelled again at its
next `await`, unless whoever cancelled it has withdrawn that by then.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from math import inf
from types import FrameType
from typing import Any

import outcome

from .._fork import inherited_by_fork
from .._threads import result_of
from .bridge import Bridge
from .call import Call, Caller, Function

# For each task, the `Task.cancelling()` at which its cancellation still stands.
_to_cancel_again: dict[asyncio.Task[Any], int] = {}


class AsyncioBridge(Bridge):
    is_async = True
    _loop: asyncio.AbstractEventLoop | None = None  # of the first call, which opened it

    def call(self, function: Function, deadline: float = inf) -> AsyncioCall:
        call = AsyncioCall(self, function, deadline)
        self._loop = self._loop or call.loop
        return call

    async def run(
        self, function: Function, deadline: float = inf, *, sets_context: bool = False
    ) -> Any:
        call = AsyncioCall(self, function, deadline)
        question = await call.wait(call.start)
        while question is not None:
            question = await call.wait(await call.respond(question[0]))
        if sets_context:
            call.set_context()
        return call.conclude()

    def block(self, prepare: Callable[[], Call], *, sets_context: bool = False) -> AsyncioBlock:
        return AsyncioBlock(prepare, sets_context=sets_context)

    async def awaited(self, awaitable: Awaitable[Any]) -> Any:
        async def run() -> Any:
            return await awaitable

        assert self._loop is not None
        return await result_of(asyncio.run_coroutine_threadsafe(run(), self._loop))


class _Task(Caller):
    def iter_await_frames(self) -> Iterator[tuple[FrameType, int]]:
        task = self._owner()
        coroutine = task and task.get_coro()
        while (frame := getattr(coroutine, "cr_frame", None)) is not None:
            yield frame, frame.f_lineno
            coroutine = getattr(coroutine, "cr_await", None)


def _current_task() -> asyncio.Task[Any]:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        raise RuntimeError("trio_pgpool.asyncio is for asyncio tasks; in Trio, use trio_pgpool")
    return task


class AsyncioCall(Call):
    is_async = True
    _has_news = False
    _future: asyncio.Future[None] | None = None
    _guard: asyncio.Timeout | None = None
    _cancellation: asyncio.CancelledError | None = None
    _requests = 0  # `Task.cancelling()` is at least this for as long as that cancellation stands

    def __init__(self, bridge: Bridge, function: Function, deadline: float) -> None:
        task = _current_task()
        self.loop = task.get_loop()
        super().__init__(bridge, function, deadline, _Task.of(task, task.get_name(), bridge.thread))

    def wake_callers(self, calls: list[AsyncioCall]) -> None:
        def wake() -> None:
            for call in calls:
                call._woken()

        try:
            self.loop.call_soon_threadsafe(wake)
        except RuntimeError:  # the loop has closed, so nobody will answer or wait
            for call in calls:
                call.cancel()

    def _send(self, message: Callable[[], object]) -> None:
        """Trio is woken after this turn of the loop, in which other tasks may send more."""
        self.bridge.post(self, message)
        self.loop.call_soon(self.bridge.wake_trio)

    def _woken(self) -> None:
        self._has_news = True
        if self._future is not None and not self._future.done():
            self._future.set_result(None)
        if self.is_withdrawn and self._guard is not None and self._guard.when() is None:
            self._guard.reschedule(self.loop.time())

    async def wait(self, send: Callable[[], object]) -> tuple[Any] | None:
        """Send something to the call. Gives its next question, or None once it is done."""
        task = _current_task()
        self.loop = task.get_loop()  # a block may be left in a later `asyncio.run`
        requests = _to_cancel_again.get(task, task.cancelling() + 1)
        if task in _to_cancel_again:  # that comes first, so that nothing more is committed
            try:
                await asyncio.sleep(0)
            except asyncio.CancelledError as cancellation:
                self.cancelled(cancellation, requests)
        if self._cancellation is None:
            send()
        while True:
            if not (self._has_news or self.is_done):
                self._future, earlier = self.loop.create_future(), task.cancelling()
                try:
                    await self._future
                except asyncio.CancelledError as cancellation:
                    self.cancelled(cancellation, requests)
                    if task.cancelling() > earlier + 1:  # asyncio has merged another into AnyIO's
                        self.cancelled(asyncio.CancelledError(), requests)
                    continue
                except BaseException:  # the coroutine is being destroyed
                    self.cancel()
                    raise
            self._has_news = False
            if self.is_done:
                self.join_thread()
                return None
            if (question := self.question) is not None and self._cancellation is None:
                return question

    def cancelled(self, cancellation: asyncio.CancelledError, requests: float = inf) -> None:
        earlier = self._cancellation
        if earlier is None or (_is_from_anyio(earlier) and not _is_from_anyio(cancellation)):
            self._cancellation = cancellation
            self._requests = int(max(1, min(requests, _current_task().cancelling())))
            self.cancel()

    # These two are no async generator, which `asyncio.run` would close before the block is left.

    async def start_guard(self) -> None:
        """From now on, cancel the caller's code if the call stops waiting for it."""
        self._guard = await asyncio.timeout(None).__aenter__()

    async def end_guard(self, error: BaseException | None) -> BaseException | None:
        """Gives the error that the caller's code has raised, unless the guard was its cause."""
        guard, self._guard = self._guard, None
        try:
            if guard is not None:
                await guard.__aexit__(None if error is None else type(error), error, None)
        except TimeoutError:
            return None  # the call's own error will say why
        return error

    async def respond(self, function: Callable[[], Any]) -> Callable[[], object]:
        """Run the caller's code that the call has asked for. Gives what sends the answer."""
        answer: outcome.Outcome[Any] = outcome.Value(None)
        await self.start_guard()
        try:
            value = function()
            answer = outcome.Value(await value if inspect.isawaitable(value) else value)
        except GeneratorExit:
            self.cancel()
            raise
        except BaseException as error:
            if await self.end_guard(error) is not None:
                if isinstance(error, asyncio.CancelledError):
                    self.cancelled(error)
                else:
                    answer = outcome.Error(error)
        finally:
            await self.end_guard(None)
        return lambda: self.answer(answer)

    def conclude(self, leaving_with: BaseException | None = None) -> Any:
        """The outcome of a call that is done. An error that leaves a block is not hidden."""
        cancellation, self._cancellation = self._cancellation, None
        try:
            if cancellation is not None:
                if self.was_cancelled and leaving_with in (None, cancellation):
                    raise cancellation
                is_unreported = cancellation is not leaving_with or self.error is not None
                if is_unreported and not _is_from_anyio(cancellation):
                    _cancel_again(_current_task(), self._requests, cancellation.args[:1])
            if self.error is not None and not (self.was_cancelled and leaving_with is not None):
                raise self.take_error()
            return self.result
        finally:
            del cancellation, leaving_with  # their tracebacks hold this frame


def _is_from_anyio(cancellation: asyncio.CancelledError) -> bool:
    """AnyIO repeats its own for as long as they apply. Ours would break through its shields."""
    return str(cancellation).startswith(("Cancelled via cancel scope", "Cancelled by cancel scope"))


def _cancel_again(task: asyncio.Task[Any], requests: int, message: tuple[Any, ...]) -> None:
    def cancel() -> None:
        _to_cancel_again.pop(task, None)
        if task.cancelling() >= requests and task.cancel(*message):
            task.uncancel()  # it is the same request, which `asyncio.timeout` must recognize

    _to_cancel_again[task] = requests
    task.get_loop().call_soon(cancel)


class AsyncioBlock:
    _call: AsyncioCall | None = None

    def __init__(self, prepare: Callable[[], Any], *, sets_context: bool) -> None:
        self._prepare = prepare
        self._sets_context = sets_context

    async def __aenter__(self) -> Any:
        if self._call is not None:
            raise RuntimeError("this block is entered only once; make another for each `with`")
        call = self._call = self._prepare()
        if (question := await call.wait(call.start)) is None:
            return call.conclude()  # which raises, since it never got as far as the body
        if self._sets_context:
            call.set_context()
        elif call.has_thread or call.deadline != inf:  # nothing else ends before its body
            await call.start_guard()
        return question[0]

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        call = self._call
        assert call is not None
        error = await call.end_guard(error)
        if call.bridge.is_inherited:
            if error is None and not call.has_thread:
                raise inherited_by_fork()
            return
        if isinstance(error, asyncio.CancelledError):
            call.cancelled(error)
        await call.wait(lambda: call.answer(outcome.Value(error)))
        if self._sets_context:
            call.set_context()
        call.conclude(error)

    def __await__(self) -> Any:
        raise TypeError("this is a context manager: write `async with`, not `await`")

    def __del__(self) -> None:
        if self._call is not None:
            self._call.cancel()
