"""How a lane's batch gets into the table, however many attempts that takes."""

import contextlib
import functools
import re
import sys
from collections.abc import AsyncIterator, Callable

import asyncpg
import trio

from .._backoff import delays
from .._bulk import Destination, Upsert
from .._config import BeginOptions
from .._errors import ConnectError, describe, describe_for_log, is_retryable
from .._log import QuietLog
from .._supervisor import Supervisor
from .._transaction import TransactionState
from .._values import BadRow, Row

_RETRY_DELAYS = (0.02, 1.0)
_GRACES_PER_ATTEMPT = 6  # a link that freezes gives no error, so each attempt has a limit
_MOST_TIMEOUTS = 10  # of `statement_timeout`, for one batch
_TIMEOUTS = (asyncpg.LockNotAvailableError, asyncpg.QueryCanceledError)
# SQLSTATEs and their classes: data, constraints, triggers, and row-level security.
_ABOUT_A_ROW = ("21", "22", "23", "27", "44", "P0", "42501")
# No version of a row can be pruned while the transaction that made it is open, and each update
# walks past all of them. So the time for one key's updates grows with the square of their number.
_MOST_SINGLE_ROWS = 1000


class Writer:
    def __init__(
        self,
        supervisor: Supervisor,
        options: BeginOptions,
        into: Destination,
        upsert: Upsert | None,
        table: str,
    ) -> None:
        self.supervisor = supervisor
        self.table = table
        self.retries = 0
        self.bad_rows: dict[Exception, Row] = {}  # by the error that `write` raised
        self.most_rows = sys.maxsize  # in a batch
        self._options = options
        self._into = into
        self.upsert = upsert
        self._patience = _GRACES_PER_ATTEMPT * supervisor.limits.grace
        self._log = QuietLog(f"the lanes to {table}")

    async def try_out(self) -> list[int]:
        """Find out, with no rows and no commit, what would stop the first batch.

        Gives the positions of the columns whose values a caller could change after `send`.
        """
        problem = _no_answer(self._patience)
        mutable: list[int] = []
        with trio.move_on_after(self._patience):
            for pause in delays(*_RETRY_DELAYS):
                try:
                    async with self._trial() as state:
                        mutable = await state.run("describe", None, self._into.mutable_columns)
                        if self.upsert is not None:
                            await state.run("describe", None, self.upsert.find_target)
                        await self._send(state, [], row_by_row=False)
                    return mutable
                except _TIMEOUTS as error:
                    problem = f"no further ({describe(error)})"
                except asyncpg.ReadOnlySQLTransactionError as error:
                    if not is_retryable(error):
                        raise
                    return mutable  # the batches will wait until the server takes writes
                await trio.sleep(pause)
        raise ConnectError(f"an empty COPY into {self.table} got {problem}", retryable=True)

    async def write(self, rows: list[Row], on_setback: Callable[[str], object]) -> bool:
        """Returns once the rows are committed, or gives False if `most_rows` is now fewer.

        `on_setback` is told why, before each further attempt.
        """
        pauses, patience = delays(*_RETRY_DELAYS), self._patience
        timeouts = 0
        row_by_row = self.upsert is not None and self.upsert.target.row_by_row
        if row_by_row and not self._fits_row_by_row(rows):
            return False
        while True:
            state = TransactionState(self.supervisor, self._options, background=True)
            try:
                with trio.CancelScope() as attempt:
                    async with state:
                        attempt.relative_deadline = patience
                        await self._send(state, rows, row_by_row=row_by_row)
                    return True
                why = why_for_log = _no_answer(patience)
                patience *= 2  # so that a server that is merely slow gets through in the end
            except BadRow as bad:
                self.bad_rows[bad.error] = rows[bad.position]
                raise bad.error from bad.error.__cause__
            except Exception as error:
                is_final = not (isinstance(error, _TIMEOUTS) or is_retryable(error))
                if self.upsert and is_final and not row_by_row:
                    # One statement cannot update a row twice, and its checks and policies do not
                    # see its own rows. So the rows may yet pass one at a time.
                    repeats = isinstance(error, asyncpg.CardinalityViolationError)
                    if repeats and not self._fits_row_by_row(rows):
                        return False
                    if repeats or (self.upsert.target.in_order and _is_about_a_row(error)):
                        row_by_row = True
                        continue
                why, why_for_log = describe(error), describe_for_log(error)
                timeouts += isinstance(error, asyncpg.QueryCanceledError)
                if timeouts == _MOST_TIMEOUTS:
                    raise
                if is_final:
                    await self._find_bad_row(rows, error, row_by_row=row_by_row)
                    raise
            on_setback(why)
            self._log.warn("%s: a batch failed, and will be sent again: %s", why_for_log)
            await trio.sleep(next(pauses))
            self.retries += 1

    def _fits_row_by_row(self, rows: list[Row]) -> bool:
        """Also limits later batches, which are likely to go the same way."""
        self.most_rows = _MOST_SINGLE_ROWS
        return len(rows) <= self.most_rows

    async def _send(self, state: TransactionState, rows: list[Row], *, row_by_row: bool) -> None:
        if self.upsert is None:
            await state.run("copy", None, self._into.write_again, rows)
        else:
            write = functools.partial(self.upsert.write, row_by_row=row_by_row)
            await state.run("upsert", None, write, rows)

    @contextlib.asynccontextmanager
    async def _trial(self) -> AsyncIterator[TransactionState]:
        """A transaction that is rolled back."""
        with contextlib.suppress(_TriedOut):
            async with TransactionState(self.supervisor, self._options, background=True) as state:
                yield state
                raise _TriedOut

    async def _find_bad_row(self, rows: list[Row], error: Exception, *, row_by_row: bool) -> None:
        """COPY mostly names the line. Otherwise, find the fewest first rows that fail so."""
        if not isinstance(error, asyncpg.PostgresError):
            return
        context = getattr(error, "context", None) or ""
        if line := re.search(rf"^COPY {re.escape(self.table)}, line (\d+)", context, re.MULTILINE):
            if int(line[1]) <= len(rows):
                self.bad_rows[error] = rows[int(line[1]) - 1]
            return
        if not _is_about_a_row(error):
            return
        passing, failing = -1, len(rows) + 1  # neither end is known: it may not be a row's fault
        with trio.move_on_after(self.supervisor.limits.grace):
            while failing - passing > 1:
                count = (passing + failing) // 2
                try:
                    async with self._trial() as state:
                        await self._send(state, rows[:count], row_by_row=row_by_row)
                    passing = count
                except Exception as other:
                    if other.args != error.args:
                        return
                    failing = count
            if 0 < failing <= len(rows):
                self.bad_rows[error] = rows[failing - 1]


class _TriedOut(Exception):
    pass


def _is_about_a_row(error: Exception) -> bool:
    return isinstance(error, asyncpg.PostgresError) and error.sqlstate.startswith(_ABOUT_A_ROW)


def _no_answer(seconds: float) -> str:
    return f"no answer within {seconds:g} s: the table is locked, or the link is dead"
