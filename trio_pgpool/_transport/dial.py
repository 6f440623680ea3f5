"""Opens a socket to one address, with keepalive and TLS, up to where the protocol starts."""

import encodings.idna  # noqa: F401 (for TLS; if Python fails to load it later, it never tries again)
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import trio

from .._config import Host, Keepalive
from .._protocol import messages


class TlsRefused(OSError):
    """The server does not offer TLS."""


@dataclass(frozen=True)
class Address:
    """Where a server listens, and how to speak to it. Cancel requests go there too."""

    host: Host
    family: int
    socket_address: Any
    keepalive: Keepalive
    tls: Callable[[], Awaitable[ssl.SSLContext]] | None = None
    tls_optional: bool = False
    tls_direct: bool = False


class Tls:
    """TLS between plain bytes and the socket's."""

    def __init__(self, context: ssl.SSLContext, hostname: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._object = context.wrap_bio(self._incoming, self._outgoing, server_hostname=hostname)

    @property
    def version(self) -> str | None:
        return self._object.version()

    @property
    def certificate(self) -> bytes:
        """The server's, in DER."""
        return self._object.getpeercert(binary_form=True) or b""

    async def handshake(self, stream: trio.SocketStream) -> None:
        while True:
            try:
                self._object.do_handshake()
            except ssl.SSLWantReadError:
                await stream.send_all(self._outgoing.read())
                if not (data := await stream.receive_some()):
                    raise ConnectionError("the server hung up during the TLS handshake") from None
                self._incoming.write(data)
            else:
                return await stream.send_all(self._outgoing.read())

    def seal(self, plain: bytes | memoryview) -> bytes:
        self._object.write(plain)
        return self._outgoing.read()

    def unseal(self, sealed: bytes) -> bytes:
        self._incoming.write(sealed)
        records = []
        try:
            # A record holds at most 16 KiB, so each read takes one whole.
            while self._incoming.pending and (record := self._object.read(16384)):
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        return b"".join(records)


async def resolve(host: Host) -> list[tuple[int, Any]]:
    """The family and address of each place where the host may be, looked up anew."""
    if host.is_socket:
        return [(socket.AF_UNIX, host.socket_path)]
    found = await trio.socket.getaddrinfo(
        host.address or host.name, host.port, type=socket.SOCK_STREAM
    )
    return list(dict.fromkeys((family, address) for family, _, _, _, address in found))


async def dial(address: Address) -> tuple[socket.socket, Tls | None]:
    """A connected socket that does not block. Raises OSError, or ValueError for TLS files."""
    with trio.socket.socket(address.family, socket.SOCK_STREAM) as sock:
        if address.family != socket.AF_UNIX:
            _keep_alive(sock, address.keepalive)
        await sock.connect(address.socket_address)
        stream = trio.SocketStream(sock)  # also sets TCP_NODELAY
        tls = None
        try:
            if address.tls is not None and (
                address.tls_direct or await _offers_tls(stream, address)
            ):
                tls = Tls(await address.tls(), address.host.name)
                await tls.handshake(stream)
        except trio.BrokenResourceError as error:
            raise ConnectionError("the server hung up while TLS was set up") from error
        plain = socket.socket(fileno=sock.detach())
    plain.setblocking(False)
    return plain, tls


async def _offers_tls(stream: trio.SocketStream, address: Address) -> bool:
    await stream.send_all(messages.SSL_REQUEST)
    # One byte only: anything sent ahead of the handshake must not pass as encrypted.
    answer = await stream.receive_some(1)
    if answer not in (b"S", b"N"):
        raise ConnectionError(
            "the answer is not PostgreSQL's, or is an early error: see the server's log"
            if answer
            else "the server closed the connection"
        )
    if answer == b"N" and not address.tls_optional:
        raise TlsRefused("TLS is required, but the server does not offer it")
    return answer == b"S"


def _keep_alive(sock: trio.socket.SocketType, keepalive: Keepalive) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, keepalive.enabled)
    for name, value in (
        ("TCP_KEEPIDLE", keepalive.idle),
        ("TCP_KEEPALIVE", keepalive.idle),  # its name on macOS
        ("TCP_KEEPINTVL", keepalive.interval),
        ("TCP_KEEPCNT", keepalive.count),
        ("TCP_USER_TIMEOUT", keepalive.user_timeout_ms),
    ):
        if value and hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
