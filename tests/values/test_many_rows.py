"""Many rows are encoded a column at a time. That must store what one row at a time stores."""

import json
from collections import Counter
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import asyncpg
import pytest
import trio

import trio_pgpool

TABLE = "n int, at timestamptz, local timestamp, day date, price numeric, tags int[], note text"
NAMES = [column.split()[0] for column in TABLE.split(", ")]
INSERT = "insert into many values ($1, $2, $3, $4, $5, $6, $7)"


def usual(n):
    at = datetime(2031, 1, 1, tzinfo=timezone(timedelta(hours=n % 5))) + timedelta(seconds=n / 8)
    return (n, at, at.replace(tzinfo=None), at.date(), Decimal(n) / 4, [n, None], "é" * (n % 9))


def with_value(name, value):
    rows = [list(usual(n)) for n in range(60)]
    rows[41][NAMES.index(name)] = value
    return rows


def reusing(rows):
    """Changes the row that it has yielded."""
    row = []
    for values in rows:
        row[:] = values
        yield row


async def write(pool, way, rows):
    rows = reusing(rows) if way.endswith("iterator") else rows
    if way.startswith("copy"):
        await pool.copy_records_to_table("many", records=rows)
    else:
        await pool.executemany(INSERT, rows)


async def take(pool):
    return await pool.fetch(
        "with gone as (delete from many returning *) select gone::text from gone order by n"
    )


@pytest.fixture
async def many(pool):
    await pool.execute(f"create table many ({TABLE})")
    return pool


WAYS = ["copy", "copy iterator", "executemany", "executemany iterator"]
ODD = [
    *((name, None) for name in NAMES),
    *[("n", 41.0), ("at", "2031-05-04 10:00+02"), ("at", float("inf")), ("local", date.max)],
    *[("day", datetime(2031, 5, 4)), ("price", Decimal("-sNaN")), ("price", 0.1)],
    *[("tags", [[1], [2]]), ("tags", []), ("tags", (1.0,))],
]
BAD = [
    *[("n", 1.5), ("n", True), ("n", 2**31), ("local", datetime.now(UTC))],
    *[("price", Decimal("1e131072")), ("tags", [1.5]), ("tags", [True]), ("note", 1)],
]


async def test_one_odd_value_among_usual_ones_is_stored_as_it_is_alone(many):
    for name, value in ODD:
        rows = with_value(name, value)
        await many.batch([trio_pgpool.Statement(INSERT, row) for row in rows])
        expected = await take(many)
        assert len(expected) == len(rows)
        for way in WAYS:
            await write(many, way, rows)
            assert await take(many) == expected, (way, name, value)


async def test_one_bad_value_among_usual_ones_is_refused_with_its_position(many):
    for name, value in BAD:
        for way in WAYS:
            with pytest.raises(asyncpg.DataError, match=r"at (record|item) 41 of"):
                await write(many, way, with_value(name, value))
    assert await take(many) == []


async def test_an_iterator_may_reuse_a_row_of_immutable_values(many):
    rows = [(*usual(n)[:5], None, "x") for n in range(1200)]
    for way in "copy iterator", "executemany iterator":
        await write(many, way, rows)
        assert list(map(tuple, await many.fetch("select * from many order by n"))) == rows
        await take(many)


async def test_fetchmany_gives_each_execution_s_rows_in_order(pool):
    counts = [n % 3 for n in range(2500)]
    found = await pool.fetchmany("select $1::int, generate_series(1, $2)", list(enumerate(counts)))
    expected = [(n, one + 1) for n, count in enumerate(counts) for one in range(count)]
    assert list(map(tuple, found)) == expected


class Frame:
    """Iterates as pandas' and polars' do. Its labels would pass for rows."""

    columns, shape = [("a",), ("b",)], (5, 2)

    def __iter__(self):
        return iter(self.columns)


async def test_a_data_frame_is_refused_as_the_rows(pool, dsn):
    await pool.execute("create table notes (note text)")
    async with trio_pgpool.open_lanes(dsn, "notes", ["note"]) as lanes:
        for call in (
            lambda: lanes.send_many(Frame()),
            lambda: pool.copy_records_to_table("notes", records=Frame()),
            lambda: pool.executemany("insert into notes values ($1)", Frame()),
            lambda: pool.fetchmany("select $1::text", Frame()),
        ):
            with pytest.raises(TypeError, match="gives its columns"):
                await call()
    assert await pool.fetchval("select count(*) from notes") == 0


async def test_notices_and_an_error_among_many_executions(pool):
    await pool.execute("""
        create table counted (n int check (n <> 1500));
        create function noisy(n int) returns int stable language plpgsql as $$ begin
            if n % 97 = 0 then raise notice '%', n; end if;
            return n;
        end $$
    """)
    insert, numbers = "insert into counted values (noisy($1)) returning n", range(1400)
    assert [n for (n,) in await pool.fetchmany(insert, list(zip(numbers)))] == list(numbers)
    with pytest.raises(asyncpg.CheckViolationError) as caught:
        await pool.executemany(insert, zip(range(1400, 3000)))
    assert caught.value.query == insert
    assert await pool.fetchval("select count(*) from counted") == len(numbers)


