"""The time from a standby's promotion to each pool's first write there.

The pools write side by side, each in its own process, so all meet the same failure.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from functools import partial
from statistics import median
from time import monotonic

import trio

from trio_pgpool.testing import open_fault_proxy, temporary_server

from . import report
from .checks import expect
from .contenders import CONTENDERS, OURS
from .jobs import failover as job
from .workers import open_worker

POOLS = (OURS, "asyncpg", "psycopg")
# Whether the primary hangs, and whether the standby takes over its address.
FAILURES = {
    "hangs; the standby is the second host": (True, False),
    "hangs; its address then leads to the standby": (True, True),
    "crashes; the standby is the second host": (False, False),
}
_BEFORE_FAILURE = 0.5  # seconds of ordinary writing

in_thread = trio.to_thread.run_sync


def run(stage, rounds, seconds):
    report.heading("Failover")
    pools = []
    for name in POOLS:
        if missing := CONTENDERS[name].missing():
            report.paragraph(f"Skipped {CONTENDERS[name].title}: install {', '.join(missing)}.")
        else:
            pools.append(name)
    limit = max(5, 20 * seconds)
    rows = []
    for failure, (hangs, keeps_address) in FAILURES.items():
        report.progress(f"a primary that {failure}")
        times = defaultdict(list)
        for _ in range(rounds):
            with temporary_server() as primary:
                primary.sql("create table writes ()")
                with primary.standby() as standby:
                    scene = _Scene(primary, standby, hangs, keeps_address)
                    for key, taken in trio.run(scene.play, pools, limit).items():
                        times[key].append(taken)
        for has_limits in (False, True):
            cells = [_cell(times[name, has_limits], limit) for name in pools]
            rows.append([failure, "yes" if has_limits else "no", *cells])
    report.paragraph(
        f"Seconds from the end of the promotion to the first write at the new primary, as median "
        f"(least-most). Each pool has {job.SIZE} connections and as many tasks, which try again "
        "after any error. The standby is promoted as soon as the primary has failed. A hung "
        "primary is behind a relay that acknowledges packets and passes nothing on. The time "
        f"limits are {job.DEADLINE} s for a write and {job.CONNECT_TIMEOUT} s for a login; "
        "otherwise all options have their defaults."
    )
    report.table(["the primary", "time limits", *(CONTENDERS[n].title for n in pools)], rows)


def _cell(times, limit):
    def figure(taken):
        return f"over {limit:g}" if taken == math.inf else f"{taken:.2f}"

    if min(times) == math.inf:
        return figure(math.inf)
    return f"{figure(median(times))} ({figure(min(times))}-{figure(max(times))})"


class _Scene:
    def __init__(self, primary, standby, hangs, keeps_address):
        self._primary = primary
        self._standby = standby
        self._hangs = hangs
        self._keeps_address = keeps_address

    async def play(self, pools, limit):
        """The seconds that each pool took, with and without time limits. Infinity past `limit`."""
        moments = {}

        async def write(key, worker):
            ask = partial(worker.ask, port=self._standby.port, give_up_at=give_up_at)
            moments[key] = await in_thread(ask) or math.inf

        async with open_fault_proxy(self._primary.dsn) as proxy:
            stack, workers = contextlib.ExitStack(), {}
            try:
                for name, has_limits in itertools.product(pools, (False, True)):
                    options = {"pool": name, "dsn": self._dsn(proxy), "has_limits": has_limits}
                    runtime = CONTENDERS[name].runtime
                    opening = open_worker(name, runtime, "failover:writers", **options)
                    workers[name, has_limits] = await in_thread(stack.enter_context, opening)
                give_up_at = monotonic() + limit + 3  # the failure and the promotion come first
                async with trio.open_nursery() as nursery:
                    for key, worker in workers.items():
                        nursery.start_soon(write, key, worker)
                    await trio.sleep(_BEFORE_FAILURE)
                    promoted_at = await self._fail_over(proxy)
                    expect("a promotion within 3 s", promoted_at + limit <= give_up_at, True)
                    while len(moments) < len(workers) and monotonic() < give_up_at:  # noqa: ASYNC110
                        await trio.sleep(0.1)
                    proxy.refuse()  # which frees the tasks that still wait
                    proxy.cut()
                    proxy.thaw()
            finally:
                await in_thread(stack.close)
        # A pool can be quicker than pg_ctl, which only looks now and then.
        taken = {key: max(0, moment - promoted_at) for key, moment in moments.items()}
        return {key: math.inf if seconds > limit else seconds for key, seconds in taken.items()}

    def _dsn(self, proxy):
        # A crashed server refuses connections, where the relay would accept and then close them.
        first = proxy if self._hangs else self._primary
        hosts = [first] if self._keeps_address else [first, self._standby]
        addresses = ",".join(f"{host.host}:{host.port}" for host in hosts)
        return (
            f"postgresql://postgres:{self._primary.password}@{addresses}/postgres"
            "?sslmode=disable&target_session_attrs=read-write"
        )

    async def _fail_over(self, proxy):
        if self._hangs:
            proxy.freeze()
        else:
            await in_thread(self._primary.stop, "immediate")
        await in_thread(self._standby.promote)
        if self._keeps_address:
            proxy.retarget(self._standby.host, self._standby.port)
            proxy.freeze(new=False)
        return monotonic()
