"""The tasks that make transfers and reads, cancel some of them, and judge how each one ended."""

import re
from functools import partial

import asyncpg
import trio

from trio_pgpool import CommitUnknown, ConnectionLost, PoolOverloaded, PoolTimeout

from .facts import Reading, WrongValue, is_stale
from .report import describe
from .rig import GRACE, PATIENCE
from .transfers import ChangedMind, Transfer, WrongRows

# All that is documented for what these callers do and suffer.
_EXPECTED = (
    ChangedMind,
    CommitUnknown,
    ConnectionLost,
    PoolOverloaded,
    PoolTimeout,
    asyncpg.DeadlockDetectedError,
    asyncpg.SerializationError,
)
_DOUBTS = {
    "out of time": r"\(grace is over",
    "no id": r"\(there is no transaction id",
    "restarted": r"\((the server has restarted|another server answers)",
}
_CANCELLED_SHARE = 0.3
_SLOWEST_LEAVING = GRACE + 5  # a COMMIT may take grace; the rest is for a loaded machine


async def keep_transferring(rng, route, ledger, report, stop):
    async def once(scope):
        transfer = Transfer(rng, route, ledger)
        transfer.scope = scope
        return await make_transfer(transfer, rng.choice(Transfer.STYLES), ledger, report)

    await _keep_calling(rng, stop, once)


async def keep_reading(rng, route, report, stop):
    async def once(scope):
        style = rng.choice(Reading.STYLES)
        where = f"a read ({route.name}, {style.__name__})"
        outcome = await judge(partial(style, Reading(rng, route)), scope, where, report, is_stale)
        report.count("reads", outcome, route.name)
        if outcome == "acknowledged":
            report.count("acknowledged, by call", style.__name__, route.name)
        return outcome

    await _keep_calling(rng, stop, once)


async def make_transfer(transfer, style, ledger, report):
    route = transfer.route.name
    where = f"transfer {transfer.number} ({route}, {style.__name__})"

    async def call():
        try:
            return await style(transfer)
        except CommitUnknown as error:
            _judge_doubt(error, transfer, style, where, report)
            raise

    outcome = await judge(call, transfer.scope, where, report)
    ledger.record(transfer.number, route, style.__name__, outcome)
    return outcome


def _judge_doubt(error, transfer, style, where, report):
    """`CommitUnknown` needs a reason, and a server that is up must not be it."""
    route = transfer.route
    reason = next(
        (name for name, words in _DOUBTS.items() if re.search(words, str(error))), "other"
    )
    report.count("CommitUnknown, by reason", reason, route.name)
    is_fair = {
        "out of time": True,
        "no id": style is Transfer.sometimes_writes,
        "restarted": route.has_outages,
    }
    if not is_fair.get(reason):
        report.violation("a COMMIT was left unsettled", f"{where}: {describe(error)}")


async def _keep_calling(rng, stop, once):
    usual_seconds = 0.02
    while not stop.is_set():
        scope, started = trio.CancelScope(), trio.current_time()
        if rng.random() < _CANCELLED_SHARE:
            # Scaled, so that it falls in every phase however slow the machine is.
            scope.deadline = started + rng.uniform(0, usual_seconds)
        if await once(scope) == "acknowledged":
            usual_seconds += (trio.current_time() - started - usual_seconds) / 4
        await trio.sleep(rng.uniform(0, 0.005))


async def judge(call, scope, where, report, also_expected=lambda error: False):
    """Make the call, report what is wrong with how it ended, and name its outcome."""
    outcome = "cancelled"
    with trio.move_on_after(PATIENCE) as patience, scope:
        try:
            outcome = await call() or "acknowledged"
        except Exception as error:
            outcome = type(error).__name__
            if "The server has rolled it back" in str(error):
                outcome = "COMMIT lost, rolled back"
            if not also_expected(error) and (check := _broken_by(error)):
                report.violation(check, f"{where}: {describe(error)}")
    if patience.cancel_called or trio.current_time() - scope.deadline > _SLOWEST_LEAVING:
        report.violation("a caller hung", where)
    return outcome


def _broken_by(error):
    """The check that this error breaks, if any."""
    cause = error
    while cause is not None:
        state = getattr(cause, "sqlstate", None)
        if state == "SK001" or isinstance(cause, WrongRows):
            return "a tenant saw rows other than its own"
        if isinstance(cause, WrongValue):
            return "a read gave a wrong value"
        if state == "SK002":
            return "a transaction inherited session state"
        # One that we asked for comes out as trio.Cancelled.
        if isinstance(cause, asyncpg.QueryCanceledError):
            return "a transaction got a cancellation that it did not ask for"
        cause = cause.__cause__
    return None if isinstance(error, _EXPECTED) else "an undocumented error"
