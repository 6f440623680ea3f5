"""What an existing SQLAlchemy code base uses, directly and behind PgBouncer."""

import decimal
import io
import json
import pickle
import uuid

import asyncpg
import orjson
import pytest
import sqlalchemy as sa
import sqlmodel
import trio
from sqlalchemy import exc, select, text
from sqlalchemy.dialects import postgresql as pg
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import selectinload
from sqlalchemy.orm.exc import StaleDataError
from sqlmodel.ext.asyncio.session import AsyncSession as ModelSession

from trio_pgpool import is_retryable, open_pool
from trio_pgpool.sqlalchemy import Session, create_engine

from ..support import stored
from .models import Customer, Item, Order, State, create_all


async def test_a_flush_stores_relationships_enums_arrays_and_uuids(engine, admin):
    assert isinstance(engine, AsyncEngine)
    await create_all(engine)
    key = uuid.uuid4()
    async with Session(engine) as session:
        paid = Order(id=key, state=State.paid, history=list(State), tags=["a", "b,"], details={})
        ada = Customer(name="ada", orders=[paid, Order(state=State.open)])
        session.add_all([ada, Customer(name="bob")])
        await session.flush()
        assert ada.id == paid.customer_id == 1
        assert await admin.fetchval("select count(*) from orders") == 0
        await session.commit()
    row = await admin.fetchrow(
        "select state::text, history::text, tags from orders order by 1 desc"
    )
    assert tuple(row) == ("paid", "{open,paid}", ["a", "b,"])

    async with Session(engine) as session:
        ada = await session.get(Customer, 1, options=[selectinload(Customer.orders)])
        first, paid = ada.orders
        assert (first.state, first.tags) == (State.open, None)
        assert (paid.id, paid.history, paid.tags) == (key, list(State), ["a", "b,"])
        bob = await session.get(Customer, 2)
        assert await session.run_sync(lambda _: bob.orders) == []  # a lazy load


@pytest.mark.parametrize("module", [None, json, orjson], ids=["text", "json", "orjson"])
async def test_json_is_the_same_with_and_without_the_pools(dsn, admin, module):
    table = sa.Table(
        "docs",
        sa.MetaData(),
        sa.Column("id", sa.Integer, sa.Identity(start=5), primary_key=True),
        sa.Column("binary", pg.JSONB),
        sa.Column("plain", sa.JSON(none_as_null=True)),
        sa.Column("many", pg.ARRAY(pg.JSONB, dimensions=1)),
    )
    values = [{"a": [1, {"b": "é"}]}, "text", '{"looks": "like json"}', [1, 2], 1.5, True, None]
    async with open_pool(dsn, size=1, json=module) as pool:
        engine = create_engine(pool)
        await create_all(engine, table.metadata)
        async with engine.begin() as connection:
            rows = [{"binary": one, "plain": one, "many": [one, {}]} for one in values]
            insert = table.insert().returning(table.c.id, sort_by_parameter_order=True)
            assert list(await connection.scalars(insert, rows)) == list(range(5, 12))
            query = select(table.c.binary, table.c.plain, table.c.many).order_by(table.c.id)
            assert (await connection.execute(query)).mappings().all() == rows
            assert await (await connection.stream(query)).mappings().all() == rows
            inner = select(table.c.binary["a"][1]).where(table.c.binary.contains({"a": [1]}))
            assert await connection.scalar(inner) == {"b": "é"}
            assert await connection.scalar(text("select '[1]'::jsonb")) == [1]
            columns = await connection.run_sync(lambda c: sa.inspect(c).get_columns("docs"))
            assert columns[0]["identity"]["start"] == 5  # which reflection reads as JSON
    seen = await admin.fetch('select "binary"::text, plain is null from docs order by id')
    assert [json.loads(row[0]) for row in seen] == values
    assert tuple(seen[-1]) == ("null", True)


@pytest.mark.parametrize("module", [None, json], ids=["text", "json"])
async def test_json_is_decoded_at_any_depth(dsn, admin, module):
    await admin.execute("""
        create domain doc as jsonb;
        create procedure give(inout doc jsonb) language plpgsql
        as $$ begin commit; doc := '{"a": 1}'; end $$
    """)
    nested = text("""select row(1, '[2]'::json), array['"x"'::doc], '{}'::doc""")
    async with open_pool(dsn, size=1, json=module) as pool:
        engine = create_engine(pool)
        async with engine.connect() as connection:
            assert (await connection.execute(nested)).one() == ((1, [2]), ["x"], {})
            assert await (await connection.stream(nested)).one() == ((1, [2]), ["x"], {})
        async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            assert await connection.scalar(text("call give(null)")) == {"a": 1}
        async with pool.transaction() as tx, engine.begin(within=tx) as connection:
            assert (await connection.execute(nested)).one() == ((1, [2]), ["x"], {})
            assert await tx.fetchval("select '[]'::json") == ([] if module else "[]")


