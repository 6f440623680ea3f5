"""The promises of docs/transactions.md, through SQLAlchemy."""

import contextlib
import gc
import io
import itertools
import pickle
import subprocess
import sys
import warnings

import pytest
import sqlalchemy as sa
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import event, exc, orm, select, text
from sqlalchemy.ext.asyncio import async_sessionmaker

import trio_pgpool
from trio_pgpool import is_retryable, open_pool
from trio_pgpool._prepared.catalog import CatalogWatcher
from trio_pgpool.otel import OpenTelemetry
from trio_pgpool.sqlalchemy import Session, create_engine
from trio_pgpool.testing import temporary_server

from ..support import (
    COMMIT,
    FOREVER,
    all_idle,
    cancelled_at,
    cancelled_scope,
    commit_never_arrives,
    held,
    kill_sessions,
    quiet,
    stored,
    until,
    waiting_for,
)
from .models import Item, Secret

SECRETS = select(Secret.secret)


def tenant(name):
    return {"settings": {"app.tenant": name}, "role": "member"}


async def add(session, key):
    await session.execute(sa.insert(Item).values(id=key))


async def test_the_tenant_holds_in_each_transaction_and_in_no_other(engine, pool):
    options = tenant("a")
    async with Session(engine, **options) as session:
        options["settings"]["app.tenant"] = "b"  # too late
        for end in (session.commit, session.rollback, session.close):
            assert (await session.scalars(SECRETS)).all() == ["of a"]
            await session.execute(text("set app.mark = 'behind'"))
            await end()
            assert not await pool.fetchval("select current_setting('app.mark', true)")
    async with engine.begin(**tenant("b")) as connection:
        assert (await connection.scalars(SECRETS)).all() == ["of b"]
    async with Session(engine, role="member") as session:
        assert (await session.scalars(SECRETS)).all() == []


async def test_no_way_to_pick_an_engine_or_listen_to_it_loses_the_tenant(engine):
    class Routing(orm.Session):
        def get_bind(self, *args, **options):
            return engine.sync_engine

    seen = []
    event.listen(engine.sync_engine, "begin", lambda c: seen.append(c.scalars(SECRETS).all()))
    for options in [
        {"binds": {Secret: engine}},
        {"sync_session_class": Routing},
        {"sync_session_class": orm.sessionmaker(), "bind": engine},
    ]:
        async with Session(**options, **tenant("a")) as session:
            assert (await session.scalars(SECRETS)).all() == ["of a"]
    async with Session(**tenant("a")) as session:
        connection = await session.connection({"bind": engine.sync_engine})
        assert (await connection.scalars(SECRETS)).all() == ["of a"]
    assert seen == [["of a"]] * 4

    async with engine.connect() as connection, Session(connection, **tenant("a")) as session:
        with pytest.raises(exc.InvalidRequestError, match="give the options to engine"):
            await session.execute(SECRETS)


async def test_thirty_tasks_make_its_first_use_at_once(dsn):
    async def visit(name):
        options = tenant(name)
        options["settings"]["search_path"] = "pg_catalog, public"
        async with Session(engine, **options) as session:
            seen.append((name, (await session.scalars(SECRETS)).all()))

    seen = []
    async with open_pool(dsn, size=3) as pool, trio.open_nursery() as nursery:
        engine = create_engine(pool)
        with cancelled_scope():
            await visit("a")  # a first use that fails spoils nothing
        for name in "ab" * 15:
            nursery.start_soon(visit, name)
    assert sorted(seen) == [("a", ["of a"])] * 15 + [("b", ["of b"])] * 15
    assert engine.dialect.default_schema_name == "public"


BLOCKS = {
    "session": lambda engine: async_sessionmaker(engine, class_=Session).begin(),
    "engine": lambda engine: engine.begin(),
}


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
async def test_a_cancelled_block_stores_nothing(engine, admin, block):
    with trio.CancelScope() as scope:
        async with block(engine) as session:
            await add(session, 1)
            scope.cancel()  # and the block reaches its end
    assert scope.cancelled_caught
    async with cancelled_at(waiting_for, admin) as scope, block(engine) as session:
        await add(session, 2)
        await session.execute(text(FOREVER))
    assert scope.cancelled_caught
    async with block(engine) as session:
        await add(session, 3)
    assert await stored(admin) == [3]


