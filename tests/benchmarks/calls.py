"""Each public call, small and large, by the client's CPU time with one task."""

import contextlib
from statistics import geometric_mean, median

from . import report
from .cells import SCHEMA
from .checks import expect
from .contenders import CONTENDERS, OURS
from .workers import interleave, open_worker

_PEERS = ["asyncpg", "psycopg"]
_SHARE_OF_SECONDS = 0.12  # for one turn, since there are so many cells


def run(stage, rounds, seconds, cells):
    peers = [name for name in _PEERS if not CONTENDERS[name].missing()]
    if not peers:
        return report.paragraph("Skipped the calls: install uvloop, for a peer to compare with.")
    stage.sql(SCHEMA)
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                open_worker(name, CONTENDERS[name].runtime, "calls:timed", client=name, dsn=dsn)
            )
            for name, dsn in dict.fromkeys([OURS, *peers], stage.dsn()).items()
        }
        results = {cell: _measure(stage, workers, cell, rounds, seconds) for cell in cells}
    stage.sql("drop table source, sink")

    table, medians = [], []
    for cell, turns in results.items():
        costs = {name: report.median_of(turns[name], "cpu") for name in turns}
        ratios = report.ratios(turns[min(peers, key=costs.get)], turns[OURS], "cpu")
        medians.append(median(ratios))
        table.append(
            [cell, *(f"{cpu * 1e6:,.0f}" for cpu in costs.values()), report.spread(ratios)]
        )
    report.heading("Calls")
    report.paragraph("Client CPU µs for a call, and the faster peer's divided by trio_pgpool's.")
    report.table(["call", *(CONTENDERS[name].title for name in workers), "ratio"], table)
    return report.paragraph(f"Geometric mean: {geometric_mean(medians):.2f}.")


def _measure(stage, workers, cell, rounds, seconds):
    report.progress(cell)
    written = 0

    def take_turn(name):
        nonlocal written
        result = workers[name].ask(cell=cell, seconds=seconds * _SHARE_OF_SECONDS)
        written += result["written"]
        return result

    interleave(workers, 1, take_turn)  # to warm up
    results = interleave(workers, rounds, take_turn)
    if written:
        expect(f"{cell}: rows", int(stage.sql("select count(*) from sink; truncate sink")), written)
    return results
