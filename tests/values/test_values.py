"""The values that asyncpg alone would cut or bend, by every way to write them."""

import copy
import dataclasses
import enum
import json
import math
import pickle
import re
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import asyncpg
import orjson
import pytest

from trio_pgpool import open_lanes, open_pool

from .ways import WAYS, by_argument, by_copy, check_refused, check_stored, make_table, take_texts

NOON = datetime(2026, 1, 15, 12)


class Level(enum.IntEnum):
    HIGH = 3


async def test_numbers_are_stored_as_given(pool, dsn):
    whole = [12.0, Decimal("1E+2"), Level.HIGH, Fraction(12, 2)]
    await check_stored(pool, dsn, "bigint", whole, ["12", "100", "3", "6"])
    await check_stored(pool, dsn, "numeric(10,2)", [2.675], ["2.68"])
    await check_stored(pool, dsn, "numrange", [(0.1, "0.20")], ["[0.1,0.20]"])


async def test_a_refusal_names_its_place_and_its_cause(pool, dsn):
    await check_refused(pool, dsn, "bigint", [19.99 * 100], "not exactly")
    await check_refused(pool, dsn, "numeric", [Decimal("1E+131072")], "out of range")
    latin = '<?xml version="1.0" encoding="ISO-8859-1"?><a>é</a>'
    await check_refused(pool, dsn, "xml", [latin], "declares the encoding")
    await check_refused(pool, dsn, "timestamp", [NOON.replace(tzinfo=UTC)], "has a time zone")
    with pytest.raises(asyncpg.DataError, match=r"\$1.*::numeric"):
        await pool.fetchval("select 100 * $1", Decimal("0.19"))
    with pytest.raises(asyncpg.InterfaceError, match="expects 2 arguments"):
        await pool.fetchval("select $1::int + $2::int", 1.5)


async def test_what_would_be_bent_is_refused(admin, pg_dsn):
    await admin.execute("create domain cents as int; create type pair as (a cents, b text)")
    for kind, values in {
        "int": [True, UUID(int=1), Decimal("1E+999999999")],
        "bigint": [2.0**62, math.nan],
        "oid": [1.5],
        "real": [1e-50],
        "float8": [Decimal("1E-400"), Decimal("1E+400"), 1j, True],
        "numeric": [10**131072, "1_0", True, "NaN12", "-NaN"],
        "date": [NOON],
        "time": [time(1, tzinfo=UTC), NOON],
        "timetz": [time(1)],
        "inet": [1, "fe80::1%eth0"],
        "point": [(1, 2, 3), b"ab"],
        "tid": [(2**32, 1)],
        "cents[]": [[1.5], {1: 2}, [[[1, 2], [3, 4]], [[5], [6, 7, 8]]], [1, [2]]],
        "int4range": [(1, 2.5), asyncpg.Range(0.5, 2)],
        "int4multirange": [[(1, 2.5)]],
        "pair": [(1.5, ""), {"a": 1.5}, {"c": 1}, (1, "", 2), {1, "a"}],
    }.items():
        await check_refused(admin, pg_dsn, kind, values, ways=[by_argument, by_copy])


async def test_numpys_scalars(admin, pg_dsn):
    numpy = pytest.importorskip("numpy")
    await check_refused(
        admin, pg_dsn, "bytea", [numpy.array([b"a"], dtype=object), numpy.zeros(1, [("a", "O")])]
    )
    await check_stored(admin, pg_dsn, "int", [numpy.int8(4), numpy.float32(5)], ["4", "5"])
    await check_stored(admin, pg_dsn, "numeric[]", [numpy.array([[0.1], [2]])], ["{{0.1},{2.0}}"])
    await check_stored(admin, pg_dsn, "bool[]", [numpy.array([True, False])], ["{t,f}"])
    await check_refused(admin, pg_dsn, "date", [numpy.datetime64("NaT", "s")], "None for NULL")
    for kind, values in {
        "int": [numpy.True_, numpy.float32(1.5), numpy.timedelta64(1, "ns")],
        "float8": [numpy.complex128(1j)],
        "bytea": [numpy.int64(1), numpy.str_("a")],
    }.items():
        await check_refused(admin, pg_dsn, kind, values, ways=[by_argument, by_copy])


