"""The server sessions behind an imitation, and the pool in which it keeps the free ones."""

import contextlib
import os
from typing import Protocol

import trio

from ._framing import MessageBuffer, query
from ._quirks import Quirk, fail_first_statement, report_as_cancelled
from ._statement_cache import StatementCache


class Peer:
    """A socket that is read in whole messages."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self.stream = stream
        self.buffer = MessageBuffer()

    async def receive(self, up_to: bytes) -> list[bytes]:
        """The messages that have come, but none beyond the first whose type is in `up_to`."""
        while not (messages := self.buffer.take(up_to)):
            await self._read()
        return messages

    async def receive_opening(self) -> bytes:
        while not (opening := self.buffer.take_opening()):
            await self._read()
        return opening

    def close(self) -> None:
        self.stream.socket.close()

    async def _read(self) -> None:
        if not (data := await self.stream.receive_some()):
            raise EOFError
        self.buffer.feed(data)


class Backend(Peer):
    """A session of the server."""

    def __init__(self, stream: trio.SocketStream, quirks: frozenset[Quirk]) -> None:
        super().__init__(stream)
        self.key = b""
        self.last_client: object = None
        self.is_busy = False  # something was sent after the last ReadyForQuery
        self.is_pinned = False
        self.cancels_next_statement = False
        self._quirks = quirks
        self._statements = StatementCache() if "caches_statements" in quirks else None
        self._last_request = b""  # its type
        self._is_sending = False
        self._is_copying = False
        self._has_failed = False

    async def send_requests(self, requests: list[bytes], definitions: dict[bytes, bytes]) -> None:
        """Pass a client's messages on. `definitions` has the statements that it has parsed."""
        # A CopyDone or CopyFail that comes after the server's error is never answered.
        is_late = not self._is_copying and any(request[0] in b"cf" for request in requests)
        self.is_pinned |= is_late and "pins_failed_copy" in self._quirks
        if cache := self._statements:
            requests = [new for old in requests for new in cache.rewrite(old, definitions)]
        if self.cancels_next_statement and (failing := fail_first_statement(requests)):
            requests, self.cancels_next_statement = failing, False
        # Noted first, since the reply may be read before `send_all` returns.
        self.is_busy, self._is_sending, self._last_request = True, True, requests[-1][:1]
        await self.stream.send_all(b"".join(requests))
        self._is_sending = False

    async def receive_replies(self) -> list[bytes]:
        """What the client is to get, up to the next CopyInResponse or ReadyForQuery."""
        replies = await self.receive(up_to=b"GZ")
        for reply in replies:
            self._follow(reply[:1])
        if self._statements:
            replies = list(filter(self._statements.passes, replies))
        return [report_as_cancelled(reply) for reply in replies]

    def _follow(self, kind: bytes) -> None:
        if kind in b"GCE":
            self._is_copying = kind == b"G"
            self._has_failed = kind == b"E"
        elif kind == b"Z":
            # After an error, PgBouncer stops waiting for whatever came before the Sync.
            if self._has_failed and self._last_request == b"S":
                self.is_pinned = False
            self.is_busy = self._has_failed = False

    async def roll_back(self) -> None:
        """For a client that has gone. Raises EOFError if it left in the middle of a request."""
        while self.is_busy:
            if self._is_copying or self._is_sending or self._last_request not in (b"Q", b"S"):
                raise EOFError
            await self.receive_replies()
        # Not by send_requests, so that a late cancel request is left for the next client.
        self.is_busy = True
        await self.stream.send_all(query(b"ROLLBACK"))
        while self.is_busy:
            await self.receive_replies()

    def survived_idling(self) -> bool:
        """Drop what came while no client had the session, such as notifications."""
        try:
            while data := os.read(self.stream.socket.fileno(), 65536):
                self.buffer.feed(data)
        except BlockingIOError:
            return not any(message.startswith(b"E") for message in self.buffer.take(b""))
        except OSError:
            pass
        return False


class _Borrower(Protocol):
    backend: Backend | None


class Pool:
    """The sessions of one user and database: as many as there have been clients at once."""

    def __init__(self) -> None:
        self.free: list[Backend] = []
        self.clients: set[_Borrower] = set()

    def add(self, backend: Backend) -> None:
        if len(self.free) < sum(client.backend is None for client in self.clients):
            self.free.insert(0, backend)
        else:
            backend.close()

    def take(self, client: _Borrower) -> Backend:
        """The session that another client freed last, since that shows what it left behind."""
        while self.free:
            of_others = [each for each in self.free if each.last_client is not client]
            backend = of_others[-1] if of_others else self.free[0]
            self.free.remove(backend)
            if backend.survived_idling():
                backend.last_client = client
                return backend
            backend.close()
        raise EOFError  # with no password, we cannot replace those that the server has ended

    async def reclaim(self, backend: Backend) -> None:
        """Free the session of a client that has hung up, with nothing but a rollback."""
        with contextlib.ExitStack() as unless_freed, until_hang_up():
            unless_freed.callback(backend.close)
            await backend.roll_back()
            self.free.append(backend)
            unless_freed.pop_all()


def until_hang_up() -> contextlib.suppress:
    return contextlib.suppress(EOFError, trio.BrokenResourceError)
