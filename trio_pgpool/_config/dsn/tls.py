"""libpq's TLS parameters, and the SSLContext that they describe."""

import logging
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from .parameters import Parameters
from .verify_address import LibpqContext

_logger = logging.getLogger("trio_pgpool")
_exposed_keys: dict[str, object] = {}
_LENIENT_MODES = ("disable", "allow", "prefer")
_MODES = (*_LENIENT_MODES, "require", "verify-ca", "verify-full")
_VERSIONS = {
    "tlsv1": ssl.TLSVersion.TLSv1,
    "tlsv1.1": ssl.TLSVersion.TLSv1_1,
    "tlsv1.2": ssl.TLSVersion.TLSv1_2,
    "tlsv1.3": ssl.TLSVersion.TLSv1_3,
}


@dataclass(frozen=True)
class Tls:
    """Whether to use TLS, whom to trust, and which certificate to show."""

    mode: str = "prefer"
    direct: bool = False
    root_cert: str | None = None
    crl: str | None = None
    crl_dir: str | None = None
    send_cert: bool = True
    cert: str | None = None
    key: str | None = None
    key_password: str | None = field(default=None, repr=False)
    min_version: ssl.TLSVersion = ssl.TLSVersion.TLSv1_2
    max_version: ssl.TLSVersion | None = None
    default_folder: Path | None = None

    def context(self) -> ssl.SSLContext:
        """Read the files anew, so that a rotated certificate serves the next login.

        Raises `ValueError`.
        """
        context = LibpqContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self.mode == "verify-full"
        context.minimum_version = self.min_version
        if self.max_version:
            context.maximum_version = self.max_version
        context.set_alpn_protocols(["postgresql"])
        self._load_trust(context)
        if self.send_cert:
            self._load_identity(context)
        return context

    def _load_trust(self, context: ssl.SSLContext) -> None:
        root = self.root_cert
        # Where plain text would do, failing on a file that nobody named protects nothing.
        if root is None and self.mode not in _LENIENT_MODES:
            root = self._default("root.crt")
        if root == "system":
            context.load_default_certs()
        elif root:
            with _loading(f"sslrootcert {root}"):
                context.load_verify_locations(root)
        elif self.mode.startswith("verify-") or self.crl or self.crl_dir:
            need = f"sslmode={self.mode}" if self.mode.startswith("verify-") else "a CRL"
            raise ValueError(
                f"{need} needs a root certificate: set sslrootcert to its file, set "
                "sslrootcert=system with sslmode=verify-full, or save it as ~/.postgresql/root.crt"
            )
        else:
            context.verify_mode = ssl.CERT_NONE
            return

        if self.crl_dir:
            with _loading(f"sslcrldir {self.crl_dir}"):
                os.listdir(self.crl_dir)  # OpenSSL would not look until the handshake
                context.load_verify_locations(capath=self.crl_dir)
        if crl := self.crl or (None if self.crl_dir else self._default("root.crl")):
            with _loading(f"sslcrl {crl}"):
                context.load_verify_locations(crl)
        if crl or self.crl_dir:
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN

    def _load_identity(self, context: ssl.SSLContext) -> None:
        cert = self.cert or self._default("postgresql.crt")
        if cert is None:
            if self.key:
                raise ValueError(f"sslkey {self.key} has no certificate: set sslcert")
            return
        key = self.key or self._default("postgresql.key") or cert
        with _loading(f"sslcert {cert}"):
            os.stat(cert)  # OpenSSL would not say which of the two is missing
        with _loading(f"sslkey {key}"):
            status = os.stat(key)
        # As in libpq, root may let a group read a key, which is how services share one.
        if status.st_mode & (0o037 if status.st_uid == 0 else 0o077):
            _warn_of_exposed_key(key)
        with _loading(f"sslcert {cert} with sslkey {key} (in PEM; if encrypted, with sslpassword)"):
            # Given None, OpenSSL would ask at the terminal.
            context.load_cert_chain(cert, key, self.key_password or "")

    def _default(self, name: str) -> str | None:
        if self.default_folder and os.path.exists(path := self.default_folder / name):
            return str(path)
        return None


def _warn_of_exposed_key(path: str) -> None:
    """Once, though every login reads the key, and several do so at a time in their threads."""
    this_call = object()
    if _exposed_keys.setdefault(path, this_call) is not this_call:
        return
    _logger.warning(
        "the client key %s is open to its group or to others: run chmod 600 on it, "
        "or chmod 640 if root owns it",
        path,
    )


@contextmanager
def _loading(what: str) -> Iterator[None]:
    """Name the file, which OpenSSL's errors do not."""
    try:
        yield
    except ssl.SSLError as error:
        raise ValueError(f"cannot load {what}: {error}") from None
    except OSError as error:
        raise ValueError(f"cannot load {what}: {error.strerror}") from None


def read_tls(parameters: Parameters) -> Tls:
    mode = parameters.choice("sslmode", _MODES)
    if parameters.get("sslrootcert") == "system":
        # Anyone can get a certificate from a public CA, so only the name proves anything.
        if mode not in (None, "verify-full"):
            raise parameters.error("sslmode", "must be verify-full with sslrootcert=system")
        mode = "verify-full"
    direct = parameters.choice("sslnegotiation", ("postgres", "direct")) == "direct"
    if direct and mode in (None, *_LENIENT_MODES):
        raise parameters.error("sslnegotiation", "is direct, which needs sslmode=require or above")

    lowest = ssl.TLSVersion.TLSv1_2
    lowest = max(lowest, _version(parameters, "ssl_min_protocol_version") or lowest)
    highest = _version(parameters, "ssl_max_protocol_version")
    if highest and highest < lowest:
        raise parameters.error(
            "ssl_max_protocol_version", "is below TLSv1.2 or ssl_min_protocol_version"
        )
    return Tls(
        mode=mode or "prefer",
        direct=direct,
        root_cert=parameters.get("sslrootcert"),
        crl=parameters.get("sslcrl"),
        crl_dir=parameters.get("sslcrldir"),
        send_cert=parameters.choice("sslcertmode", ("allow", "disable")) != "disable",
        cert=parameters.get("sslcert"),
        key=parameters.get("sslkey"),
        key_password=parameters.get("sslpassword"),
        min_version=lowest,
        max_version=highest,
        default_folder=parameters.home / ".postgresql",
    )


def _version(parameters: Parameters, name: str) -> ssl.TLSVersion | None:
    if (value := parameters.get(name)) is None:
        return None
    if value.lower() not in _VERSIONS:
        raise parameters.error(name, "must be TLSv1.2 or TLSv1.3")
    return _VERSIONS[value.lower()]
