"""SCRAM, and the rules of `channel_binding` and `require_auth`.

asyncpg has no SCRAM-SHA-256-PLUS, so scramp does the exchange. It takes a third as long to import
as the rest of the package, so that waits until a server asks for it.
"""

import base64
import contextlib
import hashlib
import re
import secrets

import trio

from .._config import Target
from .._protocol import messages

_OK, _SASL, _CONTINUE, _FINAL = 0, 10, 11, 12  # kinds of authentication request
# The requests that begin an exchange, by their names in require_auth.
_METHODS = {3: "password", 5: "md5", 7: "gss", 9: "sspi", _SASL: "scram-sha-256"}
_NONCE_BYTES = 18  # libpq's 24 characters; pgagroal hangs up on a longer nonce
_PLAIN, _BOUND = "SCRAM-SHA-256", "SCRAM-SHA-256-PLUS"
_FEWEST_ITERATIONS = 4096  # that scramp accepts
_MOST_ITERATIONS_ON_THE_LOOP = 20_000  # about 10 ms
# The signatures by ECDSA and RSA with SHA-3, which asn1crypto does not know.
_SHA3 = {
    f"2.16.840.1.101.3.4.3.{number}": f"sha3_{bits}"
    for number, bits in enumerate((224, 256, 384, 512) * 2, 9)
}


class Untrusted(Exception):
    """The server did not authenticate in the way that is required."""


class Scram:
    """Sees each authentication request first. Of an exchange, asyncpg gets only the final Ok."""

    def __init__(self, target: Target, password: str, certificate: bytes | None) -> None:
        self._user = target.user
        self._password = password
        self._allowed_methods = target.auth_methods
        self._method = "none"  # the one that the server has asked for
        self._required = target.channel_binding == "require"
        self._certificate = None if target.channel_binding == "disable" else certificate
        self._expected: int | None = _SASL if self._required else None

    async def answer(self, whole: bytes) -> bytes | None:
        """The bytes to send, which may be none; or None if the request is asyncpg's to answer."""
        kind, body = int.from_bytes(whole[5:9]), whole[9:].decode(errors="replace")
        if kind != self._expected and (self._expected is not None or kind in (_CONTINUE, _FINAL)):
            raise self._refusal()
        self._method = _METHODS.get(kind, self._method)
        self._check_method()
        if kind not in (_SASL, _CONTINUE, _FINAL):
            return None
        from scramp import ScramException  # type: ignore[import-untyped]

        try:
            if kind == _SASL:
                self._expected = _CONTINUE
                return self._start(body.split("\0"))
            if kind == _CONTINUE:
                self._expected = _FINAL
                return await self._prove(body)
            self._client.set_server_final(body)
        except ScramException as error:
            raise Untrusted(f"the SCRAM exchange failed: {error}") from None
        self._expected = _OK
        return b""

    def check_finished(self) -> None:
        """Before the first query."""
        if self._expected not in (None, _OK):
            raise self._refusal()
        self._check_method()

    def _check_method(self) -> None:
        if self._method not in self._allowed_methods:
            asked = "no" if self._method == "none" else self._method
            raise Untrusted(
                f"the server asks for {asked} authentication, which require_auth does not allow"
            )

    def _refusal(self) -> Untrusted:
        if self._expected == _SASL:
            return Untrusted(
                "channel_binding is require, but the server does not ask for a SCRAM password"
            )
        return Untrusted("the server left the SCRAM exchange before it had proved who it is")

    def _start(self, offered: list[str]) -> bytes:
        from scramp import ScramClient

        digest = _digest(self._certificate) if self._certificate else None
        mechanism = _BOUND if digest and _BOUND in offered else _PLAIN
        if self._required and mechanism != _BOUND:
            why = "the server does not offer it"
            if _BOUND in offered:
                why = "the signature of the server's certificate has no hash to bind with"
            raise Untrusted(f"channel_binding is require, but {why}")
        if mechanism not in offered:
            raise Untrusted(f"the server offers no way to log in but {' '.join(offered).strip()}")
        # Given a digest that it does not use, scramp says so, and a server that did offer channel
        # binding learns that someone took the offer out.
        binding = ("tls-server-end-point", digest) if digest else None
        user = self._user if self._user.isascii() and self._user.isprintable() else "user"
        nonce = base64.b64encode(secrets.token_bytes(_NONCE_BYTES)).decode()
        self._client = ScramClient([mechanism], user, "", binding, nonce)
        self._client.password = _prepared(self._password)
        first = self._client.get_client_first().encode()
        head = f"{mechanism}\0".encode() + messages.int32(len(first))
        return messages.message(b"p", head + first)

    async def _prove(self, challenge: str) -> bytes:
        if not (found := re.fullmatch(r"(r=[^,]*),s=([^,]+),i=([0-9]{1,10})", challenge)):
            raise Untrusted("the server's SCRAM challenge is malformed")
        client, salt, iterations = self._client, base64.b64decode(found[2]), int(found[3])
        # PostgreSQL allows fewer iterations, and a shorter salt, than scramp does. So scramp
        # checks a challenge that it likes, and then works with the real one.
        liked = f"{found[1]},s={'A' * 24},i={max(iterations, _FEWEST_ITERATIONS)}"
        client.set_server_first(liked)
        client.server_first, client.salt, client.iterations = challenge, salt, iterations
        if iterations <= _MOST_ITERATIONS_ON_THE_LOOP:
            proof = client.get_client_final()
        else:
            proof = await trio.to_thread.run_sync(client.get_client_final, abandon_on_cancel=True)
        return messages.message(b"p", proof.encode())


def _prepared(password: str) -> bytes:
    """As PostgreSQL has it: a password that SASLprep refuses, or empties, counts as it is."""
    if password.isascii():
        return password.encode()
    from scramp import ScramException
    from scramp.utils import saslprep  # type: ignore[import-untyped]

    with contextlib.suppress(ScramException):
        # SASLprep lists a zero width space both as a space and as nothing.
        password = saslprep(password.replace("\u200b", " ")) or password
    return password.encode()


def _digest(certificate: bytes) -> bytes | None:
    """RFC 5929's tls-server-end-point. None if the signature names no hash, as EdDSA's does not."""
    from asn1crypto.x509 import Certificate  # type: ignore[import-untyped]

    with contextlib.suppress(ValueError, KeyError):
        parsed = Certificate.load(certificate)
        if name := _SHA3.get(parsed["signature_algorithm"]["algorithm"].dotted):
            return hashlib.new(name, certificate).digest()
        if parsed.signature_algo not in ("ed25519", "ed448"):
            name = "sha256" if parsed.hash_algo in ("md5", "sha1") else parsed.hash_algo
            return hashlib.new(name, certificate).digest()
    return None
