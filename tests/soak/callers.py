"""The tasks that make transfers, cancel some of them, and judge how each one ended."""

import asyncpg
import trio

from trio_pgpool import CommitUnknown, ConnectionLost, PoolTimeout

from .report import describe
from .rig import GRACE, PATIENCE
from .transfers import ChangedMind, Transfer, WrongRows

# All that is documented for what these callers do and suffer.
_EXPECTED = (
    ChangedMind,
    CommitUnknown,
    ConnectionLost,
    PoolTimeout,
    asyncpg.DeadlockDetectedError,
    asyncpg.SerializationError,
)
_CANCELLED_SHARE = 0.3
_SLOWEST_LEAVING = GRACE + 5  # a COMMIT may take grace; the rest is for a loaded machine


async def keep_transferring(rng, route, ledger, report, stop):
    usual_seconds = 0.02
    while not stop.is_set():
        transfer = Transfer(rng, route, ledger)
        style = rng.choice(Transfer.STYLES)
        started = trio.current_time()
        if rng.random() < _CANCELLED_SHARE:
            # Scaled, so that it falls in every phase however slow the machine is.
            transfer.scope.deadline = started + rng.uniform(0, usual_seconds)
        where = f"transfer {transfer.number} ({route.name}, {style.__name__})"

        outcome = "cancelled"
        with trio.move_on_after(PATIENCE) as patience, transfer.scope:
            try:
                await style(transfer)
                outcome = "acknowledged"
                usual_seconds += (trio.current_time() - started - usual_seconds) / 4
            except Exception as error:
                outcome = type(error).__name__
                if check := _broken_by(error):
                    report.violation(check, f"{where}: {describe(error)}")
        late = trio.current_time() - transfer.scope.deadline
        if patience.cancel_called or late > _SLOWEST_LEAVING:
            report.violation("a caller hung", where)
        ledger.record(transfer.number, route.name, style.__name__, outcome)
        await trio.sleep(rng.uniform(0, 0.005))


def _broken_by(error):
    """The check that this error breaks, if any."""
    cause = error
    while cause is not None:
        state = getattr(cause, "sqlstate", None)
        if state == "SK001" or isinstance(cause, WrongRows):
            return "a tenant saw rows other than its own"
        if state == "SK002":
            return "a transaction inherited session state"
        # One that we asked for comes out as trio.Cancelled.
        if isinstance(cause, asyncpg.QueryCanceledError):
            return "a transaction got a cancellation that it did not ask for"
        cause = cause.__cause__
    return None if isinstance(error, _EXPECTED) else "an undocumented error"
