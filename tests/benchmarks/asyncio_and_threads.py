"""The pool from asyncio and from threads, beside the usual pool of each."""

import contextlib

from . import report
from .checks import expect
from .compare import TURNS_A_ROUND
from .contenders import PEERS, Contender
from .workers import interleave, open_worker, rotated, warm_up_time
from .workloads import CONNECTIONS, TASKS, WORKLOADS

ON_ASYNCIO = (
    Contender("trio_pgpool.asyncio", "uvloop", "client_ours_asyncio", ("uvloop",)),
    PEERS["asyncpg"],
)
IN_THREADS = (
    Contender("trio_pgpool.sync", "asyncio", "client_ours_sync"),
    Contender(
        "psycopg_pool",
        "asyncio",
        "client_psycopg_sync",
        ("psycopg", "psycopg_binary", "psycopg_pool"),
    ),
)
PAIRS = {"load:transactions": ON_ASYNCIO, "threads:transactions": IN_THREADS}
KEYS = ["single", "call", "tenant", "write", "five"]
CALLERS = [TASKS, 4, 1]
_WRITES_A_SECOND = 1000  # that are raced against a timeout, for each second of `--seconds`


def _play_round(stage, job, pair, key, number, seconds):
    """In new processes, as the other comparisons are. Gives results by callers and contender."""
    contenders, played = rotated(list(pair), number), {}
    with contextlib.ExitStack() as stack:
        workers = {}
        for one in contenders:
            options = {"client": one.client, "workload": key, "dsn": stage.dsn(), "pooler": False}
            workers[one] = stack.enter_context(open_worker(one.title, one.runtime, job, **options))
            workers[one].ask(seconds=warm_up_time(seconds))
        for callers in CALLERS:
            request = {"seconds": seconds / TURNS_A_ROUND, "tasks": callers}
            results = interleave(
                contenders, TURNS_A_ROUND, lambda one, request=request: workers[one].ask(**request)
            )
            for one, turns in results.items():
                played[callers, one] = {name: report.median_of(turns, name) for name in turns[0]}
    return played


def _throughput(stage, job, pair, rounds, seconds):
    ours, peer = pair
    rows = []
    for key in KEYS:
        report.progress(f"{ours.title}, {WORKLOADS[key].title}")
        played = [_play_round(stage, job, pair, key, number, seconds) for number in range(rounds)]
        for callers in CALLERS:
            turns = [[each[callers, one] for each in played] for one in pair]
            rows.append(
                [
                    WORKLOADS[key].title if callers == CALLERS[0] else "",
                    str(callers),
                    report.spread(report.ratios(*turns)),
                    " / ".join(f"{report.median_of(one, 'rate'):,.0f}" for one in turns),
                    " / ".join(f"{report.median_of(one, 'cpu') * 1e6:,.0f}" for one in turns),
                ]
            )
    report.heading(f"{ours.title} beside {peer.title}")
    report.paragraph(
        f"{CONNECTIONS} connections. The ratio is of throughput. Each pair of figures is ours, and "
        f"then {peer.title}'s. asyncio runs on uvloop."
    )
    report.table(["work", "callers", "ratio", "transactions/s", "CPU µs/transaction"], rows)


def _cancelled_writes(stage, seconds):
    report.progress("cancelled writes")
    stage.sql("create table raced (id int primary key)")
    rows = []
    for one in ON_ASYNCIO:
        for in_block in False, True:
            options = {"client": one.client, "dsn": stage.dsn()}
            with open_worker(one.title, one.runtime, "cancelled:writes", **options) as worker:
                raced = worker.ask(count=round(seconds * _WRITES_A_SECOND), in_block=in_block)
            stored = set(map(int, stage.sql("select id from raced; truncate raced").split()))
            expect(f"{one.title}: writes that were lost", set(raced["done"]) - stored, set())
            wrong = len(stored.intersection(raced["cancelled"]))
            if one is ON_ASYNCIO[0]:
                expect(f"{one.title}: cancelled writes that were stored", wrong, 0)
            counts = len(raced["done"]), len(raced["cancelled"]), wrong
            rows.append([one.title, "a block" if in_block else "a single call", *map(str, counts)])
    stage.sql("drop table raced")
    report.heading("Writes that asyncio cancels")
    report.paragraph(
        "Each insert is cancelled at a random moment near its usual duration, by `asyncio.timeout`."
    )
    report.table(["pool", "write", "returned", "raised TimeoutError", "of those, stored"], rows)


def run(stage, rounds, seconds):
    for job, pair in PAIRS.items():
        if missing := pair[1].missing():
            report.paragraph(f"Skipped {pair[0].title}: install {', '.join(missing)}.")
            continue
        _throughput(stage, job, pair, rounds, seconds)
        if pair is ON_ASYNCIO:
            _cancelled_writes(stage, seconds)
