"""Lanes with `on_conflict`, the row that stops lanes, and time limits on a batch."""

import math
import random
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import asyncpg
import pytest
import trio
import trio.testing

from trio_pgpool import CommitUnknown, LaneError, open_lanes
from trio_pgpool._lanes import writer
from trio_pgpool.testing import temporary_server

from ..support import COMMIT, cancelled_at, kill_sessions, meanwhile, stored, until, waiting_for

COLUMNS = ["id", "note"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(writer, "_RETRY_DELAYS", (0.001, 0.01))


@pytest.mark.parametrize("on_conflict", ["update", "ignore"])
async def test_the_last_or_first_row_of_a_key_wins(dsn, admin, on_conflict):
    r = random.Random(1)
    rows = [(r.choice([int, float, Decimal])(r.randrange(500)), str(n)) for n in range(3000)]
    options = {"lanes": 3, "batch_rows": 300, "on_conflict": on_conflict}
    async with open_lanes(dsn, "items", COLUMNS, **options) as lanes:
        await lanes.send_many(rows[:1500])
        await lanes.flush()
        await kill_sessions(admin)
        await lanes.send_many(rows[1500:2900])
        for row in rows[2900:]:
            await lanes.send(row)
    assert lanes.statistics().rows_written == len(rows)
    wanted = dict(rows if on_conflict == "update" else reversed(rows))
    assert dict(await admin.fetch("table items")) == wanted


MOMENT = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("kind", "spellings"),
    [
        ("citext", lambda n: [f"a{n}", f"A{n}"]),
        ("char(9)", lambda n: [f"{n}", f"{n} "]),
        ("numeric(9,1)", lambda n: [n, n + 0.01]),
        ("numeric", lambda n: [f"{n}.1", Decimal(f"{n}.10")]),
        ("uuid", lambda n: [UUID(int=n), str(UUID(int=n)).upper()]),
        ("int[]", lambda n: [[n], (float(n),)]),
        (
            "timestamptz",
            lambda n: [
                MOMENT + timedelta(n) if n else math.inf,
                (MOMENT + timedelta(n)).astimezone(timezone(timedelta(hours=3))) if n else math.inf,
            ],
        ),
    ],
)
async def test_keys_are_equal_as_the_server_sees_it(pg_dsn, admin, kind, spellings):
    await admin.execute(f"create extension citext; create table t (k {kind} unique, n int)")
    keys = [key for n in range(20) for key in spellings(n)] + [None, None]
    rows = [(key, n) for n, key in enumerate(keys)]
    options = {"on_conflict": "update", "conflict_columns": ["k"], "lanes": 4}
    async with open_lanes(pg_dsn, "t", ["k", "n"], **options) as lanes:
        for one, other in zip(rows[::2], rows[1::2], strict=True):
            assert len(lanes._sharder.split([one, other])) == 1
        await lanes.send_many(rows)
    found = await admin.fetchval("select array_agg(n order by n) from t")
    assert found == [*range(1, 40, 2), 40, 41]  # NULLs are not equal


async def test_a_key_of_two_columns_one_an_identity(pg_dsn, admin):
    await admin.execute("""
        create table excluded (a int generated always as identity, "B" text, c int, d int default 7,
            primary key ("B", a))
    """)
    async with open_lanes(pg_dsn, "excluded", ["c", "a", "B"], on_conflict="update") as lanes:
        await lanes.send_many([(1, 5, "x"), (2, 5, "y"), (3, 5, "x"), (4, 6, "x")])
        await lanes.flush()
        await admin.execute("alter table excluded alter c type numeric")
        await lanes.send((4.5, 6, "x"))
    async with open_lanes(pg_dsn, "excluded", ["a", "B"], on_conflict="update") as lanes:
        await lanes.send_many([(5, "x"), (5, "x")])
    found = await admin.fetch("select * from excluded order by c")
    assert found == [(5, "y", 2, 7), (5, "x", 3, 7), (6, "x", 4.5, 7)]


