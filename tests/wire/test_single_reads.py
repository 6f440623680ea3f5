"""A read goes out with its COMMIT. One that writes is still stored once, or not at all."""

import asyncpg
import pytest
import trio

from trio_pgpool import Statement, open_listener, open_pool

from ..support import all_idle, cancelled_at, quiet, stored, waiting_for

FUNCTIONS = """
    create function put(n int) returns int language plpgsql as $$
        begin if n > 0 then insert into items values (n); end if; return n; end $$;
    create function labelled_stable(n int) returns int stable language plpgsql as $$
        begin return put(n); end $$;
    create function tell(n int) returns int stable language plpgsql as $$
        begin if n > 0 then perform pg_notify('news', n::text); end if; return n; end $$;
    create view behind_a_view as select put(current_setting('app.n')::int) as n;
    create operator ### (function = put, rightarg = int);
"""
PURE = "create function f(n int) returns int stable language sql as 'select n'"
WRITING = """create or replace function f(n int) returns int stable language plpgsql
    as $$ begin return put(n); end $$"""
WAYS = [
    "select put($1)",
    "select labelled_stable($1)",
    "select n, $1::int from behind_a_view",
    "select ### $1",
    "with w as (insert into items select $1 where $1 > 0) select $1::int",
]


async def cancelled_in_flight(proxy, admin, call):
    """The server has done all that the call's first flight asked for."""
    await quiet(admin)
    hold = proxy.hold_reply(b"\0\0\0\x04\0\0\0\x07")  # the argument 7

    async def answered():
        await hold.reached()

    async with cancelled_at(answered, then=hold.release) as scope:
        await call(7)
    assert scope.cancelled_caught


@pytest.mark.parametrize("sql", WAYS)
async def test_a_select_that_sometimes_writes(proxy, admin, other, sql):
    await other(FUNCTIONS)
    async with open_pool(proxy.dsn, size=1) as pool:

        def call(n):
            return pool.fetchval(sql, n, settings={"app.n": n})

        for _ in range(3):
            assert await call(0) == 0
        await cancelled_in_flight(proxy, admin, call)
        assert await call(8) == 8
        assert await stored(pool) == [8]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_read_that_has_just_begun_to_write(
    trusting, proxy, admin, other, batched, cancelled
):
    await other(FUNCTIONS.partition("create operator")[0] + PURE)
    async with open_pool(proxy.dsn, size=1) as pool:

        async def call(n):
            if not batched:
                return await pool.fetchval("select f($1)", n)
            statements = [Statement("select 1"), Statement("select f($1)", (n,))]
            return (await pool.batch(statements))[1].rows[0][0]

        await call(0)
        await all_idle(pool)
        before = proxy.round_trips
        await call(0)
        assert proxy.round_trips - before == 1
        await other(WRITING)  # which the pool cannot know yet
        if cancelled:
            await cancelled_in_flight(proxy, admin, call)
        else:
            assert await call(7) == 7
        assert await call(8) == 8
        assert await stored(pool) == ([8] if cancelled else [7, 8])
        assert pool.statistics().logins == 1


@pytest.mark.parametrize("arguments", [list, iter])
async def test_new_sql_that_calls_a_function_which_has_just_begun_to_write(
    trusting, proxy, other, arguments
):
    """An iterator is used up by the first try, so its call cannot be made again."""
    await other(FUNCTIONS.partition("create operator")[0] + PURE)
    async with open_pool(proxy.dsn, size=1) as pool:
        await pool.fetchval("select f(0)")
        await all_idle(pool)
        await other(WRITING)
        assert await pool.fetchmany("select f($1)", arguments([(7,), (8,)])) == [(7,), (8,)]
        assert await stored(pool) == [7, 8]


