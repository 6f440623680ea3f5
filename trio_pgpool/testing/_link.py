"""One connection through a fault proxy, called a *link*.

It has one task for each direction. A task reads once, waits out whatever keeps that read back,
writes it, and only then reads again. So order is kept, an EOF waits its turn, and a link buffers
one read each way.
"""

import contextlib
import socket
import ssl
import struct
from dataclasses import dataclass, field
from typing import Protocol

import trio

from ._framing import CANCEL_HEAD, SSL_REQUEST, Opening, ReplySplitter
from ._holds import ArmedHolds, LinkHolds
from ._imitation import Imitation


@dataclass
class Relay:
    """How all the links of one proxy pass traffic on."""

    imitation: Imitation | None
    tls: ssl.SSLContext | None  # what the imitation offers its clients
    armed: ArmedHolds = field(default_factory=ArmedHolds)
    cancel_delay: float | None = None


class Counters(Protocol):
    logins: int
    sessions: int
    peak_sessions: int
    cancels: int
    round_trips: int


class Link:
    def __init__(
        self, client: trio.SocketStream, relay: Relay, counters: Counters, nursery: trio.Nursery
    ) -> None:
        self.thawed = trio.Event()
        self.thawed.set()
        self.is_cancel = False
        self._relay = relay
        self._counters = counters
        self._proxy_nursery = nursery  # for an imitation's sessions, which outlive the link
        self._client: trio.abc.Stream = client
        self._streams = [client]
        self._scope = trio.CancelScope()
        self._holds = LinkHolds(relay.armed, self.cut, self._wait_thawed)
        self._in_session = False
        self._plaintext_session = False
        self._client_spoke_last = False

    def freeze(self) -> None:
        if self.thawed.is_set():
            self.thawed = trio.Event()

    def cut(self) -> None:
        self._scope.cancel()
        self._end_session()

    async def run(self, host: str, port: int) -> None:
        try:
            with self._scope:
                # A client that gives up, or an upstream that is down, ends just this link.
                with contextlib.suppress(OSError, EOFError):
                    await self._connect_and_relay(host, port)
                await self._wait_thawed()
        finally:
            self._end_session()
            for stream in self._streams:
                if self._scope.cancel_called:
                    with contextlib.suppress(OSError):  # the peer may have reset it first
                        linger = struct.pack("ii", 1, 0)
                        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                stream.socket.close()

    async def _connect_and_relay(self, host: str, port: int) -> None:
        head = await _receive_exactly(self._client, 8)
        await self._wait_thawed()
        if host.startswith("/"):
            server = await trio.open_unix_socket(f"{host}/.s.PGSQL.{port}")
        else:
            server = await trio.open_tcp_stream(host, port)
        self._streams.append(server)

        imitation = self._relay.imitation
        while imitation and Opening.of(head) is Opening.ENCRYPTION:
            await self._offer_own_encryption(head)
            head = await _receive_exactly(self._client, 8)
        while (opening := Opening.of(head)) is Opening.ENCRYPTION:
            await self._send(server, head)
            answer = await _receive_exactly(server, 1)
            await self._send(self._client, answer)
            if answer != b"N":
                head = b""
                break
            head = await _receive_exactly(self._client, 8)

        if opening is Opening.CANCEL:
            await self._relay_cancel(server, head)
            return
        self._plaintext_session = opening is Opening.SESSION
        self._begin_session()

        async with trio.open_nursery() as nursery:
            if imitation:
                ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
                self._streams[1:] = [ours]  # the server's socket may outlive this link
                nursery.start_soon(
                    imitation.serve, theirs, server, (host, port), self._proxy_nursery
                )
                server = ours
            nursery.start_soon(self._relay_requests, server, head)
            await self._relay_replies(server)
            nursery.cancel_scope.cancel()

    async def _offer_own_encryption(self, request: bytes) -> None:
        """An imitation must be able to read what passes, so the server's TLS will not do."""
        context = self._relay.tls if request == SSL_REQUEST else None
        await self._send(self._client, b"S" if context else b"N")
        if context:
            self._client = trio.SSLStream(self._client, context, server_side=True)

    async def _relay_cancel(self, server: trio.SocketStream, head: bytes) -> None:
        imitation, delay = self._relay.imitation, self._relay.cancel_delay
        self.is_cancel = True
        self._counters.cancels += 1
        whole = head + await _receive_exactly(self._client, int.from_bytes(head[:4]) - CANCEL_HEAD)
        in_tls = isinstance(self._client, trio.SSLStream)
        request = imitation.translate(whole, in_tls=in_tls) if imitation else whole
        if delay is not None:
            await trio.aclose_forcefully(self._client)
        await self._holds.pass_cancel()
        await trio.sleep(delay or 0)
        if request and await self._send(server, request):
            await _receive(server)  # it hangs up once it has passed the request on

    async def _relay_requests(self, server: trio.SocketStream, head: bytes) -> None:
        # Every opening is longer than its head, and a held one should be held whole.
        data = head + await _receive(self._client)
        while data:
            if self._in_session and not self._client_spoke_last:
                self._counters.round_trips += 1
            self._client_spoke_last = True
            if self._plaintext_session:
                await self._holds.pass_request(data)
            # If the server has gone, its last words are still to be delivered: so just stop.
            if not await self._send(server, data):
                return
            data = await _receive(self._client)
        await self._wait_thawed()
        self._end_session()
        with contextlib.suppress(trio.BrokenResourceError):
            await server.send_eof()

    async def _relay_replies(self, server: trio.SocketStream) -> None:
        splitter = ReplySplitter()
        while data := await _receive(server):
            pieces = splitter.split(data) if self._plaintext_session else []
            # A hold that springs from here on is for later bytes than these.
            holds = list(self._holds.on_replies)
            for piece, ready in pieces if holds else [(data, False)]:
                if await self._holds.pass_reply(holds, ready):
                    await self._wait_thawed()
                    self._client_spoke_last = False
                    if not await self._send(self._client, piece):
                        return
        await self._holds.pass_reply(list(self._holds.on_replies), ready=True)

    async def _send(self, stream: trio.abc.Stream, data: bytes) -> bool:
        """Send once thawed, and say whether the peer was still there."""
        await self._wait_thawed()
        try:
            await stream.send_all(data)
        except trio.BrokenResourceError:
            return False
        return True

    async def _wait_thawed(self) -> None:
        while not self.thawed.is_set():
            await self.thawed.wait()

    def _begin_session(self) -> None:
        if self._scope.cancel_called:
            return
        counters = self._counters
        self._in_session = True
        counters.logins += 1
        counters.sessions += 1
        counters.peak_sessions = max(counters.peak_sessions, counters.sessions)

    def _end_session(self) -> None:
        if self._in_session:
            self._in_session = False
            self._counters.sessions -= 1


async def _receive(stream: trio.abc.Stream, limit: int | None = None) -> bytes:
    """Read once. A reset is an EOF, so that it too waits its turn."""
    try:
        return bytes(await stream.receive_some(limit))
    except trio.BrokenResourceError:
        return b""


async def _receive_exactly(stream: trio.abc.Stream, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := await _receive(stream, count - len(data))):
            raise EOFError
        data += more
    return data
