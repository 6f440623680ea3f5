"""A session's socket: sends requests, wakes whoever waits for a reply, and ends cleanly."""

import math
import socket
from collections import deque
from collections.abc import Callable
from time import monotonic

import asyncpg
import trio

from .._errors import ConnectionLost, PoolError, describe
from .._protocol import Data, Listener, Pieces, ReplyReader, Unexpected, messages
from .cancel import Cancels
from .dial import Address, Tls
from .poller import Poller
from .silence import SilenceWatch

_FRESH_SECONDS = 0.002
_NO_BYTES = memoryview(b"")
# The SQLSTATEs of idle_in_transaction_session_timeout and transaction_timeout.
_OWN_TIME_LIMITS = ("25P03", "25P04")


class MessageStream:
    """Sending never blocks, so a cancellation cannot leave half a message on the wire."""

    def __init__(
        self,
        sock: socket.socket,
        tls: Tls | None,
        address: Address,
        poller: Poller,
        listener: Listener,
        on_broken: Callable[[], object],
    ) -> None:
        self.address = address
        self.tls = tls
        self.replies = ReplyReader(listener)
        self.cancels = Cancels(address, poller)
        self.broken: str | None = None  # why the stream can no longer be used
        self._on_broken = on_broken
        self._error_class: type[PoolError] = ConnectionLost
        self._cause: BaseException | None = None
        self._left_work_running = False
        self._sock = sock
        self._poller = poller
        self._backlog = _NO_BYTES  # what the kernel has yet to take of one piece
        self._queue: deque[bytes | memoryview] = deque()  # the pieces behind it, not yet sealed
        self._drained = trio.lowlevel.ParkingLot()
        self._paused = False
        # Until then it has been used so recently that polling it for a hang-up is not worth the
        # system call. Later, the server may have closed it behind its last reply.
        self.fresh_until = 0.0
        self.heard_at = monotonic()  # when the server last sent anything
        self._on_wait: Callable[[float], object] = lambda seconds: None
        self._settling = trio.CancelScope()
        self._hung_up = trio.Event()
        self._silence = SilenceWatch(sock, address.keepalive)
        self._awaits_tick = False
        self._watch()

    async def drain(self) -> None:
        """Until the kernel has taken all that was sent. Always lets other tasks run."""
        if self._backlog:
            await self._drained.park()
        else:
            await trio.lowlevel.checkpoint()

    def pause(self, paused: bool) -> None:
        """Stop reading, which in time holds the server back, or read again."""
        if paused != self._paused:
            self._paused = paused
            self._watch()

    async def settle(self) -> None:
        """Stop whatever runs with nobody waiting for it, and take in the replies still owed."""
        with trio.CancelScope() as self._settling:
            await self._cancel_until_answered()
        if self.broken is not None:
            raise self.error()

    async def _cancel_until_answered(self) -> None:
        replies, cancels = list(self.replies.owed), self.cancels
        self.read()
        pauses = cancels.pauses()
        if owed := self.replies.owed:
            await cancels.spare_quick_work(owed[-1])
        while owed := self.replies.owed:
            reply = owed[0]
            if not reply.interruptible:
                await reply.wait()
                continue
            if not await cancels.send(reply):
                self.break_off("a cancel request was cut off, and might yet hit a later query")
            with trio.move_on_after(next(pauses)):
                await reply.wait()
        cancels.count_landed(replies)
        if self.broken is None:
            await cancels.wait_for_strays()

    def error(self) -> PoolError:
        """A new exception that says why the stream broke."""
        error = self._error_class(self.broken)
        error.__cause__ = self._cause
        if getattr(self._cause, "sqlstate", None) in _OWN_TIME_LIMITS or self.lacked_memory:
            return error._with_retryable(False)  # the same work would run into the same limit
        return error

    @property
    def lacked_memory(self) -> bool:
        return isinstance(self._cause, MemoryError)

    def break_off(
        self,
        reason: str,
        cause: BaseException | None = None,
        error_class: type[PoolError] = ConnectionLost,
    ) -> None:
        """Fail all that waits on the stream, and all later use of it. The first reason stands."""
        if self.broken is not None:
            return
        self.broken, self._cause, self._error_class = reason, cause, error_class
        self._left_work_running = any(reply.interruptible for reply in self.replies.owed)
        self.replies.abandon()
        self._drained.unpark_all()
        self.pause(False)
        self._on_broken()

    async def aclose(self, last_words: bytes = b"") -> bool:
        """End the session and wait until the server has. True if it had nothing left to do."""
        was_sound = not self._hung_up.is_set()
        try:
            self.break_off("the connection was closed")
            cancels = self.cancels
            pauses = cancels.pauses()
            # First, since a pooler forgets our key when we say goodbye.
            if self._left_work_running and was_sound:
                await cancels.send(self)
                await cancels.wait_for_strays()
            if not self._hung_up.is_set():
                self.write(last_words + messages.TERMINATE)
            while self._left_work_running and not self._hung_up.is_set():
                with trio.move_on_after(next(pauses)):
                    await self._hung_up.wait()
                    break
                await cancels.send(self)
            await self._hung_up.wait()
        finally:
            self.close()
        return was_sound

    def close(self, reason: str = "the connection was closed") -> None:
        """Hang up without waiting for the server, as when it has stopped answering."""
        self._hang_up(reason)

    def abandon(self, reason: str) -> None:
        """Hang up on a server that is gone, and stop waiting for it to take a cancel request."""
        if not self._hung_up.is_set():
            self._silence.drop_unsent()
            self._hang_up(reason)
        self._settling.cancel()

    def silent_for(self) -> float:
        """Seconds for which the host has acknowledged nothing that we sent."""
        self._silence.check()
        return self._silence.seconds

    @property
    def waiting_since(self) -> float:
        """Since when a reply has been owed, with nothing sent or received. Else infinity."""
        if not self.replies.owed or self._paused:
            return math.inf
        return max(self.fresh_until, self.heard_at)

    def report_waits(self, on_wait: Callable[[float], object]) -> None:
        """At each of the poller's ticks while a reply is owed, with the seconds so far."""
        self._on_wait = on_wait

    def _check_silence_soon(self) -> None:
        self._awaits_tick = True
        self._poller.call_at_tick(self._check_silence)

    def _check_silence(self) -> None:
        self._awaits_tick = False
        if not self.replies.owed:
            return  # then keepalive looks after the link
        if not self._silence.check():
            self._check_silence_soon()
            self._on_wait(monotonic() - self.waiting_since)
        else:
            self.abandon(f"the host has acknowledged nothing for {self._silence.seconds:.0f} s")

    def read(self) -> None:
        """Take in what has arrived, if anything has."""
        try:
            data = self._sock.recv(self.replies.read_size)
            if not data:
                return self._hang_up("the server closed the connection")
            self.heard_at = monotonic()
            if self.broken is None:
                self.replies.feed(data if self.tls is None else self.tls.unseal(data))
        except BlockingIOError:
            return None
        except OSError as error:
            return self._hang_up(f"the connection broke: {describe(error)}", error)
        except MemoryError:
            return self.out_of_memory()
        except Unexpected as error:
            if error.message.startswith(b"E"):
                return self._ended_by(messages.read_error(error.message))
            return self._hang_up(f"the server sent an {error}")
        return None

    def out_of_memory(self) -> None:
        """Hang up, since even reading the rest of the reply to drop it would take memory."""
        self.replies.drop_rows()
        self._hang_up("a result did not fit in memory", MemoryError())

    def flush(self) -> None:
        try:
            if self._backlog:
                self._backlog = self._backlog[self._sock.send(self._backlog) :] or _NO_BYTES
            while self._queue and not self._backlog:
                piece = self._queue.popleft()
                self._backlog = memoryview(piece if self.tls is None else self.tls.seal(piece))
        except OSError as error:
            self._send_failed(error)
        if not self._backlog:
            self._drained.unpark_all()
            self._watch()

    def write(self, data: Data) -> None:
        if not self._awaits_tick:
            self._check_silence_soon()
        self.fresh_until, sent = monotonic() + _FRESH_SECONDS, 0
        if self._backlog or isinstance(data, Pieces):
            return self._enqueue(data)
        try:
            if self.tls is not None:
                data = self.tls.seal(data)
            if (sent := self._sock.send(data)) == len(data):
                return None
        except OSError as error:
            self._send_failed(error)
        if not self._hung_up.is_set():
            self._backlog = memoryview(data)[sent:]
            self._watch()
        return None

    def _enqueue(self, data: Data) -> None:
        if not self._hung_up.is_set():
            self._queue += data.pieces if isinstance(data, Pieces) else [data]
            if not self._backlog:
                self.flush()
                self._watch()

    def _send_failed(self, error: OSError) -> None:
        if not isinstance(error, BlockingIOError):
            self.read()  # the server may have said why
            self._hang_up(f"the connection broke: {describe(error)}", error.with_traceback(None))

    def _ended_by(self, fatal: asyncpg.PostgresError) -> None:
        self.break_off(f"the server ended the session: {describe(fatal)}", fatal)

    def _hang_up(self, reason: str, cause: BaseException | None = None) -> None:
        if self._hung_up.is_set():
            return
        self.break_off(reason, cause)
        self._poller.watch(self._sock, self, read=False, write=False)
        self._poller.cancel_call(self._check_silence)  # which would keep the whole session alive
        self._hung_up.set()
        self._sock.close()
        self._backlog = _NO_BYTES
        self._queue.clear()

    def _watch(self) -> None:
        if not self._hung_up.is_set():
            self._poller.watch(self._sock, self, read=not self._paused, write=bool(self._backlog))