class CancelAfter(trio.abc.Instrument):
    """Cancels its scope when the current task has been suspended this many times."""

    def __init__(self, steps):
        self.scope, self._steps, self._task = (
            trio.CancelScope(),
            steps,
            trio.lowlevel.current_task(),
        )

    def after_task_step(self, task):
        self._steps -= task is self._task
        if not self._steps:
            self.scope.cancel()


async def test_wherever_it_is_cancelled_it_stores_all_or_nothing(pool):
    for steps in itertools.count(1):
        left_normally = False
        trio.lowlevel.add_instrument(canceller := CancelAfter(steps))
        with canceller.scope:
            async with Session(create_engine(pool), **tenant("a")) as session, session.begin():
                session.add(Item(id=1))
                async with session.begin_nested():
                    session.add(Item(id=2))
                assert await (await session.stream_scalars(SECRETS)).all() == ["of a"]
                session.add(Item(id=3))
            left_normally = True
        trio.lowlevel.remove_instrument(canceller)
        assert await stored(pool) == ([1, 2, 3] if left_normally else [])
        if left_normally:
            break
    assert steps > 8


async def test_a_cancelled_caller_leaves_a_dead_network_at_once(engine, proxy, admin):
    async def freeze():
        await waiting_for(admin)
        proxy.freeze()

    with trio.fail_after(20):  # less than the pool's grace
        async with cancelled_at(freeze) as scope, Session(engine) as session, session.begin():
            await add(session, 1)
            async with session.begin_nested():
                await session.stream(text(FOREVER))
    assert scope.cancelled_caught
    proxy.thaw()
    await quiet(admin)
    assert await stored(admin) == []


async def test_a_cancellation_after_commit_was_sent_waits_for_the_outcome(engine, proxy, admin):
    left_normally = False
    async with Session(engine) as session:
        await add(session, 1)
        hold = proxy.hold_reply(COMMIT)
        async with cancelled_at(hold.reached, then=hold.release):
            async with session:
                await session.commit()
            left_normally = True
    assert left_normally
    assert await stored(admin) == [1]


async def test_within_does_not_drop_the_fence_or_the_token_of_a_handle(pg_pool, pg_dsn):
    async with trio_pgpool.open_lock(pg_dsn, "job") as lock:
        for name, value in {"fence": lock, "after": await pg_pool.position()}.items():
            handle = pg_pool.with_options(replica=name == "after", **{name: value})
            engine = create_engine(handle)
            async with handle.transaction() as tx, Session(engine, within=tx) as session:
                assert await session.scalar(text("select 1")) == 1
            async with (
                pg_pool.transaction(replica=True) as tx,
                Session(engine, within=tx) as session,
            ):
                with pytest.raises(TypeError, match=f"{name}: with within="):
                    await session.scalar(text("select 1"))


async def test_a_fence_holds_for_a_session(engine, direct_dsn, admin):
    async with trio_pgpool.open_lock(direct_dsn, "job") as lock:
        async with Session(engine, fence=lock) as session, session.begin():
            await add(session, 1)
    with pytest.raises(trio_pgpool.LockLost) as caught:
        async with Session(engine, fence=lock) as session, session.begin():
            await add(session, 2)
    assert isinstance(caught.value, exc.OperationalError)
    assert await stored(admin) == [1]


async def test_a_lost_commit_is_settled_and_a_lost_connection_heals(engine, proxy, admin):
    async with Session(engine) as session:
        await add(session, 1)
        with pytest.raises(trio_pgpool.ConnectionLost, match="rolled it back") as caught:
            async with commit_never_arrives(proxy):
                await session.commit()
        assert is_retryable(caught.value)
        await session.rollback()

        await add(session, 1)
        proxy.lose_reply(COMMIT)
        await session.commit()

        await session.execute(text("notify news"))
        proxy.lose_reply(COMMIT)
        with pytest.raises(trio_pgpool.CommitUnknown) as caught:
            await session.commit()
        assert isinstance(caught.value, exc.OperationalError)
        assert not is_retryable(caught.value)
        assert not caught.value.connection_invalidated
        await session.rollback()

        await add(session, 2)
        await kill_sessions(admin)
        with pytest.raises(trio_pgpool.ConnectionLost) as caught:
            await add(session, 3)
        assert is_retryable(caught.value)
        assert caught.value.connection_invalidated
        with pytest.raises(exc.PendingRollbackError):
            await session.commit()
        await session.rollback()
        await add(session, 4)
        await session.commit()
    assert await stored(admin) == [1, 4]