@pytest.mark.parametrize("form", ["single", "executemany", "insertmanyvalues", "update"])
async def test_on_conflict_always_finds_a_partial_index(engine, admin, form):
    await admin.execute("""
        create table people (id serial primary key, email text, state text, seen int default 0);
        create unique index on people (email) where state = 'live'
    """)
    async with engine.begin() as connection:
        people = await connection.run_sync(
            lambda sync: sa.Table("people", sa.MetaData(), autoload_with=sync)
        )
        target = {"index_elements": ["email"], "index_where": people.c.state == "live"}
        insert = pg.insert(people).on_conflict_do_nothing(**target)
        if form == "update":
            insert = pg.insert(people).on_conflict_do_update(
                **target, set_={"seen": people.c.seen + 1}
            )
        elif form == "insertmanyvalues":
            insert = insert.returning(people.c.id)
        row = {"email": "a@example.com", "state": "live"}
        for _ in range(12):  # the server tries a generic plan from the sixth run
            await connection.execute(insert, row if form == "single" else [row] * 12)
    rows = await admin.fetch("select seen from people")
    assert [row[0] for row in rows] == [143 if form == "update" else 0]


async def test_copy_through_the_driver_connection_is_in_the_transaction(engine, pool, admin):
    async def driver_of(connection):
        return (await connection.get_raw_connection()).driver_connection

    async with engine.connect(settings={"app.tenant": "a"}, role="member") as connection:
        driver = await driver_of(connection)
        await driver.copy_records_to_table("items", records=[(1, None)])  # none has begun
        assert await stored(admin) == [1]
        await driver.copy_from_table("secrets", output=(seen := io.BytesIO()))
        assert seen.getvalue() == b"a\tof a\n"
        for key, end in [(2, connection.rollback), (3, connection.commit)]:
            await connection.begin()
            status = await driver.copy_to_table("items", source=b"%d\n" % key, columns=["id"])
            assert (status, await stored(admin)) == ("COPY 1", [1])
            await driver.copy_from_query("select id from items", output=(seen := io.BytesIO()))
            assert seen.getvalue() == b"1\n%d\n" % key
            await end()
        with pytest.raises(Exception, match=r"open_pool\(setup="):
            await driver.set_type_codec("json")

    def in_a_migration(connection):
        raw = connection.connection.dbapi_connection
        raw.run_async(lambda driver: driver.copy_records_to_table("items", records=[(4, None)]))

    async with pool.transaction() as tx, engine.begin(within=tx) as connection:
        await connection.run_sync(in_a_migration)
    assert await stored(admin) == [1, 3, 4]


async def test_the_engines_own_json_functions_are_used_or_refused(pg_dsn, pg_pool):
    def loads(text):
        return json.loads(text, parse_float=decimal.Decimal)

    options = {"json_serializer": lambda value: f"[{value}]", "json_deserializer": loads}
    query = select(sa.literal(decimal.Decimal("0.1"), pg.JSONB))
    async with create_engine(pg_pool, **options).connect() as connection:
        assert await connection.scalar(query) == [decimal.Decimal("0.1")]
    async with open_pool(pg_dsn, size=1, json=json) as pool:
        with pytest.raises(exc.ArgumentError, match="json_deserializer would never be called"):
            await create_engine(pool, **options).connect()


@pytest.mark.parametrize(
    "kind, fits, too_long",
    [
        (sa.String(2), "ab", "abc"),
        (sa.CHAR(2), "ab", "abc"),
        (pg.ARRAY(sa.String(2)), ["ab"], ["abc"]),
        (pg.ARRAY(sa.CHAR(2)), ["ab"], ["abc"]),
        (pg.BIT(2), asyncpg.BitString("10"), asyncpg.BitString("101")),
        (pg.BIT(2, varying=True), asyncpg.BitString("10"), asyncpg.BitString("101")),
    ],
    ids=["varchar", "char", "varchar[]", "char[]", "bit", "varbit"],
)
async def test_a_value_that_is_too_long_is_refused_and_not_cut(pg_pool, kind, fits, too_long):
    engine = create_engine(pg_pool)
    table = sa.Table("short", sa.MetaData(), sa.Column("value", kind))
    await create_all(engine, table.metadata)
    async with engine.connect() as connection:
        await connection.execute(table.insert(), {"value": fits})
        assert await connection.scalar(select(sa.func.count()).where(table.c.value == fits)) == 1
        with pytest.raises(exc.DataError):
            await connection.execute(table.insert(), {"value": too_long})


