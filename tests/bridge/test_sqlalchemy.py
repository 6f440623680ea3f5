"""`create_engine` on both kinds of pool."""

import asyncio
import contextlib
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from sqlalchemy import exc, orm, text

import trio_pgpool.asyncio
import trio_pgpool.sync
from trio_pgpool import PoolDeadlock, TransactionAborted
from trio_pgpool.sqlalchemy import Session, create_engine

from ..support import COMMIT, FOREVER
from .callers import Asyncio, by_asyncio_timeout, through_both
from .manual import patched
from .test_cancellation import at

SECRETS = text("select secret from secrets")


class Base(orm.DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    note: orm.Mapped[str | None] = orm.mapped_column(sa.Text)


async def in_session(api, pool, function):
    """Call a blocking `function(session)`: on our `Session`, or on SQLAlchemy's own for threads."""
    if isinstance(api, Asyncio):
        async with Session(create_engine(pool)) as session:
            return await session.run_sync(function)
    with orm.Session(create_engine(pool.plain)) as session:
        return function(session)


@through_both
async def test_sessions_keep_their_tenants_and_the_transactions_rules(api, dsn, ids):
    def work(session):
        session.add(Item(id=1))
        with pytest.raises(exc.IntegrityError), session.begin_nested():
            session.add_all([Item(id=2)])
            session.flush()
            session.execute(sa.insert(Item).values(id=1))
        session.commit()
        assert session.scalars(SECRETS).all() == ["of a"]  # also after a commit
        many = text("select generate_series(1, 25)").execution_options(yield_per=10)
        assert sum(session.scalars(many)) == 325
        session.add(Item(id=3))
        session.flush()
        with pytest.raises(PoolDeadlock), session.get_bind().connect() as second:
            second.execute(SECRETS)
        with contextlib.suppress(exc.DataError):
            session.execute(text("select 1 / 0"))
        with pytest.raises(TransactionAborted):
            session.commit()

    async with api.module.open_pool(dsn, size=1, role="member") as pool:
        await in_session(api, pool.with_options(settings={"app.tenant": "a"}), work)
        assert await in_session(api, pool, lambda session: session.scalars(SECRETS).all()) == []
    assert ids() == [1]


@through_both
async def test_a_handles_timeout_is_each_transactions_deadline(api, pg_dsn, ids):
    def work(session):
        session.add(Item(id=1))
        session.flush()
        with pytest.raises(TimeoutError):
            session.execute(text(FOREVER))
        session.rollback()
        session.add(Item(id=2))
        session.commit()

    async with api.module.open_pool(pg_dsn, size=1) as pool:
        await in_session(api, pool.with_options(timeout=1), work)
        assert pool.statistics().logins == 1
    assert ids() == [2]


@through_both
async def test_a_session_does_not_commit_past_its_deadline(api, pg_dsn, ids):
    def work(session):
        session.add(Item(id=1))
        session.flush()
        time.sleep(1)  # which is the deadline that is under test
        with pytest.raises(TimeoutError):
            session.commit()

    async with api.module.open_pool(pg_dsn, size=1) as pool:
        await in_session(api, pool.with_options(timeout=1), work)
        assert await pool.fetchval("select count(*) from items", timeout=30) == 0
        assert pool.statistics().logins == 1
    assert ids() == []


def test_a_tasks_cancellation_outlasts_a_timeout_during_the_same_commit(portal, proxy, ids):
    async def work(engine):
        async with asyncio.timeout(None) as timeout, Session(engine) as reader:
            timeouts.append(timeout)
            await reader.execute(SECRETS)
            async with Session(engine) as writer, writer.begin():
                writer.add(Item(id=1))
                await writer.flush()
                holds.append(portal.call(proxy.hold_reply, COMMIT))
        await asyncio.sleep(0)

    async def main():
        async with trio_pgpool.asyncio.open_pool(proxy.dsn, size=2, grace=30) as pool:
            task, api = asyncio.create_task(work(create_engine(pool))), Asyncio()
            await api.until(lambda: holds)
            await asyncio.to_thread(portal.call, holds[0].reached)
            timeouts[0].reschedule(0)
            await api.until(timeouts[0].expired)
            await asyncio.sleep(0)  # so that the task gets the two one after the other
            task.cancel()
            portal.call(holds[0].release)
            await asyncio.wait([task])
            assert task.cancelled()

    timeouts, holds = [], []
    asyncio.run(main())
    assert ids() == [1]


@through_both
async def test_copy_through_the_drivers_connection(api, pg_dsn, ids):
    def work(session):
        session.execute(SECRETS)
        driver = session.connection().connection.driver_connection
        records = ([number, None] for number in range(3))
        driver.run_async(lambda raw: raw.copy_records_to_table("items", records=records))
        assert ids() == []
        session.commit()

    async with api.module.open_pool(pg_dsn, size=1) as pool:
        await in_session(api, pool, work)
    assert ids() == [0, 1, 2]


def test_asyncio_cancels_a_session_as_it_does_a_block(portal, proxy, ids):
    async def write(number, then="select"):
        async with Session(engine, settings={"app.tenant": "a"}) as session, session.begin():
            session.add(Item(id=number))
            await session.flush()
            with contextlib.suppress(TimeoutError):
                async with session.begin_nested(), asyncio.timeout(0.02):
                    await session.execute(text(FOREVER))
            await session.execute(text(then))

    async def main():
        nonlocal engine
        async with trio_pgpool.asyncio.open_pool(proxy.dsn, size=1, grace=30) as pool:
            engine = create_engine(pool)
            sent = portal.call(proxy.watch, b"pg_sleep(601)")
            stalling = at(portal, sent.reached)
            assert await by_asyncio_timeout(lambda: write(1, "select pg_sleep(601)"), stalling)
            await pool.fetch("select")
            await pool.fetch("select")
            hold = portal.call(proxy.hold_reply, COMMIT)
            committing = at(portal, hold.reached, then=hold.release)
            assert not await by_asyncio_timeout(lambda: write(2), committing)
            async with pool.transaction() as tx, Session(engine, within=tx) as session:
                session.add(Item(id=3))
                await session.commit()
                assert await tx.fetchval("select count(*) from items") == 2
            assert pool.statistics().logins == 1

    engine = None
    asyncio.run(main())
    assert ids() == [2, 3]


def test_threads_share_one_engine_and_a_dropped_session_frees_its_connection(pg_dsn, ids):
    def visit(number):
        tenant = "ab"[number % 2]
        with orm.Session(engine.execution_options(settings={"app.tenant": tenant})) as session:
            session.add(Item(id=number))
            assert session.scalars(SECRETS).all() == [f"of {tenant}"]
            session.commit()

    with trio_pgpool.sync.open_pool(pg_dsn, size=1, role="member") as pool:
        engine = create_engine(pool)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(visit, range(16)))
        with pytest.warns(exc.SAWarning, match="garbage collector"):
            orm.Session(engine).execute(sa.insert(Item).values(id=99))
            gc.collect()
        assert pool.fetchval("select count(*) from items", timeout=30) == 16


