"""Cached statements and types after a migration: no value is changed, and the pool heals."""

import time

import asyncpg
import pytest
import trio

from trio_pgpool import Statement, open_pool
from trio_pgpool._config import replace_dsn
from trio_pgpool._prepared import catalog, statements

from ..support import COMMIT, all_idle, until

INSERT = "insert into t values ($1) returning x"


async def by_fetch(tx, value):
    return await tx.fetchval(INSERT, value)


async def by_fetchmany(tx, value):
    return (await tx.fetchmany(INSERT, [(value,), (value,)]))[1][0]


@pytest.mark.parametrize("insert", [by_fetch, by_fetchmany])
@pytest.mark.parametrize("former", ["real", "int"])
async def test_a_former_parameter_type_does_not_round_a_value(
    pg_proxy, admin, monkeypatch, insert, former
):
    monkeypatch.setattr(statements, "TRUSTED_SECONDS", 0)
    await admin.execute(f"create table t (x {former})")
    async with open_pool(pg_proxy.dsn, size=1) as pool:
        await pool.run_transaction(insert, 1)
        before = pg_proxy.round_trips
        assert await pool.run_transaction(insert, 2, attempts=1, settings={"a.b": 1}) == 2
        assert pg_proxy.round_trips - before == 2  # the check costs none
        await admin.execute("truncate t; alter table t alter x type float8")
        assert await pool.run_transaction(insert, 0.1) == 0.1
    assert {row["x"] for row in await admin.fetch("table t")} == {0.1}


async def test_errors_come_out_as_usual_while_types_are_checked(pg_dsn, admin, monkeypatch):
    monkeypatch.setattr(statements, "TRUSTED_SECONDS", 0)
    await admin.execute("create table t (x int primary key)")
    async with open_pool(pg_dsn, size=1) as pool:
        await pool.execute(INSERT, 1)
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.execute(INSERT, 1)
        with pytest.raises(asyncpg.InvalidParameterValueError):
            await pool.execute(INSERT, 2, settings={"work_mem": "plenty"})
        results = await pool.batch([Statement(INSERT, [n]) for n in (3, 4)])
        assert [result.rows[0][0] for result in results] == [3, 4]
        await admin.execute("drop table t")
        with pytest.raises(asyncpg.UndefinedTableError):
            await pool.execute(INSERT, 5)
        assert pool.statistics().logins == 1


async def test_executemany_takes_a_later_value_that_fits_only_the_new_type(pool, admin):
    await admin.execute("create table t (x int)")
    await pool.executemany("insert into t values ($1)", [(1,)])
    await admin.execute("alter table t alter x type bigint")
    await pool.run_transaction(
        lambda tx: tx.executemany("insert into t values ($1)", [(2,), (2**40,)])
    )
    assert await admin.fetch("table t") == [(1,), (2,), (2**40,)]


async def by_copy(tx, value):
    await tx.copy_records_to_table("t", records=[(value,)])


@pytest.mark.parametrize("insert", [by_fetch, by_fetchmany, by_copy])
@pytest.mark.parametrize("value", [(1, 2), {"a": 1}])
async def test_a_changed_composite_type_is_taken_at_once(dsn, admin, insert, value):
    await admin.execute("create type pair as (a int); create table t (x pair)")
    async with open_pool(dsn, size=2) as pool:
        for _ in range(2):
            await pool.run_transaction(insert, (1,))
        await admin.execute("alter type pair add attribute b int")
        for _ in range(2):
            await pool.run_transaction(insert, value, attempts=1)
    assert (await admin.fetch("select (x).* from t"))[-1] == (1, 2 if value == (1, 2) else None)


async def test_a_bad_value_is_not_taken_for_a_stale_statement(pool):
    await pool.execute("select $1::text::regproc", "now")
    with pytest.raises(asyncpg.UndefinedFunctionError):
        await pool.execute("select $1::text::regproc", "nothing")


COPIES_A_TYPE = """
    create table "Price list" ("net price" numeric(10, 1));
    create function priced(x numeric) returns numeric language plpgsql as $$
        declare kept public."Price list"."net price" -- before tax
            % /* as stored */ type := x; begin return kept; end $$
"""
WIDEN = 'alter table "Price list" alter "net price" type numeric'
PRICED = "select priced(1.25)::text"


async def test_a_type_that_a_routine_copies_follows_ddl_through_the_pool(trusting, pg_dsn, other):
    await other(COPIES_A_TYPE)
    async with open_pool(pg_dsn, size=2) as pool:
        assert [await pool.fetchval(PRICED) for _ in range(4)] == ["1.3"] * 4
        await pool.execute("alter table items add other int; create table unrelated ()")
        assert (await pool.fetchval(PRICED), pool.statistics().logins) == ("1.3", 2)
        await pool.execute(WIDEN)
        assert [await pool.fetchval(PRICED) for _ in range(4)] == ["1.25"] * 4