async def test_a_naive_time_is_taken_only_where_both_zones_agree(dsn, machine_zone):
    machine_zone("America/New_York")
    options = {"settings": {"timezone": "UTC"}}
    async with open_pool(dsn, size=1, **options) as pool:
        await check_refused(pool, dsn, "timestamptz", [NOON], "EST/EDT", **options)
        await check_refused(pool, dsn, "timestamptz[]", [[NOON.date()]], "(UTC", **options)
        for name in "america/toronto", "-5", "<-05>+05", "EST5EDT":
            found = await pool.fetchval("select $1::timestamptz", NOON, settings={"timezone": name})
            assert found == NOON.replace(hour=17, tzinfo=UTC)
    options = {"settings": {"timezone": "America/New_York"}}
    twice = datetime(2026, 11, 1, 1, 30)  # Python means the first, and PostgreSQL the second
    async with open_pool(dsn, size=1, **options) as pool:
        values = [NOON, date(2026, 7, 1), twice.replace(fold=1)]
        texts = ["2026-01-15 12:00:00-05", "2026-07-01 00:00:00-04", "2026-11-01 01:30:00-05"]
        await check_stored(pool, dsn, "timestamptz", values, texts, **options)
        await check_refused(pool, dsn, "timestamptz", [twice], ways=[by_argument])


async def test_infinity_and_months_survive_a_copy_of_the_value(pool):
    row = await pool.fetchrow("select 'infinity'::date, '-infinity'::timestamptz, interval '1 mon'")
    for values in copy.deepcopy(tuple(row)), pickle.loads(pickle.dumps(tuple(row))):
        texts = "select $1::date::text, $2::timestamptz::text, $3::interval::text"
        assert await pool.fetchrow(texts, *values) == ("infinity", "-infinity", "1 mon")
    assert row[2] == timedelta(days=30)
    for beyond in "date '10000-01-01'", "timestamp '0001-01-01 BC'", "time '24:00'":
        with pytest.raises(asyncpg.DataError, match="cannot hold"):
            await pool.fetchval(f"select {beyond}")


async def test_an_infinite_interval_where_the_server_has_one(admin, pg_dsn):
    if int(await admin.fetchval("show server_version_num")) < 170000:
        await check_refused(admin, pg_dsn, "interval", [math.inf], "needs PostgreSQL 17")
    else:
        values = [math.inf, await admin.fetchval("select interval '-infinity'")]
        await check_stored(admin, pg_dsn, "interval", values, ["infinity", "-infinity"])


async def test_the_manuals_update_mends_rows_that_were_stored_as_infinity(admin):
    page = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    await admin.execute("""
        create table contracts (ends date, ends_at timestamptz);
        insert into contracts values ('infinity', 'infinity'), ('-infinity', '-infinity'),
            ('2020-01-01', '2020-01-01 00:00+00'), (null, null)
    """)
    await admin.execute(re.search(r"```postgresql\n(.*?)```", page, re.DOTALL)[1])
    for day, moment in (
        (date.max, datetime.max),
        (date.min, datetime.min),
        [datetime(2020, 1, 1)] * 2,
    ):
        count = "select count(*) from contracts where ends = $1 and ends_at = $2"
        assert await admin.fetchval(count, day, moment.replace(tzinfo=UTC)) == 1


