"""Every accepted row is in the table once or comes back in LaneError, and keys keep their order."""

import json
import os
import subprocess
import sys

import asyncpg
import pytest
import trio
import trio.testing

from trio_pgpool import CommitUnknown, LaneError, open_lanes, open_pool
from trio_pgpool.testing import temporary_server

from ..support import COMMIT, cancelled_at, kill_sessions, meanwhile, until, waiting_for

TICKS = "create table ticks (arrival bigserial, key text, n int check (n >= 0))"
KEYS = "abcdefgh"
ROWS = [(key, n) for n in range(250) for key in KEYS]
blocked = trio.testing.wait_all_tasks_blocked


@pytest.fixture
async def ticks(admin):
    await admin.execute(TICKS)
    return admin


def lanes_to(dsn, **options):
    return open_lanes(dsn, "ticks", ["key", "n"], **{"batch_rows": 100} | options)


async def feed(lanes, rows, accepted):
    for row in rows:
        await lanes.send(row, key=row[0])
        accepted.append(row)


async def table(pool):
    return [tuple(row) for row in await pool.fetch("select key, n from ticks order by arrival")]


def by_key(rows):
    return {key: [n for owner, n in rows if owner == key] for key in KEYS}


async def check(pool, accepted, error=None):
    written = await table(pool)
    if error is not None:
        landed = set(written)
        written += [row for row in error.uncertain if row not in landed] + error.unwritten
    assert by_key(written) == by_key(accepted)


async def test_rows_arrive_once_and_in_order_by_every_call(dsn, ticks):
    async with lanes_to(dsn, lanes=3) as lanes:
        await feed(lanes, ROWS[:1000], [])
        for key in KEYS:
            await lanes.send_many((row for row in ROWS[1000:-8] if row[0] == key), key=key)
        await lanes.flush()
        assert len(await table(ticks)) == len(ROWS) - 8
        for row in ROWS[-8:]:
            lanes.send_nowait(row, key=row[0])
        assert lanes.statistics().rows_buffered == 8
    await check(ticks, ROWS)
    sizes = "select max(count), count(*) from (select count(*) from ticks group by xmin::text) t"
    largest, batches = await ticks.fetchrow(sizes)
    now = lanes.statistics()
    assert (now.rows_buffered, now.rows_written, now.batches, now.retries) == (0, 2000, batches, 0)
    assert largest <= 100
    with pytest.raises(trio.ClosedResourceError):
        await lanes.send(("a", 1))


async def test_a_batch_goes_when_it_is_full_or_old_enough(pg_dsn, ticks):
    async with lanes_to(pg_dsn, max_delay=600) as lanes:
        await lanes.send_many(ROWS[:101], key=1)
        await until(lambda: lanes.statistics().rows_written)
        await blocked(0.05)
        assert lanes.statistics().rows_written == 100
    async with lanes_to(pg_dsn, max_delay=0.01) as lanes:
        await lanes.send(("a", 1))
        await until(lambda: lanes.statistics().rows_written)


async def test_a_dead_server_holds_senders_back_and_a_cancelled_send_accepts_nothing(
    pg_proxy, ticks
):
    accepted = []
    async with lanes_to(pg_proxy.dsn, lanes=1) as lanes:
        pg_proxy.freeze()
        async with cancelled_at(blocked):
            await feed(lanes, ROWS, accepted)
        async with cancelled_at(blocked):
            await lanes.send_many(ROWS)
        async with cancelled_at(blocked):
            await lanes.flush()
        with pytest.raises(trio.WouldBlock):
            lanes.send_nowait(("a", 1))
        assert len(accepted) == lanes.statistics().rows_buffered == 400
        pg_proxy.thaw()
        await lanes.send_many(ROWS[400:])  # more than the lane holds
    await check(ticks, ROWS)


async def test_killed_sessions_cost_only_a_retry(pg_dsn, ticks):
    async with lanes_to(pg_dsn) as lanes, ticks.transaction() as locker:
        await locker.execute("lock ticks")
        await feed(lanes, ROWS[:400], [])
        await waiting_for(ticks, "relation")
        await kill_sessions(ticks)
    await check(ticks, ROWS[:400])
    assert lanes.statistics().retries >= 1


@pytest.mark.parametrize("fault", ["cut", "freeze"])
async def test_a_link_that_fails_mid_copy_costs_only_a_retry(pg_proxy, ticks, fault):
    async with lanes_to(pg_proxy.dsn, lanes=1, grace=0.2) as lanes:
        hold = pg_proxy.hold_reply(b"PGCOPY")
        await feed(lanes, ROWS[:100], [])
        await hold.reached()
        if fault == "cut":
            hold.cut()
    await check(ticks, ROWS[:100])
    assert lanes.statistics().retries >= 1


