"""Finding the code that holds the connections: `holders`, the log and the errors."""

import contextlib
import inspect
import logging

import pytest
import trio
from fastapi import Depends, FastAPI
from sqlalchemy import text

from trio_pgpool import LaneError, PoolDeadlock, PoolTimeout, Statement, open_lanes, open_pool
from trio_pgpool._supervisor import act_for, call_site
from trio_pgpool.sqlalchemy import Session, create_engine

from ..support import FOREVER, all_idle, held, until

SECRET = "hunter2"


def next_line():
    frame = inspect.currentframe().f_back
    return f"{__file__}:{frame.f_lineno + 1} in {frame.f_code.co_name}"


@contextlib.asynccontextmanager
async def running(action, pool, condition=lambda holder: holder.sql):
    """Gives the one holder, once `action` has got that far."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(action, name="the task")
        await until(lambda: any(map(condition, pool.holders())))
        [holder] = pool.holders()
        yield holder
        nursery.cancel_scope.cancel()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def test_a_holder_has_its_line_its_tenant_and_its_last_statement(pool, route):
    assert pool.holders() == []
    began = trio.current_time()
    opened = next_line()
    async with pool.transaction(settings={"app.tenant": SECRET}, role="member") as tx:
        assert pool.holders()[0].sql is None
        pid = await tx.fetchval(f"select pg_backend_pid(), '{SECRET}', $1::text", SECRET)
        asked = next_line()
        [holder] = pool.holders()
        assert 0 < holder.seconds <= trio.current_time() - began
        await tx.copy_records_to_table("items", records=[[1, SECRET]])
        assert pool.holders()[0].sql == "COPY"
    assert pool.holders() == []
    assert (holder.where, holder.waiting_at) == (opened, asked)
    assert holder.task == trio.lowlevel.current_task().name
    assert holder.pid == (pid if route == "direct" else None)
    assert (holder.settings, holder.role) == ({"app.tenant": SECRET}, "member")
    assert holder.sql == "select pg_backend_pid(), ?, $1::text"
    assert SECRET not in f"{holder} {holder!r}"


async def test_each_way_to_a_connection_names_the_users_line(pg_pool):
    engine, lines = create_engine(pg_pool), []

    async def single_call():
        lines.append(next_line())
        await pg_pool.fetchval(FOREVER)

    async def retried():
        lines.append(next_line())
        await pg_pool.run_transaction(lambda tx: tx.execute(FOREVER))

    async def exit_stack():
        async with contextlib.AsyncExitStack() as stack:
            lines.append(next_line())
            tx = await stack.enter_async_context(pg_pool.transaction())
            await tx.execute(FOREVER)

    async def orm():
        async with Session(engine) as session:
            lines.append(next_line())
            await session.execute(text("select 1"))
            await session.execute(text(FOREVER))

    async def orm_autocommit():
        async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            lines.append(next_line())
            await connection.execute(text(FOREVER))

    for action in (single_call, retried, exit_stack, orm, orm_autocommit):
        async with running(action, pg_pool, lambda h: h.sql == "select pg_sleep(?)") as holder:
            pass
        assert (holder.where, holder.task) == (lines[-1], "the task")


async def test_a_submitted_batch_names_the_line_that_submitted_it(pg_pool):
    async with pg_pool.transaction() as tx:
        await tx.execute("lock items")
        submitted = next_line()
        await pg_pool.submit([Statement("select 1"), Statement("table items")])
        await until(lambda: [holder.sql for holder in pg_pool.holders()][1:] == ["table items"])
        assert pg_pool.holders()[1].where == submitted


async def test_under_fastapi_the_dependency_and_the_stuck_route_are_named(pg_pool):
    app, lines = FastAPI(), []

    async def transaction():
        lines.append(next_line())
        async with pg_pool.transaction() as tx:
            yield tx

    dependency = Depends(transaction)

    @app.get("/")
    async def stuck(tx=dependency):
        await tx.execute("select 1")
        lines.append(next_line())
        await trio.sleep_forever()

    async def request():
        scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
        await app(scope, trio.sleep_forever, None)

    async with running(request, pg_pool, lambda _: len(lines) == 2) as holder:
        pass
    assert [holder.where, holder.waiting_at] == lines


async def test_the_errors_name_the_holders_lines(pg_dsn, steady_catalog):
    async with open_pool(pg_dsn, size=1, wait_timeout=0.01) as pool:

        async def wait():
            with pytest.raises(PoolTimeout) as caught:
                await pool.fetchval("select 1")
            errors.append(caught.value)

        errors = []
        await all_idle(pool)
        opened = next_line()
        async with pool.transaction(settings={"app.tenant": SECRET}) as tx:
            await tx.execute(f"select '{SECRET}'")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(wait)
            with pytest.raises(PoolDeadlock) as caught:
                nested = next_line()
                await pool.fetchval("select 1")
    for error in (errors[0], caught.value):
        assert f"opened at {opened}" in str(error)
        assert "last statement: select ?" in str(error)
        assert SECRET not in str(error)
    assert f"now at {nested}" in str(caught.value)


async def test_a_long_transaction_is_logged_once_while_it_is_open(pg_dsn, caplog):
    async with open_pool(pg_dsn, size=1, warn_after=0.02) as pool:
        for count in (1, 2):
            opened = next_line()
            async with pool.transaction(settings={"app.tenant": SECRET}) as tx:
                await tx.execute(f"select pg_sleep(0.1), '{SECRET}', $1::text", SECRET)
                assert len(warnings_in(caplog)) == count
    for line in warnings_in(caplog):
        assert f"opened at {opened}" in line
        assert "warn_after" in line
        assert "select pg_sleep(?), ?, $1::text" in line
    assert SECRET not in caplog.text
    with pytest.raises(ValueError, match="warn_after"):
        async with open_pool(pg_dsn, warn_after=0):
            pass


async def test_waiters_that_keep_giving_up_are_counted_and_logged_once(pg_dsn, caplog):
    async with open_pool(pg_dsn, size=1, warn_after=None) as pool:
        async with held(pool, settings={"app.tenant": SECRET}):
            async with trio.open_nursery() as nursery:  # such as at a shutdown, which is no news
                for _ in range(5):
                    nursery.start_soon(pool.fetchval, "select 1")
                await until(lambda: pool.statistics().tasks_waiting == 5)
                nursery.cancel_scope.cancel()
            assert (pool.statistics().abandoned, warnings_in(caplog)) == (5, [])
            while pool.statistics().abandoned < 15:
                with trio.move_on_after(0.005):
                    await pool.fetchval("select 1")
            where = pool.holders()[0].where
        with trio.move_on_after(0.05):  # this one is cancelled with a connection
            await pool.execute(FOREVER)
        assert (pool.statistics().abandoned, pool.statistics().timeouts) == (15, 0)
    [line] = warnings_in(caplog)
    assert "keep giving up" in line
    assert f"opened at {where}" in line
    assert SECRET not in line


async def test_a_task_that_acts_for_another_caller_is_known_by_that_caller(pg_dsn):
    class Thread:
        name, custom_sleep_data = "a thread", None

        def iter_await_frames(self):
            return iter(())

    def ask():
        return call_site()

    async def second_call():
        act_for(thread, None)
        with pytest.raises(PoolDeadlock, match="'a thread'"):
            await pool.fetchval("select 1")

    async with open_pool(pg_dsn, size=1) as pool:
        thread, asked = Thread(), next_line()
        act_for(thread, ask())
        async with pool.transaction():
            assert [(h.task, h.where) for h in pool.holders()] == [("a thread", asked)]
            async with trio.open_nursery() as nursery:
                nursery.start_soon(second_call)
        async with held(pool):  # a child task acts for nobody
            assert pool.holders()[0].task == "holder"


@pytest.mark.parametrize(
    ("sql", "sqlstate"), [("select $1::text::int", "22P02"), ("select nextval($1::text)", "42P01")]
)
async def test_the_log_quotes_no_value_of_a_failed_ticket_or_lane(pg_dsn, caplog, sql, sqlstate):
    with pytest.raises(KeyError) as caught:
        async with open_pool(pg_dsn, size=1) as pool:
            ticket = await pool.submit([Statement(sql, ["hidden"])])
            await until(lambda: ticket.done)
            raise KeyError
    assert "hidden" in caught.value.__notes__[0]
    with pytest.raises(LaneError, match="hidden"):
        async with open_lanes(pg_dsn, "items", ["id"]) as lanes:
            await lanes.send(["hidden"])
    assert sqlstate in caplog.text
    assert "stopped: DataError" in caplog.text
    assert "hidden" not in caplog.text
