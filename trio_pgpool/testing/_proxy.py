"""A TCP proxy that breaks PostgreSQL connections on request.

Each accepted connection is a *link*, with one task for each direction. A task reads once, waits
out whatever keeps that read back, writes it, and only then reads again. So order is kept, an EOF
waits its turn, and a link buffers one read each way.
"""

import contextlib
import enum
import socket
import ssl
import struct
import tempfile
from collections.abc import AsyncIterator, Iterable

import trio

from .._config import parse_dsn, replace_dsn
from ._address import HiddenDsn
from ._framing import CANCEL_HEAD, LONGEST_PATTERN, SSL_REQUEST, Opening, ReplySplitter, Window
from ._imitation import Imitation, Kind
from ._keeper import LOOPBACK
from ._quirks import Quirk, check_quirks


class _Fault(enum.Enum):
    NONE = enum.auto()
    HOLD_CANCELS = enum.auto()
    HOLD_REQUEST = enum.auto()
    HOLD_REPLY = enum.auto()
    LOSE_REPLY = enum.auto()


class Watch:
    """A point in the traffic that a test can wait for, from :meth:`FaultProxy.watch`."""

    def __init__(self) -> None:
        self._reached = trio.Event()

    async def reached(self) -> None:
        """Wait until the traffic has come to this point."""
        await self._reached.wait()


class Hold(Watch):
    """A point at which a :class:`FaultProxy` keeps traffic back."""

    def __init__(self, armed: list["Hold"], fault: _Fault, pattern: bytes, after: int) -> None:
        super().__init__()
        self._armed = armed
        self._fault = fault
        self._pattern = pattern
        self._after = after
        self._released = trio.Event()
        self._links: list[_Link] = []

    def release(self) -> None:
        """Let the traffic go on. A hold that was not yet reached is disarmed, and never will be."""
        if self in self._armed:
            self._armed.remove(self)
        self._links.clear()
        self._released.set()

    def cut(self) -> None:
        """Close the held link abruptly instead, dropping what was kept back."""
        for link in self._links:
            link.cut()
        self.release()

    async def _keep_back(self) -> None:
        if not self._released.is_set():
            self._reached.set()
            await self._released.wait()


class FaultProxy:
    """The controls and counters of :func:`open_fault_proxy`.

    Patterns are looked for in what clients send, also across reads, and each fires once. Inside
    the server's TLS nothing can be seen: no pattern matches, and a cancel request counts as a
    session.
    """

    def __init__(
        self, dsn: str, port: int, imitation: Imitation | None, tls: ssl.SSLContext | None
    ) -> None:
        upstream = parse_dsn(dsn).hosts[0]
        #: The address that the proxy listens on.
        self.host: str = LOOPBACK
        #: Its port.
        self.port: int = port
        #: The upstream's connection string, with the proxy's address. Its ``repr`` hides it.
        self.dsn: str = HiddenDsn(replace_dsn(dsn, host=self.host, port=str(port)))
        #: Sessions started. A cancel request is not one.
        self.logins: int = 0
        #: Sessions open now. One ends when either side's close has passed through.
        self.sessions: int = 0
        #: The most sessions that were open at once.
        self.peak_sessions: int = 0
        #: Cancel requests received.
        self.cancels: int = 0
        #: Over all sessions, the times that a client sent first or after the server had.
        self.round_trips: int = 0
        self._upstream = (upstream.address or upstream.name, upstream.port)
        self._links: set[_Link] = set()
        self._armed: list[Hold] = []
        self._refusing = False
        self._freezing_new = False
        self._imitation = imitation
        self._tls = tls
        self._cancel_delay: float | None = None

    def retarget(self, host: str, port: int) -> None:
        """Send new connections to another server. ``host`` may be the folder of a Unix socket."""
        self._upstream = (host, port)

    def freeze(self, new: bool = True) -> None:
        """Let no byte and no EOF move on the current links until :meth:`thaw`. Sockets stay open.

        :param new: whether links made meanwhile are frozen too.
        """
        self._freezing_new = new
        for link in self._links:
            link.freeze()

    def thaw(self) -> None:
        """Deliver what :meth:`freeze` kept back, and go on."""
        self._freezing_new = False
        for link in self._links:
            link.thawed.set()

    def cut(self) -> None:
        """Close all current links abruptly, with a TCP reset to both sides.

        Cancel requests are spared, since cutting one can crash PgBouncer 1.18. To cut those, use
        :meth:`hold_cancels`.
        """
        for link in self._links:
            if not link.is_cancel:
                link.cut()

    def refuse(self) -> None:
        """Close new connections at once, until :meth:`accept`. Current links go on."""
        self._refusing = True

    def accept(self) -> None:
        """Undo :meth:`refuse`."""
        self._refusing = False

    def watch(self, pattern: bytes) -> Watch:
        """Notice the next client data that contains ``pattern``, and keep nothing back."""
        return self._arm(_Fault.NONE, pattern)

    def hold_cancels(self) -> Hold:
        """Keep back every cancel request, with its socket open, until the hold is released."""
        hold = Hold(self._armed, _Fault.HOLD_CANCELS, b"", 0)
        self._armed.append(hold)
        return hold

    def forward_cancels_late(self, delay: float | None = 0.05) -> None:
        """Hang up on each cancel request at once, and forward it ``delay`` seconds later.

        Many hosted proxies do so. With :meth:`hold_cancels` it also waits for the release. The
        request goes to the session that its sender had when it came. `None` undoes this.
        """
        if delay is not None and not delay >= 0:
            raise ValueError("delay must not be negative")
        self._cancel_delay = delay

    def hold_request(self, pattern: bytes) -> Hold:
        """Keep back the next client data that contains ``pattern``, and all behind it."""
        return self._arm(_Fault.HOLD_REQUEST, pattern)

    def hold_reply(self, pattern: bytes, *, after: int = 0) -> Hold:
        """Forward the next client data that contains ``pattern``, and keep back the answer.

        The hold is reached once the server has begun to answer.

        :param after: how many ReadyForQuery messages to let through first.
        """
        return self._arm(_Fault.HOLD_REPLY, pattern, after)

    def lose_reply(self, pattern: bytes, *, after: int = 0) -> Hold:
        """Forward the next client data that contains ``pattern``, and lose the answer.

        At the server's ReadyForQuery, when the work is done, the link is cut and the hold reached.

        :param after: how many ReadyForQuery messages to let through first.
        """
        return self._arm(_Fault.LOSE_REPLY, pattern, after)

    def _arm(self, fault: _Fault, pattern: bytes, after: int = 0) -> Hold:
        if not isinstance(pattern, bytes):
            raise TypeError(f"pattern must be bytes, not {type(pattern).__name__}")
        if not 0 < len(pattern) <= LONGEST_PATTERN:
            raise ValueError(f"pattern must be 1 to {LONGEST_PATTERN} bytes long")
        if after < 0:
            raise ValueError("after must not be negative")
        hold = Hold(self._armed, fault, pattern, after)
        self._armed.append(hold)
        return hold

    async def _serve(self, listener: trio.SocketListener, scope: trio.CancelScope) -> None:
        try:
            with scope:
                async with trio.open_nursery() as self._nursery:
                    await trio.serve_listeners(self._handle, [listener])
        finally:
            if self._imitation:
                self._imitation.close()

    async def _handle(self, client: trio.SocketStream) -> None:
        if self._refusing:
            return
        link = _Link(self, client)
        if self._freezing_new:
            link.freeze()
        self._links.add(link)
        try:
            await link.run(*self._upstream)
        finally:
            self._links.remove(link)