async def test_a_failed_commit_raises(engine, admin):
    await admin.execute("alter table items add unique (note) deferrable initially deferred")
    with pytest.raises(exc.IntegrityError):
        async with Session(engine) as session, session.begin():
            session.add_all([Item(id=1, note="same"), Item(id=2, note="same")])
    assert await stored(admin) == []


async def test_a_swallowed_failure_cannot_commit(engine, pool, admin):
    async def fail():
        with pytest.raises(exc.DataError):
            await session.execute(text("select 1 / 0"))

    async def time_out():
        async with cancelled_at(waiting_for, admin):
            await session.execute(text(FOREVER))

    async with Session(engine) as session:
        for mishap in (fail, time_out):
            await add(session, 1)
            await mishap()
            with pytest.raises(trio_pgpool.TransactionAborted):
                await session.commit()
            await session.rollback()

        async with held(pool), cancelled_at(until, lambda: pool.statistics().tasks_waiting):
            await add(session, 1)
        with pytest.raises(trio_pgpool.TransactionAborted):
            await add(session, 2)
        with pytest.raises(trio_pgpool.TransactionAborted):
            await session.commit()
    assert await stored(admin) == []


async def test_a_timeout_around_begin_nested_spares_the_rest(engine, admin):
    async with Session(engine) as session, session.begin():
        session.add(Item(id=1))
        async with cancelled_at(waiting_for, admin), session.begin_nested():
            await add(session, 2)
            await session.execute(text(FOREVER))
        with trio.CancelScope() as scope:
            async with session.begin_nested():
                await add(session, 3)
                scope.cancel()
        session.add(Item(id=4))
    assert await stored(admin) == [1, 4]


async def test_an_exception_comes_out_as_it_went_in(engine, proxy):
    error = KeyError("ours")
    with pytest.raises(KeyError) as caught:
        async with Session(engine) as session, session.begin(), session.begin_nested():
            await add(session, 1)
            proxy.cut()  # so that no rollback can succeed
            raise error
    assert caught.value is error
    assert error.__context__ is None


async def test_the_pools_refusals_are_also_sqlalchemys(pg_dsn, steady_catalog):
    async with open_pool(pg_dsn, size=1, wait_timeout=0.05) as pool:
        engine = create_engine(pool)
        async with held(pool), Session(engine) as session:
            with pytest.raises(trio_pgpool.PoolTimeout) as caught:
                await session.get(Item, 1)
    assert isinstance(caught.value, exc.TimeoutError)
    assert is_retryable(caught.value)
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)
    with pytest.raises(trio_pgpool.PoolClosed):
        await engine.connect()


async def test_two_tasks_cannot_open_two_transactions_on_one_connection(engine, pool):
    async def first():
        with pytest.raises(exc.InterfaceError, match="another task rolled"):
            await add(connection, 1)

    async with engine.connect() as connection, trio.open_nursery() as nursery, held(pool):
        nursery.start_soon(first)
        await until(lambda: pool.statistics().tasks_waiting)
        with pytest.raises(trio.BusyResourceError):
            await add(connection, 2)
        await connection.rollback()
    assert await stored(pool) == []


async def test_within_is_a_savepoint_that_run_transaction_retries(engine, pool, admin):
    attempts = []

    async def work(tx):
        attempts.append(tx)
        await tx.execute("insert into items values (1)")
        async with Session(engine, within=tx) as session:  # the pool has no second connection
            assert (await session.scalars(SECRETS)).all() == ["of a"]
            session.add(Item(id=2))
            await session.commit()
            assert await stored(admin) == []
            with pytest.raises(exc.IntegrityError):
                await add(session, 1)
            await session.rollback()
            if len(attempts) == 1:
                await session.execute(text("do $$ begin raise sqlstate '40001'; end $$"))
            await add(session, 3)  # never committed
        await tx.execute("insert into items values (4)")

    await pool.run_transaction(work, **tenant("a"))
    assert len(attempts) == 2
    assert await stored(admin) == [1, 2, 4]


