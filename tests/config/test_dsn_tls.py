"""TLS parameters, proved by handshakes in memory."""

import contextlib
import datetime
import os
import ssl

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from trio_pgpool._config.dsn import parse_dsn

CA = trustme.CA()
SERVER = CA.issue_cert("db")
CLIENT = CA.issue_cert("app")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".postgresql").mkdir()
    CA.cert_pem.write_to_path("ca")
    trustme.CA().cert_pem.write_to_path("stranger")
    CLIENT.cert_chain_pems[0].write_to_path("cert")
    CLIENT.private_key_pem.write_to_path("key")
    (tmp_path / "junk").write_text("junk")


def tls(dsn, **environ):
    return parse_dsn(dsn, {"HOME": ".", **environ}).tls


def handshake(dsn, name="db", certificate=SERVER):
    """Shake hands with a server named db, and return its side."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate.configure_cert(context)
    CA.configure_trust(context)
    context.verify_mode = ssl.CERT_OPTIONAL
    context.set_alpn_protocols(["postgresql"])
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = tls(dsn).context().wrap_bio(down, up, server_hostname=name)
    server = context.wrap_bio(up, down, server_side=True)
    for side in (client, server) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return server


@pytest.mark.parametrize(
    ("dsn", "name"),
    [
        ("", "other"),
        ("sslmode=require", "other"),
        ("sslmode=verify-ca sslrootcert=ca", "other"),
        ("sslmode=verify-full sslrootcert=ca", "db"),
    ],
)
def test_accepted(dsn, name):
    server = handshake(dsn, name)
    assert server.selected_alpn_protocol() == "postgresql"
    assert server.getpeercert() is None


@pytest.mark.parametrize(
    ("dsn", "name"),
    [
        ("sslrootcert=stranger", "db"),
        ("sslmode=require sslrootcert=stranger", "db"),
        ("sslmode=verify-ca sslrootcert=stranger", "db"),
        ("sslmode=verify-full sslrootcert=ca", "other"),
        ("sslrootcert=system", "db"),
    ],
)
def test_rejected(dsn, name):
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(dsn, name)


def test_the_system_roots_imply_verify_full(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "ca")
    assert handshake("sslrootcert=system").version()
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake("sslrootcert=system", "other")


def test_default_files(tmp_path):
    (tmp_path / "cert").rename(".postgresql/postgresql.crt")
    (tmp_path / "key").rename(".postgresql/postgresql.key")
    (tmp_path / "ca").rename(".postgresql/root.crt")
    assert handshake("sslmode=verify-full").getpeercert()["subjectAltName"] == (("DNS", "app"),)
    assert handshake("sslcertmode=disable").getpeercert() is None

    (tmp_path / "stranger").rename(".postgresql/root.crt")
    assert handshake("sslmode=prefer").version()
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake("sslmode=require")


def test_an_encrypted_key_needs_sslpassword(tmp_path):
    (tmp_path / "key").write_bytes(
        serialization.load_pem_private_key(CLIENT.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"hunter2"),
        )
    )
    assert handshake("sslcert=cert sslkey=key sslpassword=hunter2").getpeercert()
    for password in ("", "sslpassword=hunter3"):
        with pytest.raises(ValueError, match="sslpassword") as caught:
            tls(f"sslcert=cert sslkey=key {password}").context()
        assert "hunter" not in repr((caught.value, caught.value.__context__))


@pytest.mark.parametrize(("path", "dsn"), [("crl", "sslcrl=crl"), (".postgresql/root.crl", "")])
def test_a_revoked_certificate_is_rejected(tmp_path, path, dsn):
    def write_crl(serial):
        past, future = (datetime.datetime(year, 1, 1) for year in (2000, 2049))
        entry = x509.RevokedCertificateBuilder(serial, past).build()
        key = serialization.load_pem_private_key(CA.private_key_pem.bytes(), None)
        crl = x509.CertificateRevocationListBuilder(certificate.issuer, past, future)
        crl = crl.add_revoked_certificate(entry).sign(key, hashes.SHA256())
        (tmp_path / path).write_bytes(crl.public_bytes(serialization.Encoding.PEM))

    certificate = x509.load_pem_x509_certificate(SERVER.cert_chain_pems[0].bytes())
    write_crl(1)
    assert handshake(f"sslrootcert=ca {dsn}").version()
    write_crl(certificate.serial_number)
    with pytest.raises(ssl.SSLCertVerificationError, match="revoked"):
        handshake(f"sslrootcert=ca {dsn}")


def test_protocol_versions():
    assert handshake("ssl_max_protocol_version=TLSv1.2").version() == "TLSv1.2"
    for asked, lowest in (("TLSv1", "TLSv1_2"), ("TLSv1.3", "TLSv1_3")):
        assert tls(f"ssl_min_protocol_version={asked}").context().minimum_version.name == lowest


@pytest.mark.parametrize(
    ("dsn", "error", "cause"),
    [
        ("sslmode=verify-ca", ValueError, "set sslrootcert"),
        ("sslmode=require sslcrl=ca", ValueError, "a CRL needs a root certificate"),
        ("sslmode=require sslrootcert=gone", ValueError, "sslrootcert gone"),
        ("sslrootcert=junk", ValueError, "sslrootcert junk"),
        ("sslrootcert=ca sslcrl=gone", ValueError, "sslcrl gone"),
        ("sslrootcert=ca sslcrldir=gone", ValueError, "sslcrldir gone"),
        ("sslcert=gone sslkey=key", ValueError, "sslcert gone"),
        ("sslcert=cert sslkey=gone", ValueError, "sslkey gone"),
        ("sslkey=key", ValueError, "set sslcert"),
    ],
)
def test_a_missing_or_bad_file_is_named(dsn, error, cause):
    parsed = tls(dsn)
    with pytest.raises(error, match=cause):
        parsed.context()


@pytest.mark.parametrize(
    ("dsn", "cause"),
    [
        ("sslmode=require sslrootcert=system", "must be verify-full"),
        ("sslnegotiation=direct", "needs sslmode=require"),
        ("ssl_max_protocol_version=TLSv1.1", "below TLSv1.2"),
        ("ssl_min_protocol_version=1.3", "must be TLSv1.2 or TLSv1.3"),
    ],
)
def test_a_weak_combination_is_refused(dsn, cause):
    with pytest.raises(ValueError, match=cause):
        tls(dsn)


def test_direct_negotiation_with_the_old_variable_for_require():
    parsed = tls("sslnegotiation=direct", PGREQUIRESSL="1")
    assert (parsed.mode, parsed.direct) == ("require", True)


@pytest.mark.parametrize(
    ("by_root", "mode", "warns"),
    [
        *((False, 0o600, False), (False, 0o640, True), (False, 0o604, True)),
        *((True, 0o640, False), (True, 0o660, True), (True, 0o644, True)),
    ],
)
def test_a_key_that_others_can_read_gets_one_warning(tmp_path, caplog, by_root, mode, warns):
    key = tmp_path / "key"
    key.chmod(mode)
    if os.geteuid() == 0:
        os.chown(key, 0 if by_root else 1, -1)
    elif by_root:
        pytest.skip("only root can give a file to root")
    for _ in range(2):
        assert handshake(f"sslcert=cert sslkey={key}").getpeercert()
    warnings = [message for message in caplog.messages if str(key) in message]
    assert ["chmod 600" in message for message in warnings] == ([True] if warns else [])


@pytest.mark.parametrize(
    ("host", "common_name", "alternatives", "accepted"),
    [
        ("10.0.0.1", "10.0.0.1", [], True),
        ("10.0.0.1", "10.0.0.1", ["db"], True),
        ("10.0.0.1", "db", ["10.0.0.2", "10.0.0.1"], True),
        ("2001:db8::a", "2001:DB8::A", [], True),
        ("2001:db8::a", "db", ["2001:db8:0::a"], True),
        ("10.0.0.1", "10.0.0.1", ["10.0.0.2"], False),
        ("10.0.0.1", "10.0.0.1", ["::1"], False),
        ("10.0.0.1", "10.0.0.11", [], False),
        ("10.0.0.1", "*", ["db"], False),
        ("2001:db8::a", "2001:db8:0::a", [], False),  # a common name is compared as text
        ("db", "db", ["other"], False),
    ],
)
def test_verify_full_matches_an_address_as_libpq_does(host, common_name, alternatives, accepted):
    certificate = CA.issue_cert(*alternatives or ["a@b.test"], common_name=common_name)
    refused = pytest.raises(ssl.SSLCertVerificationError, match="mismatch")
    with contextlib.nullcontext() if accepted else refused:
        assert handshake("sslmode=verify-full sslrootcert=ca", host, certificate).version()
    with pytest.raises(ssl.SSLCertVerificationError, match=r"certificate chain|issuer"):
        handshake("sslmode=verify-full sslrootcert=stranger", host, certificate)
