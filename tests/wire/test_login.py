"""Getting in: transports, TLS, failures, and promise 9 (no secret shows)."""

import logging
import socket
import ssl
import traceback
from functools import partial

import asyncpg
import psutil
import pytest
import trio
import trustme

from trio_pgpool import ConnectError, Server, open_pool
from trio_pgpool._config.dsn import replace_dsn
from trio_pgpool.testing import open_fault_proxy, temporary_server

from ..support import FOREVER, cancelled_at, database_of, waiting_for

USES_TLS = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
SECRET = "hunter2-" + "secret"


async def once(dsn, sql="select 1", **options):
    async with open_pool(dsn, size=1, **options) as pool:
        return await pool.fetchval(sql)


async def refusal(dsn, **options):
    with pytest.raises(ConnectError) as caught:
        await once(dsn, **options)
    return caught.value


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def root_file(authority):
    with authority.cert_pem.tempfile() as path:
        yield path


@pytest.fixture(scope="module")
def tls_server(authority):
    certificate = authority.issue_cert("localhost")
    with temporary_server(
        tls=(certificate.cert_chain_pems[0].bytes(), certificate.private_key_pem.bytes()),
        client_ca=authority.cert_pem.bytes(),
        hba=[
            "hostssl all by_certificate all cert",
            "hostnossl all tls_only all reject",
            "hostssl all plain_only all reject",
        ],
    ) as server:
        for name in ("by_certificate", "tls_only", "plain_only"):
            server.sql(f"create role {name} login password '{server.password}'")
        yield server


async def test_values_of_many_pieces_pass_through_tls(tls_server):
    blob = bytes(range(251)) * 20_000
    async with open_pool(tls_server.url() + "?sslmode=require", size=1) as pool:
        assert await pool.fetchrow("select $1::bytea, $2::int", blob, 7) == (blob, 7)


async def test_a_unix_socket_works_cancellation_included(pg_server, pg_dsn, admin):
    dsn = pg_server.url(host=pg_server.socket_dir, database=database_of(pg_dsn))
    async with open_pool(dsn, size=1) as pool:
        async with cancelled_at(waiting_for, admin):
            await pool.execute(FOREVER)
        assert await pool.fetchval("select inet_server_addr()") is None
        assert pool.statistics().logins == 1


async def test_tcp_keepalive_is_on(pg_dsn):
    async with open_pool(pg_dsn + "?keepalives_interval=7", size=1) as pool:
        port = await pool.fetchval("select inet_client_port()")
        (ours,) = [c for c in psutil.Process().net_connections() if c.laddr.port == port]
        with socket.fromfd(ours.fd, socket.AF_INET, socket.SOCK_STREAM) as sock:
            assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 7


async def test_every_way_to_write_it_gives_the_same_pool(pg_server, role, tmp_path, monkeypatch):
    password, escaped = "p@ss/w#rd 'é\\", "p%40ss%2Fw%23rd%20'%C3%A9%5C"
    pg_server.sql(f"alter role {role} password $${password}$$")
    place = f"127.0.0.1:{pg_server.port}/postgres"
    query = "?application_name=my%20app&options=-c%20work_mem%3D7MB&connect_timeout=9"
    passfile = tmp_path / "pgpass"
    passfile.write_text(f"*:*:*:{role}:p@ss/w#rd 'é\\\\\n")
    passfile.chmod(0o600)
    keywords = f"host=127.0.0.1 port = {pg_server.port} user={role} dbname=postgres"
    keywords += " application_name='my app' options='-c work_mem=7MB'"
    who = """select concat_ws(
        '|', user, current_setting('application_name'), current_setting('work_mem'))"""
    for dsn in (
        f"postgres://{role}:{escaped}@{place}{query}",
        f" postgresql+asyncpg://{role}:{escaped}@{place}{query}\n",
        keywords + r" password='p@ss/w#rd \'é\\'",
        keywords + f" passfile={passfile}",
    ):
        assert await once(dsn, who) == f"{role}|my app|7MB"
    environment = {"HOST": "127.0.0.1", "PORT": pg_server.port, "USER": role, "PASSWORD": password}
    environment |= {"DATABASE": "postgres", "APPNAME": "my app", "OPTIONS": "-c work_mem=7MB"}
    for name, value in environment.items():
        monkeypatch.setenv("PG" + name, str(value))
    async with open_pool(size=1) as pool:
        assert await pool.fetchval(who) == f"{role}|my app|7MB"


