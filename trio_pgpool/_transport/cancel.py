"""Asks the server, over a second socket, to stop a session's query."""

import socket

import trio

from .._protocol import messages
from .dial import Address, dial
from .poller import Poller


async def request_cancel(address: Address, key: bytes, poller: Poller) -> "CancelRequest | None":
    """None if no request went out, as when the process has no descriptor to spare."""
    try:
        sock, tls = await dial(address)
    except (OSError, ValueError):
        return None
    request = messages.cancel_request(key)
    return CancelRequest(sock, poller, tls.seal(request) if tls else request)


class CancelRequest:
    """Open until the other end hangs up, which a server does once it has signalled the session.

    It stays open even if nobody waits any longer: PgBouncer 1.18 can crash when a client hangs
    up on a cancel request that it is still forwarding.
    """

    def __init__(self, sock: socket.socket, poller: Poller, request: bytes) -> None:
        self._closed = trio.Event()
        self._answered = False
        self._sock = sock
        self._poller = poller
        self._request = request
        poller.watch(sock, self, read=True, write=False)
        poller.adopt(self)
        self.flush()

    async def answered(self) -> bool:
        """Wait for the hang-up. False if the request was cut off, and its fate is unknown."""
        await self._closed.wait()
        return self._answered

    def flush(self) -> None:
        try:
            self._sock.send(self._request)  # a few bytes on a new socket
        except OSError:
            self._answered = True
            self.close()

    def read(self) -> None:
        try:
            if self._sock.recv(4096):
                return
            self._answered = True
        except BlockingIOError:
            return
        except OSError:
            pass
        self.close()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._poller.watch(self._sock, self, read=False, write=False)
            self._poller.disown(self)
            self._sock.close()
