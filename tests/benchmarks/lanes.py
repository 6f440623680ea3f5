"""Bulk writes: their speed, what they do to reads beside them, and their memory."""

import contextlib
import math

from . import report
from .checks import expect
from .contenders import CONTENDERS
from .jobs.meters import percentiles
from .jobs.ticks import READ_PAUSE
from .workers import interleave, open_worker, warm_up_time
from .workloads import BATCH_ROWS, LANES

MEMORY_ROWS = (200_000, 2_000_000)
SEND_MANY = "`send_many`"
AGAINST = "`send_many`, other trio_pgpool"
BASELINE = "asyncpg's `copy_records_to_table`, asyncio"
PSYCOPG = "psycopg's `write_row`, uvloop"
IDLE = "nothing: the lanes are idle"
WRITERS = {
    SEND_MANY: ("trio", "ticks_ours:send_many"),
    AGAINST: ("trio", "ticks_ours:send_many"),
    "`send`, row by row, with a key": ("trio", "ticks_ours:send"),
    "`send_nowait`, with a key; `send` when full": ("trio", "ticks_ours:send_nowait"),
    BASELINE: ("asyncio", "ticks_asyncpg:copy"),
    PSYCOPG: ("uvloop", "ticks_psycopg:write_row"),
}
PLAIN = "plain lanes, new keys"
# Each one's writer, and how many times it sends a row.
UPSERTS = {
    PLAIN: ("ticks_ours:keyed", 1),
    '`"update"`, new keys': ("ticks_ours:update", 1),
    '`"update"`, each row twice': ("ticks_ours:update_twice", 2),
    '`"ignore"`, each row twice': ("ticks_ours:ignore_twice", 2),
}


def _open_writer(stage, name, against=None):
    runtime, writer = WRITERS[name]
    checkout = against if name == AGAINST else None
    return open_worker(name, runtime, "ticks:writes", checkout, writer=writer, dsn=stage.dsn())


def _write(stage, worker, **request):
    result = worker.ask(**request)
    # The checkpoint keeps one turn's WAL from setting off another in a later turn.
    found = stage.sql("""
        select count(*), coalesce(sum(volume), 0) from ticks; truncate ticks; checkpoint;
    """)
    count = result["count"]
    expect("the ticks' count and volume", found, f"{count}|{count * (BATCH_ROWS - 1) // 2}")
    return result


def run(stage, rounds, seconds, against):
    report.progress("lanes")
    names = [name for name in WRITERS if against or name != AGAINST]
    if CONTENDERS["psycopg"].missing():
        names.remove(PSYCOPG)
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(_open_writer(stage, name, against)) for name in names}
        for worker in workers.values():
            _write(stage, worker, seconds=warm_up_time(seconds), read=True)

        def write(name):
            return _write(stage, workers[name], seconds=seconds)

        def read(name):
            worker = workers[SEND_MANY if name == IDLE else name]
            return _write(stage, worker, seconds=seconds, write=name != IDLE, read=True)

        _report_speed(interleave(names, rounds, write))
        _report_reads(interleave([IDLE, *names], rounds, read))

    rows = []
    for count in MEMORY_ROWS:
        with _open_writer(stage, SEND_MANY) as worker:
            peak = _write(stage, worker, rows=count)["peak"]
        rows.append([f"{count:,}", report.mebibytes(peak)])
    report.table(["rows through `send_many`, in a new process", "peak resident MiB"], rows)
    run_upserts(stage, rounds, seconds)


def run_upserts(stage, rounds, seconds):
    stage.sql("create table keyed_ticks (like ticks, primary key (volume))")

    def write(name, seconds=seconds):
        result = workers[name].ask(seconds=seconds)
        found = stage.sql("""
            select count(*), coalesce(sum(volume), 0) from keyed_ticks;
            truncate keyed_ticks; checkpoint;
        """)
        keys = math.ceil(result["count"] / BATCH_ROWS / UPSERTS[name][1]) * BATCH_ROWS
        expect("the keys' count and sum", found, f"{keys}|{keys * (keys - 1) // 2}")
        return result

    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                open_worker(name, "trio", "ticks:writes", None, writer=writer, dsn=stage.dsn())
            )
            for name, (writer, _) in UPSERTS.items()
        }
        for name in workers:
            write(name, warm_up_time(seconds))
        results = interleave(list(workers), rounds, write)
    stage.sql("drop table keyed_ticks")
    report.paragraph("`send_many` with `on_conflict`, into a table with a primary key.")
    _report_rates(results, PLAIN)


def _report_speed(results):
    report.heading("Lanes")
    report.paragraph(
        f"{LANES} connections, batches of {BATCH_ROWS:,} rows of four columns, timed up to the "
        "last commit. After each turn the table's rows are counted and summed, then truncated."
    )
    _report_rates(results, BASELINE)
    if AGAINST in results:
        ratios = report.ratios(results[SEND_MANY], results[AGAINST])
        report.paragraph(f"{SEND_MANY}, relative to the other checkout's: {report.spread(ratios)}.")


def _report_rates(results, baseline):
    rows = []
    for name, turns in results.items():
        ratios = report.ratios(turns, results[baseline])
        rows.append(
            [
                name,
                f"{report.median_of(turns, 'rate'):,.0f}",
                "1" if name == baseline else report.spread(ratios),
                f"{report.median_of(turns, 'cpu') * 1e6:.2f}",
            ]
        )
    report.table(["writer", "rows/s", "ratio", "CPU µs/row"], rows)


def _report_reads(results):
    report.paragraph(
        "Reads through a pool of two in the writer's process (asyncpg's pool beside asyncpg), "
        f"with {READ_PAUSE * 1e3:g} ms between them. Each is timed from when it was due, so it "
        "includes a stalled event loop, and up to 1 ms of timer rounding."
    )
    rows = []
    for name, turns in results.items():
        latencies = [latency for turn in turns for latency in turn["latencies"]]
        figures = (f"{value * 1e3:.2f}" for value in percentiles(latencies).values())
        rows.append([name, f"{len(latencies):,}", *figures])
    report.table(["running flat out", "reads", "p50 ms", "p99 ms", "max ms"], rows)