class _Link:
    def __init__(self, proxy: FaultProxy, client: trio.SocketStream) -> None:
        self.thawed = trio.Event()
        self.thawed.set()
        self.is_cancel = False
        self._proxy = proxy
        self._client: trio.abc.Stream = client
        self._streams = [client]
        self._scope = trio.CancelScope()
        self._reply_holds: list[Hold] = []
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
                    await self._relay(host, port)
                await self._wait_thawed()
        finally:
            self._end_session()
            for stream in self._streams:
                if self._scope.cancel_called:
                    with contextlib.suppress(OSError):  # the peer may have reset it first
                        linger = struct.pack("ii", 1, 0)
                        stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                stream.socket.close()

    async def _relay(self, host: str, port: int) -> None:
        head = await _receive_exactly(self._client, 8)
        await self._wait_thawed()
        if host.startswith("/"):
            server = await trio.open_unix_socket(f"{host}/.s.PGSQL.{port}")
        else:
            server = await trio.open_tcp_stream(host, port)
        self._streams.append(server)

        imitation = self._proxy._imitation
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
                    imitation.serve, theirs, server, (host, port), self._proxy._nursery
                )
                server = ours
            nursery.start_soon(self._relay_requests, server, head)
            await self._relay_replies(server)
            nursery.cancel_scope.cancel()

    async def _offer_own_encryption(self, request: bytes) -> None:
        """An imitation must be able to read what passes, so the server's TLS will not do."""
        context = self._proxy._tls if request == SSL_REQUEST else None
        await self._send(self._client, b"S" if context else b"N")
        if context:
            self._client = trio.SSLStream(self._client, context, server_side=True)

    async def _relay_cancel(self, server: trio.SocketStream, head: bytes) -> None:
        proxy, delay = self._proxy, self._proxy._cancel_delay
        self.is_cancel = True
        proxy.cancels += 1
        whole = head + await _receive_exactly(self._client, int.from_bytes(head[:4]) - CANCEL_HEAD)
        in_tls = isinstance(self._client, trio.SSLStream)
        request = proxy._imitation.translate(whole, in_tls=in_tls) if proxy._imitation else whole
        if delay is not None:
            await trio.aclose_forcefully(self._client)
        for hold in [hold for hold in proxy._armed if hold._fault is _Fault.HOLD_CANCELS]:
            hold._links.append(self)
            await hold._keep_back()
        await trio.sleep(delay or 0)
        if request and await self._send(server, request):
            await _receive(server)  # it hangs up once it has passed the request on

    async def _relay_requests(self, server: trio.SocketStream, head: bytes) -> None:
        window = Window()
        # Every opening is longer than its head, and a held one should be held whole.
        data = head + await _receive(self._client)
        while data:
            if self._in_session and not self._client_spoke_last:
                self._proxy.round_trips += 1
            self._client_spoke_last = True
            if self._plaintext_session:
                window.feed(data)
                await self._spring_holds(window)
            # If the server has gone, its last words are still to be delivered: so just stop.
            if not await self._send(server, data):
                return
            data = await _receive(self._client)
        await self._wait_thawed()
        self._end_session()
        with contextlib.suppress(trio.BrokenResourceError):
            await server.send_eof()

    async def _spring_holds(self, window: Window) -> None:
        armed = self._proxy._armed
        sprung = [hold for hold in armed if hold._pattern and hold._pattern in window]
        for hold in sprung:
            armed.remove(hold)
            hold._links.append(self)
            if hold._fault is _Fault.NONE:
                hold._reached.set()
        for hold in sprung:
            if hold._fault is _Fault.HOLD_REQUEST:
                await hold._keep_back()
        self._reply_holds += [
            hold for hold in sprung if hold._fault in (_Fault.HOLD_REPLY, _Fault.LOSE_REPLY)
        ]

    async def _relay_replies(self, server: trio.SocketStream) -> None:
        splitter = ReplySplitter()
        while data := await _receive(server):
            pieces = splitter.split(data) if self._plaintext_session else []
            # A hold that springs from here on is for later bytes than these.
            holds = list(self._reply_holds)
            for piece, ready in pieces if holds else [(data, False)]:
                if await self._passes(holds, ready):
                    await self._wait_thawed()
                    self._client_spoke_last = False
                    if not await self._send(self._client, piece):
                        return
        await self._passes(list(self._reply_holds), ready=True)

    async def _passes(self, holds: list[Hold], ready: bool) -> bool:
        """Wait out the holds on one piece of a reply, and say whether to deliver it."""
        deliver = True
        for hold in holds:
            if hold._released.is_set():
                if hold in self._reply_holds:
                    self._reply_holds.remove(hold)
            elif hold._after:
                hold._after -= ready
            elif hold._fault is _Fault.HOLD_REPLY:
                await hold._keep_back()
            else:
                deliver = False
                if ready:
                    await self._wait_thawed()
                    hold._reached.set()
                    hold.cut()
        return deliver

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
        proxy = self._proxy
        self._in_session = True
        proxy.logins += 1
        proxy.sessions += 1
        proxy.peak_sessions = max(proxy.peak_sessions, proxy.sessions)

    def _end_session(self) -> None:
        if self._in_session:
            self._in_session = False
            self._proxy.sessions -= 1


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


