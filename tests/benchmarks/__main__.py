"""Measure trio_pgpool against its peers on a throwaway server, and print Markdown.

No speed is asserted. A wrong value ends the run with status 1.
"""

import argparse
import math
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from trio_pgpool.testing import find_pgbouncer

from . import calls, compare, lanes, machine, report
from .cells import CELLS
from .checks import WrongValue
from .contenders import AGAINST, CONTENDERS, OURS, PEERS
from .stage import open_stage
from .workloads import ROUTES, WORKLOADS

# Modules with a `run(stage, rounds, seconds)`, imported only if they are asked for.
SECTIONS = ["growth", "overload", "orm", "asyncio_and_threads", "catalog", "failover"]


def parse_arguments():
    parts = [*WORKLOADS, "calls", "lanes", *SECTIONS]
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=parts, default=parts, metavar="NAME", help="of %(choices)s")
    add("--calls", nargs="+", choices=CELLS, metavar="NAME", help="only these: %(choices)s")
    add("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--against", type=Path, metavar="PATH", help="also run the trio_pgpool of this checkout")
    add("--rounds", type=int, default=5, help="default: %(default)s")
    add("--seconds", type=float, default=1, help="for each pool in a round; default: %(default)s")
    add("--chart", type=Path, metavar="PATH", help="draw the ratios, as .svg or .png")
    add("--profile", choices=WORKLOADS, metavar="NAME", help="only cProfile one workload")
    args = parser.parse_args()

    if args.calls:
        args.only = ["calls"]
    if args.against:
        args.against = args.against.resolve()
        if not (args.against / "trio_pgpool" / "__init__.py").is_file():
            parser.error("--against takes a folder that has trio_pgpool/ in it")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not 0.05 <= args.seconds < math.inf:
        parser.error("--seconds must be at least 0.05")
    if "pgbouncer" in args.routes and WORKLOADS.keys() & args.only and not find_pgbouncer():
        parser.error("PgBouncer is not installed: install it, or leave it out of --routes")
    if args.chart:  # now, not after minutes of measuring
        if args.chart.suffix not in (".svg", ".png") or not args.chart.parent.is_dir():
            parser.error("--chart takes a .svg or .png file in a folder that exists")
        if args.profile or not (args.peers and WORKLOADS.keys() & args.only):
            parser.error("--chart needs a workload, and a peer to compare with")
        if not find_spec("matplotlib"):
            parser.error("--chart needs matplotlib")
    return args


def choose(args):
    """The workloads and the contenders to run, less those that this machine lacks."""
    keys = [key for key in WORKLOADS if key in args.only]
    wanted = [OURS, *args.peers, *([AGAINST] if args.against else [])]
    names = []
    for name, contender in CONTENDERS.items():
        if keys and name in wanted:
            if missing := contender.missing():
                report.paragraph(f"Skipped {contender.title}: install {', '.join(missing)}.")
            else:
                names.append(name)
    return keys, names


def run(stage, args):
    report.paragraph(
        f"- Software: {machine.software(stage)}.\n"
        f"- Hardware: {machine.hardware()}. Client and server share it, over loopback TCP."
        + ("" if args.profile else f"\n- Rounds: {args.rounds}, of {args.seconds:g} s a pool.")
        + (f"\n- The other trio_pgpool: {args.against}." if args.against else "")
    )
    if args.profile:
        compare.profile(stage, args.profile, args.routes[0], args.rounds * args.seconds)
        return
    keys, names = choose(args)
    if keys:
        ratios = compare.run(
            stage, keys, args.routes, names, args.rounds, args.seconds, args.against
        )
        if args.chart:
            from .chart import draw  # only this needs matplotlib

            draw(ratios, args.chart)
    if "calls" in args.only:
        calls.run(stage, args.rounds, args.seconds, args.calls or CELLS)
    if "lanes" in args.only:
        lanes.run(stage, args.rounds, args.seconds, args.against)
    for name in SECTIONS:
        if name in args.only:
            import_module(f"{__package__}.{name}").run(stage, args.rounds, args.seconds)


def main():
    args = parse_arguments()
    try:
        with open_stage() as stage:
            run(stage, args)
    except WrongValue as error:
        sys.exit(f"wrong value: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