async def test_only_a_row_that_differs_is_updated(pg_dsn, admin):
    await admin.execute("create table t (k int primary key, a numeric, b json)")
    versions = []
    async with open_lanes(pg_dsn, "t", ["k", "a", "b"], on_conflict="update") as lanes:
        for row in (1, "1.0", None), (1, "1.0", None), (1, "1.00", None), (1, "1.00", "[]"):
            await lanes.send(row)
            await lanes.flush()
            found = await admin.fetchrow("select k, a::text, b, xmin from t")
            assert found[:3] == row
            versions.append(found[3])
    assert versions[0] == versions[1] < versions[2] < versions[3]


async def test_a_wrong_key_is_refused_at_entry(pg_dsn):
    for table, columns, options, words in [
        ("items", COLUMNS, {"on_conflict": "replace"}, "must be"),
        ("items", COLUMNS, {"conflict_columns": ["id"]}, "give on_conflict"),
        ("items", ["note"], {"on_conflict": "update"}, '"id" must be among'),
        ("secrets", ["tenant"], {"on_conflict": "ignore"}, "no primary key"),
        ("items", COLUMNS, {"on_conflict": "ignore", "conflict_columns": ["note"]}, "no unique"),
    ]:
        with pytest.raises((ValueError, asyncpg.PostgresError), match=words):
            async with open_lanes(pg_dsn, table, columns, **options):
                pytest.fail("the block must not start")


async def test_a_cancelled_call_for_several_lanes_accepts_nothing(pg_dsn, admin):
    async with open_lanes(pg_dsn, "items", ["id"], batch_rows=5, on_conflict="ignore") as lanes:
        async with admin.transaction() as tx:
            await tx.execute("lock items")
            await lanes.send_many([(0,)] * 20)  # fills one lane
            await waiting_for(admin, "relation")
            async with cancelled_at(trio.testing.wait_all_tasks_blocked):
                await lanes.send_many([(n,) for n in range(1, 30)])
            assert lanes.statistics().rows_buffered == 20
        async with meanwhile(lanes.send_many, [(n,) for n in range(100, 200)]):
            await lanes.send_many([(n,) for n in range(200, 300)])
    assert await stored(admin) == [0, *range(100, 300)]


@pytest.mark.parametrize("on_conflict", ["update", "ignore"])
async def test_an_upsert_goes_on_after_a_lost_commit_even_if_it_changed_no_row(
    proxy, admin, on_conflict
):
    await admin.execute("insert into items values (1, 'a')")
    async with open_lanes(proxy.dsn, "items", COLUMNS, lanes=1, on_conflict=on_conflict) as lanes:
        proxy.lose_reply(COMMIT)
        await lanes.send((1, "b"))
        await lanes.flush()
        await lanes.send((2, "c"))
    assert (await stored(admin), lanes.statistics().commits_settled) == ([1, 2], 1)


async def test_an_upsert_whose_commit_cannot_be_settled_is_uncertain(pg_proxy, admin):
    with pytest.raises(LaneError) as caught:
        async with open_lanes(
            pg_proxy.dsn, "items", COLUMNS, lanes=1, on_conflict="update", grace=0.3
        ) as lanes:
            await lanes.send((0, "a"))
            await lanes.flush()
            commit = pg_proxy.hold_reply(COMMIT)
            await lanes.send_many(rows := [(1, "a"), (1, "b")])
            await commit.reached()
            pg_proxy.refuse()
            pg_proxy.cut()
    error = caught.value
    assert isinstance(error.__cause__, CommitUnknown)
    assert (error.uncertain, error.unwritten, error.bad_row) == (rows, [], None)


