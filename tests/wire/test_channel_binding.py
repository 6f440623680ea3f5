"""SCRAM, with and without channel binding."""

import hashlib
import ssl
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from scramp.utils import b64enc, h, hmac

from trio_pgpool._config.dsn import replace_dsn
from trio_pgpool._protocol import messages
from trio_pgpool.testing import temporary_server

from .test_login import once, refusal

METHODS = ("trust", "password", "md5")


def pem_of(certificate):
    return certificate.cert_chain_pems[0].bytes(), certificate.private_key_pem.bytes()


@pytest.fixture(scope="module")
def server():
    rules = [f"hostssl all by_{method} all {method}" for method in METHODS]
    with temporary_server(tls=pem_of(trustme.CA().issue_cert("localhost")), hba=rules) as server:
        server.sql(
            "set password_encryption = md5;"
            + "".join(f"create role by_{name} login password 'secret';" for name in METHODS)
        )
        yield server


@asynccontextmanager
async def terminating_tls(server, rewrite=lambda data: data):
    """A relay with a certificate of its own. Gives its address, and all that clients sent."""
    ours = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("localhost").configure_cert(ours)
    theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    theirs.check_hostname, theirs.verify_mode = False, ssl.CERT_NONE
    sent = []

    async def pump(source, sink, change, scope):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(change(data))
        scope.cancel()

    async def relay(client):
        async with await trio.open_tcp_stream(server.host, server.port) as upstream:
            await upstream.send_all(await client.receive_some())
            await client.send_all(await upstream.receive_some())
            front = trio.SSLStream(client, ours, server_side=True)
            back = trio.SSLStream(upstream, theirs)
            async with trio.open_nursery() as pumps:
                scope = pumps.cancel_scope
                pumps.start_soon(pump, front, back, lambda data: sent.append(data) or data, scope)
                pumps.start_soon(pump, back, front, rewrite, scope)

    async with trio.open_nursery() as nursery:
        (listener,) = await nursery.start(partial(trio.serve_tcp, relay, 0, host="127.0.0.1"))
        yield replace_dsn(server.dsn, port=str(listener.socket.getsockname()[1])), sent
        nursery.cancel_scope.cancel()


def without_the_offer(data):
    if b"-PLUS\0" not in data:
        return data
    return messages.message(b"R", messages.int32(10) + b"SCRAM-SHA-256\0\0")


async def test_neons_string_logs_in(server):
    assert await once(server.dsn + "?sslmode=require&channel_binding=require") == 1
    assert await once(server.dsn + "?sslmode=allow&channel_binding=require") == 1


async def test_a_bound_login_does_not_pass_through_another_certificate(server):
    async with terminating_tls(server) as (dsn, _):
        for mode in ("", "?channel_binding=require"):
            assert "channel binding check failed" in str(
                await refusal(replace_dsn(dsn + mode, sslmode="require"))
            )
        assert await once(dsn + "?channel_binding=disable") == 1


async def test_taking_the_offer_out_is_noticed(server):
    async with terminating_tls(server, without_the_offer) as (dsn, sent):
        error = await refusal(dsn + "?channel_binding=require")
        assert ("does not offer it" in str(error), error.retryable) == (True, False)
        assert b"SCRAM" not in b"".join(sent)
        assert "negotiation error" in str(await refusal(dsn + "?sslmode=require"))


@pytest.mark.parametrize("method", METHODS)
async def test_require_gives_another_method_no_password_and_no_query(server, method):
    async with terminating_tls(server) as (dsn, sent):
        dsn = replace_dsn(dsn, user=f"by_{method}", password="secret")
        error = await refusal(dsn + "?channel_binding=require")
        assert ("does not ask for a SCRAM" in str(error), error.retryable) == (True, False)
        assert sent[1:] in ([], [messages.TERMINATE])
        assert await once(dsn) == 1


async def test_a_server_must_prove_that_it_knows_the_password(server):
    def without_the_proof(data):
        is_proof = data.startswith(b"R") and data[5:9] == messages.int32(12)
        return data[1 + int.from_bytes(data[1:5]) :] if is_proof else data

    async with terminating_tls(server, without_the_proof) as (dsn, sent):
        assert "proved who it is" in str(await refusal(dsn + "?channel_binding=disable"))
        assert b"SELECT" not in b"".join(sent)


async def test_require_needs_tls(server, pg_server):
    for dsn in (
        pg_server.dsn + "?",
        server.dsn + "?sslmode=disable&",
        server.url(host=server.socket_dir) + "?",
    ):
        error = await refusal(dsn + "channel_binding=require")
        assert ("TLS" in str(error), error.retryable) == (True, False)


@pytest.mark.parametrize("password", ["Ⅸ\u00a0\u00adª", "a\u200bb", "\u00ad", "a\tb", "🐘", "aא"])
async def test_a_password_is_prepared_as_the_server_does(server, password):
    server.sql(f"drop role if exists odd; create role odd login password '{password}'")
    assert await once(server.url(user="odd") + "?channel_binding=require", password=password) == 1


@pytest.mark.parametrize("iterations", [1, 50_000])
async def test_any_number_of_iterations_will_do(server, iterations):
    salted = hashlib.pbkdf2_hmac("sha256", b"secret", b"salt", iterations)
    stored = b64enc(h(hashlib.sha256, hmac(hashlib.sha256, salted, b"Client Key")))
    key = b64enc(hmac(hashlib.sha256, salted, b"Server Key"))
    verifier = f"SCRAM-SHA-256${iterations}:{b64enc(b'salt')}${stored}:{key}"
    server.sql(f"drop role if exists odd; create role odd login password '{verifier}'")
    assert await once(server.url(user="odd", password="secret") + "?channel_binding=require") == 1


def signed_by(key, algorithm):
    pem, key_pem = pem_of(trustme.CA().issue_cert("localhost"))
    model = x509.load_pem_x509_certificate(pem)
    certificate = x509.CertificateBuilder(
        model.issuer,
        model.subject,
        model.public_key(),
        1,
        model.not_valid_before_utc.replace(tzinfo=None),
        model.not_valid_after_utc.replace(tzinfo=None),
    ).sign(key, algorithm)
    return certificate.public_bytes(serialization.Encoding.PEM), key_pem


async def test_a_certificate_whose_signature_has_no_hash_is_not_bound_to():
    with temporary_server(tls=signed_by(Ed25519PrivateKey.generate(), None)) as server:
        assert await once(server.dsn + "?sslmode=require") == 1
        assert "no hash" in str(await refusal(server.dsn + "?channel_binding=require"))


async def test_a_certificate_that_is_signed_with_sha3_is_bound_to():
    key = rsa.generate_private_key(65537, 2048)
    with temporary_server(tls=signed_by(key, hashes.SHA3_384())) as server:
        assert await once(server.dsn + "?channel_binding=require") == 1
