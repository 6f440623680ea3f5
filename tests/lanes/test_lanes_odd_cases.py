"""Lanes with odd values, and lanes that cannot make progress."""

import json
from datetime import UTC, date, datetime, timedelta, timezone
from types import MappingProxyType
from zoneinfo import ZoneInfo

import asyncpg
import pytest
import trio

from trio_pgpool import ConnectError, LaneError, open_lanes

from ..support import meanwhile, until, waiting_for


async def test_send_nowait_is_not_refused_because_another_task_sends(pg_dsn, admin):
    async def send():
        for n in range(100):
            await lanes.send((n, None))

    async with open_lanes(pg_dsn, "items", ["id", "note"], lanes=1) as lanes, meanwhile(send):
        for n in range(100, 200):
            lanes.send_nowait((n, None))
            await trio.lowlevel.checkpoint()
    assert await admin.fetchval("select count(*) from items") == 200


async def test_values_that_the_pool_returns_can_be_sent(pg_dsn, admin):
    await admin.execute("""
        create table shapes (p point, b box, g polygon, i items, j items, r int4range, l bytea[]);
        insert into shapes values
            ('1,2', '1,1,0,0', '0,0,1,1,2,0', '(1,a)', '(2,b)', '[1,3)', '{x}');
    """)
    row = await admin.fetchrow("table shapes")
    async with open_lanes(pg_dsn, "shapes", list(row.keys())) as lanes:
        await lanes.send(row)
        await lanes.send([*row[:4], MappingProxyType(dict(row["j"])), row["r"], [memoryview(b"x")]])
    assert await admin.fetchval("select count(*) from shapes s group by s::text") == 3


async def test_a_value_for_a_custom_codec_is_copied(pg_dsn, admin):
    async def setup(types):
        await types.set_type_codec(
            "text",
            schema="pg_catalog",
            format="binary",
            encoder=lambda value: json.dumps(value).encode(),
            decoder=bytes.decode,
        )

    async with open_lanes(pg_dsn, "items", ["id", "note"], setup=setup) as lanes:
        lanes.send_nowait((1, value := ["sent"]))
        value.append("later")
    assert await admin.fetchval("select note from items") == '["sent"]'


async def test_columns_without_an_order_are_refused(pg_dsn):
    with pytest.raises(TypeError, match="no order"):
        async with open_lanes(pg_dsn, "items", {"id", "note"}):
            pass


async def test_entry_does_not_wait_for_ever(pg_dsn, admin):
    async with admin.transaction() as tx:
        await tx.execute("lock items")
        with pytest.raises(ConnectError, match="the table is locked"):
            async with open_lanes(pg_dsn, "items", ["id"], grace=0.05):
                pass


async def test_a_batch_that_keeps_failing_says_why(pg_dsn, admin, caplog):
    await admin.execute("""
        create function refuse() returns trigger language plpgsql
        as $$ begin raise 'not today' using errcode = '40001'; end $$;
        create trigger refuse before insert on items for each row execute function refuse();
    """)
    with pytest.raises(LaneError, match="not today"):
        async with open_lanes(pg_dsn, "items", ["id"], grace=1) as lanes:
            await lanes.send((1,))
            await until(lambda: lanes.statistics().retries > 1)
            raise KeyError
    assert caplog.text.count("will be sent again: SerializationError (40001)") == 1
    assert "not today" not in caplog.text  # a trigger's message may quote the row


@pytest.mark.parametrize("other_lane_commits", [False, True])
async def test_the_reason_outlasts_an_attempt_that_closing_ends(pg_dsn, admin, other_lane_commits):
    await admin.execute("""
        create sequence attempts;
        create function refuse() returns trigger language plpgsql as $$ begin
            if nextval('attempts') = 1 then raise 'not today' using errcode = '40001'; end if;
            perform pg_sleep(600);
        end $$;
        create trigger refuse before insert on items
        for each row when (new.id = 1) execute function refuse();
    """)
    with pytest.raises(LaneError, match="not today") as caught:
        async with open_lanes(pg_dsn, "items", ["id"], grace=1) as lanes:
            await lanes.send((1,))
            await waiting_for(admin)
            if other_lane_commits:
                await lanes.send((2,))
                await until(lambda: lanes.statistics().rows_written)
            raise KeyError
    assert caught.value.unwritten == [(1,)]