@pytest.mark.parametrize("on_conflict", [None, "update"])
async def test_the_error_has_the_bad_row(dsn, admin, on_conflict):
    await admin.execute("""
        insert into items values (1);
        create table t (n int primary key, item int references items, code varchar(2) unique)
    """)
    good = [(n, 1, None) for n in range(1500)]
    good[0] = (0, 1, "a")
    for bad in (2**40, 1, ""), (0.5, 1, ""), (-1, 1, "long"), (-1, 2, ""), (-1, 1, "a"):
        rows = [*good[:1234], bad, *good[1234:]]
        with pytest.raises(LaneError) as caught:
            async with open_lanes(
                dsn, "t", ["n", "item", "code"], lanes=1, on_conflict=on_conflict
            ) as lanes:
                await lanes.send_many(rows)
        assert (caught.value.bad_row, caught.value.unwritten) == (bad, rows)
    assert await admin.fetchval("select count(*) from t") == 0


@pytest.mark.parametrize("limit", ["lock_timeout", "statement_timeout"])
@pytest.mark.parametrize("on_conflict", [None, "update"])
async def test_a_batch_that_timed_out_on_a_lock_is_sent_again(dsn, admin, limit, on_conflict):
    options = {"settings": {limit: "100ms"}, "on_conflict": on_conflict}
    async with open_lanes(dsn, "items", ["id"], **options) as lanes, admin.transaction() as tx:
        await tx.execute("lock items in share mode")
        await lanes.send((1,))
        await until(lambda: lanes.statistics().retries > 1)
    assert await stored(admin) == [1]


async def test_a_batch_that_always_outlasts_statement_timeout_stops_the_lanes(pg_dsn, admin):
    await admin.execute("""
        create function slow() returns trigger language plpgsql
        as $$ begin perform pg_sleep(600); end $$;
        create trigger slow before insert on items for each row execute function slow();
    """)
    with pytest.raises(LaneError, match="statement timeout") as caught:
        async with open_lanes(pg_dsn, "items", ["id"], settings={"statement_timeout": 50}) as lanes:
            await lanes.send((1,))
    assert caught.value.unwritten == [(1,)]


async def test_a_trigger_that_says_read_only_stops_the_lanes(dsn, admin):
    await admin.execute("""
        create function refuse() returns trigger language plpgsql
        as $$ begin raise 'archived' using errcode = '25006'; end $$;
        create trigger refuse before insert on items for each row execute function refuse();
    """)
    with pytest.raises(LaneError, match="archived"), trio.fail_after(30):
        async with open_lanes(dsn, "items", ["id"]) as lanes:
            await lanes.send((1,))
    assert lanes.statistics().retries == 0


async def test_lanes_wait_while_the_only_server_is_read_only():
    def set_read_only(value):
        server.sql(f"alter system set default_transaction_read_only = {value}")
        server.sql("select pg_reload_conf()")
        return until(lambda: server.sql("show default_transaction_read_only") == value)

    with temporary_server() as server:
        server.sql("create table t (n int primary key)")
        async with open_lanes(server.url(), "t", ["n"]) as early:
            await set_read_only("on")
            async with open_lanes(server.url(), "t", ["n"], on_conflict="ignore") as late:
                await early.send((1,))
                await late.send((2,))
                await until(lambda: min(one.statistics().retries for one in (early, late)) > 12)
                await set_read_only("off")
        assert server.sql("select sum(n) from t") == "3"


async def test_a_deferrable_key_is_refused_at_entry(pg_dsn, admin):
    await admin.execute("create table late (a int primary key, b int, unique (b) deferrable)")
    with pytest.raises(ValueError, match="deferrable late_b_key"):
        async with open_lanes(
            pg_dsn, "late", ["a", "b"], on_conflict="ignore", conflict_columns=["b"]
        ):
            pass
    async with open_lanes(pg_dsn, "late", ["a", "b"], on_conflict="update") as lanes:
        await lanes.send((1, 2))
    assert await admin.fetch("table late") == [(1, 2)]
