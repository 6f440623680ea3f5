"""Each quirk of an imitation shows to a client that takes no care, and only when asked for."""

import ssl
import struct

import pytest
import trio
import trustme

from trio_pgpool import ConnectError, open_pool
from trio_pgpool._config import parse_dsn
from trio_pgpool.testing import open_fault_proxy

from ..support import FOREVER, OTHERS, quiet, stored, until, waiting_for
from .client import client_of, message

PID = "select pg_backend_pid()"
SYNC = message(b"S", b"")
COPY_DONE = message(b"c", b"")
# Behind "caches_statements", a pool refuses to log in.
ALL_QUIRKS = """defers_notifications drops_tls_cancels hides_missing_database
    late_cancels pins_failed_copy refuses_long_nonce reuses_sessions"""


@pytest.fixture(params=[True, False], ids=["with", "without"])
def has_quirk(request):
    return request.param


@pytest.fixture
def imitating(pg_dsn, has_quirk):
    def open_proxy(kind, quirk, dsn=pg_dsn, **options):
        return open_fault_proxy(dsn, imitate=kind, quirks=[quirk] if has_quirk else [], **options)

    return open_proxy


def parse(sql, name=""):
    return message(b"P", f"{name}\0{sql}\0\0\0".encode())


def execute(*values, name=""):
    texts = b"".join(struct.pack("!i", len(value)) + value.encode() for value in values)
    body = f"\0{name}\0\0\0".encode() + struct.pack("!h", len(values)) + texts + b"\0\0"
    return message(b"B", body) + message(b"E", bytes(5))


async def ask(client, *requests):
    await client.stream.send_all(b"".join(requests) + SYNC)
    return await client.answer()


def sqlstate(answer):
    return answer[b"E"].partition(b"\0C")[2][:5].decode() if b"E" in answer else None


async def test_a_cached_statement_keeps_its_old_parameter_types(imitating, has_quirk):
    insert = parse("insert into t values ($1)"), execute("1234567.89")
    async with imitating("pooler", "caches_statements") as proxy, client_of(proxy.dsn) as client:
        assert sqlstate(await ask(client, *insert)) == "42P01"  # and this failure is not cached
        await client.values("create table t (v real)")
        assert sqlstate(await ask(client, *insert)) is None
        await client.values("truncate t; alter table t alter v type numeric")
        assert set(await ask(client, *insert)) == {b"1", b"2", b"C", b"Z"}
        assert await client.values("table t") == ["1234570" if has_quirk else "1234567.89"]


async def test_the_cache_is_forgotten_only_on_a_deallocate_that_shows(imitating, has_quirk):
    select = parse("select 1"), execute()
    async with imitating("pooler", "caches_statements") as proxy, client_of(proxy.dsn) as client:
        assert sqlstate(await ask(client, *select, parse("deallocate all"), execute())) is None
        assert sqlstate(await ask(client, *select)) is None
        await client.values("do 'begin deallocate all; end'")
        assert sqlstate(await ask(client, *select)) == ("26000" if has_quirk else None)
        await client.values("discard all")
        assert sqlstate(await ask(client, *select)) is None


async def test_a_named_statement_follows_its_client_to_another_session(imitating, has_quirk):
    async with imitating("pooler", "caches_statements") as proxy:
        async with client_of(proxy.dsn) as client, client_of(proxy.dsn):
            await ask(client, parse(PID, name="mine"))
            answer = await ask(client, execute(name="mine"))
    assert set(answer) == ({b"2", b"D", b"C", b"Z"} if has_quirk else {b"E", b"Z"})


@pytest.mark.parametrize("kind", ["proxy", "pooler"])
async def test_a_session_outlives_a_client_that_hangs_up(imitating, has_quirk, admin, kind):
    await admin.execute("create sequence numbers")
    async with imitating(kind, "reuses_sessions") as proxy:
        async with client_of(proxy.dsn) as client:
            await client.values("begin", "insert into items values (nextval('numbers'))")
            proxy.cut()
        await quiet(admin)
        async with client_of(proxy.dsn) as client:
            assert await client.values("select currval('numbers')") == ["1" if has_quirk else ""]
    assert await stored(admin) == []
    await until(lambda: admin.fetchval(f"select count(*) = 0 {OTHERS}"))


