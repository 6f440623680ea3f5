"""A keyed stream of numbered rows through lanes, and the account of each row."""

import itertools

import trio

from trio_pgpool import CommitUnknown, ConnectError, ConnectionLost, LaneError, open_lanes

from .report import describe
from .rig import GRACE

LANES = 2
_KEYS = [f"symbol {number}" for number in range(10)]
# How often a row may be in the table, by what we were told of it.
_ALLOWED = {"accepted": {1}, "unwritten": {0}, "uncertain": {0, 1}}
# The lock waits for any COMMIT that the lanes gave up on.
_TAKE_ROWS = """
begin;
lock ticks;
with taken as (delete from ticks where number < {} returning *)
select number, key from taken order by position;
commit;
"""


class Stream:
    def __init__(self, rng, proxy, report):
        self._rng = rng
        self._proxy = proxy
        self._report = report
        self._numbers = itertools.count()
        self._told = {}
        self._latest = dict.fromkeys(_KEYS, -1)
        self._settled_below = 0
        self._settled = trio.Event()
        self._settled.set()
        self._stopping = False
        self._lanes = None
        self._earlier_verdicts = 0

    async def run(self):
        while not self._stopping:
            try:
                await self._open_and_write()
            except LaneError as error:
                self._take_back(error)
            except (ConnectError, ConnectionLost) as error:
                if not error.retryable:
                    raise
                await trio.sleep(0.05)
        self._mark_settled()

    def verdicts(self):
        now = self._lanes.statistics().commits_settled if self._lanes else 0
        return self._earlier_verdicts + now

    def lost_commits(self):
        return self.verdicts() + self._report.figure("lane rows", "LaneErrors", "lanes")

    async def settle(self, *, stop=False):
        """Return once the lanes have answered for every row so far, by a flush or their exit."""
        self._stopping = stop
        self._settled = trio.Event()
        await self._settled.wait()

    async def audit(self, rig):
        """Compare the settled rows with the table, and drop them from both."""
        below, report = self._settled_below, self._report
        times = {number: 0 for number in self._told if number < below}
        for text, key in await rig.rows(_TAKE_ROWS.format(below)):
            number = int(text)
            if number not in times:
                report.violation("a row that the lanes refused was stored", f"row {number}")
                continue
            times[number] += 1
            if number < self._latest[key]:
                detail = f"{key}: row {number} after {self._latest[key]}"
                report.violation("a key's rows are out of order", detail)
            self._latest[key] = number
        for number, count in times.items():
            told = self._told.pop(number)
            report.count("lane rows", f"{told}, {'' if count else 'not '}stored", "lanes")
            if count not in _ALLOWED[told]:
                detail = f"row {number}: {told}, stored {count} times"
                report.violation("a lane row was lost or doubled", detail)

    async def _open_and_write(self):
        async with open_lanes(
            self._proxy.dsn, "ticks", ["number", "key"], lanes=LANES, batch_rows=50, grace=GRACE
        ) as lanes:
            self._earlier_verdicts, self._lanes = self.verdicts(), lanes
            while not self._stopping:
                await self._send(lanes)
                if not self._settled.is_set() and not self._stopping:
                    await lanes.flush()
                    if not self._stopping:
                        self._mark_settled()
                await trio.sleep(0.005)

    async def _send(self, lanes):
        rng = self._rng
        key = rng.choice(_KEYS)
        rows = [(next(self._numbers), key) for _ in range(rng.choice([1, 1, 5, 30]))]
        with trio.move_on_after(rng.choice([0, 0.02, 0.02, 0.02, 1])) as scope:
            if len(rows) == 1:
                await lanes.send(rows[0], key=key)
            else:
                await lanes.send_many(rows, key=key)
        if scope.cancelled_caught:
            self._report.count("lane rows", "in a cancelled send", "lanes", len(rows))
        else:
            self._told.update((number, "accepted") for number, _ in rows)

    def _mark_settled(self):
        self._settled_below = next(self._numbers)
        self._settled.set()

    def _take_back(self, error):
        report = self._report
        report.count("lane rows", "LaneErrors", "lanes")
        # We send no bad row, and never cancel the block.
        if not isinstance(error.__cause__, CommitUnknown):
            report.violation("an undocumented error", describe(error))
        latest = dict.fromkeys(_KEYS, -1)
        for told, rows in ("uncertain", error.uncertain), ("unwritten", error.unwritten):
            for number, key in rows:
                if self._told.get(number) != "accepted" or number < self._settled_below:
                    report.violation("LaneError holds a row that was not pending", f"row {number}")
                if number < latest[key]:
                    report.violation("a key's rows are out of order", f"row {number}, {told}")
                latest[key] = number
                self._told[number] = told