async def test_a_normal_exit_waits_out_a_restart():
    with temporary_server() as server:
        server.sql(TICKS)

        async def start_later():
            await until(lambda: lanes.statistics().rows_buffered)
            await trio.to_thread.run_sync(server.start)

        async with trio.open_nursery() as nursery, lanes_to(server.dsn, grace=0.2) as lanes:
            await feed(lanes, ROWS[:1600], [])
            await lanes.flush()
            await trio.to_thread.run_sync(server.stop)
            nursery.start_soon(start_later)
            await feed(lanes, ROWS[1600:], [])
        async with open_pool(server.dsn, size=1) as pool:
            await check(pool, ROWS)


@pytest.mark.parametrize("arrives", [True, False])
async def test_the_lanes_go_on_after_a_lost_commit(proxy, ticks, arrives):
    async with lanes_to(proxy.dsn, lanes=1) as lanes:
        commit = (proxy.hold_reply if arrives else proxy.hold_request)(COMMIT)
        async with meanwhile(feed, lanes, ROWS, []):
            await commit.reached()
            commit.cut()
    assert (lanes.statistics().retries, lanes.statistics().commits_settled) == (not arrives, 1)
    await check(ticks, ROWS)


async def test_a_lost_commit_that_cannot_be_settled_makes_its_batch_uncertain(proxy, ticks):
    accepted = []
    with pytest.raises(LaneError) as caught:
        async with lanes_to(proxy.dsn, lanes=1, grace=0.3) as lanes:
            proxy.refuse()
            proxy.lose_reply(COMMIT)
            await feed(lanes, ROWS, accepted)
    assert isinstance(caught.value.__cause__, CommitUnknown)
    assert set() < set(caught.value.uncertain) <= set(await table(ticks))
    await check(ticks, accepted, caught.value)


@pytest.mark.parametrize(
    ("value", "cause"), [(-1, asyncpg.CheckViolationError), ("x", asyncpg.DataError)]
)
async def test_a_bad_row_stops_the_lanes_and_every_call_says_so(pg_dsn, ticks, value, cause):
    accepted = []
    with pytest.raises(LaneError) as caught:
        async with lanes_to(pg_dsn) as lanes:
            with pytest.raises(LaneError):
                await feed(lanes, [*ROWS[:500], ("a", value), *ROWS[500:]], accepted)
                await lanes.flush()
            with pytest.raises(LaneError):
                await lanes.flush()
            with pytest.raises(LaneError):
                lanes.send_nowait(("a", 1))
    assert isinstance(caught.value.__cause__, cause)
    assert ("a", value) in caught.value.unwritten
    assert caught.value.uncertain == []
    await check(ticks, accepted, caught.value)


@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.parametrize("at_exit", [False, True])
@pytest.mark.parametrize("phase", [b"SELECT", b"FROM STDIN", b"PGCOPY", COMMIT])
async def test_cancellation_at_every_phase_loses_no_row(pg_proxy, ticks, phase, at_exit, recovers):
    accepted, error, holds = [], None, []

    async def held_up():
        await until(lambda: holds and len(accepted) == 300)
        await holds[0].reached()

    try:
        async with (
            cancelled_at(held_up, then=lambda: recovers and holds[0].release()) as scope,
            lanes_to(pg_proxy.dsn, grace=30 if recovers else 0.2, lanes=1) as lanes,
        ):
            holds.append(pg_proxy.hold_reply(phase))
            await feed(lanes, ROWS[:300], accepted)
            if not at_exit:
                await trio.sleep_forever()
    except LaneError as raised:
        error = raised
        assert isinstance(error.__cause__, trio.Cancelled | CommitUnknown)
        assert bool(error.uncertain) == (phase == COMMIT)
    assert scope.cancelled_caught == recovers == (error is None)
    await check(ticks, accepted, error)


async def test_a_block_that_raises_drains_and_its_error_comes_out(pg_proxy, ticks):
    with pytest.raises(KeyError):
        async with lanes_to(pg_proxy.dsn, max_delay=600) as lanes:
            await lanes.send(("a", 1))
            raise KeyError
    with pytest.raises(LaneError, match="ran out of time") as caught:
        async with lanes_to(pg_proxy.dsn, grace=0.2) as lanes:
            pg_proxy.freeze()
            await lanes.send(("a", 2))
            raise KeyError
    assert isinstance(caught.value.__cause__, KeyError)
    assert (await table(ticks), caught.value.unwritten) == ([("a", 1)], [("a", 2)])


async def test_odd_names_work_and_later_changes_to_a_row_do_not_count(pg_dsn, admin):
    async def setup(types):
        encode = lambda value: json.dumps(value).encode()  # noqa: E731
        await types.set_type_codec(
            "json", schema="pg_catalog", encoder=encode, decoder=json.loads, format="binary"
        )

    await admin.execute('create schema "S s"; create table "S s"."T""t" ("A a" int[], "b""" json)')
    async with open_lanes(pg_dsn, 'T"t', ['b"', "A a"], schema="S s", setup=setup) as lanes:
        rows = [[{"k": 1}, [1]]]
        await lanes.send_many(rows)
        await lanes.send(rows[0])
        lanes.send_nowait(rows[0])
        rows[0][0]["k"] = rows[0][1][0] = 2
        rows[0].clear()
        rows.clear()
    assert await admin.fetch('table "S s"."T""t"') == [([1], '{"k": 1}')] * 3


