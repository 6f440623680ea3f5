"""A large argument is encoded and sent in pieces. It must arrive as a small one does."""

import hashlib
import json
from datetime import date, timedelta
from decimal import Decimal

import asyncpg
import pytest
import trio

import trio_pgpool

BLOB = bytes(range(251)) * 9001
TEXT = "aé€😀" * 300_001
DAYS = [date(2031, 1, 1) + timedelta(n) for n in range(30_000)]


async def test_large_values_arrive_whole_beside_small_ones(pool):
    for kind, value, expected in [
        ("bytea", BLOB, BLOB),
        ("bytea", bytearray(BLOB), BLOB),
        ("bytea", memoryview(BLOB)[::2], BLOB[::2]),
        ("text", TEXT, TEXT),
        ("jsonb", f'"{TEXT}"', f'"{TEXT}"'),
        ("int4[]", range(30_000), list(range(30_000))),
        ("int4[]", [[n, None] for n in range(20_000)], None),
        ("numeric[]", [*map(Decimal, range(30_000)), None], None),
        ("int8[]", [[[n, None], [1, 2]] for n in range(30_000)], None),
        ("bytea[]", [BLOB, None, BLOB], None),
        ("date[]", [*DAYS, "2001-02-03"], [*DAYS, date(2001, 2, 3)]),
    ]:
        sql = f"select $1::date, $2::{kind}, $3::int, $4::{kind}"
        row = await pool.fetchrow(sql, "2031-01-01", value, 7, value)
        assert tuple(row) == (DAYS[0], expected or value, 7, expected or value), kind


async def test_rows_with_large_arrays_keep_their_order_and_class(pool):
    class Row(asyncpg.Record):
        pass

    lengths = [1, 150_000, 150_001, 0, 2, 150_000]
    sql = "select array(select generate_series(1, n)), n from unnest($1::int[]) n"
    rows = await pool.fetch(sql, lengths, record_class=Row)
    assert list(map(tuple, rows)) == [([*range(1, n + 1)], n) for n in lengths]
    assert set(map(type, rows)) == {Row}


async def test_a_fault_at_the_end_of_a_large_value_is_refused(pool):
    pairs = [[n, n] for n in range(16_383)]
    for kind, value in [
        ("text", TEXT + "\ud800"),
        ("int4[]", [*range(30_000), 1.5]),
        # Each part could be sound by itself, wherever they are cut.
        *(("int4[]", pairs[: 16_380 + n] + [[1, 2, 3]] * 6000) for n in range(3)),
    ]:
        with pytest.raises(asyncpg.DataError, match=r"argument \$1"):
            await pool.fetchval(f"select $1::{kind}", value)


async def test_every_call_takes_a_large_argument(pool):
    await pool.execute("create table blobs (data bytea)")
    insert = "insert into blobs values ($1)"
    await pool.execute(insert, BLOB)
    await pool.execute(insert, BLOB, autocommit=True)
    await pool.executemany(insert, [(b"",)] * 9 + [(BLOB,)] * 3)
    await pool.batch([trio_pgpool.Statement(insert, [BLOB])] * 2)
    count = "select count(*) from blobs where sha256(data) = $1"
    assert await pool.fetchval(count, hashlib.sha256(BLOB).digest()) == 7


async def test_other_tasks_run_while_a_large_array_is_encoded(pool):
    turns, turns_seen = 0, set()

    class Watched:
        def __index__(self):
            turns_seen.add(turns)
            return 1

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await trio.lowlevel.checkpoint()

    values = [Watched() if n % 1000 == 999 else 1 for n in range(60_000)]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(count_turns)
        assert await pool.fetchval("select cardinality($1::int[])", values) == len(values)
        nursery.cancel_scope.cancel()
    assert len(turns_seen) > 3


async def test_an_array_is_large_also_if_its_first_element_is_not(dsn):
    turns, turns_seen = 0, set()

    class Documents:
        loads = staticmethod(json.loads)

        @staticmethod
        def dumps(value):
            turns_seen.add(turns)
            return json.dumps(value)

    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await trio.lowlevel.checkpoint()

    values = [None] + ["x" * 10_000] * 100
    async with trio_pgpool.open_pool(dsn, size=1, json=Documents) as pool:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(count_turns)
            assert await pool.fetchval("select $1::jsonb[]", values) == values
            nursery.cancel_scope.cancel()
    assert len(turns_seen) > 3


async def test_rows_of_any_lengths_are_told_apart(pool):
    """Their bytes read like the messages around them."""
    noise = b"D\0\0\0\x0bC\0\0\0\x0dSELECT 1\x002\0\0\0\4d\0\0\0\5Z\0\0\0\5I" * 20
    for most in 3, 60, 700:
        lengths = [n * n % most for n in range(1500)]
        expected = [(noise[:length],) for length in lengths]
        sql = "select substr($1::bytea, 1, n) from unnest($2::int[]) n"
        assert list(map(tuple, await pool.fetch(sql, noise, lengths))) == expected
        assert list(map(tuple, await pool.fetchmany("select $1::bytea", expected))) == expected


async def test_a_large_str_is_a_document_like_a_small_one(dsn):
    async with trio_pgpool.open_pool(dsn, size=1, json=json) as pool:
        for text in "1", "1" * 300_000:
            for kind in "json", "jsonb":
                assert await pool.fetchval(f"select {kind}_typeof($1)", text) == "string"