@pytest.mark.parametrize(
    ("sql", "more"),
    [
        ("select tell($1)", ""),
        (
            "select $1::int::told_too",
            "create domain told as int check (tell(value) >= 0); create domain told_too as told",
        ),
        (
            "select * from crosstab('select 1, 2, tell(' || $1::int || ')') as (a int, b int)",
            "create extension tablefunc",
        ),
        (f"select {'é' * 40}($1)", f"create function {'é' * 40}(n int) returns int return tell(n)"),
        (r'select U&"t\0065ll"($1)', ""),
        (
            "select as_xml::text, $1::int from as_xml",
            """create schema inside;
            create view inside.told as select tell(current_setting('app.n')::int);
            create view as_xml as select schema_to_xml('inside', true, true, '')""",
        ),
        (
            "select a, $1::int from crossed",
            """create extension tablefunc; create view crossed as select * from crosstab(
                'select 1, 2, tell(' || current_setting('app.n') || ')') as (a int, b int)""",
        ),
    ],
    ids=["function", "domain", "crosstab", "long name", "escaped name", "xml", "crosstab's view"],
)
async def test_a_cancelled_select_notifies_nobody(proxy, pg_dsn, admin, other, sql, more):
    await other(FUNCTIONS.partition("create operator")[0] + more)
    async with open_pool(proxy.dsn, size=1) as pool, open_listener(pg_dsn, "news") as news:

        def call(n):
            return pool.fetchval(sql, n, settings={"app.n": n})

        for _ in range(3):
            await call(0)
        await cancelled_in_flight(proxy, admin, call)
        await call(8)
        async for notification in news:
            if getattr(notification, "payload", None):
                assert notification.payload == "8"
                break


async def test_a_cancelled_read_that_has_just_begun_to_notify(proxy, pg_dsn, admin, other):
    await other(FUNCTIONS.partition("create operator")[0] + PURE)
    async with open_pool(proxy.dsn, size=1) as pool, open_listener(pg_dsn, "news") as news:
        for _ in range(3):
            await pool.fetchval("select f($1)", 0)
            await all_idle(pool)
        await other(WRITING.replace("put", "tell"))
        await cancelled_in_flight(proxy, admin, lambda n: pool.fetchval("select f($1)", n))
        await pool.fetchval("select f($1)", 8)
        assert (await news.receive()).payload == "8"


async def test_a_read_leaves_no_tenant_behind_however_it_ends(pool, admin):
    tenant = {"settings": {"app.tenant": "a"}, "role": "member"}
    sql = "select secret, 1 / $1::int from secrets"

    async def check_clean():
        assert await pool.fetch(sql, 1, role="member") == []
        assert await pool.fetchval("select current_user") != "member"

    for _ in range(2):
        assert await pool.fetch(sql, 1, **tenant) == [("of a", 1)]
        await check_clean()
    with pytest.raises(asyncpg.DivisionByZeroError):
        await pool.fetch(sql, 0, **tenant)
    await check_clean()
    async with admin.transaction() as tx:
        await tx.execute("lock table secrets")
        async with cancelled_at(waiting_for, admin, "relation"):
            await pool.fetch(sql, 1, **tenant)
        await all_idle(pool)
    await check_clean()
    assert pool.statistics().logins == 1


async def test_a_large_read_with_its_ending_is_whole(pool):
    sql = "select n, repeat('Z', n % 50) from generate_series(1, $1) n"
    for count in (1, 50_000, 0, 3):
        with trio.fail_after(60):
            rows = await pool.fetch(sql, count)
        assert [tuple(row) for row in rows] == [(n, "Z" * (n % 50)) for n in range(1, count + 1)]
    assert await pool.fetchval(sql, 10) == 1


@pytest.mark.parametrize("call", ["fetchval", "fetchmany", "generator"])
@pytest.mark.parametrize(
    "change", ["revoke select on pg_proc from public", "create view news as select"]
)
async def test_a_read_goes_on_when_the_catalog_changes_under_it(
    trusting, pg_dsn, role, other, change, call
):
    dsn = pg_dsn + f"?user={role}&password=first"
    async with open_pool(dsn, size=1) as pool:
        for n in range(6):
            if n == 3:
                await other(f"{change}; {PURE}")
            if call == "fetchval":
                assert await pool.fetchval("select $1::int", n) == n
            else:
                args = [(n,)] if call == "fetchmany" else iter([(n,)])
                assert await pool.fetchmany("select $1::int", args) == [(n,)]