async def test_row_counts_and_version_columns(engine, admin):
    await create_all(engine)
    async with Session(engine, expire_on_commit=False) as session:
        session.add_all([ada := Customer(name="ada"), *(items := [Item(id=n) for n in range(3)])])
        await session.commit()
        assert (
            await session.execute(sa.update(Item).where(Item.id > 0).values(note="x"))
        ).rowcount == 2
        assert (await session.execute(sa.delete(Item).where(Item.id > 9))).rowcount == 0
        ada.name = "eve"
        await session.commit()
        assert ada.version == 2

        await admin.execute("delete from items where id = 1")
        for item in items:
            item.note = "in one executemany"
        with pytest.raises(StaleDataError, match=r"3 row.*2 were matched"):
            await session.commit()
        await session.rollback()

        await session.refresh(ada)
        await admin.execute("update customers set version = 3")
        ada.name = "lost"
        with pytest.raises(StaleDataError):
            await session.commit()
    assert await admin.fetchval("select name from customers") == "eve"


async def test_begin_nested_undoes_only_its_own_work(engine, admin):
    async with Session(engine) as session, session.begin():
        async with session.begin_nested():
            session.add(Item(id=1))
            with pytest.raises(exc.IntegrityError):
                async with session.begin_nested():
                    await session.execute(sa.insert(Item), [{"id": 2}, {"id": 1}])
            session.add(Item(id=3))
    async with engine.connect() as connection:
        await connection.begin_nested()  # left open: the commit takes it along
        await connection.execute(sa.insert(Item).values(id=4))
        await connection.commit()
    assert await stored(admin) == [1, 3, 4]


async def test_a_stream_holds_one_page_at_a_time(engine, admin):
    await admin.execute("insert into items select generate_series(1, 250); create sequence seen")
    counted = select(sa.func.nextval("seen")).select_from(Item).execution_options(yield_per=20)
    async with Session(engine) as session:
        items = await session.stream_scalars(select(Item).order_by(Item.id))
        assert [item.id async for item in items] == list(range(1, 251))
        empty = await session.stream(select(Item.id, Item.note).where(sa.false()))
        assert (list(empty.keys()), await empty.all()) == (["id", "note"], [])
        async with (await session.connection()).stream_scalars(counted) as numbers:
            assert await numbers.fetchmany(30) == list(range(1, 31))
        assert await admin.fetchval("select last_value from seen") == 40
        late = await session.stream(counted)
        await session.commit()
        with pytest.raises(exc.DBAPIError):  # and not a result that merely ends early
            await late.all()


@pytest.mark.parametrize(
    "sql, kind, sqlstate",
    [
        ("insert into items values (1), (1)", exc.IntegrityError, "23505"),
        ("select 1 / 0", exc.DataError, "22012"),
        ("select from nowhere", exc.ProgrammingError, "42P01"),
        ("select count(*) from items for update", exc.NotSupportedError, "0A000"),
        ("do $$ begin raise sqlstate '40001'; end $$", exc.OperationalError, "40001"),
    ],
)
async def test_errors_are_sqlalchemys(engine, sql, kind, sqlstate):
    async with Session(engine) as session:
        with pytest.raises(kind) as caught:
            await session.execute(text(sql))
    assert caught.value.orig.sqlstate == caught.value.orig.pgcode == sqlstate
    assert isinstance(caught.value.orig.__cause__, asyncpg.PostgresError)
    assert is_retryable(caught.value) == (sqlstate == "40001")
    assert type(pickle.loads(pickle.dumps(caught.value))) is kind


async def test_isolation_options_of_both_kinds(pool):
    mode = text(
        "select current_setting('transaction_isolation'), current_setting('transaction_read_only')"
    )
    engine = create_engine(pool, isolation_level="REPEATABLE READ")
    reading = engine.execution_options(isolation_level="READ COMMITTED", postgresql_readonly=True)
    for session, expected in [
        (Session(engine), ("repeatable read", "off")),
        (Session(reading, role="member"), ("read committed", "on")),
        (Session(reading, isolation="serializable"), ("serializable", "on")),
        (Session(engine, read_only=True), ("repeatable read", "on")),
    ]:
        async with session:
            assert (await session.execute(mode)).one() == expected


