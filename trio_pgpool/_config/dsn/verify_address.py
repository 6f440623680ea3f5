"""`verify-full` for a host that is an IP address, where libpq accepts more than OpenSSL does.

OpenSSL looks only at a certificate's IP address entries. libpq also compares the address, as
text, with its DNS entries, and with its common name if it has no IP address entry.
"""

import contextlib
import socket
import ssl
from typing import Any


class LibpqContext(ssl.SSLContext):
    """Leaves host names to OpenSSL, and checks IP addresses by libpq's rule."""

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        if not (self.check_hostname and _packed(kwargs.get("server_hostname") or "")):
            return super().wrap_bio(*args, **kwargs)
        # A connection takes both settings from its context at the moment that it is made.
        self.check_hostname, self.sslobject_class = False, _AddressChecker
        try:
            return super().wrap_bio(*args, **kwargs)
        finally:
            self.check_hostname, self.sslobject_class = True, ssl.SSLObject


class _AddressChecker(ssl.SSLObject):
    def do_handshake(self) -> None:
        super().do_handshake()  # OpenSSL still verifies the chain
        host = self.server_hostname or ""
        if not _is_issued_for(self.getpeercert() or {}, host):
            raise ssl.SSLCertVerificationError(
                ssl.SSL_ERROR_SSL,
                f"certificate verify failed: IP address mismatch, "
                f"certificate is not valid for {host!r}",
            )


def _is_issued_for(certificate: dict[str, Any], host: str) -> bool:
    entries = certificate.get("subjectAltName", ())
    addresses = [_packed(value) for kind, value in entries if kind == "IP Address"]
    names = [value for kind, value in entries if kind == "DNS"]
    if not addresses:
        subject = [pair for part in certificate.get("subject", ()) for pair in part]
        names += [value for kind, value in subject if kind == "commonName"][:1]
    # In libpq a wildcard stands for the first label, even of an address.
    _, dot, rest = host.lower().partition(".")
    spellings = (host.lower(), f"*.{rest}") if dot else (host.lower(),)
    return _packed(host) in addresses or any(name.lower() in spellings for name in names)


def _packed(host: str) -> bytes | None:
    """The address in bytes, or None if this is a name."""
    with contextlib.suppress(OSError):
        return socket.inet_aton(host)
    with contextlib.suppress(OSError):
        return socket.inet_pton(socket.AF_INET6, host.strip())
    return None
