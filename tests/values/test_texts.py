"""Text for a date, a time, an interval or a range is stored as the server reads that literal."""

from datetime import UTC, date, datetime, time, timedelta

import asyncpg
import pytest

from trio_pgpool import LaneError, open_lanes, open_pool

from .ways import (
    WAYS,
    by_argument,
    by_copy,
    by_lanes,
    check_refused,
    check_stored,
    make_table,
    take_texts,
)

OPTIONS = {"settings": {"datestyle": "ISO, DMY", "timezone": "Asia/Tokyo"}}
DAY = date(2031, 5, 4)
MOMENT = datetime(2031, 5, 4, tzinfo=UTC)


async def test_text_is_read_by_the_server_also_among_objects(dsn):
    async with open_pool(dsn, size=1, **OPTIONS) as pool:
        await pool.execute("create domain day as date; create type stay as (who text, since day)")
        for kind, pairs in {
            "day": [(DAY, "2031-05-04"), ("03/04/2031", "2031-04-03"), (None, None)],
            "time": [("1:02 pm", "13:02:00"), (time(1), "01:00:00"), ("24:00", "24:00:00")],
            "timetz": [("12:00", "12:00:00+09")],
            "timestamp": [("infinity", "infinity"), ("2031-05-04T01:02Z", "2031-05-04 01:02:00")],
            "timestamptz": [
                (MOMENT, "2031-05-04 09:00:00+09"),
                ("2031-05-04", "2031-05-04 00:00:00+09"),
            ],
            "interval": [("1 month", "1 mon"), (timedelta(1), "1 day"), ("P1Y", "1 year")],
            "int4range": [("[1,5]", "[1,6)"), ((1, 2), "[1,3)"), ("empty", "empty")],
            "daterange": [((DAY, "5/5/2031"), "[2031-05-04,2031-05-06)")],
            "int4multirange": [("{[1,2]}", "{[1,3)}"), (["[1,2)", (4, 5)], "{[1,2),[4,6)}")],
            "date[]": [
                ([DAY], "{2031-05-04}"),
                ([[DAY, None], [None, "epoch"]], "{{2031-05-04,NULL},{NULL,1970-01-01}}"),
            ],
            "int4range[]": [(["[1,2)", (4, 5)], '{"[1,2)","[4,6)"}')],
            "stay": [(("a\\\t", "May 4, 2031"), '("a\\\\\t",2031-05-04)')],
        }.items():
            await check_stored(pool, dsn, kind, *map(list, zip(*pairs, strict=True)), **OPTIONS)


async def test_text_follows_the_settings_of_its_own_call(pool):
    query = "select $1::int, $2::date, $3::text, $4::timestamptz"
    for style, day in ("MDY", DAY), ("DMY", date(2031, 4, 5)):
        settings = {"datestyle": f"ISO, {style}", "timezone": "Asia/Tokyo"}
        row = await pool.fetchrow(
            query, None, "5/4/2031", "é", "2031-05-04 9:00", settings=settings
        )
        assert row == (None, day, "é", MOMENT)
    async with pool.transaction() as tx:
        assert [row async for row in tx.cursor("select $1::date", "2031-05-04")] == [(DAY,)]
    assert await pool.fetchval("select $1::date", "2031-05-04", autocommit=True) == DAY


async def test_bad_text_is_refused(pool, dsn):
    for kind, value in ("date", "2031-02-30"), ("date[]", ['epoch","epoch']), ("int4range", "[1"):
        await make_table(pool, kind)
        for way in WAYS:
            with pytest.raises(asyncpg.DataError, match=r'"2031-02-30"|epoch|"\[1"'):
                await way(pool, dsn, [(0, None), (1, value)])
            assert await take_texts(pool) == []
    for kind, values, words in [
        ("interval day", ["3", "1 year 3", "1 year,3", "3,"], "no unit"),
        ("date", ["epoch\0"], "NUL"),
        ("int4multirange", [[""], ["[1,2),[3,4)"]], "one range"),
    ]:
        await check_refused(pool, dsn, kind, values, words, ways=[by_argument, by_copy])


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_copy_takes_text_after_many_objects(pool, is_async):
    await make_table(pool, "timestamptz[]")
    rows = [(n, [MOMENT] if n % 2000 < 1999 else ["2031-05-04Z"]) for n in range(5000)]

    async def coming():
        for row in rows:
            yield row

    async def copy():
        async with pool.transaction() as tx:
            records = coming() if is_async else iter(rows)
            return await tx.copy_records_to_table("t", records=records, columns=["n", "v"])

    assert await copy() == "COPY 5000"
    assert await pool.fetch("delete from t returning n, v") == [(n, [MOMENT]) for n in range(5000)]
    rows.append((5000, ["never"]))
    with pytest.raises(asyncpg.DataError, match="never"):
        await copy()
    assert await take_texts(pool) == []


async def test_lanes_name_the_row_with_bad_text(pool, dsn):
    await make_table(pool, "date")
    with pytest.raises(LaneError) as caught:
        async with open_lanes(dsn, "t", ["n", "v"], lanes=1) as lanes:
            await lanes.send_many([*enumerate([DAY] * 99), (99, "epoch"), (100, "never")])
    assert caught.value.bad_row == (100, "never")


async def test_copy_refuses_text_beside_a_binary_codec(dsn):
    async def setup(types):
        await types.set_type_codec(
            "int4", schema="pg_catalog", encoder=int32, decoder=bytes, format="binary"
        )

    def int32(number):
        return number.to_bytes(4)

    async with open_pool(dsn, size=1, setup=setup) as pool:
        ways = [by_copy, by_lanes]
        await check_refused(pool, dsn, "date", ["epoch"], "binary codec", ways, setup=setup)


async def test_the_last_row_wins_whether_its_key_is_text_or_an_object(pool, dsn):
    await pool.execute("create table days (day date primary key, at timestamptz, n int)")
    days = [DAY + timedelta(n) for n in range(20)]
    spellings = [(str, str), (lambda day: day, lambda moment: moment)] * 3
    async with open_lanes(dsn, "days", ["day", "at", "n"], lanes=4, on_conflict="update") as lanes:
        for count in 5, 6:
            for day in days:
                for n, (spell_day, spell_moment) in enumerate(spellings[:count]):
                    await lanes.send((spell_day(day), spell_moment(MOMENT), n))
            await lanes.flush()
            found = await pool.fetch("select * from days order by day")
            assert found == [(day, MOMENT, count - 1) for day in days]
