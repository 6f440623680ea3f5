"""Each call, through both. The rules behind them have their own tests, in Trio."""

import asyncio
import io
import threading
from dataclasses import dataclass

import asyncpg
import pytest
import trio

import trio_pgpool.asyncio
from trio_pgpool import (
    ConnectError,
    ConnectionLost,
    Gap,
    LaneError,
    LockLost,
    Notification,
    PoolClosed,
    Server,
    Statement,
)

from ..support import COMMIT, FOREVER, OTHERS, kill_sessions
from ..values.test_subclasses import Frame
from .callers import Asyncio, through_both

INSERT = "insert into items values ($1)"
SECRETS = "select secret from secrets"


@dataclass
class Item:
    id: int


@through_both
async def test_a_tenant_sees_its_own_rows_and_nothing_carries_over(api, dsn):
    async def visit(tenant):
        own = pool.with_options(settings={"app.tenant": tenant})
        for _ in range(10):
            assert await own.fetchval(SECRETS) == f"of {tenant}"
            async with pool.transaction(settings={"app.tenant": tenant}) as tx:
                assert [row[0] for row in await tx.fetch(SECRETS)] == [f"of {tenant}"]
                await tx.execute(f"set app.tenant = '{tenant}'")
            assert await pool.fetch(SECRETS) == []

    async with api.module.open_pool(dsn, size=2, role="member") as pool:
        for job in [api.start(visit, tenant) for tenant in "ababab"]:
            await api.result(job)


@pytest.mark.parametrize(
    "read",
    [
        lambda pool, **options: pool.fetchval(SECRETS, **options),
        lambda pool, **options: pool.run_transaction(lambda tx: tx.fetchval(SECRETS), **options),
    ],
    ids=["call", "function"],
)
def test_tasks_that_reuse_one_dict_of_settings_keep_their_tenants(read, pg_dsn):
    async def visit(pool, tenant):
        settings["app.tenant"] = tenant
        return await read(pool, settings=settings)

    async def main():
        async with trio_pgpool.asyncio.open_pool(pg_dsn, size=1, role="member") as pool:
            return await asyncio.gather(*(visit(pool, tenant) for tenant in "abab"))

    settings = {}
    assert asyncio.run(main()) == ["of a", "of b", "of a", "of b"]


@through_both
async def test_the_calls_of_a_pool_and_of_a_transaction(api, pg_dsn, ids):
    def reusing_one_list(numbers):
        row = [None]
        for row[0] in numbers:
            assert api.current() is me
            yield row

    async def use(target, n):
        assert await target.execute(INSERT, n) == "INSERT 0 1"
        await target.executemany(INSERT, reusing_one_list([n + 1, n + 2]))
        rows = await target.fetchmany(f"{INSERT} returning id", args=reusing_one_list([n + 3]))
        assert rows[0]["id"] == n + 3
        results = await target.batch(Statement(INSERT, row) for row in reusing_one_list([n + 4]))
        assert results[0].status == "INSERT 0 1"
        assert await target.fetch("select $1::int as id", n, into=Item) == [Item(n)]
        assert dict(await target.fetchrow("select $1::int as id", n)) == {"id": n}
        assert await target.fetchval("select 1, 2", column=1) == 2

    me = api.current()
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        await use(pool, 0)
        async with pool.transaction() as tx:
            await use(tx, 5)
            await tx.execute("do $$ begin raise notice 'hello'; end $$")
        assert ([notice.message for notice in tx.notices], tx.notices_dropped) == (["hello"], 0)
        ticket = await pool.submit([Statement(INSERT, [10])])
        assert ((await ticket.result())[0].status, ticket.done) == ("INSERT 0 1", True)
        assert await pool.execute("vacuum items", autocommit=True) == "VACUUM"
        assert await pool.fetchval("select 1", replica=True, after=await pool.position()) == 1
        pool.resize(2)
        pool.recycle()
        await pool.wait_ready(timeout=30)
        assert pool.statistics().size == 2
        assert repr(pool if isinstance(api, Asyncio) else pool.plain).endswith("of 2>")
    assert ids() == list(range(11))