@pytest.mark.parametrize(
    ("mode", "user", "expected"),
    [
        ("disable", None, False),
        ("allow", None, False),
        ("allow", "tls_only", True),
        ("prefer", None, True),
        ("prefer", "plain_only", False),
        ("require", None, True),
    ],
)
async def test_sslmode_chooses_as_in_libpq(tls_server, mode, user, expected):
    assert await once(tls_server.url(user=user) + f"?sslmode={mode}", USES_TLS) is expected


@pytest.mark.parametrize("mode", ["prefer", "require"])
@pytest.mark.parametrize("version", ["TLSv1.2", "TLSv1.3"])
async def test_a_rejected_client_certificate_is_final(tls_server, mode, version):
    with trustme.CA().issue_cert("stranger.test").private_key_and_cert_chain_pem.tempfile() as path:
        query = f"?sslmode={mode}&sslcert={path}&ssl_max_protocol_version={version}"
        error = await refusal(tls_server.dsn + query)
    assert "unknown ca" in str(error)
    assert not error.retryable


@pytest.mark.parametrize("name", ["sslrootcert", "sslcert"])
async def test_a_missing_tls_file_is_final(tls_server, tmp_path, name):
    error = await refusal(f"{tls_server.dsn}?sslmode=require&{name}={tmp_path}/gone")
    assert f"cannot load {name}" in str(error)
    assert not error.retryable


async def test_tls_carries_large_values_copy_and_cancellation(tls_server, root_file):
    dsn = tls_server.url(host="localhost") + f"?sslmode=verify-full&sslrootcert={root_file}"
    async with open_pool(dsn, size=1) as pool, open_pool(tls_server.dsn) as watcher:
        blob = bytes(range(256)) * 40_000
        assert await pool.fetchval("select $1::bytea", blob) == blob
        async with cancelled_at(waiting_for, watcher), pool.transaction() as tx:
            await tx.execute("create temp table t (n int)")
            assert await tx.copy_records_to_table("t", records=zip(range(10**5))) == "COPY 100000"
            await tx.execute(FOREVER)
        assert (await pool.fetchval(USES_TLS), pool.statistics().logins) == (True, 1)


async def test_a_certificate_that_does_not_verify_is_refused(tls_server, root_file, authority):
    wrong_name = await refusal(tls_server.dsn + f"?sslmode=verify-full&sslrootcert={root_file}")
    assert "mismatch" in str(wrong_name)
    assert await once(tls_server.dsn + f"?sslmode=verify-ca&sslrootcert={root_file}", USES_TLS)
    context = ssl.create_default_context()
    wrong_authority = await refusal(tls_server.url(host="localhost"), ssl=context)
    assert "certificate verify failed" in str(wrong_authority)
    assert not wrong_name.retryable
    assert not wrong_authority.retryable
    authority.configure_trust(context)
    authority.issue_cert("x", common_name="by_certificate").configure_cert(context)
    by_certificate = tls_server.url(host="localhost", user="by_certificate", password="")
    assert await once(by_certificate, USES_TLS, ssl=context)


async def test_required_tls_never_falls_back_to_plain_text(pg_proxy):
    for error in (
        await refusal(pg_proxy.dsn + "?sslmode=require"),
        await refusal(pg_proxy.dsn, ssl=ssl.create_default_context()),
    ):
        assert "does not offer it" in str(error)
        assert not error.retryable


