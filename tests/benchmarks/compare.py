"""Runs the workloads on every contender, and reports them."""

import contextlib
import itertools

from . import report
from .checks import expect
from .contenders import AGAINST, CONTENDERS, OURS, PEERS
from .workers import interleave, open_worker, rotated, warm_up_time
from .workloads import CONNECTIONS, FEWER_TASKS, ROUTES, TASKS, WORKLOADS

TURNS_A_ROUND = 4
_WRITES = "select sum(writes) from tenant_items"
_labels = (f"contender_{n}" for n in itertools.count())


@contextlib.contextmanager
def _open_contenders(stage, key, route, port, names, seconds, against=None):
    """Gives a function that runs one contender's turn. Each is a new process, and warm."""
    workers, counts = {}, dict.fromkeys(names, 0)
    labels = dict(zip(names, _labels, strict=False))
    writes_before = int(stage.sql(_WRITES)) if key == "write" else 0

    def take_turn(name, **request):
        result = workers[name].ask(**{"seconds": seconds, **request})
        counts[name] += result["count"]
        return result

    with contextlib.ExitStack() as stack:
        for name in names:
            title, runtime, client, _ = CONTENDERS[name]
            options = {"client": client, "workload": key, "pooler": route == "pgbouncer"}
            options["tasks"] = FEWER_TASKS.get(route, TASKS)
            options["dsn"] = stage.dsn(labels[name], port)
            checkout = against if name == AGAINST else None
            workers[name] = stack.enter_context(
                open_worker(title, runtime, "load:transactions", checkout, **options)
            )
            take_turn(name, seconds=warm_up_time(seconds))
        yield take_turn
        if route != "pgbouncer":  # whose sessions are shared
            for label in labels.values():
                stage.check_sessions(label, FEWER_TASKS.get(route, CONNECTIONS))
    if key == "write":
        hits = [answer is not None for _, answer in WORKLOADS[key].cases()]
        seen = sum(sum(itertools.islice(itertools.cycle(hits), n)) for n in counts.values())
        expect("writes stored", int(stage.sql(_WRITES)) - writes_before, seen)
        stage.sql("vacuum tenant_items")


def _play_round(stage, key, route, port, names, seconds, against):
    """In new processes: two of the same code can differ by 15% for as long as they live."""
    turn = seconds / TURNS_A_ROUND
    with _open_contenders(stage, key, route, port, names, turn, against) as take_turn:
        results = interleave(names, TURNS_A_ROUND, take_turn)
    return {
        name: {field: report.median_of(turns, field) for field in turns[0]}
        for name, turns in results.items()
    }


def profile(stage, key, route, seconds):
    with (
        stage.open_route(route, []) as port,
        _open_contenders(stage, key, route, port, [OURS], seconds) as take_turn,
    ):
        result = take_turn(OURS, profile=True)
    report.heading(f"Profile: {WORKLOADS[key].title}, {result['count']:,} transactions")
    report.paragraph(f"```\n{result['profile']}\n```")


def run(stage, keys, routes, names, rounds, seconds, against):
    """Returns the ratios to the fastest peer, by workload and route, and then by round."""
    results, notes = {}, []
    for route in routes:
        with stage.open_route(route, notes) as port:
            for key in keys:
                report.progress(f"{WORKLOADS[key].title}, {ROUTES[route]}")
                played = [
                    _play_round(stage, key, route, port, rotated(names, n), seconds, against)
                    for n in range(rounds)
                ]
                results[key, route] = {name: [one[name] for one in played] for name in names}

    def table(cell):
        rows = [[WORKLOADS[key].title, *(cell((key, route)) for route in routes)] for key in keys]
        report.table(["work", *(ROUTES[route] for route in routes)], rows)

    ratios = {}
    if peers := [name for name in names if name in PEERS]:
        fastest = {
            at: max(peers, key=lambda name: report.median_of(turns[name], "rate"))
            for at, turns in results.items()
        }
        ratios = {at: report.ratios(got[OURS], got[fastest[at]]) for at, got in results.items()}
        report.heading("Throughput, relative to the fastest peer")
        report.paragraph(
            f"{CONNECTIONS} connections, {TASKS} tasks unless a column says otherwise. Each "
            "ratio is taken within a round, and shown as the median (lowest-highest), with "
            "the peer's name."
        )
        table(lambda at: f"{report.spread(ratios[at])} {PEERS[fastest[at]].title}")
    if AGAINST in names:
        report.heading("Throughput, relative to the other checkout")
        table(lambda at: report.spread(report.ratios(results[at][OURS], results[at][AGAINST])))
    report.paragraph("\n".join(f"- {note}" for note in notes))
    _report_details(results)
    return ratios


def _report_details(results):
    report.heading("Throughput, latency and CPU")
    report.paragraph(
        "Medians over the rounds. Latency includes the wait for a connection. CPU is the client "
        "process's, user and system."
    )
    report.table(
        ["work", "contender", "transactions/s", "p50 ms", "p99 ms", "CPU µs/transaction"],
        [
            [
                f"{WORKLOADS[key].title}, {ROUTES[route]}" if name == OURS else "",
                CONTENDERS[name].title,
                f"{report.median_of(turns, 'rate'):,.0f}",
                f"{report.median_of(turns, 'p50') * 1e3:.2f}",
                f"{report.median_of(turns, 'p99') * 1e3:.2f}",
                f"{report.median_of(turns, 'cpu') * 1e6:,.0f}",
            ]
            for (key, route), contenders in results.items()
            for name, turns in contenders.items()
        ],
    )
