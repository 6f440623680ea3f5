"""Real Alembic, and the SQL that old migration histories have."""

import contextlib
import os
import re
import sys

import pytest
import sqlalchemy as sa
import trio
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import exc, text

from trio_pgpool.sqlalchemy import Session

from ..support import stored, until, waiting_for
from ..test_docs import ROOT, blocks
from .models import Shop, create_all

ENV = """
from alembic import context
context.configure(**context.config.attributes)
with context.begin_transaction():
    context.run_migrations()
"""


async def test_alembic_autogenerates_upgrades_and_downgrades(engine, admin, tmp_path):
    config = Config(tmp_path / "alembic.ini")
    config.set_main_option("script_location", str(tmp_path / "scripts"))
    command.init(config, str(tmp_path / "scripts"))
    (tmp_path / "scripts" / "env.py").write_text(ENV)
    await admin.execute("drop table items, secrets")

    async def alembic(function, *args, **options):
        def run(connection):
            config.attributes.update(connection=connection, target_metadata=Shop.metadata)
            return function(config, *args, **options)

        async with engine.connect() as connection:
            return await connection.run_sync(run)

    first = await alembic(command.revision, autogenerate=True)
    await alembic(command.upgrade, "head")
    await alembic(command.check)  # which raises if reflection sees a difference

    await admin.execute("alter table orders drop column details; drop index ix_orders_customer_id")
    second = trio.Path((await alembic(command.revision, autogenerate=True)).path)
    concurrently = """
    with op.get_context().autocommit_block():
        op.create_index("extra", "orders", ["state"], postgresql_concurrently=True)
    op.drop_index("extra")
    # ### end"""
    await second.write_text((await second.read_text()).replace("\n    # ### end", concurrently, 1))
    await alembic(command.upgrade, "head")
    await alembic(command.check)

    await alembic(command.downgrade, first.revision)
    assert await admin.fetchval("select version_num from alembic_version") == first.revision
    async with engine.connect() as connection:
        await connection.run_sync((found := sa.MetaData()).reflect)
    orders = found.tables["orders"]
    assert orders.c.keys() == ["id", "customer_id", "state", "history", "tags"]
    assert orders.c.state.type.enums == ["open", "paid"]
    assert orders.c.customer_id.references(found.tables["customers"].c.id)


async def test_autogenerate_takes_each_tenants_schema_for_the_default(engine, pool, admin):
    def compare(connection, schema):
        def include_name(name, kind, parents):
            return kind != "schema" or name in (None, schema)

        assert sa.inspect(connection).default_schema_name == schema
        options = {"include_schemas": True, "include_name": include_name}
        return compare_metadata(MigrationContext.configure(connection, opts=options), Shop.metadata)

    await admin.execute('create schema "Acme"; create schema beta')
    paths = {"Acme": ["Acme"], "beta": "beta"}
    for schema, path in paths.items():
        await create_all(engine.execution_options(settings={"search_path": path}))
        async with engine.connect(settings={"search_path": path}) as connection:
            assert await connection.run_sync(compare, schema) == []
        async with pool.transaction(settings={"search_path": path}) as tx:
            async with engine.connect(within=tx) as connection:
                assert await connection.run_sync(compare, schema) == []
    async with engine.connect() as first, engine.connect() as second:
        await first.execute(text("set search_path to beta"))
        await first.commit()
        assert await second.run_sync(lambda sync: sync.dialect.default_schema_name) == "public"
        assert await first.run_sync(compare, "beta") == []
    assert engine.dialect.default_schema_name == "public"


async def test_a_schema_that_is_translated_to_none_is_the_tenants(engine, admin):
    await admin.execute("create schema acme")
    items = sa.Table("items", sa.MetaData(), sa.Column("id", sa.Integer), schema="tenant")
    engine = engine.execution_options(schema_translate_map={"tenant": None})
    async with engine.begin(settings={"search_path": ["acme"]}) as connection:
        await connection.run_sync(items.create)
        await connection.execute(items.insert(), {"id": 1})
    assert (await admin.fetchval("select id from acme.items"), await stored(admin)) == (1, [])


async def test_connections_share_their_compiled_statements(engine):
    compiled = []
    for _ in range(2):
        async with engine.connect() as connection:
            compiled.append((await connection.execute(sa.select(1))).context.compiled)
    assert compiled[0] is compiled[1]


async def test_an_old_history_runs_in_its_tenants_schema(engine, admin):
    def upgrade(connection):
        context = MigrationContext.configure(connection)
        op = Operations(context)
        with context.begin_transaction():
            op.execute("""
                create type mood as enum ('sad');
                create table person (name text, mood mood); -- with a ; in a comment
                create function one() returns int language sql as $$ select 0; select 1 $$;
                insert into person values ('a;b', 'sad');
            """)
            op.execute("COMMIT")
            op.execute("alter type mood add value 'glad'")
            op.execute("create index concurrently by_name on person (name)")
            op.execute("BEGIN")
            op.execute("insert into person values ('undone', 'glad')")
            op.execute("ROLLBACK")
            op.execute("begin; insert into person values ('c', 'glad'); end; vacuum person")
            op.execute("set lock_timeout = '7s'")
            with context.autocommit_block():
                op.execute("create index concurrently by_mood on person (mood)")
                assert connection.scalar(text("show lock_timeout")) == "7s"
            op.execute("insert into person values ('undone', 'sad')")
            raise KeyError

    await admin.execute("create schema acme")
    async with engine.connect(settings={"search_path": ["acme"]}) as connection:
        with pytest.raises(KeyError):
            await connection.run_sync(upgrade)
    assert [row[0] for row in await admin.fetch("select name from acme.person")] == ["a;b", "c"]
    assert await admin.fetchval("select count(*) from pg_indexes where schemaname = 'acme'") == 2