async def test_autocommit_runs_what_a_transaction_forbids(engine, admin):
    await admin.execute("""
        create procedure twice(inout n int) language plpgsql
        as $$ begin insert into items values (n); commit; n := 2 * n; end $$
    """)
    async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
        assert (await connection.execute(sa.insert(Item).values(id=1))).rowcount == 1
        await connection.execute(text("vacuum items"))
        assert await connection.scalar(text("call twice(:n)"), {"n": 2}) == 4
        assert await stored(admin) == [1, 2]


class Secret(sqlmodel.SQLModel, table=True):
    __tablename__ = "secrets"
    tenant: str
    secret: str = sqlmodel.Field(primary_key=True)


@pytest.mark.parametrize("bases", [(Session, ModelSession), (ModelSession, Session)])
async def test_it_mixes_with_sqlmodel(engine, bases):
    sessions = async_sessionmaker(engine, class_=type("Both", bases, {}), role="member")
    async with sessions(settings={"app.tenant": "a"}) as session:
        session.add(Secret(tenant="a", secret="new"))
        await session.commit()
        found = await session.exec(sqlmodel.select(Secret).order_by(Secret.secret))
        assert [one.secret for one in found] == ["new", "of a"]


async def test_a_stock_session_is_refused_before_it_does_anything(pg_pool):
    engine = create_engine(pg_pool)
    async with engine.connect() as connection:
        for make in [
            lambda: AsyncSession(engine),
            lambda: AsyncSession(connection),
            lambda: AsyncSession(binds={Item: engine}),
            lambda: ModelSession(engine),
            async_sessionmaker(engine.execution_options(logging_token="x")),
        ]:
            with pytest.raises(TypeError, match=r"Use trio_pgpool\.sqlalchemy\.Session"):
                make()


async def test_bad_arguments_name_their_cause(pg_pool):
    engine = create_engine(pg_pool)
    tx = pg_pool.transaction()
    for make, message in [
        (lambda: create_engine("postgresql://"), "what open_pool gives"),
        (lambda: create_engine(pg_pool, pool_size=5), "pool_size: the pool makes"),
        (lambda: create_engine(pg_pool, role="app"), "role: give it to Session"),
        (lambda: Session(engine, settings={"app.tenant": None}), "app.tenant must be"),
        (lambda: Session(engine, tenant="a"), "tenant"),
        (lambda: Session(engine, within=pg_pool), "within must be"),
        (lambda: Session(engine, within=tx, read_only=True), "read_only: with within="),
        (lambda: engine.connect(tenant="a"), "tenant"),
    ]:
        with pytest.raises(TypeError, match=message):
            make()
    async with Session(engine, twophase=True) as session:
        with pytest.raises(exc.InvalidRequestError, match="two-phase"):
            await session.get(Item, 1)


async def test_a_listener_at_begin_and_an_overridden_close_may_run_sql(pg_pool):
    def note(name):
        with engine.sync_engine.connect() as connection:
            seen.append(connection.scalar(select(sa.literal(name))))

    class Noting(sa.orm.Session):
        def close(self):
            note("close")
            super().close()

    engine, seen = create_engine(pg_pool), []
    sa.event.listen(Noting, "after_transaction_create", lambda *_: note("begin"))
    async with Session(engine, sync_session_class=Noting) as session, session.begin():
        pass
    assert seen == ["begin", "close"]


async def test_a_cancelled_stream_does_not_end_early(engine):
    numbers = sa.text("select generate_series(1, 500)").execution_options(yield_per=10)
    async with Session(engine) as session:
        rows = await session.stream(numbers)
        with trio.CancelScope() as scope:
            async for _ in rows:
                scope.cancel()
        with pytest.raises(exc.InterfaceError, match="would skip rows"):
            await rows.all()


async def test_a_sessions_bind_keeps_its_tenant(engine):
    secrets = sa.text("select secret from secrets")
    async with Session(engine, settings={"app.tenant": "a"}, role="member") as session:
        async with session.bind.connect() as connection:
            assert (await connection.scalars(secrets)).all() == ["of a"]
        async with Session(session.bind) as second:
            assert (await second.scalars(secrets)).all() == ["of a"]
        assert (await session.scalars(secrets)).all() == ["of a"]
