"""What callers were told about each transfer, until an audit compares it with the database."""

import itertools
from collections import Counter

from .rig import ACCOUNTS, OPENING_BALANCE

# The lock waits for any COMMIT whose caller gave up on it.
_TAKE_TRANSFERS = """
begin;
lock transfers;
update accounts a set audited = audited + coalesce((
    select sum(amount * ((payee = a.id)::int - (payer = a.id)::int))
    from transfers t where t.tenant = a.tenant), 0);
select id from transfers;
truncate transfers;
commit;
"""
_BALANCES = """
select tenant, sum(balance), count(*) filter (where balance <> audited) from accounts group by 1;
update accounts set audited = balance;
"""


class Ledger:
    def __init__(self, report):
        self._report = report
        self._numbers = itertools.count(1)
        self._told = {}

    def new_number(self):
        return next(self._numbers)

    def record(self, number, route, style, outcome):
        self._told[number] = route, style, outcome
        self._report.count("transfers", outcome, route)
        if outcome == "acknowledged":
            self._report.count("acknowledged, by call", style, route)

    async def audit(self, rig):
        """Call it while no transfer runs. It empties both the table and the ledger."""
        report = self._report
        told, self._told = self._told, {}
        stored = Counter(int(number) for (number,) in await rig.rows(_TAKE_TRANSFERS))
        for number, (route, style, outcome) in told.items():
            times = stored.pop(number, 0)
            detail = f"transfer {number} ({route}, {style}): {outcome}, stored {times} times"
            if times > 1:
                report.violation("a transfer was stored more than once", detail)
            elif outcome == "CommitUnknown":
                report.count("transfers", "CommitUnknown, and stored", route, times)
            elif outcome == "acknowledged" and not times:
                report.violation("an acknowledged transfer was lost", detail)
            elif outcome != "acknowledged" and times:
                report.violation("a cancelled or failed transfer was stored", detail)
        for number in stored:
            report.violation("a transfer was stored after its audit", f"transfer {number}")

        for tenant, total, wrong in await rig.rows(_BALANCES):
            if int(total) != ACCOUNTS * OPENING_BALANCE or int(wrong):
                detail = f"tenant {tenant} has {total}; {wrong} balances differ from the transfers"
                report.violation("money was not conserved", detail)
