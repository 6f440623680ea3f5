"""Behind a pooler, a transaction does not run under what another client has left on the session."""

from contextlib import asynccontextmanager

import asyncpg
import pytest
import trio

from trio_pgpool import open_pool
from trio_pgpool.testing import open_fault_proxy, temporary_pgbouncer

from ..support import all_idle, database_of, stored, until
from ..testing.client import client_of

LITTER = """
    select nextval('counter'); create temp table hidden (id int); set search_path = other;
    set app.tenant = 'a'; set default_transaction_isolation = serializable;
    set default_transaction_read_only = on; set session authorization member
"""
STATE = """
    select current_user::text, current_setting('app.tenant', true), current_setting('search_path'),
        current_setting('transaction_isolation'), current_setting('transaction_read_only'),
        to_regclass('hidden')::text, current_setting('TimeZone')
"""
CLEAN = ("postgres", "", '"$user", public', "read committed", "off", None, "Japan")


@pytest.fixture(scope="module")
def narrow(needs_pgbouncer, pg_server):
    with temporary_pgbouncer(pg_server, settings={"default_pool_size": 1}) as bouncer:
        yield bouncer


@pytest.fixture(params=["PgBouncer", "unknown", "named by the user"])
def sharing(request, narrow, pg_dsn, admin, steady_catalog):
    """Opens a pool and a careless client, which have one server session between them."""

    @asynccontextmanager
    async def open_both():
        await admin.execute("""
            create sequence counter; create schema other; create table other.items (id int)
        """)
        dsn = narrow.url(database=database_of(pg_dsn))
        imitate = "proxy" if request.param == "unknown" else None
        pooler = True if request.param == "named by the user" else None
        async with (
            open_fault_proxy(dsn, imitate=imitate) as proxy,
            open_pool(proxy.dsn + "?TimeZone=Japan", size=1, pooler=pooler) as pool,
            client_of(dsn) as other,
        ):

            async def litter(sql=LITTER, *, waits=True):
                if waits:
                    await all_idle(pool)
                await other.send(sql)
                assert b"E" not in await other.answer()

            yield pool, litter, proxy

    return open_both


async def test_each_kind_of_call_begins_clean(sharing, admin):
    async with sharing() as (pool, litter, _):
        for options in ({}, {}, {"autocommit": True}, {"settings": {"app.other": 1}}):
            await litter()
            assert await pool.fetchrow(STATE, **options) == CLEAN
        await litter()
        assert await pool.fetch("table secrets", role="member") == []
        await litter()
        with pytest.raises(asyncpg.ObjectNotInPrerequisiteStateError):
            await pool.fetchval("select lastval()")

        insert = "insert into items values ({})".format
        for sql, args, options in [
            (insert("$1"), [1], {}),
            (insert(2), [], {"isolation": "repeatable_read"}),
            (f"lock items; {insert(3)}", [], {}),
            (insert("$1"), [4], {"autocommit": True}),
            (insert(5), [], {"autocommit": True}),
            (f"select; {insert(6)}", [], {"autocommit": True}),
        ]:
            await litter()
            assert await pool.execute(sql, *args, **options) == "INSERT 0 1"
        await litter()
        async with pool.transaction() as tx:
            await tx.copy_records_to_table("items", records=[(7, "")])
        await litter()
        assert await pool.execute("vacuum items", autocommit=True) == "VACUUM"
        assert pool.statistics().logins == 1
    assert await stored(admin) == [1, 2, 3, 4, 5, 6, 7]


async def test_a_script_is_not_read_by_another_clients_rules(pg_dsn, admin):
    """Unlike PgBouncer, this pooler does not put these two settings right for each client."""
    async with (
        open_fault_proxy(pg_dsn, imitate="pooler") as proxy,
        open_pool(proxy.dsn, size=1) as pool,
        client_of(proxy.dsn) as other,
    ):
        for number, note in enumerate(["é", r"C:\new"]):
            await all_idle(pool)
            await other.send("set client_encoding = latin1; set standard_conforming_strings = off")
            assert b"E" not in await other.answer()
            script = f"select; insert into items values ({number}, '{note}')"
            await pool.execute(script, autocommit=True)
            assert await admin.fetchval("select note from items where id = $1", number) == note


async def test_another_clients_lock_and_cursor_are_not_taken_for_ours(sharing, admin):
    await admin.execute("create function unlabelled() returns int language sql as 'select 1'")
    async with sharing() as (pool, litter, _):
        for options in ({}, {"autocommit": True}):
            await litter("select pg_advisory_lock(1)")
            assert await pool.fetchval("select unlabelled()", **options) == 1
        await litter("declare page cursor with hold for select 'theirs'")
        async with pool.transaction() as tx:
            await tx.execute("declare page cursor for select 'ours'")
            assert await tx.fetchval("fetch page") == "ours"


async def test_the_pools_own_questions_do_not_run_under_another_clients_role(sharing, admin):
    async def lose_the_answer(hold):
        await hold.reached()
        await litter("set role member", waits=False)
        proxy.refuse()  # so the other connection asks, and no login notices the role first
        hold.cut()

    await admin.execute("revoke execute on function pg_control_system from public")
    async with sharing() as (pool, litter, proxy):
        pool.resize(2)
        await until(lambda: pool.statistics().idle == 2)
        await litter("set role member")
        assert await pool.position() != "primary"
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lose_the_answer, proxy.hold_reply(b"COMMIT AND CHAIN"))
            await pool.execute("insert into items values (1)")
    assert await stored(admin) == [1]


async def test_a_clean_start_takes_no_round_trip_and_no_snapshot(sharing):
    async with sharing() as (pool, litter, proxy):
        for sql in ("select 1", "select 1; select 2"):
            await litter()
            before = proxy.round_trips
            await pool.execute(sql, autocommit=True)
            assert proxy.round_trips == before + 1
        await litter()
        before = proxy.round_trips
        async with pool.transaction() as tx:
            await tx.execute("set transaction isolation level repeatable read")
            assert proxy.round_trips == before + 1
        assert tx.notices == []


async def test_an_error_in_an_autocommit_script_has_its_own_position(sharing):
    async with sharing() as (pool, _, _):
        with pytest.raises(asyncpg.UndefinedColumnError) as caught:
            await pool.execute("select 1; select missing", autocommit=True)
    assert caught.value.position == "18"


async def test_a_session_that_was_left_read_only_is_not_a_read_only_server(narrow, pg_dsn):
    dsn = narrow.url(database=database_of(pg_dsn))
    async with client_of(dsn) as other:
        await other.values("set default_transaction_read_only = on")
        async with open_pool(dsn + "?target_session_attrs=read-write", size=1) as pool:
            await pool.execute("insert into items values (1)")