# Texts to run in one transaction, which is then rolled back. A number stands for an insert.
SCRIPTS = [
    ["1", "commit", "2"],
    ["1", "/* now */ END WORK;", "begin", "2"],
    ["1; commit and chain; 2"],
    ["1", "abort", "2", "start transaction isolation level serializable", "3"],
    ["1; begin; 2; commit; 3; rollback; 4"],
    ["commit", "1; begin; 2", "rollback and chain", "3"],
    ["1; savepoint a; 2; rollback to a; commit", "3; select 1 / 0"],
    ["commit", "1; select 1 / 0; commit", "2"],
]


@pytest.mark.parametrize("script", SCRIPTS, ids=" | ".join)
async def test_commit_in_sql_stores_what_it_would_on_one_session(
    engine, pool, pg_server, pg_dsn, script
):
    """psycopg2 sends one BEGIN, and then each text as it is, just as psql does here."""
    texts = [re.sub(r"(^|(?<=; ))\d", r"insert into items values (\g<0>)", one) for one in script]
    commands = [f"-c{one}" for one in ("begin", *texts, "rollback")]
    psql = [pg_server.bindir / "psql", "-XqAt", pg_dsn, *commands]
    last = "-cwith gone as (delete from items returning id) select id from gone order by id"
    printed = await trio.run_process([*psql, last], capture_stdout=True, capture_stderr=True)
    async with Session(engine) as session:
        for one in texts:
            with contextlib.suppress(exc.DataError):
                await session.execute(text(one))
        await session.rollback()
        await session.execute(text("insert into items values (9)"))  # in a transaction again
    assert await stored(pool) == [int(line) for line in printed.stdout.split()]


async def test_a_script_takes_parameters_and_gives_its_last_result(engine):
    script = text("""
        insert into items values (:a, :note); insert into items values (:b, :note);
        select id, note from items where id >= :b
    """)
    async with engine.begin() as connection:
        assert (await connection.execute(script, {"a": 1, "b": 2, "note": "x"})).all() == [(2, "x")]


async def test_sql_cannot_end_a_transaction_around_a_savepoint(engine, pool):
    script = text("insert into items values (1); commit")
    with pytest.raises(ValueError, match="would end the transaction"):
        async with pool.transaction() as tx, Session(engine, within=tx) as session:
            await session.execute(script)
    with pytest.raises(ValueError, match="would end the transaction"):
        async with Session(engine) as session, session.begin_nested():
            await session.execute(script)
    assert await stored(pool) == []


REVISION = """
from alembic import op
import sqlalchemy as sa

revision, down_revision = "first", None

def upgrade():
    assert op.get_bind().scalar(sa.text("show lock_timeout")) == "5s"
    op.create_table("person", sa.Column("name", sa.Text))
    op.execute("set local lock_timeout = 0; select from public.items")
    with op.get_context().autocommit_block():
        op.create_index("by_name", "person", ["name"], postgresql_concurrently=True)
"""
DEPLOY = """
import sys
from alembic import command, config
command.upgrade(config.Config(sys.argv[1]), "head")
"""


async def test_the_manuals_recipe_lets_one_deploy_migrate_at_a_time(dsn, admin, tmp_path):
    (recipe,) = (one for one in blocks(ROOT / "docs" / "sqlalchemy.md") if "alembic" in one)
    (tmp_path / "versions").mkdir()
    (tmp_path / "versions" / "first.py").write_text(REVISION)
    (tmp_path / "alembic.ini").write_text("[alembic]\nscript_location = %(here)s")
    (tmp_path / "env.py").write_text(
        "import os, trio, trio_pgpool\nfrom trio_pgpool.sqlalchemy import create_engine\n"
        f"class Base: metadata = None\n{recipe}\ntrio.run(migrate, os.environ['DSN'], 'Acme')"
    )
    await admin.execute('create schema "Acme"')
    log = tmp_path / "log"

    async def deploy():
        with log.open("a") as output:
            arguments = [sys.executable, "-uc", DEPLOY, tmp_path / "alembic.ini"]
            await trio.run_process(arguments, stdout=output, env=os.environ | {"DSN": dsn})

    async with trio.open_nursery() as nursery, admin.transaction() as tx:
        await tx.execute("lock table items")  # which stops the first in its migration
        nursery.start_soon(deploy)
        nursery.start_soon(deploy)
        await waiting_for(admin, "relation")
        await until(lambda: "waiting" in log.read_text())
    assert await admin.fetchval('select version_num from "Acme".alembic_version') == "first"
    valid = """select indisvalid from pg_index where indexrelid = '"Acme".by_name'::regclass"""
    assert await admin.fetchval(valid)
