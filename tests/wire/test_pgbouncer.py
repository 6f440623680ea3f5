"""What only PgBouncer can show. The rest of this folder also runs through it."""

import contextlib

import asyncpg
import pytest
import trio

from trio_pgpool import ConnectError, open_pool
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer

from ..support import (
    FOREVER,
    OTHERS,
    all_idle,
    cancelled_at,
    database_of,
    meanwhile,
    until,
    waiting_for,
)
from .test_isolation import LITTER, STATE


@pytest.fixture
def narrow(needs_pgbouncer, pg_server):
    """One server session, which all clients must share."""
    with temporary_pgbouncer(pg_server, settings={"default_pool_size": 1}) as bouncer:
        yield bouncer


@pytest.fixture
def narrow_dsn(narrow, pg_dsn):
    return narrow.url(database=database_of(pg_dsn))


async def test_nothing_of_ours_reaches_a_client_that_waits_for_the_same_session(
    narrow_dsn, pg_server, admin
):
    """The other client is psql, which resets nothing, and is always next in line."""
    await admin.execute("""
        create sequence counter; create type mood as enum ('ok');
        create table once (n int unique deferrable initially deferred)
    """)
    look = f"""
        select state, current_setting('jit'), current_setting('application_name'),
            (select count(*) from pg_prepared_statements) from ({STATE}) state;
    """
    seen, done = set(), trio.Event()

    async def bystander():
        command = [pg_server.bindir / "psql", "-XAt", "-v", "ON_ERROR_STOP=1", narrow_dsn]
        while not done.is_set():
            finished = await trio.run_process(
                command, stdin=look.encode() * 50, capture_stdout=True
            )
            seen.update(finished.stdout.splitlines())

    async with open_pool(narrow_dsn + "?application_name=ours", size=2) as pool:
        async with meanwhile(bystander):
            while not seen or pool.statistics().transactions < 120:
                await pool.execute(LITTER)
                await pool.execute(LITTER, autocommit=True)
                await pool.execute("select $1::mood[]", ["ok"], autocommit=True)
                await pool.execute(
                    "lock items", settings={"app.tenant": "a"}, isolation="serializable"
                )
                with pytest.raises(asyncpg.UniqueViolationError):
                    await pool.execute("insert into once values (1), (1);" + LITTER)
                async with cancelled_at(waiting_for, admin):
                    await pool.execute(f"{LITTER}; {FOREVER}")
            done.set()
    assert len(seen) == 1
    assert seen.pop().endswith(b"|on|psql|0")


async def test_connections_take_turns_on_one_session(narrow_dsn):
    async def work(n):
        for _ in range(20):
            async with pool.transaction(settings={"app.n": n}) as tx:
                rows = tx.cursor("select current_setting('app.n')::int + $1", 1)
                assert [row async for row in rows] == [(n + 1,)]

    async with open_pool(narrow_dsn, size=3) as pool, trio.open_nursery() as nursery:
        for n in range(6):
            nursery.start_soon(work, n)


async def test_a_cancel_while_pgbouncer_has_no_session_for_us_hits_nobody(narrow_dsn):
    async with (
        open_fault_proxy(narrow_dsn) as proxy,
        open_pool(narrow_dsn, size=1) as holder,
        open_pool(proxy.dsn, size=1, grace=30) as pool,
    ):
        async with holder.transaction() as tx:
            await tx.execute("select")
            async with cancelled_at(proxy.watch(b"insert").reached):
                await pool.execute("insert into items values (1)")
            assert await tx.execute("select pg_sleep(0.3)") == "SELECT 1"
        assert await pool.fetchval("select count(*) from items") == 0
        assert proxy.cancels > 0


async def test_cancel_requests_that_outlast_grace_do_not_crash_pgbouncer(narrow, narrow_dsn):
    async with (
        open_fault_proxy(narrow_dsn) as proxy,
        open_pool(proxy.dsn, size=1, grace=0.1, reconnect_delay=(0.05, 0.05)) as pool,
    ):
        for _ in range(15):
            await all_idle(pool)
            lost = pool.statistics().connections_lost
            cancels, reply = proxy.hold_cancels(), proxy.hold_reply(b"first")
            async with cancelled_at(reply.reached):
                await pool.execute("select 'first'")
            await until(lambda lost=lost: pool.statistics().connections_lost > lost)
            cancels.release()
            reply.release()
        assert await pool.fetchval("select 1") == 1
    assert "FATAL" not in narrow.log_path.read_text()


async def test_the_reset_keeps_what_this_client_asked_for(bouncer, pg_server, role):
    pg_server.sql(f"create database {role} encoding 'LATIN1' template template0")
    dsn = bouncer.url(database=role) + "?application_name=ours&TimeZone=Asia/Tokyo&DateStyle=German"
    read = """select $1::text, length($1), current_setting('TimeZone'),
        current_setting('DateStyle'), current_setting('application_name')"""
    async with open_pool(dsn, size=1) as pool:
        for _ in range(3):
            assert await pool.fetchrow(read, "é") == ("é", 1, "Asia/Tokyo", "German, DMY", "ours")
            await pool.execute("set timezone = 'UTC'; set application_name = 'other'; select")


