"""Asks the server, over a second socket, to stop a session's query.

A cancel request names only the session, so it races with the query in two ways. It can come too
early, before the server has started the query or between two of its messages; then it is lost, so
we repeat it until the reply is in. It can come too late, and would then hit whatever the session
runs next. The server hangs up on a request only after it has signalled the session, so we write
nothing until then.

Many proxies hang up first and forward the request afterwards. Behind those, only the error that a
request causes shows that it has landed, so we count both. A request that is left over is a *stray*.
We then leave the session idle for a moment, in its transaction: the server ignores a request that
comes meanwhile, and a pooler cannot lend the session to another client. That makes a hit unlikely,
but proves nothing. So the transaction may go on, and risks an error that it would otherwise get for
certain. When it has ended, we log out without ever letting the pooler see the session idle.
"""

import math
import socket
from collections.abc import Iterable, Iterator
from dataclasses import replace

import asyncpg
import trio

from .._backoff import delays
from .._protocol import Flight, messages
from .dial import Address, dial
from .poller import Poller

_STRAY_SECONDS = 0.2
_PATIENCE_SECONDS = 0.05


def was_cancelled(flight: Flight) -> bool:
    """By a request: statement_timeout has the same SQLSTATE. In doubt, no."""
    error = messages.read_error(flight.error) if flight.error else None
    return isinstance(error, asyncpg.QueryCanceledError) and "user request" in str(error)


class Cancels:
    """One session's cancel requests, and what is known of their fate."""

    def __init__(self, address: Address, poller: Poller) -> None:
        self.key = b""
        self.may_strike = False  # a request could still hit a later query
        self._address = address
        self._poller = poller
        self._are_confirmed = True
        self._may_need_plain = False
        self._sent_in_tls_for: object = None
        self._key_was_exposed = False
        self._strays = 0
        self._sent_at = -math.inf

    def set_key(self, key: bytes) -> None:
        self.key = key

    def describe_proxy(self, *, confirms: bool, may_drop_in_tls: bool) -> None:
        """With `confirms`, the other end hangs up on a request only once that has landed."""
        self._are_confirmed = confirms
        self._may_need_plain = may_drop_in_tls and self._address.tls is not None

    async def spare_quick_work(self, reply: Flight) -> None:
        """Most abandoned work ends at once by itself, and a request would then become a stray."""
        if not self._are_confirmed:
            with trio.move_on_after(_PATIENCE_SECONDS):
                await reply.wait()

    def pauses(self) -> Iterator[float]:
        """Between requests for one query. A needless one that is unconfirmed costs a login."""
        if self._are_confirmed:
            return delays(0.05, 1)
        return delays(0.5 if self._may_need_plain else 1, 1)

    async def send(self, work: object) -> bool:
        """One request to stop `work`. False if it was cut off, so that its fate is unknown.

        Behind a proxy that may drop those inside TLS, each second request for the same work goes
        without it. That shows an eavesdropper the key, which is of use until we log out.
        """
        address = self._address
        if self._may_need_plain and self._sent_in_tls_for is work:
            address = replace(address, tls=None)
            self._sent_in_tls_for, self._key_was_exposed = None, True
        elif self._may_need_plain:
            self._sent_in_tls_for = work
        try:
            sock, tls = await dial(address)
        except (OSError, ValueError):
            return True  # nothing went out, as when the process has no descriptor to spare
        data = messages.cancel_request(self.key)
        request = CancelRequest(sock, self._poller, tls.seal(data) if tls else data)
        if self._are_confirmed:
            return await request.answered()
        self._strays, self._sent_at = self._strays + 1, trio.current_time()
        self.may_strike = True
        return True

    def count_landed(self, replies: Iterable[Flight]) -> None:
        self._sent_in_tls_for = None
        if self._strays:
            self._strays = max(0, self._strays - sum(map(was_cancelled, replies)))
        self.may_strike = self._strays > 0 or self._key_was_exposed

    async def wait_for_strays(self) -> None:
        if self._strays:
            await trio.sleep_until(self._sent_at + _STRAY_SECONDS)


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
