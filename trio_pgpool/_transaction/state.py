"""The rules of one transaction: who may use it, what aborts it, and how it ends."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from traceback import clear_frames
from typing import Any, TypeVar

import asyncpg
import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._config import BeginOptions, VirtualSession
from .._errors import ConnectionLost, TransactionAborted, describe, is_retryable
from .._protocol import Notices
from .._session import (
    Execution,
    FirstRow,
    Outcome,
    Session,
    WithoutRows,
    commit,
    confirm_routines,
    traits_of,
)
from .._sql import Sql, redact, resolve
from .._supervisor import (
    Checkout,
    Site,
    Supervisor,
    TransactionObserver,
    call_site,
    check_out_after,
)
from .hints import hint_at_autocommit
from .open_savepoints import OpenSavepoints
from .refused_write import explain_read_only

T = TypeVar("T")


_EXECUTIONS: dict[str, type[Execution]] = {
    "fetch": Execution,
    "fetchrow": FirstRow,
    "fetchval": FirstRow,
    "execute": WithoutRows,
}


class TransactionState:
    """What stands behind a `Transaction`. It holds no cancel scope and no nursery."""

    checkout: Checkout
    joined: VirtualSession | None = None  # see `JoinedState`
    _names = 0
    _has_begun_again = False

    def __init__(
        self,
        supervisor: Supervisor,
        options: BeginOptions,
        notices: Notices | None = None,
        *,
        background: bool = False,
        is_single_call: bool = False,
        is_autocommit: bool = False,
    ) -> None:
        self._entered = False
        self._notices = notices
        self._supervisor = supervisor
        self.options = options
        self.background = background
        self.site: Site | None = None
        # Its method and its SQL, or what `last_statement` has made of them.
        self._last_call: tuple[str, object] | str | None = None
        self._observer: TransactionObserver | None = None
        self.is_single_call = is_single_call
        self.is_autocommit = is_autocommit
        self.is_open = False
        self.busy = False  # a task is in one of its calls
        self.abort_cause: BaseException | None = None  # why it may no longer commit
        self.savepoints: OpenSavepoints | None = None  # until the first is made

    @enable_ki_protection
    async def __aenter__(self) -> TransactionState:
        if self._entered:
            raise RuntimeError("a transaction is entered once; call pool.transaction() again")
        self._entered = True
        if not self.is_single_call:  # its task's stack shows the site for as long as it lasts
            self.site = call_site()
        supervisor, options = self._supervisor, self.options
        if supervisor.observer is not None:
            self._observer = supervisor.observer.transaction(options.settings)
        try:
            if options.after is None:
                checkout = await supervisor.dispatcher.check_out(self)
            else:
                limit = supervisor.limits.wait_timeout
                checkout = await check_out_after(supervisor.dispatcher, self, limit)
        except BaseException as error:
            if self._observer is not None:
                self._observer.ended(error)
            raise
        # Outside a transaction, a setting would take a round trip, and some poolers allow none.
        if self._observer and (name := self._observer.application_name) and not self.is_autocommit:
            options = options.under({"application_name": name})
        checkout.session.begin(options, self._notices, is_single_call=self.is_single_call)
        self.checkout, self.is_open = checkout, True
        if self._observer is not None:
            self._observer.started(checkout.worker.server.endpoint, checkout.session.host)
        return self

    @enable_ki_protection
    async def run(
        self,
        method: str,
        sql: Any,
        step: Callable[..., Awaitable[T]],
        *args: Any,
        sets: int | None = None,
        joined: VirtualSession | None = None,
    ) -> T:
        """One call of the user's: `step(session, *args)`.

        `method`, `sql` and the number of argument `sets` are for telemetry and `holders`. `joined`
        is the virtual session that makes the call, if it has only joined the transaction.
        """
        if self.busy or self.abort_cause is not None or not self.is_open:
            await self._admit_rollback(sql if method == "execute" else None)
        if self.savepoints is not None:
            self.savepoints.check_caller(joined)
        checkout = self.checkout
        session = checkout.session
        executions, writes = session.executions, session.likely_writes
        self.busy = True
        self._last_call = method, sql
        try:
            await checkpoint_if_cancelled()
            if checkout.needs_cleanup:
                await checkout.cleaned_up()
            if session.state in ("broken", "over"):
                session.check_usable()
            if joined is not None:
                session.decode_json_by(joined.json_loads)
            if self._observer is None:
                result = await step(session, *args)
            else:
                with self._observer.statement(method, sql, sets):
                    result = await step(session, *args)
        except BaseException as error:
            has_run = session.executions != executions
            self._note_call(session, writes, joined, has_run=has_run)
            await self._failed(error, has_run=has_run)
            if not self._may_begin_again(error, method, sets):
                raise
            self.busy = False
            await self._begin_again(error)
        else:
            self.abort_cause = None  # if there was one, this call was a ROLLBACK TO
            if not self.is_single_call:
                self._note_call(session, writes, joined, has_run=True)
            return result
        finally:
            self.busy = False
        return await self.run(method, sql, step, *args, sets=sets)

    def _may_begin_again(self, error: BaseException, method: str, sets: int | None) -> bool:
        """A single call whose link is cut is made once more, if it has sent nothing but reads."""
        if not self.is_single_call or self._has_begun_again or self.checkout.session.writes:
            return False
        if method in ("executemany", "fetchmany") and sets is None:  # its iterator is used up
            return False
        # A session that the server has ended, as an administrator may, is no cut link.
        cause = error.__cause__
        is_cut = isinstance(cause, asyncpg.PostgresConnectionError | OSError | None)
        return isinstance(error, ConnectionLost) and is_cut

    async def _begin_again(self, error: BaseException) -> None:
        await self.__aexit__(type(error), error, None)
        self._entered, self._has_begun_again = False, True
        await self.__aenter__()

    def execute(
        self,
        method: str,
        sql: Sql,
        args: Sequence[Any],
        record_class: type | None = None,
        joined: VirtualSession | None = None,
    ) -> Awaitable[list[Outcome]]:
        """`run`, for one statement. It is not async itself, which saves a frame."""
        if not isinstance(sql, str):
            sql, args = resolve(sql, args)
        step = _EXECUTIONS[method]().run
        return self.run(method, sql, step, ((sql, args),), record_class, joined=joined)

    def _note_call(
        self, session: Session, writes: int, joined: VirtualSession | None, *, has_run: bool
    ) -> None:
        """Keep track of whose work each savepoint's rollback would undo."""
        if not self.is_open:
            return
        commands = session.take_savepoint_commands()
        if joined is not None:
            session.decode_json_by(None)
        if has_run and (commands or self.savepoints):
            lost = self.open_savepoints().note_call(
                joined, commands, wrote=session.likely_writes != writes
            )
            self.abort_cause = self.abort_cause or lost

    async def _admit_rollback(self, sql: str | None) -> None:
        """An aborted transaction takes only a ROLLBACK TO."""
        mends = False
        if sql is not None and self.is_open and not self.busy:
            mends = (await traits_of(self.checkout.session, sql)).rolls_back_to_savepoint
        self.check_usable(aborted_too=mends)

    def check_usable(self, aborted_too: bool = False) -> None:
        self.check_open()
        if self.busy:
            raise trio.BusyResourceError("another task is using this transaction")
        if self.abort_cause is not None and not aborted_too:
            raise _aborted(self.abort_cause)

    def check_open(self) -> None:
        if not self.is_open:
            raise trio.ClosedResourceError("a transaction is usable only inside its `async with`")

    def abort(self, cause: BaseException) -> None:
        """It may no longer commit. The first cause stands."""
        self.abort_cause = self.abort_cause or cause

    def replace_abort_cause(self, cause: BaseException | None) -> None:
        """With None it may commit again, as after a rollback to a savepoint."""
        self.abort_cause = cause

    def open_savepoints(self) -> OpenSavepoints:
        self.savepoints = self.savepoints or OpenSavepoints()
        return self.savepoints

    @property
    def settings_scope(self) -> object:
        """It differs wherever a savepoint's settings or role do."""
        return self.savepoints and self.savepoints.innermost_with_settings()

    def last_statement(self) -> str | None:
        """Without its values. It is kept, since under overload many errors name the same holder."""
        if isinstance(self._last_call, tuple):
            method, sql = self._last_call
            if isinstance(sql, list) and sql:  # a batch
                sql = sql[-1]
            # COPY, SAVEPOINT and the like have no text.
            name = method.partition("_")[0].upper()
            self._last_call = redact(sql).text if isinstance(sql, str) else name
        return self._last_call

    def new_name(self) -> str:
        self._names += 1
        return f"trio_pgpool_{self._names}"

    async def _failed(self, error: BaseException, *, has_run: bool) -> None:
        """Take note of a call's error, and raise a truer one in its place if there is one."""
        checkout, session = self.checkout, self.checkout.session
        if not self.is_open:
            if isinstance(error, ConnectionLost):
                raise trio.ClosedResourceError(
                    "another task left the transaction's block"
                ) from None
            return
        if isinstance(error, MemoryError):
            clear_frames(error.__traceback__)  # they hold the part that did fit
            session.out_of_memory()
        elif isinstance(error, ConnectionLost) and isinstance(error.__cause__, MemoryError):
            self.abort_cause = error
            raise MemoryError(f"{error}; read it with tx.cursor, or in parts") from None
        # An argument or SQL that was refused before it was sent leaves the transaction whole.
        harmless = (
            not has_run and isinstance(error, Exception) and session.state in ("clean", "open")
        )
        if self.abort_cause is None and not harmless:
            self.abort_cause = error
        if session.is_running:
            checkout.request_cleanup()
        is_sqlalchemy = self.options.virtual is not None
        hint_at_autocommit(error, is_autocommit=self.is_autocommit, is_sqlalchemy=is_sqlalchemy)
        if isinstance(error, asyncpg.ReadOnlySQLTransactionError) and (
            truer := await explain_read_only(checkout, error)
        ):
            self.abort_cause = truer
            raise truer from error

    @enable_ki_protection
    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Commit, or have the worker roll back if the block raised `error`."""
        checkout, session = self.checkout, self.checkout.session
        if not self.is_open:  # it was to begin again, and got no connection
            return
        self.is_open = False
        raised = error
        try:
            if self.busy:
                # That task must never reach the session once another transaction has it.
                session.abort("a transaction's block was left while it was in use")
                if error is None:
                    raise trio.BusyResourceError("left while another task used it; rolled back")
            elif error is None and not session.has_ended:
                await checkpoint_if_cancelled()
                if self.abort_cause is not None:
                    raise _aborted(self.abort_cause)
                if self.savepoints and self.savepoints.innermost_block():
                    raise RuntimeError(
                        "a savepoint was still open, so the transaction is rolled back. Leave each "
                        "tx.savepoint(), and close each Session(within=tx), inside its block"
                    )
                if checkout.needs_cleanup:
                    await checkout.cleaned_up()
                if self.savepoints and self.savepoints.has_trusted_reads:
                    await confirm_routines(session)
                if not session.has_begun:
                    await checkpoint()
                elif unanswered := await commit(session, self._supervisor.limits.grace):
                    try:
                        await checkout.worker.settle(unanswered)
                    finally:
                        session.report_migration()
        except BaseException as problem:
            raised = problem
            raise
        finally:
            self.abort_cause = self._last_call = None
            rolls_back = raised is not None and not session.has_ended
            checkout.release()
            if self._observer is not None:
                self._observer.ended(raised)
            if rolls_back:
                await self.wait_for_rollback(raised)
            del raised

    async def wait_for_rollback(self, error: BaseException | None) -> None:
        """So that the locks are free when the caller handles its error. Never hides that error."""
        if isinstance(error, Exception) and not self.checkout.session.is_running:
            with contextlib.suppress(trio.Cancelled):
                await self.checkout.cleaned_up()


class JoinedState:
    """Stands for a `TransactionState`, and tells it which virtual session makes each call."""

    def __init__(self, state: TransactionState, joined: VirtualSession) -> None:
        self._state, self.joined = state, joined
        self.execute = functools.partial(state.execute, joined=joined)
        self.run = functools.partial(state.run, joined=joined)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)


def _aborted(cause: BaseException) -> TransactionAborted:
    what = "was cancelled" if isinstance(cause, trio.Cancelled) else f"failed ({describe(cause)})"
    error = TransactionAborted(
        f"a statement {what}, so this work is rolled back. To go on after an error or a timeout, "
        "put the statement in `async with tx.savepoint()` and catch it outside",
        is_retryable(cause),
    )
    error.__cause__ = cause
    return error