async def test_a_connection_keeps_its_zone_on_a_session_with_another_default(
    needs_pgbouncer, pg_server, pg_dsn, admin
):
    """A naive datetime is checked against the zone before we know which session will get it."""
    database, read = database_of(pg_dsn), "select '01/02/2031 12:00'::timestamptz"
    with temporary_pgbouncer(pg_server, settings={"server_lifetime": 0}) as bouncer:
        async with open_pool(bouncer.url(database=database), size=1) as pool:
            before = await pool.fetchval(read)
            await admin.execute(f"""alter database {database} set timezone = 'Pacific/Chatham';
                alter database {database} set datestyle = 'ISO, YMD'""")
            assert [await pool.fetchval(read) for _ in range(3)] == [before] * 3


async def test_the_pooler_option_overrides_detection(pg_dsn):
    async with open_pool(pg_dsn, size=1, pooler=True) as pool:
        assert await pool.fetchval("select count(*) from pg_prepared_statements") == 0


async def test_a_reset_garbles_no_setting_in_a_latin1_database(bouncer, pg_server, role):
    pg_server.sql(f"create database {role} encoding 'LATIN1' template template0")
    async with open_pool(bouncer.url(database=role), size=1, settings={"app.x": "é"}) as pool:
        for _ in range(2):
            assert await pool.fetchval("show app.x") == "é"


async def test_the_reset_after_prepare_also_keeps_what_this_client_asked_for(narrow_dsn):
    async with open_pool(narrow_dsn + "?TimeZone=Asia/Tokyo", size=1) as pool:
        await pool.execute("prepare mine as select; execute mine")
        assert await pool.fetchval("show timezone") == "Asia/Tokyo"


@pytest.mark.parametrize("ending", ["commit", "rollback", "failed commit", "autocommit"])
async def test_hanging_up_during_the_reset_ends_the_session(
    bouncer, pg_server, pg_dsn, admin, ending
):
    """Or PgBouncer would lend it out with our replies still to come."""
    dsn = bouncer.url(database=database_of(pg_dsn))
    await admin.execute("create table once (n int unique deferrable initially deferred)")

    async def end():
        with contextlib.suppress(Exception):
            if ending == "autocommit":
                await pool.execute("select", autocommit=True)
                return
            async with pool.transaction() as tx:
                await tx.execute("insert into once values (1), ($1)", 1 + (ending == "commit"))
                if ending == "rollback":
                    raise KeyError

    async with open_fault_proxy(dsn) as proxy, open_pool(proxy.dsn, size=1, grace=30) as pool:
        # With this, the reset's DISCARD TEMP has a table to drop, and waits for our lock on it.
        psql = [pg_server.bindir / "psql", "-Xq", "-c", "create temp table litter ()", dsn]
        await trio.run_process(psql)
        table = await admin.fetchval(
            "select oid::regclass::text from pg_class where relname = 'litter'"
        )
        pid = await admin.fetchval(f"select pid {OTHERS}")
        async with admin.transaction() as locker:
            await locker.execute(f"lock {table}")
            async with meanwhile(end):
                await waiting_for(admin, "relation")
                await pool_hangs_up(proxy, bouncer)
        await until(lambda: admin.fetchval(f"select count(*) = 0 {OTHERS} and pid = $1", pid))


async def pool_hangs_up(proxy, bouncer):
    seen = bouncer.log_path.read_text().count("client unexpected eof")
    proxy.cut()
    await until(lambda: bouncer.log_path.read_text().count("client unexpected eof") > seen)


async def test_a_failed_commit_leaves_no_notice_of_ours(pool):
    await pool.execute("create table once (n int unique deferrable initially deferred)")
    with pytest.raises(asyncpg.UniqueViolationError):
        async with pool.transaction() as tx:
            await tx.execute("insert into once values (1), (1)")
    await pool.execute("select")
    assert tx.notices == []


@pytest.mark.parametrize("preset", ["role member", "work_mem = '7MB'", "role none"])
async def test_what_another_client_left_is_not_used_or_dropped_silently(
    narrow_dsn, pg_server, caplog, preset
):
    await trio.run_process([pg_server.bindir / "psql", "-Xq", "-c", f"set {preset}", narrow_dsn])
    async with open_pool(narrow_dsn, size=1) as pool:
        assert await pool.fetchval("select current_user = session_user")
    assert caplog.text.count("set, which the reset drops") == ("work_mem" in preset)


async def test_a_role_from_a_connect_query_is_refused(needs_pgbouncer, pg_server, pg_dsn):
    target = f"host={pg_server.host} port={pg_server.port} dbname={database_of(pg_dsn)}"
    with temporary_pgbouncer(
        pg_server, databases={"shop": target + " connect_query='set role member'"}
    ) as bouncer:
        with pytest.raises(ConnectError, match="came with the role 'member'"):
            async with open_pool(bouncer.url(database="shop"), size=1):
                pass