@pytest.mark.parametrize("size", [1, 3])
async def test_a_type_that_a_routine_copies_follows_another_clients_ddl(pg_dsn, other, size):
    async def price():
        async with pool.transaction() as tx:
            found.append(await tx.fetchval(PRICED))

    await other(COPIES_A_TYPE)
    async with open_pool(pg_dsn, size=size) as pool:
        for expected in ("1.3", "1.25"):
            found = []
            async with trio.open_nursery() as nursery:
                for _ in range(2 * size):
                    nursery.start_soon(price)
            assert found == [expected] * 2 * size
            if expected == "1.3":
                await all_idle(pool)
                await other(WIDEN)
                a_second_later = time.monotonic() + catalog.LOOK_INTERVAL
                await until(lambda then=a_second_later: time.monotonic() > then)


async def test_a_type_that_is_copied_and_changed_between_two_looks_is_followed(pg_dsn):
    async with open_pool(pg_dsn, size=1) as pool:
        await pool.execute(f"{COPIES_A_TYPE}; {PRICED}; {WIDEN}")
        assert await pool.fetchval(PRICED) == "1.25"


@pytest.mark.parametrize("migration", [f"do $$ begin {WIDEN}; end $$", "call widen()"])
async def test_a_copied_type_follows_ddl_in_a_routine(trusting, pg_proxy, other, migration):
    await other(f"{COPIES_A_TYPE}; create procedure widen() language sql as $$ {WIDEN} $$")
    async with open_pool(pg_proxy.dsn, size=2) as pool:
        async with pool.transaction() as one, pool.transaction() as two:
            assert [await tx.fetchval(PRICED) for tx in (one, two)] == ["1.3"] * 2
        await all_idle(pool)
        async with pool.transaction() as tx:
            await tx.execute(migration)
            reset = pg_proxy.hold_reply(COMMIT, after=1)
        assert await pool.fetchval(PRICED) == "1.25"
        reset.release()


async def test_ddl_that_changes_no_copied_type_costs_no_login(pg_dsn, other):
    await other(COPIES_A_TYPE)
    async with open_pool(pg_dsn, size=1) as pool:
        await other('alter table "Price list" add note text')
        await pool.execute("drop table items")
        assert (await pool.fetchval(PRICED), pool.statistics().logins) == ("1.3", 1)


async def test_a_check_that_is_always_due_lets_the_session_serve(pg_dsn, other, monkeypatch):
    monkeypatch.setattr(catalog, "LOOK_INTERVAL", 0)  # as on a very slow link
    monkeypatch.setattr(catalog, "SHARE_OF_A_CORE", float("inf"))
    await other(COPIES_A_TYPE)
    async with open_pool(pg_dsn, size=1) as pool:
        assert [await pool.fetchval(PRICED) for _ in range(3)] == ["1.3"] * 3


@pytest.mark.parametrize(
    "ddl", [WIDEN, 'alter table "Price list" drop "net price", add "net price" numeric']
)
async def test_a_type_that_was_copied_and_rolled_back_is_forgotten(pg_dsn, other, ddl):
    await other(COPIES_A_TYPE)
    async with open_pool(pg_dsn, size=1) as pool:
        with pytest.raises(KeyError):
            async with pool.transaction() as tx:
                await tx.execute(ddl)
                assert await tx.fetchval(PRICED) == "1.25"
                raise KeyError
        assert await pool.fetchval(PRICED) == "1.3"


async def test_a_copied_type_is_followed_though_the_first_look_failed(pg_dsn, other, role):
    async def is_followed():
        return await pool.fetchval(PRICED) == "1.25"

    await other(f"{COPIES_A_TYPE}; revoke select on pg_policy from public")
    async with open_pool(replace_dsn(pg_dsn, user=role, password="first"), size=1) as pool:
        assert await pool.fetchval(PRICED) == "1.3"
        await other(f"{WIDEN}; grant select on pg_policy to public")
        await until(is_followed)


async def test_one_check_of_the_copied_types_serves_all_connections(trusting, pg_dsn, other, looks):
    await other(COPIES_A_TYPE)
    async with open_pool(pg_dsn, size=6) as pool:
        looks.clear()
        await pool.execute("create table unrelated ()")
        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(pool.execute, "select")
    assert 1 <= len(looks) <= 3