async def test_an_outage_that_began_between_batches_is_named(pg_proxy, caplog):
    with pytest.raises(LaneError, match=f"while logins were failing.*{pg_proxy.port}") as caught:
        async with open_lanes(pg_proxy.dsn, "items", ["id"], lanes=1, grace=1) as lanes:
            pg_proxy.refuse()
            pg_proxy.cut()
            await until(lambda: "trying again" in caplog.text)
            await lanes.send((1,))
            raise KeyError
    assert caught.value.unwritten == [(1,)]


@pytest.mark.parametrize("sqlstate", ["08006", "40003"])
async def test_an_error_that_leaves_a_commit_in_doubt_is_logged_without_its_text(
    pg_dsn, admin, caplog, sqlstate
):
    await admin.execute(f"""
        create function refuse() returns trigger language plpgsql
        as $$ begin raise 'not %', new.note using errcode = '{sqlstate}'; end $$;
        create constraint trigger refuse after insert on items
        initially deferred for each row execute function refuse();
    """)
    with pytest.raises(LaneError) as caught:
        async with open_lanes(pg_dsn, "items", ["id", "note"], lanes=1) as lanes:
            await lanes.send((1, "hush-hush"))
    assert "hush-hush" in str(caught.value.__cause__.__cause__)
    assert sqlstate in caplog.text
    assert "hush-hush" not in caplog.text


async def test_the_blocks_own_error_is_the_cause_also_after_a_bad_row(pg_dsn):
    with pytest.raises(LaneError, match="null value") as caught:
        async with open_lanes(pg_dsn, "items", ["id"]) as lanes:
            await lanes.send((None,))
            raise KeyError
    assert isinstance(caught.value.__cause__, KeyError)


async def test_a_short_composite_value_is_a_bad_row_and_not_tried_for_ever(pg_dsn, admin):
    await admin.execute("create table pairs (pair items)")
    with pytest.raises(LaneError, match="wrong number of columns") as caught:
        async with open_lanes(pg_dsn, "pairs", ["pair"]) as lanes:
            await lanes.send([(1,)])
    assert isinstance(caught.value.__cause__, asyncpg.DatatypeMismatchError)


@pytest.mark.parametrize("batch_rows", [1, 8, 100])
async def test_lanes_store_a_timestamp_as_a_statement_does(pg_dsn, admin, batch_rows):
    stamps = [
        datetime(2026, 1, 2, 3, 4, 5, 678901, UTC),
        datetime(1999, 12, 31, 23, 59, 59, 999999, UTC),
        datetime(2, 1, 2, tzinfo=timezone(timedelta(hours=5, seconds=1))),
        datetime(9998, 12, 30, 0, 0, 0, 1, timezone(-timedelta(hours=11))),
        datetime(1970, 1, 1, tzinfo=UTC),
        datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin")),
        datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1),
        datetime(2026, 3, 29, 2, 30, tzinfo=ZoneInfo("Europe/Berlin")),
        *[None, datetime(2026, 1, 1), date(2026, 1, 1), datetime.max, datetime.min],
        *[datetime.max.replace(tzinfo=UTC), datetime.min.replace(tzinfo=UTC)],
    ]
    rows = [(stamps[0], n, stamp) for n, stamp in enumerate(stamps)]
    await admin.execute("""
        create table sent (first timestamptz, "N" int, at timestamptz);
        create table bound (like sent)
    """)
    await admin.executemany("insert into bound values ($1, $2, $3)", rows)
    async with open_lanes(pg_dsn, "sent", ["first", "N", "at"], batch_rows=batch_rows) as lanes:
        await lanes.send_many(rows)
    read = 'select t::text from {} t order by "N"'
    assert await admin.fetch(read.format("sent")) == await admin.fetch(read.format("bound"))


async def test_a_number_is_no_timestamp(pg_dsn, admin):
    await admin.execute("create table sent (at timestamptz)")
    with pytest.raises(LaneError, match="datetime"):
        async with open_lanes(pg_dsn, "sent", ["at"]) as lanes:
            await lanes.send([1])