@through_both
async def test_bad_input_gets_a_clear_error(api, pg_dsn):
    with pytest.raises(ValueError, match="size"):
        async with api.module.open_pool(pg_dsn, size=0):
            pass
    with pytest.raises(ConnectError, match="password"):
        async with api.module.open_pool(pg_dsn, size=1, password="wrong"):
            pass
    with pytest.raises(TypeError, match="attach takes"):
        api.module.attach(pg_dsn)
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        for timeout, kind in ("2", TypeError), (True, TypeError), (float("nan"), ValueError):
            with pytest.raises(kind, match="timeout must be"):
                await pool.fetch("select", timeout=timeout)
        with pytest.raises(TimeoutError):
            await pool.with_options(timeout=-1).with_options(role="member").fetch("select")
        with pytest.raises(TypeError, match="tenant"):
            await pool.fetch("select", tenant="a")
        with pytest.raises(TypeError, match="gives its columns"):
            await pool.executemany("select $1::text", Frame())
        with pytest.raises(TypeError, match="gives its columns"):
            await pool.copy_records_to_table("items", records=Frame(), columns=["note"])
        with pytest.raises(AttributeError, match=r"pool\.transaction"):
            pool.acquire()
        async with (block := pool.transaction()) as tx:
            pass
        with pytest.raises(RuntimeError, match="entered only once"):
            async with block:
                pass
        with pytest.raises(trio.ClosedResourceError):
            await tx.fetch("select")
    with pytest.raises(PoolClosed):
        await pool.fetch("select")


@through_both
async def test_exceptions_come_out_as_they_went_in(api, pg_dsn, ids):
    error = LookupError()
    with pytest.raises(LookupError) as caught:
        async with api.module.open_pool(pg_dsn, size=1) as pool:
            with pytest.raises(asyncpg.DivisionByZeroError):
                await pool.fetch("select 1 / 0")
            async with pool.transaction() as tx, tx.savepoint():
                await tx.execute(INSERT, 1)
                raise error
    assert (caught.value, error.__context__, ids()) == (error, None, [])


@through_both
async def test_a_failure_that_nobody_read_is_raised_at_closing(api, pg_dsn):
    with pytest.raises(asyncpg.DivisionByZeroError):
        async with api.module.open_pool(pg_dsn, size=1) as pool:
            await pool.submit([Statement("select 1 / 0")])


@through_both
async def test_run_transaction_repeats_the_callers_function(api, pg_dsn, ids):
    async def write(tx, first):
        assert api.current() is me
        attempts.append(first + len(attempts))
        await tx.execute(INSERT, attempts[-1])
        if len(attempts) < 3:
            await tx.execute("do $$ begin raise serialization_failure; end $$")
        return "done"

    async def stall(tx):
        await tx.execute(INSERT, 1)
        await tx.execute(FOREVER)

    me, attempts = api.current(), []
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        assert await pool.run_transaction(write, 10) == "done"
        with pytest.raises(TimeoutError):
            await pool.run_transaction(stall, timeout=0.1)
        assert (await pool.fetchval("select 1"), pool.statistics().logins) == (1, 1)
    assert ids() == [12]


@through_both
async def test_the_pool_heals_and_learns_whether_it_committed(api, portal, proxy, admin, ids):
    async with api.module.open_pool(proxy.dsn, size=1, grace=30) as pool:
        with pytest.raises(ConnectionLost):
            async with pool.transaction() as tx:
                await tx.execute(INSERT, 1)
                portal.call(kill_sessions, admin)
                await tx.execute(INSERT, 2)
        async with pool.transaction() as tx:
            await tx.execute(INSERT, 3)
            portal.call(proxy.lose_reply, COMMIT)
        assert pool.statistics().connections_lost == 2
    assert ids() == [3]


@through_both
async def test_a_cursor_reads_a_page_at_a_time(api, pg_dsn):
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        async with pool.transaction() as tx:
            for prefetch in 7, 2500:
                rows = tx.cursor("select generate_series(1, 2500) id", prefetch=prefetch, into=Item)
                assert [row.id async for row in rows] == list(range(1, 2501))
                assert rows.columns[0].name == "id"
            # The second page would fail.
            failing = "select 1 / (3 - n) from generate_series(1, 9) n"
            closed, abandoned = tx.cursor(failing, prefetch=2), tx.cursor(failing, prefetch=2)
            await anext(closed), await anext(abandoned)
            await closed.aclose()
            assert [row async for row in closed] == []
        with pytest.raises(trio.ClosedResourceError):
            await anext(abandoned)