@pytest.mark.filterwarnings("ignore::DeprecationWarning:alembic")
def test_alembics_own_env_needs_only_another_engine(pg_dsn, tmp_path, monkeypatch):
    monkeypatch.setattr("logging.config.fileConfig", lambda _: None)
    monkeypatch.setenv("DATABASE_URL", pg_dsn)
    config = Config(tmp_path / "alembic.ini")
    config.set_main_option("script_location", str(tmp_path / "scripts"))
    command.init(config, str(tmp_path / "scripts"))
    env = tmp_path / "scripts" / "env.py"
    imports = "import os, trio_pgpool.sync\nfrom trio_pgpool.sqlalchemy import create_engine\n"
    source = patched(env.read_text(), 1).replace("= None", "= config.attributes['tables']")
    env.write_text(imports + source)
    config.attributes["tables"] = Base.metadata

    with trio_pgpool.sync.open_pool(pg_dsn, size=1) as pool:
        pool.execute("drop table items, secrets")
        revision = command.revision(config, autogenerate=True)
        concurrently = """
    with op.get_context().autocommit_block():
        op.create_index("extra", "items", ["note"], postgresql_concurrently=True)
    op.drop_index("extra")
    # ### end"""
        path = Path(revision.path)
        path.write_text(path.read_text().replace("\n    # ### end", concurrently, 1))
        command.upgrade(config, "head")
        command.check(config)  # which raises if reflection sees a difference
        assert pool.fetchval("select version_num from alembic_version") == revision.revision
        command.downgrade(config, "base")
        assert pool.fetchval("select to_regclass('items')") is None