async def test_a_misshapen_row_or_key_is_refused_at_the_call(pg_dsn, ticks):
    async with lanes_to(pg_dsn) as lanes:
        with pytest.raises(ValueError, match="3 values for 2 columns"):
            await lanes.send_many([("a", 1), ("a", 2, 3)])
        with pytest.raises(TypeError, match="not dict"):
            await lanes.send({"key": "a", "n": 1})
        with pytest.raises(TypeError, match="key must be"):
            await lanes.send(("a", 1), key=object())
    assert await table(ticks) == []


async def test_what_copy_cannot_do_is_refused_at_entry(pg_dsn, ticks):
    for refused, cause in [
        (open_lanes(pg_dsn, "secrets", ["tenant"], settings={"role": "member"}), "row-level"),
        (open_lanes(pg_dsn, "ticks", ["key", "missing"]), '"missing" does not exist'),
    ]:
        with pytest.raises((asyncpg.PostgresError, asyncpg.InterfaceError), match=cause):
            async with refused:
                pytest.fail("the block must not start")


def test_a_key_has_the_same_lane_in_every_process():
    program = (
        "from trio_pgpool._lanes.sharding import stable_hash as h; print(h('AAPL'), h(('x', 7)))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1


@pytest.mark.parametrize("value", [7, 2.5])  # the former type encodes the first, in as many bytes
async def test_a_column_that_changes_its_type_gets_values_of_the_new_one(dsn, admin, value):
    await admin.execute("create table ticks (key text, n int)")
    async with lanes_to(dsn, lanes=1) as lanes:
        await lanes.send(("a", 1))
        await lanes.flush()
        await admin.execute("alter table ticks alter n type float4")
        await lanes.send(("b", value))
    assert [tuple(row) for row in await admin.fetch("table ticks")] == [("a", 1), ("b", value)]


async def test_a_setting_that_fails_later_stops_the_lanes_before_the_batch(dsn, admin):
    await admin.execute(TICKS + "; create text search configuration mine (copy = simple)")
    settings = {"default_text_search_config": "public.mine"}
    with pytest.raises(LaneError) as caught:
        async with lanes_to(dsn, lanes=1, settings=settings) as lanes:
            await admin.execute("drop text search configuration mine")
            await lanes.send(("a", 1))
    assert isinstance(caught.value.__cause__, asyncpg.InvalidParameterValueError)
    assert (caught.value.unwritten, await table(admin)) == ([("a", 1)], [])


async def test_rows_sent_while_a_partial_batch_is_written_are_kept(pg_proxy, ticks):
    async with lanes_to(pg_proxy.dsn, lanes=1) as lanes:
        commit = pg_proxy.hold_reply(COMMIT)
        await lanes.send_many(ROWS[:10])
        await commit.reached()
        await lanes.send_many(ROWS[10:20])
        commit.release()
        await until(lambda: not lanes.statistics().rows_buffered)
    await check(ticks, ROWS[:20])


async def test_send_nowait_does_not_overtake_a_sender_that_waits(pg_proxy, ticks):
    async with lanes_to(pg_proxy.dsn, lanes=1) as lanes:
        pg_proxy.freeze()
        await lanes.send(ROWS[0])
        async with meanwhile(lanes.send_many, ROWS[1:]):
            await blocked()
            pg_proxy.thaw()
            with pytest.raises(trio.WouldBlock):
                lanes.send_nowait(("a", 250))
    await check(ticks, ROWS)


async def test_a_refused_send_lists_no_row_that_another_lane_is_committing(pg_proxy, ticks, caplog):
    async def answer():
        await blocked()
        commit.release()

    with pytest.raises(LaneError) as caught:
        async with lanes_to(pg_proxy.dsn, grace=30) as lanes:
            commit = pg_proxy.hold_reply(COMMIT)
            await lanes.send(("a", 1))
            await commit.reached()
            await lanes.send(("b", -1))  # to the other lane, which is emptier
            await until(lambda: "stopped" in caplog.text)
            async with meanwhile(answer):
                await lanes.send(("c", 1))
    assert (await table(ticks), caught.value.unwritten) == ([("a", 1)], [("b", -1)])


async def test_a_value_that_only_a_columns_new_type_can_take_is_no_bad_row(pg_dsn, admin):
    await admin.execute("create table ticks (key text, n int)")
    async with lanes_to(pg_dsn, lanes=1) as lanes:
        await admin.execute("alter table ticks alter n type text")
        await lanes.send(("a", "one"))
    assert await admin.fetch("table ticks") == [("a", "one")]