@through_both
async def test_copy_runs_its_sources_and_outputs_in_the_caller(api, pg_dsn, ids, tmp_path):
    def each(items):
        for item in items:
            assert api.current() is me
            yield item

    async def slowly(items):
        for item in each(items):
            await asyncio.sleep(0)
            yield item

    async def output(data):
        assert api.current() is me
        chunks.append(data)
        await pool.fetchval("select 1")

    def failing():
        yield [9000]
        raise LookupError

    me, chunks, into = api.current(), [], {"table_name": "items", "columns": ["id"]}
    lazily = slowly if isinstance(api, Asyncio) else each
    async with api.module.open_pool(pg_dsn, size=2) as pool:
        await pool.copy_records_to_table(**into, records=lazily([n] for n in range(2500)))
        async with pool.transaction() as tx:
            await tx.copy_records_to_table(**into, records=each([[2500]]))
            await tx.copy_to_table(**into, source=lazily([b"25", b"", b"01\n"]))
            await tx.copy_to_table(**into, source=io.BytesIO(b"2502\n"))
            await tx.copy_to_table(**into, source=b"2503\n")
        with pytest.raises(LookupError):
            await pool.copy_records_to_table(**into, records=failing())
        with pytest.raises(TypeError, match="text file"):
            await pool.copy_to_table(**into, source=io.StringIO("1"))
        await pool.copy_from_query("select id from items order by id", output=output)
        await pool.copy_from_table(**into, output=tmp_path / "items")
        await pool.copy_from_table(**into, output=(file := io.BytesIO()))
    assert ids() == list(range(2504))
    expected = "".join(f"{n}\n" for n in range(2504)).encode()
    assert b"".join(chunks) == (tmp_path / "items").read_bytes() == file.getvalue() == expected


def test_a_thread_is_refused_an_output_that_it_cannot_await(pg_dsn):
    async def output(data):
        raise AssertionError

    with trio_pgpool.sync.open_pool(pg_dsn, size=1) as pool:
        with pytest.raises(TypeError, match="async output"):
            pool.copy_from_query("select 1", output=output)


def test_a_deadline_cancels_a_source_that_waits(pg_dsn, ids):
    async def stalled():
        yield [1]
        await asyncio.sleep(600)

    async def main():
        async with Asyncio.module.open_pool(pg_dsn, size=1) as pool:
            with pytest.raises(TimeoutError):
                await pool.copy_records_to_table("items", records=stalled(), timeout=0.1)
            assert not asyncio.current_task().cancelling()

    asyncio.run(main())
    assert ids() == []


@through_both
async def test_a_passwords_function_may_block_or_await(api, pg_dsn, pg_server):
    async def awaiting():
        await api.sleep(0)
        return pg_server.password

    def blocking():
        assert threading.current_thread().name != "trio_pgpool"
        return pg_server.password

    dsn = pg_dsn.replace(f":{pg_server.password}@", "@")
    async with api.module.open_pool(dsn, Server(dsn, password=blocking), password=awaiting) as pool:
        assert [server.logins for server in pool.statistics().servers] == [4, 4]


@through_both
async def test_lanes_store_every_row_or_say_which_they_did_not(api, pg_dsn, ids):
    async with api.module.open_lanes(pg_dsn, "items", ["id"]) as lanes:
        await lanes.send([0])
        lanes.send_nowait([1], key="a")
        await lanes.send_many([n] for n in range(2, 5))
        await lanes.flush()
        assert (lanes.statistics().rows_written, ids()) == (5, list(range(5)))
        await lanes.send([5])
    assert ids() == list(range(6))
    with pytest.raises(LaneError) as caught:
        async with api.module.open_lanes(pg_dsn, "items", ["id"]) as lanes:
            await lanes.send([5])
            raise LookupError
    assert (caught.value.unwritten, type(caught.value.__cause__)) == ([(5,)], LookupError)


@through_both
async def test_a_listener_gives_notifications_and_gaps(api, pg_dsn, portal, admin):
    async with api.module.open_listener(pg_dsn, "news") as events:
        with pytest.raises(TimeoutError):
            await events.receive(timeout=0.01)
        portal.call(admin.execute, "notify news, 'first'")
        assert await anext(events) == Notification("news", "first")
        portal.call(kill_sessions, admin)
        assert await events.receive() == Gap("reconnect")


@through_both
async def test_a_lost_lock_stops_its_holder_and_fences_its_writes(api, pg_dsn, portal, admin, ids):
    end = f"select pg_terminate_backend(pid) {OTHERS} and application_name = 'lock'"
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        with pytest.raises(LockLost):
            async with api.module.open_lock(f"{pg_dsn}?application_name=lock", "job") as first:
                await pool.execute(INSERT, 1, fence=first)
                portal.call(admin.execute, end)
                if isinstance(api, Asyncio):
                    await api.sleep(600)
                assert first.lost.wait(30)
        async with api.module.open_lock(pg_dsn, "job") as second:
            assert second.token > first.token
            with pytest.raises(LockLost):
                await pool.execute(INSERT, 2, fence=first)
    assert ids() == [1]