async def test_a_session_within_a_transaction_loses_none_of_its_writes(engine, pool, admin):
    await admin.execute("insert into items values (1)")
    async with pool.transaction() as tx, Session(engine, within=tx) as session:
        await session.get(Item, 1)
        await tx.execute("update items set note = 'kept'")
    assert await admin.fetchval("select note from items") == "kept"

    with pytest.raises(trio_pgpool.TransactionAborted, match="commit the session before"):
        async with pool.transaction() as tx, Session(engine, within=tx) as session:
            await add(session, 2)  # which closing the session has to undo
            await tx.execute("insert into items values (3)")
    assert await stored(admin) == [1]


@pytest.mark.parametrize("writer", ["tx", "session"])
async def test_a_function_that_has_just_begun_to_write_is_not_taken_for_a_read_within(
    engine, pool, admin, writer
):
    async def work(tx):
        async with Session(engine, within=tx) as session:
            await session.execute(text("select put(1)" if writer == "session" else "select"))
            await tx.fetch("select put(2)" if writer == "tx" else "insert into items values (2)")
        await tx.execute("create table if not exists later ()")

    await pool.execute("create function put(int) returns int return 0")
    async with Session(engine) as session:
        await session.execute(text("select put(0)"))
    await all_idle(pool)
    await admin.execute("""create or replace function put(int) returns int
        language sql as 'insert into items values ($1) returning id'""")
    expected = []  # unless it exits normally, which it may only if the session has written nothing
    with contextlib.suppress(trio_pgpool.TransactionAborted):
        await pool.run_transaction(work)
        expected = [2]
        assert writer == "tx"
    assert await stored(admin) == expected


@pytest.mark.parametrize(
    ("by_another", "own"),
    [
        ("revoke select on pg_proc from public", "set local role member"),
        ("select", "grant execute on function plain to member"),
        ("select", "drop function plain"),
    ],
)
async def test_other_changes_to_routines_do_not_stop_a_transaction_with_a_session_within(
    engine, pool, admin, by_another, own
):
    await pool.execute("create function plain() returns int return 0")
    await all_idle(pool)
    await admin.execute(by_another)
    async with pool.transaction() as tx:
        async with Session(engine, within=tx) as session:
            await session.execute(text("select"))
            await tx.execute("insert into items values (1)")
        await tx.execute(own)
    assert await stored(admin) == [1]


async def test_reads_within_stay_reads_while_a_look_at_the_catalog_is_awaited(
    engine, pool, admin, monkeypatch
):
    monkeypatch.setattr(CatalogWatcher, "request_look", lambda _: None)
    await admin.execute("create function brief() returns int return 0; drop function brief")
    await pool.execute("insert into items values (1)")  # whose reset notices that
    async with pool.transaction() as tx, Session(engine, within=tx) as session:
        await session.get(Item, 1)
        await tx.fetch("select * from items")
        await tx.execute("insert into items values (2)")
    assert await stored(admin) == [1, 2]


async def test_a_first_use_within_a_tenants_schema_is_not_remembered(engine, pool):
    async with pool.transaction(settings={"search_path": "pg_catalog"}) as tx:
        async with engine.begin(within=tx) as connection:
            assert await connection.scalar(text("select current_schema")) == "pg_catalog"
    async with engine.connect():
        assert engine.dialect.default_schema_name == "public"


async def test_a_dropped_session_rolls_back_without_a_garbage_collection(engine, pool):
    session = Session(engine)
    await add(session, 1)
    gc.disable()
    try:
        with pytest.warns(ResourceWarning, match="dropped unclosed"):
            del session
        assert await stored(pool) == []  # on the only connection
    finally:
        gc.enable()


