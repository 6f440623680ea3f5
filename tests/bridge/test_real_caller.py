"""The pool sees the task or the thread that calls it, and not the Trio task in between."""

import contextvars
import inspect

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import trio_pgpool.sync
from trio_pgpool import PoolDeadlock, PoolOverloaded, PoolTimeout, TransactionAborted
from trio_pgpool.otel import OpenTelemetry

from .callers import Asyncio, through_both

INSERT = "insert into items values ($1)"


async def queued(api, pool, function, *args):
    """Start it, and return once it waits for a connection."""
    waiting, job = pool.statistics().tasks_waiting, api.start(function, *args)
    await api.until(lambda: pool.statistics().tasks_waiting > waiting)
    return job


@through_both
async def test_tenants_take_turns(api, pg_dsn):
    async def visit(tenant):
        async with pool.transaction(settings={"app.tenant": tenant}):
            served.append(tenant)

    served = []
    async with api.module.open_pool(pg_dsn, size=2) as pool:
        async with pool.transaction(settings={"app.tenant": "a"}):
            async with pool.transaction():
                jobs = [await queued(api, pool, visit, tenant) for tenant in "aaab"]
            for job in jobs:
                await api.result(job)
    assert served == list("baaa")


@through_both
async def test_the_queue_sees_each_deadline(api, pg_dsn):
    async def visit(seconds):
        try:
            return await pool.fetchval("select 'served'", timeout=seconds)
        except PoolOverloaded:
            return "refused"

    async with api.module.open_pool(pg_dsn, size=1, max_waiting=1) as pool:
        await pool.execute("select pg_sleep(1)")  # so that 1.2 seconds seem too few
        async with pool.transaction():
            hurried = await queued(api, pool, visit, 1.2)
            # With no deadlines, it would be the newcomer that is refused.
            newcomer = api.start(visit, None)
            assert await api.result(hurried) == "refused"
        assert await api.result(newcomer) == "served"


@through_both
async def test_a_second_transaction_inside_the_first_is_a_deadlock(api, pg_dsn, steady_catalog):
    async def other_caller():
        with pytest.raises(PoolTimeout):
            await pool.fetchval("select 1")

    async with api.module.open_pool(pg_dsn, size=1, wait_timeout=0.05) as pool:
        async with pool.transaction():
            assert len(pool.holders()) == 1  # a call that blocks must not make it another caller
            with pytest.raises(PoolDeadlock):
                await pool.fetchval("select 1")
            await api.result(api.start(other_caller))


def test_the_jobs_of_a_thread_pool_are_different_callers(pg_dsn, steady_catalog):
    """FastAPI enters a dependency's block in one job, and goes on to another request's."""
    with trio_pgpool.sync.open_pool(pg_dsn, size=1, wait_timeout=0.05) as pool:
        block = pool.transaction()
        contextvars.Context().run(block.__enter__)
        with pytest.raises(PoolTimeout):
            contextvars.Context().run(pool.fetchval, "select 1")
        block.__exit__(None, None, None)


@through_both
async def test_a_savepoint_tells_its_own_callers_from_outsiders(api, pg_dsn, ids):
    async def insert(tx, number, may_start=lambda: True):
        await api.until(may_start)
        await tx.execute(INSERT, number)

    async with api.module.open_pool(pg_dsn, size=1) as pool:
        async with pool.transaction() as tx:
            await tx.execute(INSERT, 1)
            with pytest.raises(LookupError):
                async with tx.savepoint():
                    await tx.execute(INSERT, 2)
                    await api.result(api.start(insert, tx, 3))
                    raise LookupError
            for sql in "savepoint mine", "insert into items values (4)", "rollback to mine":
                await tx.execute(sql)
        with pytest.raises(TransactionAborted, match="outside its block"):
            async with pool.transaction() as tx:
                inside = []
                outsider = api.start(insert, tx, 5, lambda: inside)
                with pytest.raises(LookupError):
                    async with tx.savepoint():
                        inside.append(True)
                        await api.result(outsider)
                        raise LookupError
    assert ids() == [1]


@through_both
async def test_holders_names_the_caller_and_its_line(api, pg_dsn):
    def in_a_thread():
        with pool.plain.transaction(role="member"):
            lines.append(inspect.currentframe().f_lineno - 1)
            api.run(api.until(lambda: is_over))

    async def hold():
        if not isinstance(api, Asyncio):
            return in_a_thread()
        async with pool.transaction(role="member"):
            lines.append(inspect.currentframe().f_lineno - 1)
            return await api.until(lambda: is_over)

    lines, is_over = [], False
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        job = api.start(hold, name="mailer")
        await api.until(lambda: lines and "callers.py" in str(pool.holders()[0].waiting_at))
        (holder,), is_over = pool.holders(), True
        await api.result(job)
    assert (holder.task, holder.role) == ("mailer", "member")
    assert holder.where.startswith(f"{__file__}:{lines[0]} in ")


@through_both
async def test_spans_are_children_of_the_callers_span(api, pg_dsn):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    telemetry = OpenTelemetry(tracer_provider=provider)
    async with api.module.open_pool(pg_dsn, size=1, telemetry=telemetry) as pool:
        with provider.get_tracer("test").start_as_current_span("request") as request:
            await pool.fetchval("select 1")
            async with pool.transaction() as tx:
                await tx.fetchval("select 2")
    spans = [span for span in exporter.get_finished_spans() if span.name == "TRANSACTION"]
    assert [span.parent.span_id for span in spans] == [request.get_span_context().span_id] * 2


@through_both
async def test_only_a_caller_that_outlives_a_tenants_savepoint_is_refused(api, pg_dsn):
    async def tenant(tx, may_start=lambda: True):
        await api.until(may_start)
        return await tx.fetchval("select current_setting('app.tenant')")

    left, variable = [], contextvars.ContextVar("variable")
    variable.set("before")
    async with api.module.open_pool(pg_dsn, size=1) as pool:
        async with pool.transaction(settings={"app.tenant": "a"}) as tx:
            async with tx.savepoint(settings={"app.tenant": "b"}):
                late = api.start(tenant, tx, lambda: left)
                variable.set("inside")
            left.append(True)
            with pytest.raises(RuntimeError, match="was started inside a savepoint"):
                await api.result(late)
            assert await tenant(tx) == await api.result(api.start(tenant, tx)) == "a"
    assert variable.get() == "inside"