@pytest.fixture
def lenient_dsn(needs_pgbouncer, pg_server, pg_dsn):
    """One shared session, behind a PgBouncer that admits settings at login and drops them."""
    ignored = "options, search_path, app.tenant, IntervalStyle, role"
    settings = {"default_pool_size": 1, "ignore_startup_parameters": ignored}
    with temporary_pgbouncer(pg_server, settings=settings) as bouncer:
        yield bouncer.url(database=database_of(pg_dsn))


SHOWN = """select concat_ws(' ', current_user, current_setting('app.tenant', true),
    current_setting('search_path'), current_setting('IntervalStyle'), current_setting('TimeZone'))
"""


@pytest.mark.parametrize(
    "query",
    [
        "role=member&app.tenant={0}&search_path=of_{0}&IntervalStyle=iso_8601&TimeZone=Japan",
        "options=-c role=member -capp.tenant={0} --search-path=of_{0} -c IntervalStyle=iso_8601"
        " -c TimeZone=Japan",
    ],
)
async def test_a_connection_strings_settings_reach_each_transaction_and_no_other_client(
    lenient_dsn, pg_server, caplog, query
):
    async def bystander_sees():
        psql = [pg_server.bindir / "psql", "-XAt", "-c", SHOWN, lenient_dsn]
        return (await trio.run_process(psql, capture_stdout=True)).stdout.split()

    before = await bystander_sees()
    async with (
        open_pool(f"{lenient_dsn}?{query.format('a')}", size=1) as a,
        open_pool(f"{lenient_dsn}?{query.format('b')}", size=1) as b,
    ):
        for _ in range(2):
            assert await a.fetchval(SHOWN) == "member a of_a iso_8601 Japan"
            assert await b.fetchval(SHOWN) == "member b of_b iso_8601 Japan"
            assert await bystander_sees() == before
        own = {"settings": {"App.Tenant": "c"}, "role": "postgres"}
        assert await a.fetchval(SHOWN, **own) == "postgres c of_a iso_8601 Japan"
        assert await a.fetchval(SHOWN, autocommit=True) == "member a of_a iso_8601 Japan"
        assert await bystander_sees() == before
    assert not caplog.text


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("-c default_transaction_read_only=on", "default_transaction_read_only"),
        ("-c no_such_setting=on", "no_such_setting"),
        ("search_path=shop", "options"),
    ],
)
async def test_a_connection_strings_setting_that_cannot_apply_is_refused(
    lenient_dsn, options, named
):
    with pytest.raises(ConnectError, match=named) as caught:
        async with open_pool(f"{lenient_dsn}?options={options}", size=1):
            pass
    assert not caught.value.retryable


async def test_sql_cannot_reset_away_a_connection_strings_settings(lenient_dsn):
    async with open_pool(lenient_dsn + "?role=member&app.tenant=a", size=1) as pool:
        async with pool.transaction() as tx:
            for sql in (
                "reset role",
                "select; RESET ALL",
                "reset session authorization",
                'reset "app.tenant"',
                "set local App.Tenant to default",
            ):
                with pytest.raises(ValueError, match="connection string"):
                    await tx.execute(sql)
            await tx.execute("reset work_mem; set jit = default; set app.tenant = 'b'")
            assert await tx.fetch("select secret from secrets") == [("of b",)]


@pytest.mark.parametrize("sql", ["vacuum items", "select 1 / 0", "select; select 1 / 0"])
async def test_the_settings_of_an_autocommit_call_reach_no_other_client(narrow_dsn, sql):
    async def call():
        for _ in range(30):
            with contextlib.suppress(asyncpg.DivisionByZeroError):
                await ours.execute(sql, autocommit=True, role="member", settings={"app.x": "x"})
        nursery.cancel_scope.cancel()

    shown = "select current_user || coalesce(current_setting('app.x', true), '')"
    async with open_pool(narrow_dsn, size=1) as ours, open_pool(narrow_dsn, size=1) as other:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(call)
            while True:
                assert await other.fetchval(shown) == "postgres"
        assert ours.statistics().logins == 1


async def test_a_login_needs_no_right_to_read_pg_settings(bouncer, pg_dsn, admin):
    await admin.execute("revoke select on pg_settings from public")
    dsn = bouncer.url(database=database_of(pg_dsn))
    await admin.execute(f"alter database {database_of(pg_dsn)} set role member")
    async with open_pool(dsn, size=1) as pool:
        assert [await pool.fetchval("select current_user") for _ in range(2)] == ["member"] * 2


async def test_pgbouncer_sets_nothing_before_each_transaction(needs_pgbouncer, logged_server):
    """Its SET would cost a round trip, and a cancel that hit it would cost the connection."""
    with temporary_pgbouncer(logged_server) as bouncer:
        async with open_pool(bouncer.dsn, size=1) as pool:
            before = logged_server.log_path.read_text().count("statement: SET client_encoding=")
            await pool.execute("select 'is logged'")
    log = logged_server.log_path.read_text()
    assert "select 'is logged'" in log
    assert log.count("statement: SET client_encoding=") == before
