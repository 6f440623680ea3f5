"""The rules of one transaction: who may use it, what dooms it, and how it ends."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import trio
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ._errors import STALE_STATEMENT, ConnectionLost, TransactionAborted, describe, is_retryable
from ._requests import Lease
from ._supervisor import Supervisor
from ._telemetry import TransactionObserver
from ._terms import Terms
from ._wire import ending
from ._wire.engine import Notice
from ._wire.session import Session
from ._wire.statements import stale_composite

T = TypeVar("T")


class Loan:
    """What stands behind a `Transaction`. It holds no cancel scope and no nursery."""

    __slots__ = (
        "_busy",
        "_doom",
        "_lease",
        "_names",
        "_observer",
        "_savepoints",
        "_supervisor",
        "_terms",
        "_used",
        "background",
        "is_open",
        "keeps_notices",
        "notices",
    )

    _lease: Lease

    def __init__(self, supervisor: Supervisor, terms: Terms) -> None:
        self._supervisor = supervisor
        self._terms = terms
        self.background = False  # submitted work, which may still start while the pool closes
        self._used = self.is_open = self._busy = False
        self._doom: BaseException | None = None  # why it may no longer commit
        self._observer: TransactionObserver | None = None
        self._savepoints: tuple[str, ...] = ()
        self._names = 0
        self.notices: list[Notice] = []
        self.keeps_notices = True

    @enable_ki_protection
    async def open(self) -> None:
        if self._used:
            raise RuntimeError("a transaction is entered once; call pool.transaction() again")
        self._used = True
        supervisor = self._supervisor
        if supervisor.observer is not None:
            self._observer = supervisor.observer.transaction(self._terms.replica)
        try:
            self._lease = lease = await supervisor.borrow(self._terms.replica, self.background)
        except BaseException as error:
            if self._observer is not None:
                self._observer.ended(error)
            raise
        notices = self.notices if self.keeps_notices else None
        lease.session.lend(self._terms, notices, supervisor.schema_version)
        self.is_open = True
        if self._observer is not None:
            self._observer.started(lease.lender.site.endpoint, lease.session.link.route.host)

    @enable_ki_protection
    async def run(
        self, method: str, sql: str | None, step: Callable[..., Awaitable[T]], *args: Any
    ) -> T:
        """One call of the user's: `step(session, *args)`."""
        if self._busy or self._doom is not None or not self.is_open:
            self._check_usable(sql if method == "execute" else None)
        lease = self._lease
        session = lease.session
        executions = session.executions
        self._busy = True
        try:
            await checkpoint_if_cancelled()
            if lease.summoned:
                await lease.attended()
            session.check_open()
            if self._observer is None:
                result = await step(session, *args)
            else:
                with self._observer.statement(method, sql):
                    result = await step(session, *args)
        except BaseException as error:
            self._failed(error, ran=session.executions != executions)
            raise
        finally:
            self._busy = False
        self._doom = None  # if it was doomed, that was a ROLLBACK TO
        return result

    def _check_usable(self, sql: str | None = None) -> None:
        self.check_open()
        if self._busy:
            raise trio.BusyResourceError("another task is using this transaction")
        if self._doom is not None and not (
            sql is not None and self._lease.session.judge(sql).rolls_back_to_savepoint
        ):
            raise _aborted(self._doom)

    def check_open(self) -> None:
        if not self.is_open:
            raise trio.ClosedResourceError("a transaction is usable only inside its `async with`")

    def _failed(self, error: BaseException, ran: bool) -> None:
        lease = self._lease
        if not self.is_open:
            if isinstance(error, ConnectionLost):
                raise trio.ClosedResourceError(
                    "another task left the transaction's block"
                ) from None
            return
        # An argument or SQL that was refused before it was sent leaves the transaction whole.
        if self._doom is None and (ran or lease.session.failed or not isinstance(error, Exception)):
            self._doom = error
        if lease.session.link.replies.owed:
            lease.lender.summon(lease)
        self._forget_if_stale(error)
        if lease.session.stopped_being_writable(error):
            lease.lender.site.stopped_being_writable(lease.lender.generation)
            link = lease.session.link
            link.break_off(f"the server stopped being writable: {describe(error)}", error)
            self._doom = link.error()
            raise self._doom from error

    def _forget_if_stale(self, error: BaseException) -> None:
        supervisor, session = self._supervisor, self._lease.session
        stale = stale_composite(error)
        if not (stale or isinstance(error, STALE_STATEMENT) or session.engine.doubts_types):
            return
        known_at = session.schema_version
        supervisor.schema_version += 1
        session.forget_statements(supervisor.schema_version)
        # If it happens again with types that were looked up since, the value is at fault.
        if (
            stale
            and supervisor.misfits.setdefault(str(stale), supervisor.schema_version) > known_at
        ):
            self._doom = stale
            raise stale from error

    def new_name(self) -> str:
        self._names += 1
        return f"trio_pgpool_{self._names}"

    def close_cursor(self, name: str) -> None:
        if self.is_open:
            self._lease.session.close_cursor(name)

    # Savepoints.

    @enable_ki_protection
    async def open_savepoint(self) -> str:
        name = self.new_name()
        self._check_usable()
        try:
            await self.run("savepoint", None, Session.savepoint, name)
        except trio.Cancelled:
            self._doom = None  # none of its block has run
            raise
        self._savepoints += (name,)
        return name

    @enable_ki_protection
    async def close_savepoint(self, name: str, error: BaseException | None) -> None:
        if not self.is_open and error is not None:
            return
        if error is None:
            try:
                await checkpoint()
                self._check_usable()
                self._check_innermost(name)
            except BaseException as problem:
                await self.close_savepoint(name, problem)
                raise
            self._savepoints = self._savepoints[:-1]
            self._lease.session.release(name)
        elif self._busy or self._savepoints[-1:] != (name,):
            # Rolling back would undo another task's work behind its back.
            self._spoil(error)
        else:
            self._savepoints = self._savepoints[:-1]
            self._doom = None  # if the link has broken, the next step says so
            if self._lease.session.link.broken is None:
                self._lease.session.undo(name)
                self._lease.lender.summon(self._lease)
                await self._wait_for_rollback(error)

    def _check_innermost(self, name: str) -> None:
        if self._savepoints[-1:] != (name,):
            raise RuntimeError("savepoints must be left in the reverse order of entry")

    def _spoil(self, error: BaseException) -> None:
        self._doom = self._doom or error
        self._lease.session.link.break_off("tasks used the transaction's savepoints at once", error)

    # Endings.

    @enable_ki_protection
    async def close(self, error: BaseException | None) -> None:
        """Commit, or roll back if the block raised `error`."""
        lease = self._lease
        session = lease.session
        self.is_open = False
        raised = error
        try:
            if self._busy:
                # That task must never reach the session once another transaction has it.
                session.link.break_off("a transaction's block was left while it was in use")
                if error is None:
                    raise trio.BusyResourceError("left while another task used it; rolled back")
            elif error is None:
                await checkpoint_if_cancelled()
                if self._doom is not None:
                    raise _aborted(self._doom)
                if lease.summoned:
                    await lease.attended()
                if session.begun:
                    await self._commit()
                else:
                    await checkpoint()
        except BaseException as problem:
            raised = problem
            raise
        finally:
            self._doom = None
            ended = session.ended  # from the next line on, the session may be another's
            lease.lender.take_back(lease)
            if self._observer is not None:
                self._observer.ended(raised)
            if raised is not None and not ended:
                await self._wait_for_rollback(raised)
            del raised

    async def _commit(self) -> None:
        session = self._lease.session
        exchange = ending.commit(session)
        try:
            await session.link.wait(exchange)
        except trio.Cancelled:
            # Too late to cancel, and the caller must learn the outcome. The cancellation
            # stands, and is raised at the caller's next checkpoint.
            with trio.move_on_after(self._supervisor.limits.grace, shield=True):
                await session.link.wait(exchange)
        ending.check_commit(session, exchange)

    async def _wait_for_rollback(self, error: BaseException) -> None:
        """So that the locks are free when the caller handles its error. Never hides that error."""
        if isinstance(error, Exception) and not self._lease.session.link.replies.owed:
            with contextlib.suppress(trio.Cancelled):
                await self._lease.attended()

    @enable_ki_protection
    async def autocommit(self, sql: str, args: Sequence[Any]) -> str:
        """Open, run SQL outside any transaction block, and close."""
        await self.open()
        lease, failure = self._lease, None
        session = lease.session
        try:
            await checkpoint_if_cancelled()
            with (
                self._observer.statement("execute", sql)
                if self._observer
                else contextlib.nullcontext()
            ):
                exchange = await ending.autocommit(session, sql, args)
                await session.link.wait(exchange)
                return ending.autocommit_result(session, exchange, sql)
        except BaseException as error:
            failure = error
            # Not turned into ConnectionLost: part of a script may have committed.
            if session.stopped_being_writable(error):
                lease.lender.site.stopped_being_writable(lease.lender.generation)
            raise
        finally:
            lease.lender.take_back(lease)
            if self._observer is not None:
                self._observer.ended(failure)
            del failure


def _aborted(cause: BaseException) -> TransactionAborted:
    what = "was cancelled" if isinstance(cause, trio.Cancelled) else f"failed ({describe(cause)})"
    error = TransactionAborted(
        f"a statement {what}, so this work is rolled back. To go on after an error or a timeout, "
        "put the statement in `async with tx.savepoint()` and catch it outside",
        is_retryable(cause),
    )
    error.__cause__ = cause
    return error
