"""Rules of libpq's that only a login shows."""

import logging
import re
import socket
import threading

import pytest
import trio
import trustme

from trio_pgpool import open_pool
from trio_pgpool._config.dsn import parse_dsn, replace_dsn
from trio_pgpool._protocol import messages
from trio_pgpool.testing import open_fault_proxy, temporary_server

from ..support import all_idle
from .test_channel_binding import pem_of, terminating_tls
from .test_login import once, refusal

AUTHORITY = trustme.CA()
USERS = {
    "none": "by_trust",
    "password": "by_password",
    "md5": "by_md5",
    "scram-sha-256": "by_scram",
}


@pytest.fixture(scope="module")
def server():
    rules = [f"hostssl all by_{method} all {method}" for method in ("trust", "password", "md5")]
    certificate = AUTHORITY.issue_cert("db.test", common_name="127.0.0.1")
    with temporary_server(tls=pem_of(certificate), hba=rules) as server:
        for user in USERS.values():
            encryption = "md5" if user == "by_md5" else "scram-sha-256"
            server.sql(
                f"set password_encryption = '{encryption}';"
                f"create role {user} login password 'secret'"
            )
        yield server


@pytest.mark.parametrize("method", USERS)
async def test_require_auth_gives_another_method_no_password_and_no_query(server, method):
    others = [name for name in (*USERS, "gss", "sspi", "oauth") if name != method]
    async with terminating_tls(server) as (dsn, sent):
        dsn = replace_dsn(dsn, user=USERS[method], password="secret", channel_binding="disable")
        for rule in (f"!{method}", ",".join(others)):
            error = await refusal(replace_dsn(dsn, require_auth=rule))
            assert ("require_auth does not allow" in str(error), error.retryable) == (True, False)
        # Only a startup message begins with a zero, the first byte of its length.
        assert {data for data in sent if data[0] != 0} <= {messages.TERMINATE}
        for rule in (method, f"gss,{method}", ",".join(f"!{name}" for name in others)):
            assert await once(replace_dsn(dsn, require_auth=rule)) == 1


async def test_require_auth_comes_from_the_environment_too(dsn, monkeypatch):
    with monkeypatch.context() as patch:  # the fixtures must still be able to log in and clean up
        patch.setenv("PGREQUIREAUTH", "md5")
        assert "asks for scram-sha-256 authentication" in str(await refusal(dsn))
        assert await once(replace_dsn(dsn, require_auth="scram-sha-256")) == 1


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("scram", "must list some of"),
        ("md5,", "must list some of"),
        ("!!md5", "must list some of"),
        ("md5,!password", "must negate all"),
        ("!md5,password", "must negate all"),
        ("md5,md5", "twice"),
    ],
)
def test_a_malformed_require_auth_is_refused(rule, cause):
    with pytest.raises(ValueError, match=rf"require_auth \(from PGREQUIREAUTH\) .*{cause}"):
        parse_dsn("host=db", {"PGREQUIREAUTH": rule})


async def test_the_scram_nonce_is_fresh_and_as_long_as_libpqs(server):
    async with terminating_tls(server) as (dsn, sent):
        for _ in range(2):
            await once(dsn + "?channel_binding=disable")
    nonces = {found[1] for data in sent if (found := re.search(rb",n=\w*,r=(.*)", data))}
    assert [len(nonce) for nonce in nonces] == [24, 24]


async def test_verify_full_takes_an_address_from_the_common_name(server):
    with AUTHORITY.cert_pem.tempfile() as root:
        dsn = replace_dsn(server.dsn, sslmode="verify-full", sslrootcert=root)
        assert await once(dsn) == 1
        error = await refusal(replace_dsn(dsn, host="127.0.0.2", hostaddr="127.0.0.1"))
        assert "not valid for '127.0.0.2'" in str(error)


async def test_logins_side_by_side_warn_once_of_a_readable_key(server, tmp_path, monkeypatch):
    warnings, has_logged_in = [], threading.Event()

    def hold_the_first(record):
        warnings.append(record)
        if len(warnings) == 1:
            has_logged_in.wait(30)

    key = tmp_path / "client.pem"
    AUTHORITY.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(key)
    key.chmod(0o644)
    monkeypatch.setattr(logging.getLogger("trio_pgpool"), "filters", [hold_the_first])
    dsn = replace_dsn(server.dsn, sslmode="require", sslcert=str(key))

    async def log_in():
        await once(dsn)
        has_logged_in.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(log_in)
        nursery.start_soon(log_in)
    assert ["chmod 600" in record.getMessage() for record in warnings] == [True]


@pytest.mark.parametrize(
    ("balance", "used"), [("random", [True, True]), ("disable", [True, False])]
)
async def test_load_balance_hosts_shuffles_the_addresses_of_a_name(pg_dsn, balance, used):
    class Resolver:
        async def getaddrinfo(self, *args):
            ports = first.port, second.port
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", p)) for p in ports]

    async with open_fault_proxy(pg_dsn) as first, open_fault_proxy(pg_dsn) as second:
        trio.socket.set_custom_hostname_resolver(Resolver())
        dsn = replace_dsn(pg_dsn, host="db.test", load_balance_hosts=balance)
        # All 24 choose the same address once in eight million runs.
        async with open_pool(dsn, size=24 if balance == "random" else 4) as pool:
            await all_idle(pool)
            assert [proxy.logins > 0 for proxy in (first, second)] == used