@pytest.mark.parametrize("mishap", ["query", "stream", "copy", "error", "nested"])
async def test_a_session_that_a_failure_leaves_unclosed_frees_its_connection(
    engine, pool, admin, mishap
):
    async def forget_to_close():
        session = Session(engine)
        await add(session, 1)
        if mishap == "copy":
            raw = await (await session.connection()).get_raw_connection()
            await raw.driver_connection.copy_from_query(FOREVER, output=io.BytesIO())
        if mishap == "nested":
            async with session.begin_nested():
                await session.execute(text(FOREVER))
        run = session.stream if mishap == "stream" else session.execute
        await run(text("select 1 / 0" if mishap == "error" else FOREVER))

    async def fail():
        if mishap == "error":
            with contextlib.suppress(exc.DataError):
                await forget_to_close()
        else:
            async with cancelled_at(waiting_for, admin):
                await forget_to_close()

    gc.disable()
    try:
        with pytest.warns(ResourceWarning, match="dropped unclosed"):
            await fail()
            await until(lambda: not pool.statistics().busy)
    finally:
        gc.enable()
    assert await stored(pool) == []


async def test_a_read_only_server_is_caught_by_both_names():
    with temporary_server({"default_transaction_read_only": "on"}) as server:
        async with open_pool(server.url(), size=1) as pool, create_engine(pool).connect() as one:
            with pytest.raises(trio_pgpool.ServerReadOnly, match="no host takes writes") as caught:
                await one.execute(text("create table never ()"))
    assert isinstance(caught.value, exc.InternalError)
    assert (caught.value.sqlstate, is_retryable(caught.value)) == ("25006", True)
    assert type(pickle.loads(pickle.dumps(caught.value))) is type(caught.value)


async def test_a_session_in_a_cycle_rolls_back_when_it_is_collected(engine, pool, caplog):
    session = Session(engine)
    session.info["itself"] = session
    await add(session, 1)
    with warnings.catch_warnings(action="ignore"):
        del session
        gc.collect()
    assert await stored(pool) == []
    assert "could not roll back" not in caplog.text


async def test_a_connection_that_another_thread_collects_rolls_back(engine, pool):
    await add(await engine.connect(), 1)
    with warnings.catch_warnings(action="ignore", category=exc.SAWarning):
        await trio.to_thread.run_sync(gc.collect)
    assert await stored(pool) == []


async def test_a_dropped_session_within_a_transaction_stops_its_commit(engine, pool):
    with pytest.raises(RuntimeError, match="savepoint"):
        async with pool.transaction() as tx:
            with pytest.warns(ResourceWarning):
                await add(Session(engine, within=tx), 1)
            await tx.execute("insert into items values (2)")
    assert await stored(pool) == []


UNTOUCHED = """
import asyncio, sys, trio, trio_pgpool
import sqlalchemy.ext.asyncio, sqlalchemy.dialects.postgresql.asyncpg
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import event, orm, pool, Engine, text

def functions():
    modules = [m for n, m in sys.modules.items() if n.split(".")[0] in ("sqlalchemy", "asyncio")]
    found = {(m, n): v for m in modules for n, v in vars(m).items() if callable(v)}
    classes = [v for v in found.values() if isinstance(v, type)]
    return found | {(c, n): v for c in classes for n, v in vars(c).items() if hasattr(v, "__get__")}

async def main():
    from trio_pgpool.sqlalchemy import Session, create_engine
    async with trio_pgpool.open_pool(input(), size=1) as pool:
        async with Session(create_engine(pool), role="member") as session, session.begin():
            await session.execute(text("select 1"))

before = functions()
trio.run(main)
after = functions()
print(len(before) > 5000, [key for key in before if after.get(key) is not before[key]])
print(bool(orm.Session().dispatch.after_begin))
"""


def test_nothing_in_sqlalchemy_or_asyncio_is_patched(pg_dsn):
    printed = subprocess.check_output([sys.executable, "-c", UNTOUCHED], input=pg_dsn, text=True)
    assert printed == "True []\nFalse\n"


async def test_a_rollback_is_no_failure_to_telemetry(pg_dsn):
    tracing, spans = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    async with open_pool(pg_dsn, size=1, telemetry=OpenTelemetry(tracer_provider=tracing)) as pool:
        async with Session(create_engine(pool)) as session:
            await session.get(Item, 1)
    *_, statement, transaction = spans.get_finished_spans()
    assert (statement.name, transaction.name) == ("SELECT items", "TRANSACTION")
    assert "error.type" not in transaction.attributes