async def cancel_in_tls(client, proxy, authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    async with await trio.open_tcp_stream(proxy.host, proxy.port) as plain:
        await plain.send_all(message(b"", struct.pack("!i", 80877103)))
        assert await plain.receive_some(1) == b"S"
        stream = trio.SSLStream(plain, context, server_hostname="db", https_compatible=True)
        await stream.send_all(message(b"", struct.pack("!i", 80877102) + client.key))
        assert await stream.receive_some() == b""


@pytest.mark.parametrize("in_tls", [True, False])
@pytest.mark.parametrize("quirk", ["drops_cancels", "drops_tls_cancels"])
async def test_a_cancel_request_is_dropped(imitating, has_quirk, admin, quirk, in_tls):
    authority = trustme.CA()
    certificate = authority.issue_cert("db")
    tls = certificate.cert_chain_pems[0].bytes(), certificate.private_key_pem.bytes()
    async with imitating("proxy", quirk, tls=tls) as proxy, client_of(proxy.dsn) as client:
        async with admin.transaction() as tx:
            await tx.execute("lock items")
            await client.send("table items")
            await waiting_for(admin, "relation")
            await (cancel_in_tls(client, proxy, authority) if in_tls else client.cancel(proxy))
        is_dropped = has_quirk and (in_tls or quirk == "drops_cancels")
        assert sqlstate(await client.answer()) == (None if is_dropped else "57014")


async def test_a_late_cancel_request_hits_a_savepoints_rollback(imitating, has_quirk, admin):
    async with imitating("pooler", "late_cancels") as proxy, client_of(proxy.dsn) as client:
        await client.values("begin", "savepoint a")
        await client.cancel(proxy)
        await client.send("rollback to a")
        answer = await client.answer()
        assert (sqlstate(answer), answer[b"Z"]) == (("57014", b"E") if has_quirk else (None, b"T"))
        # It lands only once, and a request that is in time is passed on.
        await client.send(f"rollback to a; {FOREVER}")
        await waiting_for(admin)
        await client.cancel(proxy)
        assert sqlstate(await client.answer()) == "57014"


async def test_a_late_cancel_request_hits_the_sessions_next_client(imitating, has_quirk):
    async with imitating("pooler", "late_cancels") as proxy:
        async with client_of(proxy.dsn) as first, client_of(proxy.dsn) as second:
            await first.values("select 1")
            await first.cancel(proxy)
            answer = await ask(second, parse("select 1"), execute())
    assert sqlstate(answer) == ("57014" if has_quirk else None)


async def test_a_late_cancel_request_outlasts_its_senders_hang_up(pg_dsn, admin):
    quirks = ["late_cancels", "reuses_sessions"]
    async with open_fault_proxy(pg_dsn, imitate="pooler", quirks=quirks) as proxy:
        async with client_of(proxy.dsn) as first:
            await first.values("begin")
            await first.cancel(proxy)
        await quiet(admin)
        async with client_of(proxy.dsn) as second:
            assert sqlstate(await ask(second, parse("select 1"), execute())) == "57014"


@pytest.mark.parametrize("protocol", ["simple", "extended"])
async def test_a_copy_done_after_the_error_pins_the_session(imitating, has_quirk, protocol):
    copy = "copy items from stdin"
    async with imitating("pooler", "pins_failed_copy") as proxy:
        async with client_of(proxy.dsn) as client, client_of(proxy.dsn) as other:
            _, pid = await client.values("begin", PID)
            if protocol == "simple":
                await client.send(copy)
            else:
                await client.stream.send_all(parse(copy) + execute() + SYNC)
            await client.skip_to(b"G")
            await client.stream.send_all(message(b"d", b"bad\n"))
            await client.skip_to(b"E")
            await client.stream.send_all(COPY_DONE if protocol == "simple" else COPY_DONE + SYNC)
            await client.answer()
            await client.values("rollback")
            is_pinned = pid not in await other.values(PID, PID)
    assert is_pinned == (has_quirk and protocol == "simple")


async def test_a_notification_waits_for_the_next_query(pg_dsn, admin):
    async with open_fault_proxy(pg_dsn, imitate="proxy", quirks=["defers_notifications"]) as proxy:
        async with client_of(proxy.dsn) as client:
            await client.values("listen news")
            await admin.execute("notify news")
            with trio.move_on_after(0.1) as silence:
                await client.receive()
            assert silence.cancelled_caught
            await client.send("select 1")
            assert b"news" in (await client.answer())[b"A"]


async def test_a_missing_database_gets_a_system_errors_sqlstate(imitating, has_quirk, pg_server):
    missing = pg_server.url(database="gone")
    async with imitating("proxy", "hides_missing_database", missing) as proxy:
        with pytest.raises(ConnectError) as caught:
            async with open_pool(proxy.dsn, size=1, connect_timeout=30):
                pass
    assert caught.value.__cause__.sqlstate == ("58000" if has_quirk else "3D000")


@pytest.mark.parametrize("length", [24, 25])
async def test_a_long_nonce_gets_a_hang_up(imitating, has_quirk, length):
    first = b"n,,n=,r=" + b"x" * length
    async with imitating("proxy", "refuses_long_nonce") as proxy:
        async with client_of(proxy.dsn, log_in=False) as client:
            await client.start_up(parse_dsn(proxy.dsn))
            await client.start_scram(first)
            is_refused = await client.stream.receive_some() == b""
    assert is_refused == (has_quirk and length > 24)


@pytest.mark.parametrize("kind", ["proxy", "pooler"])
async def test_a_pool_works_in_tls_through_all_quirks_at_once(pg_dsn, kind):
    certificate = trustme.CA().issue_cert("db")
    tls = certificate.cert_chain_pems[0].bytes(), certificate.private_key_pem.bytes()
    async with (
        open_fault_proxy(pg_dsn, imitate=kind, quirks=ALL_QUIRKS.split(), tls=tls) as proxy,
        open_pool(proxy.dsn + "?sslmode=require", size=2) as pool,
    ):
        async with pool.transaction() as tx:
            await tx.copy_records_to_table("items", records=[(n, "") for n in range(500)])
            await tx.executemany("insert into items values ($1)", [(500,), (501,)])
        assert await stored(pool) == list(range(502))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"quirks": ["late_cancels"]}, ValueError, "need imitate"),
        ({"tls": (b"", b"")}, ValueError, "need imitate"),
        ({"imitate": "pooler", "quirks": ["late"]}, ValueError, "'late' is not one of"),
        ({"imitate": "pooler", "quirks": "late_cancels"}, TypeError, "list of names"),
    ],
)
async def test_a_wrong_option_is_refused(pg_server, options, error, cause):
    with pytest.raises(error, match=cause):
        async with open_fault_proxy(pg_server.dsn, **options):
            pass
