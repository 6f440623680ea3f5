"""`pool.with_options`: a handle that can stand wherever a pool can."""

import io

import asyncpg
import pytest
import trio
from sqlalchemy import event, text

from trio_pgpool import PoolDeadlock, Statement, open_pool
from trio_pgpool.sqlalchemy import Session, create_engine

SECRETS = "select string_agg(secret, ',') from secrets"
STATE = """select concat_ws(' ', current_user, current_setting('app.tenant', true),
    current_setting('app.user', true), current_setting('transaction_isolation'),
    current_setting('transaction_read_only'))"""


def tenant(pool, name, **options):
    return pool.with_options(settings={"app.tenant": name}, role="member", **options)


async def test_each_call_of_a_handle_has_its_tenant(pool):
    a = tenant(pool, "a")
    async with a.transaction() as tx:
        assert await tx.fetchval(SECRETS) == "of a"
    for autocommit in (False, True):
        assert await a.fetchval(SECRETS, autocommit=autocommit) == "of a"
        assert (await a.fetchrow(SECRETS, autocommit=autocommit))[0] == "of a"
        assert len(await a.fetch("table secrets", autocommit=autocommit)) == 1
        assert await a.execute("table secrets", autocommit=autocommit) == "SELECT 1"
    assert len(await a.fetchmany("select *, $1::int from secrets", [[1], [2]])) == 2
    assert await a.run_transaction(lambda tx: tx.fetchval(SECRETS)) == "of a"
    ticket = await a.submit([Statement(SECRETS)])
    for [result] in (await a.batch([Statement(SECRETS)]), await ticket.result()):
        assert result.rows[0][0] == "of a"
    output = io.BytesIO()
    await a.copy_from_table("secrets", output=output)
    await a.copy_from_query("table secrets", output=output)
    assert output.getvalue() == b"a\tof a\n" * 2

    await pool.execute("alter table items alter note set default current_setting('app.tenant')")
    await a.executemany("insert into items (id) values ($1)", [[1]])
    await a.copy_records_to_table("items", records=[[2]], columns=["id"])
    await a.copy_to_table("items", source=io.BytesIO(b"3\n"), columns=["id"])
    assert await pool.fetchval("select array_agg(note) from items") == ["a"] * 3
    assert await pool.fetchval(SECRETS) == "of a,of b"


async def test_later_options_win_and_settings_are_merged(pg_dsn):
    async with open_pool(pg_dsn, size=1, settings={"app.user": "nobody"}) as pool:
        settings = {"app.tenant": "a"}
        a = pool.with_options(settings=settings, role="member", isolation="serializable")
        settings["app.tenant"] = "b"
        reader = a.with_options(settings={"app.user": "ann"}, read_only=True).with_options()
        assert await a.fetchval(STATE) == "member a nobody serializable off"
        assert await reader.fetchval(STATE) == "member a ann serializable on"
        unchanged = await reader.fetchval(STATE, role=None, settings=None, isolation=None)
        assert unchanged == "member a ann serializable on"
        async with reader.transaction(settings={"APP.tenant": "b"}) as tx:
            assert await tx.fetchval(STATE) == "member b ann serializable on"
        options = {"role": "postgres", "isolation": "repeatable_read", "read_only": False}
        assert await reader.fetchval(STATE, **options) == "postgres a ann repeatable read off"


async def test_bad_options_are_refused_when_the_handle_is_made(pg_pool):
    with pytest.raises(TypeError, match="tenant"):
        pg_pool.with_options(tenant="a")
    with pytest.raises(ValueError, match="isolation"):
        pg_pool.with_options(isolation="high")
    with pytest.raises(ValueError, match="read_only needs a transaction"):
        await pg_pool.with_options(read_only=True).execute("delete from items", autocommit=True)


async def test_a_handle_takes_its_tenants_turn(pg_dsn):
    async with open_pool(pg_dsn, size=2, max_per_key=1) as pool:
        named = tenant(pool, "b", queue_key="key")
        for handle, options in [
            (tenant(pool, "a"), {"settings": {"app.tenant": "a"}, "role": "member"}),
            (named.with_options(settings={"app.user": "ann"}), {"queue_key": "key"}),
        ]:
            async with pool.transaction(**options):
                for call_options in ({}, {"read_only": True}):
                    with pytest.raises(PoolDeadlock, match="max_per_key"):
                        await handle.fetchval("select 1", **call_options)


async def test_an_engine_takes_a_handle(pg_pool):
    engine = create_engine(tenant(pg_pool, "a", read_only=True))

    @event.listens_for(engine.sync_engine, "connect")
    def set_default(connection, record):
        connection.cursor().execute("set app.tenant = 'b'")

    async with Session(engine) as session:
        for _ in range(2):
            assert await session.scalar(text(SECRETS)) == "of a"
            await session.commit()
        with pytest.raises(Exception, match="read-only") as caught:
            await session.execute(text("delete from items"))
        assert isinstance(caught.value.orig.__cause__, asyncpg.ReadOnlySQLTransactionError)
    async with engine.connect(settings={"app.tenant": "b"}) as connection:
        assert await connection.scalar(text(SECRETS)) == "of b"


async def test_handles_of_many_tenants_share_the_connections(pg_pool):
    async def read(name):
        handle = tenant(pg_pool, name)
        for _ in range(10):
            assert await handle.fetchval(SECRETS) == f"of {name}"

    async with trio.open_nursery() as nursery:
        for name in "ab" * 5:
            nursery.start_soon(read, name)
    assert tenant(pg_pool, "a").statistics().transactions == 100