@pytest.mark.parametrize("library", [json, orjson])
async def test_json_is_a_python_value_everywhere(dsn, library):
    documents = [{"a": [1, None, "é\\\n"]}, [1, [2]], "text", 1.5, False, None]
    texts = ['{"a": [1, null, "é\\\\\\n"]}', "[1, [2]]", '"text"', "1.5", "false", None]
    async with open_pool(dsn, size=1, json=library) as pool:
        await pool.execute("create domain doc as jsonb; create type boxed as (j json, d doc[])")
        await check_stored(pool, dsn, "doc", documents, texts, json=library)
        lists = [[[1, 2], [3, 4], None]]
        await check_stored(pool, dsn, "jsonb[]", lists, ['{"[1, 2]","[3, 4]",NULL}'], json=library)
        await check_refused(pool, dsn, "json", [{1j}], json=library)
        row = await pool.fetchrow(
            "select $1::json, $2::json[], $3::boxed, row($1::json, 'null'::jsonb)",
            *[documents[0], documents, ([1], documents)],
        )
        assert row == (documents[0], documents, ([1], documents), (documents[0], None))


async def test_orjson_takes_a_uuid_that_was_read(dsn):
    holder = dataclasses.make_dataclass("Holder", ["id"], frozen=True)
    async with open_pool(dsn, size=1, json=orjson) as pool:
        read = await pool.fetchval("select $1::uuid", UUID(int=1))
        assert read == UUID(int=1)
        texts = [f'"{read}"', f'{{"a": [["{read}"], {{"id": "{read}"}}]}}']
        values = [read, {"a": [(read,), holder(read)]}]
        await check_stored(pool, dsn, "jsonb", values, texts, json=orjson)


async def test_a_composite_may_hold_a_domain_with_a_built_in_codec(dsn, admin):
    await admin.execute("""
        create domain blob as text; create domain inner_blob as blob;
        create type boxed as (a blob, b inner_blob, c blob[])
    """)

    async def setup(types):
        await types.set_builtin_type_codec("blob", codec_name="bytea")

    value = (b"a", b"b", [b"c"])
    async with open_pool(dsn, size=1, setup=setup) as pool:
        assert await pool.fetchval("select $1::boxed", value) == value
        await check_stored(pool, dsn, "boxed", [value], ["(a,b,{c})"], setup=setup)


async def test_a_codec_from_setup_wins(pg_dsn):
    async def setup(types):
        for name in "jsonb", "date", "int8":
            await types.set_type_codec(name, schema="pg_catalog", encoder=str, decoder=str)
        await types.set_type_codec(
            "interval", schema="pg_catalog", encoder=list, decoder=list, format="tuple"
        )

    options = {"setup": setup, "json": json}
    async with open_pool(pg_dsn, size=1, **options) as pool:
        row = await pool.fetchrow(
            "select $1::jsonb, $2::json, $3::date[], $4::int8", "[1]", "[1]", ["epoch"], "7"
        )
        assert row == ("[1]", "[1]", ["1970-01-01"], "7")
        await check_stored(pool, pg_dsn, "date", ["epoch"], ["1970-01-01"], **options)
        await check_stored(pool, pg_dsn, "jsonb", ["[1]"], ["[1]"], **options)
        await check_stored(pool, pg_dsn, "interval", [(1, 2, 0)], ["1 mon 2 days"], **options)


async def test_a_tuple_codec_for_a_composite_type(dsn, admin):
    await admin.execute("create type mood as enum ('ok'); create type pair as (a int[], b mood)")

    async def setup(types):
        await types.set_type_codec(
            "pair",
            encoder=lambda value: ([value.real, value.imag], "ok"),
            decoder=lambda fields: complex(*fields[0]),
            format="tuple",
        )

    async with open_pool(dsn, size=1, setup=setup) as pool:
        assert await pool.fetchrow("select $1::pair, $2::pair[]", 1j, [2j]) == (1j, [2j])
        await check_stored(pool, dsn, "pair", [1 + 2j], ['("{1,2}",ok)'], setup=setup)
        await check_refused(pool, dsn, "pair", [1.5j], ways=[by_argument])
        assert await pool.fetchval("select $1::pair", 3j) == 3j