def _server_context(certificate: bytes, key: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile() as file:  # the ssl module reads them only from a file
        file.write(key + b"\n" + certificate)
        file.flush()
        context.load_cert_chain(file.name, password="")
    return context


@contextlib.asynccontextmanager
async def open_fault_proxy(
    dsn: str,
    *,
    imitate: Kind | None = None,
    quirks: Iterable[Quirk] = (),
    tls: tuple[bytes, bytes] | None = None,
) -> AsyncIterator[FaultProxy]:
    """Run a proxy on a free loopback port, for the length of an ``async with`` block.

    It serves until the block has ended, so shielded clean-up in a cancelled block can still use
    it. The block's exception comes out as it is, not in a group.

    :param dsn: the upstream server's connection string. Its first host is used.
    :param imitate: ``"proxy"`` makes up the process id that a client is told, and keeps its
        session. ``"pooler"`` also frees the session at each idle ReadyForQuery, whatever else was
        in the client's write, and gives a client the session that another one freed last.
    :param quirks: the behaviours of real poolers that the imitation has too, by the names in
        the manual, such as ``["caches_statements"]``.
    :param tls: a certificate chain and private key, in PEM, with which the imitation offers TLS to
        clients. Without them it offers none.
    """
    if imitate not in (None, "proxy", "pooler"):
        raise ValueError(f"imitate must be 'proxy', 'pooler' or None, not {imitate!r}")
    quirks = check_quirks(quirks)
    if (quirks or tls) and not imitate:
        raise ValueError("quirks and tls need imitate='proxy' or imitate='pooler'")
    imitation = Imitation(imitate, quirks) if imitate else None
    context = _server_context(*tls) if tls else None
    (listener,) = await trio.open_tcp_listeners(0, host=LOOPBACK)
    with listener.socket:
        proxy = FaultProxy(dsn, listener.socket.getsockname()[1], imitation, context)
        serving = trio.CancelScope(shield=True)
        failure = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(proxy._serve, listener, serving, name="fault proxy")
            try:
                yield proxy
            except BaseException as error:
                failure = error  # raised outside the nursery, which would wrap it
            nursery.cancel_scope.shield = True
            serving.cancel()
        if failure is not None:
            raise failure