async def test_a_wrong_password_or_database_is_not_retryable(dsn, route):
    for error, cause in [
        (await refusal(dsn, password=SECRET), "authentication failed"),
        (await refusal(replace_dsn(dsn, dbname="nowhere")), "does not exist"),
    ]:
        assert cause in str(error)
        assert isinstance(error.__cause__, asyncpg.PostgresError)
        assert not error.retryable


async def test_hosts_are_tried_in_order_each_with_its_own_time(pg_dsn, pg_server, tmp_path):
    async with open_fault_proxy(pg_dsn) as silent, open_fault_proxy(pg_dsn) as refusing:
        silent.freeze()
        refusing.refuse()
        hosts = f"127.0.0.1,127.0.0.1,{tmp_path}"
        ports = f"{silent.port},{refusing.port},1"
        error = await refusal(replace_dsn(pg_dsn, host=hosts, port=ports), connect_timeout=0.2)
        assert f"{silent.port}: no answer within 0.2 s" in str(error)
        assert f"{refusing.port}: the " in str(error)
        assert f"{tmp_path}/.s.PGSQL.1: " in str(error)
        assert error.retryable
        dsn = replace_dsn(pg_dsn, host=f"{hosts},127.0.0.1", port=f"{ports},{pg_server.port}")
        assert await once(dsn, connect_timeout=2) == 1


async def test_something_that_is_not_postgresql_gets_a_clear_error(nursery):
    async def web_server(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    (listener,) = await nursery.start(partial(trio.serve_tcp, web_server, 0, host="127.0.0.1"))
    port = listener.socket.getsockname()[1]
    assert "not PostgreSQL" in str(await refusal(f"host=127.0.0.1 port={port}"))
    assert "closed" in str(await refusal(f"host=127.0.0.1 port={port} sslmode=disable"))


async def test_an_error_in_setup_is_the_cause_of_the_refusal(pg_dsn):
    async def setup(types):
        await types.set_builtin_type_codec("missing", codec_name="int4")

    error = await refusal(pg_dsn, setup=setup)
    assert "setup raised ValueError('unknown type" in str(error)
    assert (type(error.__cause__), error.retryable) == (ValueError, False)


def everything_about(error):
    chain = []
    while error is not None:
        chain += [repr(error), *traceback.format_exception(error)]
        error = error.__cause__ or error.__context__
    return "".join(chain)


async def test_no_secret_shows_anywhere(pg_dsn, caplog):
    def leaky():
        raise KeyError(SECRET)

    caplog.set_level(logging.DEBUG)
    wrong = replace_dsn(pg_dsn, password=SECRET)
    shown = [repr(Server(wrong, password=SECRET))]
    for dsn, password in [
        (wrong, None),
        (pg_dsn, SECRET),
        (pg_dsn, leaky),
        (pg_dsn, SECRET.encode),
    ]:
        shown.append(everything_about(await refusal(dsn, password=password)))
    for dsn, password in [(wrong.encode(), None), (pg_dsn, SECRET + "\ud800"), (pg_dsn, [SECRET])]:
        with pytest.raises((TypeError, ValueError)) as caught:
            await once(dsn, password=password)
        shown.append(everything_about(caught.value))
    async with open_pool(wrong, require_server=False, wait_timeout=0.3) as pool:
        with pytest.raises(Exception, match="no connection within") as caught:
            await pool.execute("select")
        shown += [everything_about(caught.value), repr(pool), repr(pool.statistics())]
    assert "raised KeyError at" in shown[3]
    assert "authentication failed" in caplog.text
    assert SECRET not in "".join(shown) + caplog.text


async def test_a_refused_setting_does_not_show_its_value(pg_pool):
    for value in (SECRET + "\0", SECRET.encode()):
        with pytest.raises((TypeError, ValueError)) as caught:
            pg_pool.transaction(settings={"app.key": value})
        assert SECRET not in everything_about(caught.value)


async def test_a_missing_password_is_named_as_the_cause(pg_server, role, monkeypatch, tmp_path):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "none"))
    with pytest.raises(ConnectError, match="no password was given"):
        async with open_pool(f"postgresql://{role}@{pg_server.host}:{pg_server.port}/postgres"):
            pass