@pytest.mark.parametrize("change", ["n type numeric", "n type int8", "note type varchar"])
@pytest.mark.parametrize("is_later", [False, True])
async def test_many_executions_outlive_a_migration(pool, admin, change, is_later):
    await pool.execute("create table moved (n int, note text)")
    rows = [(n, str(n)) for n in range(40)]
    insert = "insert into moved values ($1, $2) returning *"
    select = "select distinct * from moved where n = $1 and note = $2"
    for sql in insert, select:
        await pool.fetchmany(sql, rows)
    await admin.execute(f"alter table moved alter {change}")
    async with pool.transaction() as tx:
        if is_later:
            await tx.execute("update items set note = note")
        for sql in (select, insert) if "numeric" in change else (insert, select):
            assert list(map(tuple, await tx.fetchmany(sql, rows))) == rows
    assert await pool.fetchval("select count(*) from moved") == 2 * len(rows)


class DocumentsByTurn:
    """A JSON library that counts the documents which it encodes in each turn of the event loop."""

    loads = staticmethod(json.loads)

    def __init__(self):
        self.counts = [0]

    def dumps(self, value):
        self.counts[-1] += 1
        return json.dumps(value)

    async def count_turns(self):
        while True:
            self.counts.append(0)
            await trio.lowlevel.checkpoint()


async def test_rows_that_grow_are_not_all_encoded_before_any_is_sent(dsn):
    documents = DocumentsByTurn()
    rows = [([],)] * 10 + [(["x" * 5000],)] * 600
    async with trio_pgpool.open_pool(dsn, size=1, json=documents) as pool:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(documents.count_turns)
            await pool.executemany("select $1::jsonb", rows)
            nursery.cancel_scope.cancel()
    assert sum(documents.counts) >= len(rows)
    assert max(documents.counts) < 200


@pytest.mark.parametrize(
    ("kind", "value", "stored"),
    [("float4", 1, "1"), ("int8", 1, "1"), ("text", "x", "x"), ("numeric", 1.5, "1.5")],
)
async def test_a_small_copy_is_not_stored_by_its_column_s_former_type(
    pool, admin, kind, value, stored
):
    """An int4's bytes would pass for a float4's."""
    await pool.execute("create table moved (n int)")
    for _ in range(2):
        await pool.copy_records_to_table("moved", records=[(7,)], columns=["n"])
    await admin.execute(f"truncate moved; alter table moved alter n type {kind}")
    async with pool.transaction(settings={"app.tenant": "a"}) as tx:
        assert (
            await tx.copy_records_to_table("moved", records=[(value,)], columns=["n"]) == "COPY 1"
        )
        assert await tx.fetchval("select current_setting('app.tenant')") == "a"
    assert await pool.fetch("select n::text from moved") == [(stored,)]
    await admin.execute("drop table moved")
    with pytest.raises(asyncpg.UndefinedTableError):
        await pool.copy_records_to_table("moved", records=[(value,)], columns=["n"])


@pytest.mark.parametrize("way", ["list", "iterator", "lanes"])
async def test_large_rows_of_a_copy_are_not_encoded_in_one_step(dsn, way):
    documents = DocumentsByTurn()
    rows = [("x" * 100_000,)] * 20
    async with trio_pgpool.open_pool(dsn, size=1, json=documents) as pool:
        await pool.execute("create table pages (page jsonb)")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(documents.count_turns)
            if way == "lanes":
                async with trio_pgpool.open_lanes(dsn, "pages", ["page"], json=documents) as lanes:
                    await lanes.send_many(rows)
            else:
                records = rows if way == "list" else iter(rows)
                await pool.copy_records_to_table("pages", records=records)
            nursery.cancel_scope.cancel()
        assert await pool.fetch("select * from pages") == rows
    assert max(documents.counts) <= 2  # Trio varies the order of its tasks


async def test_many_busy_senders_do_not_each_get_a_turn_before_other_tasks_run(pool, dsn):
    await pool.execute("create table numbers (n int)")
    sent = Counter()

    async def keep_sending(number):
        while True:
            await lanes.send((number,))
            sent[number] += 1

    async with (
        trio_pgpool.open_lanes(dsn, "numbers", ["n"], batch_rows=10**6, max_delay=60) as lanes,
        trio.open_nursery() as nursery,
    ):
        for number in range(30):
            nursery.start_soon(keep_sending, number)
        for _ in range(6):
            sent.clear()
            await trio.lowlevel.checkpoint()
            # Trio may run each of them twice meanwhile, since it varies their order.
            assert sum(count > 2 for count in sent.values()) <= 2
        nursery.cancel_scope.cancel()