async def test_types_that_asyncpg_knows_only_as_text(dsn, admin):
    await admin.execute("""
        create extension citext; create extension ltree; create extension hstore;
        create extension seg; create type priced as (name citext, price money)
    """)

    async def setup(types):
        await types.set_builtin_type_codec("hstore", codec_name="pg_contrib.hstore")

    options = {"setup": setup, "settings": {"lc_monetary": "C"}}
    async with open_pool(dsn, size=1, **options) as pool:
        for kind, value, text in [
            ("citext[]", ["Ab\t", "NULL"], '{"Ab\t","NULL"}'),
            ("ltree", "a.b", "a.b"),
            ("money", "1.50", "$1.50"),
            ("tsvector[]", ["NULL"], "{'NULL'}"),
            ("seg", "1 .. 2", "1 .. 2"),  # the server has no binary form either
            ("hstore", {'a"': None}, '"a\\""=>NULL'),
        ]:
            await check_stored(pool, dsn, kind, [value, None], [text, None], **options)
        await check_stored(pool, dsn, "priced", [("A", "2")], ["(A,$2.00)"], **options)
        row = await pool.fetchrow("""
            select row('A'::citext, 'a.b'::ltree, 'c', null::money), ('A', null)::priced,
                1::money, array[1::money], 'a.b'::ltree
        """)
        assert row == (("A", "a.b", "c", None), ("A", None), "$1.00", ["$1.00"], "a.b")
        for inside in "1::money", "array[1::money]", "'t'::regclass", "('A', 1)::priced":
            with pytest.raises(asyncpg.UnsupportedClientFeatureError, match="cast it to text"):
                await pool.fetchval(f"select row({inside})")


async def test_a_binary_codec_works_beside_citext_but_not_beside_money(pg_dsn, admin):
    async def setup(types):
        await types.set_type_codec(
            "int2", schema="pg_catalog", encoder=bytes, decoder=list, format="binary"
        )

    await admin.execute("create extension citext; create table b (a int2, b citext, c money)")
    async with open_lanes(pg_dsn, "b", ["a", "b"], setup=setup) as lanes:
        await lanes.send(([1, 2], "B"))
    assert await admin.fetch("table b") == [(258, "B", None)]
    with pytest.raises(asyncpg.UnsupportedClientFeatureError, match="format='text'"):
        async with open_lanes(pg_dsn, "b", ["a", "c"], setup=setup):
            pytest.fail("the block must not start")


async def test_copy_leaves_out_generated_columns_and_takes_a_generator(pool, dsn):
    await pool.execute("create table g (a int, b int generated always as (a * 2) stored, c text)")
    async with pool.transaction() as tx:
        await tx.copy_records_to_table("g", records=[(1, "x")])
        await tx.copy_records_to_table("g", records=[("y", 2)], columns=(name for name in "ca"))
        await tx.copy_to_table("g", source=b"z\t3\n", columns=(name for name in "ca"))
    async with open_lanes(dsn, "g", (name for name in "ca")) as lanes:
        await lanes.send(("w", 4))
    assert await pool.fetch("table g") == [(1, 2, "x"), (2, 4, "y"), (3, 6, "z"), (4, 8, "w")]


@pytest.mark.parametrize("on_conflict", [None, "update"])
async def test_lanes_follow_a_change_of_a_composites_fields(pool, dsn, admin, on_conflict):
    await admin.execute("create type person as (nick text, email text)")
    await make_table(admin, "person")
    async with open_lanes(dsn, "t", ["n", "v"], lanes=1, on_conflict=on_conflict) as lanes:
        await lanes.send((0, {"email": "e"}))
        await lanes.flush()
        await admin.execute("alter type person drop attribute nick, add attribute hash text")
        await lanes.send((1, {"email": "e"}))
    assert await take_texts(admin) == ["(e,)"] * 2


async def test_a_copy_fails_if_a_composites_fields_change_under_it(pool, admin):
    await admin.execute("create type person as (nick text, email text)")
    await make_table(admin, "person")

    async def records():
        await admin.execute("alter type person drop attribute nick, add attribute hash text")
        yield 0, {"email": "e"}

    with pytest.raises(asyncpg.InvalidCachedStatementError):
        await by_copy(pool, None, records())
    for way in WAYS[:4]:
        await way(pool, None, [(0, {"email": "e"})])
        assert await take_texts(admin) == ["(e,)"]
