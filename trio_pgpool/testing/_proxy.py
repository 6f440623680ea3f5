"""A TCP proxy that breaks PostgreSQL connections on request: its controls, and how it is opened."""

import contextlib
import ssl
import tempfile
from collections.abc import AsyncIterator, Iterable

import trio

from .._config import parse_dsn, replace_dsn
from ._address import HiddenDsn
from ._holds import Fault, Hold, Watch
from ._imitation import Imitation, Kind
from ._keeper import LOOPBACK
from ._link import Link, Relay
from ._quirks import Quirk, check_quirks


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
        self._links: set[Link] = set()
        self._refusing = False
        self._freezing_new = False
        self._relay = Relay(imitation, tls)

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
        return self._relay.armed.on_pattern(Fault.NONE, pattern)

    def hold_cancels(self) -> Hold:
        """Keep back every cancel request, with its socket open, until the hold is released."""
        return self._relay.armed.on_cancels()

    def forward_cancels_late(self, delay: float | None = 0.05) -> None:
        """Hang up on each cancel request at once, and forward it ``delay`` seconds later.

        Many hosted proxies do so. With :meth:`hold_cancels` it also waits for the release. The
        request goes to the session that its sender had when it came. `None` undoes this.
        """
        if delay is not None and not delay >= 0:
            raise ValueError("delay must not be negative")
        self._relay.cancel_delay = delay

    def hold_request(self, pattern: bytes) -> Hold:
        """Keep back the next client data that contains ``pattern``, and all behind it."""
        return self._relay.armed.on_pattern(Fault.HOLD_REQUEST, pattern)

    def hold_reply(self, pattern: bytes, *, after: int = 0) -> Hold:
        """Forward the next client data that contains ``pattern``, and keep back the answer.

        The hold is reached once the server has begun to answer.

        :param after: how many ReadyForQuery messages to let through first.
        """
        return self._relay.armed.on_pattern(Fault.HOLD_REPLY, pattern, after)

    def lose_reply(self, pattern: bytes, *, after: int = 0) -> Hold:
        """Forward the next client data that contains ``pattern``, and lose the answer.

        At the server's ReadyForQuery, when the work is done, the link is cut and the hold reached.

        :param after: how many ReadyForQuery messages to let through first.
        """
        return self._relay.armed.on_pattern(Fault.LOSE_REPLY, pattern, after)

    async def _serve(self, listener: trio.SocketListener, scope: trio.CancelScope) -> None:
        try:
            with scope:
                async with trio.open_nursery() as self._nursery:
                    await trio.serve_listeners(self._handle, [listener])
        finally:
            if self._relay.imitation:
                self._relay.imitation.close()

    async def _handle(self, client: trio.SocketStream) -> None:
        if self._refusing:
            return
        link = Link(client, self._relay, self, self._nursery)
        if self._freezing_new:
            link.freeze()
        self._links.add(link)
        try:
            await link.run(*self._upstream)
        finally:
            self._links.remove(link)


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
