"""Candidates for one lock, whose fenced writes go on after they have lost it, as if paused."""

import contextlib
import itertools
import math
from types import SimpleNamespace

import trio

from trio_pgpool import LockLost, PoolError, open_lock

from .callers import judge

_CANDIDATES = 2
_LINGER = 1.0  # seconds for which a deposed leader goes on writing; its successor enters meanwhile
_WRITE = "insert into decrees select $1, $2 from pg_sleep($3)"
_EARLIER = "select count(*) from decrees where token < $1"
_DEPOSE = """
select pg_terminate_backend(pid) from pg_stat_activity join pg_locks using (pid)
where application_name = 'leader' and locktype = 'advisory' and objsubid = 2
"""
# The lock waits for any COMMIT whose caller gave up on it.
_TAKE_DECREES = "begin; lock decrees; select number, token from decrees; truncate decrees; commit;"


class Leaders:
    def __init__(self, rng, rig, routes, report):
        self._rng = rng
        self._rig = rig
        self._routes = routes
        self._report = report
        self._numbers = itertools.count()
        self._told = {}
        self._earlier = {}  # by token: how many decrees of earlier leaders it saw on entering
        self._highest_audited = 0

    async def run(self, stop):
        async with trio.open_nursery() as writers, trio.open_nursery() as candidates:
            for _ in range(_CANDIDATES):
                candidates.start_soon(self._stand, writers, stop, name="candidate")
            await stop.wait()
            candidates.cancel_scope.cancel()

    async def depose(self):
        """A fault. It has struck once another leader has entered."""
        before = len(self._earlier)
        if not await self._rig.rows(_DEPOSE):
            return False
        with trio.move_on_after(2):
            while len(self._earlier) == before:  # noqa: ASYNC110
                await trio.sleep(0.02)
        return len(self._earlier) > before

    async def _stand(self, writers, stop):
        dsn = self._rig.url(self._rig.server, "writer", "leader")
        while True:
            term = SimpleNamespace(writes_until=math.inf)
            try:
                with contextlib.suppress(LockLost):
                    async with open_lock(
                        dsn, "leader", health_interval=0.1, grace=2, reconnect_delay=(0.02, 0.2)
                    ) as lock:
                        self._report.count("leaders", "entered", "all")
                        writers.start_soon(self._rule, lock, term, stop, name="leader")
                        await trio.sleep_forever()
            finally:
                term.writes_until = trio.current_time() + _LINGER

    async def _rule(self, lock, term, stop):
        token = lock.token
        if token in self._earlier or token <= self._highest_audited:
            self._report.violation("a lock's token did not rise", str(token))
        while not stop.is_set() and trio.current_time() < term.writes_until:
            route = self._rng.choice(self._routes)
            if token not in self._earlier:
                with contextlib.suppress(PoolError):
                    self._earlier[token] = await route.pool.fetchval(_EARLIER, token)
            else:
                await self._write(route, lock)
            await trio.sleep(0.01)

    async def _write(self, route, lock):
        number = next(self._numbers)

        async def call():
            pause = self._rng.choice([0, 0, 0.02, 0.2])
            await route.pool.execute(_WRITE, number, lock.token, pause, fence=lock)

        where = f"decree {number} ({route.name})"
        outcome = await judge(call, trio.CancelScope(), where, self._report, _is_lock_lost)
        self._told[number] = outcome
        self._report.count("fenced writes", outcome, route.name)

    async def audit(self):
        """Call it while no leader runs. It empties the table."""
        report = self._report
        rows = [tuple(map(int, row)) for row in await self._rig.rows(_TAKE_DECREES)]
        for token, seen in self._earlier.items():
            if (count := sum(other < token for _, other in rows)) != seen:
                detail = f"leader {token} entered after {seen} earlier decrees, but {count} exist"
                report.violation("a deposed leader committed", detail)
        numbers = [number for number, _ in rows]
        for number, outcome in self._told.items():
            allowed = {"acknowledged": [1], "CommitUnknown": [0, 1]}.get(outcome, [0])
            if (times := numbers.count(number)) not in allowed:
                detail = f"decree {number}: {outcome}, stored {times} times"
                report.violation("a fenced write was not as its caller was told", detail)
        self._highest_audited = max([self._highest_audited, *self._earlier])
        self._told, self._earlier = {}, {}


def _is_lock_lost(error):
    return isinstance(error, LockLost)
