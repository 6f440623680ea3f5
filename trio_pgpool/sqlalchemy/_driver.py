"""A DB-API connection. It owns no socket: each of its transactions is one of the pool's."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from math import inf
from typing import Any, TypeAlias, TypeVar

import asyncpg
import trio
from sqlalchemy import exc
from sqlalchemy.util.concurrency import in_greenlet
from trio.lowlevel import enable_ki_protection

from trio_pgpool import (
    Pool,
    PoolError,
    Result,
    Statement,
    Transaction,
    TransactionAborted,
    is_retryable,
)

from .._errors import describe
from .._steps import run_steps
from .._transaction import VirtualSession
from . import _dbapi
from ._copy import AsyncpgMethods
from ._cursor import Cursor, StreamingCursor
from ._options import merged, settings_named_by
from ._script import Control, control_of, first_words, is_one_query, statements_of
from ._waiter import Waiter

T = TypeVar("T")
Block: TypeAlias = AbstractAsyncContextManager[object]

_SETS_LOCALLY = re.compile(r"\bset\s+local\b|\bset_config\b[^;]*,\s*true\s*\)", re.IGNORECASE)


class Rollback(Exception):
    """What a block of the pool's is left with, when SQLAlchemy asks for a rollback."""

    is_plain_rollback = True  # so that telemetry does not report a failure


class DriverConnection(AsyncpgMethods):
    """It holds one of the pool's connections from its first statement to a commit or rollback."""

    # What SQLAlchemy's execution options set.
    isolation_level: str | None = None
    readonly = False
    deferrable = False

    _within: Transaction | None = None
    _given_within: object = None  # as the user holds it
    _deadline = inf
    _tx: Transaction | None = None
    _waiting: object = None  # stands for the call that waits for a connection
    _never_began: PoolError | None = None  # what kept a statement from its connection
    _has_begun = False  # SQLAlchemy has begun a transaction, and will end it
    # As on psycopg2, each statement after a COMMIT in SQL commits by itself, and none after a
    # BEGIN does. This holds until `commit` or `rollback`.
    _autocommit_by_sql: bool | None = None
    _in_listener = False  # of `connect` or `checkout`

    def __init__(self, waiter: Waiter, virtual: VirtualSession) -> None:
        self.waiter = waiter
        self.virtual = virtual
        self.options: dict[str, Any] = {}
        # The transaction's block, and then each savepoint's, by SQLAlchemy's name for it.
        self._blocks: list[tuple[str | None, Block]] = []

    @functools.cached_property
    def _pool(self) -> Pool:
        """Made at first use, since a connection that only `continued` is called on needs none."""
        return self.waiter.pool._for_session(self.virtual)

    def continued(self) -> DriverConnection:
        """A connection in the same virtual session, with no transaction."""
        driver = DriverConnection(self.waiter, self.virtual)
        driver.isolation_level = self.isolation_level
        driver.readonly, driver.deferrable = self.readonly, self.deferrable
        return driver

    def lend(self, options: dict[str, Any], within: object) -> None:
        """It runs statements with these options, or in savepoints of `within`. Listeners first."""
        self.options, self._in_listener = options, True
        self._within, self._given_within = None, within
        if within is not None:
            tx = self.waiter.transaction_of(within)
            self._within = tx._for_session(self.virtual, self._pool._defaults)

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        return self.waiter.wait(call, self._current_deadline())

    def _current_deadline(self) -> float:
        if not self._blocks:
            self._deadline = self.waiter.deadline(self._given_within)
        return self._deadline

    def checked_out(self) -> None:
        self._in_listener = False

    def change_options(self, options: dict[str, Any]) -> None:
        changed = merged(self.options, options)
        if self._tx is not None and changed != self.options:
            raise exc.InvalidRequestError(
                f"{', '.join(options)}: this cannot change in the middle of a transaction; call "
                "commit() or rollback() first"
            )
        self.options = changed
        for name in settings_named_by(options):  # they are newer than any SET
            self.virtual.settings.pop(name, None)

    def set_isolation_level(self, level: str | None) -> None:
        self.isolation_level = level

    @property
    def in_transaction(self) -> bool:
        return self._tx is not None

    @property
    def autocommit(self) -> bool:
        return self.isolation_level == "autocommit" and self._within is None

    @autocommit.setter
    def autocommit(self, value: bool) -> None:
        self.isolation_level = "autocommit" if value else None

    def cursor(self) -> Cursor:
        return Cursor(self)

    def streaming_cursor(self, prefetch: int) -> Cursor:
        return StreamingCursor(self, prefetch)

    def begin(self) -> None:
        self._has_begun = True

    def commit(self) -> None:
        try:
            self.wait(self._commit())
        finally:
            self._has_begun, self._autocommit_by_sql = False, None

    def rollback(self) -> None:
        self._has_begun, self._autocommit_by_sql = False, None
        self._waiting = self._never_began = None
        if self._blocks and self.waiter.is_usable:
            self.wait(self.leave(None, keep=False))

    close = rollback

    def terminate(self) -> None:
        if in_greenlet():
            self.rollback()
        else:  # it may be the garbage collector that calls
            self.drop(self.rollback)

    def drop(self, clean_up: Callable[[], object]) -> None:
        """For finalizers: have `clean_up`, which rolls us back, run as soon as is safe."""
        if self._within is not None:
            # Our savepoint is left open, which stops its transaction from committing. To undo it
            # now would also undo, unseen, what others have run in that transaction since.
            self._blocks, self._tx = [], None
        elif (tx := self._tx) is not None:
            tx._mark_dropped()
        self.waiter.soon(clean_up)

    def forget_traceback(self) -> None:
        """After a failure, which the transaction remembers as the reason why it cannot commit.

        That exception's frames hold the Session, and SQLAlchemy's finalizer holds us. So a Session
        that is dropped unclosed would never be collected, and would keep its connection.
        """
        if self._tx is not None and self._within is None:
            self._tx._replace_abort_cause(_summary)

    def ask(self, sql: str) -> Any:
        """One value, as the user's next statement would see it. This leaves nothing open."""
        return self.wait(self._ask(sql))

    async def _ask(self, sql: str) -> Any:
        if (tx := self._tx or self._within) is None:
            return await self._pool.fetchval(sql, **self._transaction_options())
        async with self._own_settings():
            return await tx.fetchval(sql)

    def _own_settings(self) -> Block:
        """For a call that goes straight to `within`, outside our transactions."""
        if self._tx is None and self._within is not None and self.options:
            return self._within.savepoint(**self.options)
        return nullcontext()

    # What the cursors and the dialect await.

    async def run_script(self, sql: str, args: Sequence[Any]) -> Result:
        """Gives the last statement's result."""
        if is_one_query(sql):  # as nearly all that SQLAlchemy itself writes
            return (await self.run([Statement(sql, args)]))[0]
        statements = await run_steps(statements_of(sql, args))
        if self._in_listener or self._within is not None or len(self._blocks) > 1:
            # The transaction is not this SQL's to end, so the pool will refuse a COMMIT.
            return (await self.run(statements))[-1]
        done = 0
        for control, members in itertools.groupby(statements, control_of):
            group = list(members)
            done += len(group)
            if control == "begin":
                self._autocommit_by_sql = False
                result = (await self.run(group))[-1]
            elif control is not None:
                result = await self._end_by_sql(control)
            elif done < len(statements) and self._commits_each_statement:
                result = await self._begin_implicitly(group)
            else:
                result = (await self.run(group))[-1]
        return result

    async def run(self, statements: Iterable[Statement]) -> list[Result]:
        if self._in_listener:
            return [await self._run_for_listener(statement) for statement in statements]
        if self._tx is None and self._commits_each_statement:
            return await self._run_alone(list(statements))
        return await (self._tx or await self.transaction()).batch(statements)

    async def transaction(self) -> Transaction:
        """The transaction for a statement. If there is none to be had, nothing may commit."""
        try:
            return self._tx or await self._begin()
        except (trio.Cancelled, Exception) as error:
            if self._never_began is None and not isinstance(error, trio.BusyResourceError):
                self._never_began = _summary(error)
            raise

    @enable_ki_protection
    async def savepoint(self, name: str) -> None:
        block = (self._tx or await self._begin()).savepoint()
        await block.__aenter__()
        self._blocks.append((name, block))

    @enable_ki_protection
    async def leave(self, name: str | None, keep: bool) -> None:
        """End this savepoint, or the transaction, as nested `async with` blocks would end."""
        names = [one for one, _ in self._blocks]
        if name not in names:
            if keep:
                raise _dbapi.InterfaceError(f"savepoint {name} has been rolled back or released")
            return
        depth = names.index(name)
        blocks, self._blocks = self._blocks[depth:], self._blocks[:depth]
        if not depth:
            self._tx = None
        await _exit([block for _, block in blocks], keep)

    @property
    def _commits_each_statement(self) -> bool:
        if self._autocommit_by_sql is not None:
            return self._autocommit_by_sql
        return self.autocommit or self._in_listener

    def _copy(self, method: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        copy = functools.partial(self._run_copy, method)
        return self.waiter.copy(copy, self._current_deadline(), args, options)

    async def _run_copy(self, method: str, /, *args: Any, **options: Any) -> str:
        target: Transaction | Pool
        if self._tx is not None or (self._has_begun and not self._commits_each_statement):
            target = await self.transaction()
        elif self._within is not None:
            target = self._within
        else:
            # SQLAlchemy knows of no transaction, so its `commit()` would never reach us.
            target, options = self._pool, options | self._transaction_options()
        try:
            async with self._own_settings():
                status: str = await getattr(target, method)(*args, **options)
        finally:
            self.forget_traceback()
        return status

    async def _begin_implicitly(self, statements: list[Statement]) -> Result:
        """As in PostgreSQL, a script's later COMMIT or ROLLBACK decides even without a BEGIN."""
        self._autocommit_by_sql = False
        try:
            return (await self.run(statements))[-1]
        except BaseException:
            await self._end_by_sql("rollback")
            raise

    async def _end_by_sql(self, control: Control) -> Result:
        command, _, chain = control.partition(" ")
        if command == "commit":
            await self._commit()
        else:
            self._never_began = None
            await self.leave(None, keep=False)
        self._autocommit_by_sql = not chain
        return Result([], command.upper(), [])

    async def _commit(self) -> None:
        if self._blocks:
            return await self.leave(None, keep=True)
        try:
            self._check_can_begin()
        finally:
            self._never_began = None
        if not self._commits_each_statement:  # those are stored, so it is too late to cancel
            await trio.lowlevel.checkpoint()
        return None

    @enable_ki_protection
    async def _begin(self) -> Transaction:
        self._check_can_begin()
        if self._commits_each_statement:
            raise _dbapi.NotSupportedError(
                "streams and savepoints do not work under AUTOCOMMIT, or after a COMMIT in SQL"
            )
        block: Block
        if (tx := self._within) is not None:
            block = tx.savepoint(**self.options)
        else:
            block = tx = self._pool.transaction(**self._transaction_options())
        self._waiting = block
        try:
            await block.__aenter__()
        finally:
            if wanted := self._waiting is block:
                self._waiting = None
        if not wanted:
            await _exit([block], keep=False)
            raise trio.ClosedResourceError("another task rolled this transaction back")
        self._blocks.append((None, block))
        self._tx = tx
        return tx

    def _check_can_begin(self) -> None:
        if self._waiting is not None:
            raise trio.BusyResourceError("another task is using this connection")
        if (cause := self._never_began) is not None:
            raise TransactionAborted(
                "a statement failed or was cancelled before it had a connection, so this "
                "transaction cannot go on; call rollback() first",
                cause.retryable,
            ) from cause

    def _transaction_options(self) -> dict[str, Any]:
        options = self.options.copy()
        if self.isolation_level not in (None, "autocommit") and not self._autocommit_by_sql:
            options.setdefault("isolation", self.isolation_level)
        if self.readonly:
            options["read_only"] = True
        if self.deferrable:
            options["deferrable"] = True
        return options

    async def _run_for_listener(self, statement: Statement) -> Result:
        """It commits at once, and its SET is a default: what the options name wins over it."""
        if self._within is not None:
            raise _dbapi.NotSupportedError(
                "SQL in a 'connect' or 'checkout' listener would change the transaction given as "
                "within=; give that transaction the settings, and use an engine with no such SQL"
            )
        if _SETS_LOCALLY.search(statement.sql):
            raise _dbapi.NotSupportedError(
                "each statement of a 'connect' or 'checkout' listener commits at once, which would "
                "undo a local setting; use plain SET, or a 'begin' listener"
            )
        if control_of(statement) == "commit":
            return Result([], "COMMIT", [])
        earlier = self.virtual.settings.copy()
        # A listener counts on no lock, and must not keep the Session from its unlock.
        lost_locks = self.virtual.take_lost_locks()
        try:
            return (await self._run_alone([statement]))[0]
        finally:
            self.virtual.lose(locks=lost_locks)
            for name in settings_named_by(self.options):
                self.virtual.settings.pop(name, None)
                if name in earlier:  # a SET in one of the Session's earlier transactions
                    self.virtual.settings[name] = earlier[name]

    async def _run_alone(self, statements: list[Statement]) -> list[Result]:
        """AUTOCOMMIT. Whatever can be a transaction of its own is one, and keeps the promises."""
        options, single = self._transaction_options(), len(statements) == 1
        if not (single and first_words(statements[0].sql, 1) in (["call"], ["do"])):
            try:
                return await self._pool.batch(statements, **options)
            except asyncpg.ActiveSQLTransactionError:  # VACUUM and the like, before they start
                if not single:
                    raise
        return [await self._pool._autocommit_result(statements[0], **options)]


def _summary(error: BaseException) -> PoolError:
    """What a later error needs to know of this one, without its traceback."""
    return PoolError(describe(error))._with_retryable(is_retryable(error))


async def _exit(blocks: Sequence[Block], keep: bool) -> None:
    """Innermost first. Once one has failed, those around it are rolled back."""
    for depth in reversed(range(len(blocks))):
        if not keep:
            await blocks[depth].__aexit__(Rollback, Rollback(), None)
            continue
        try:
            await blocks[depth].__aexit__(None, None, None)
        except BaseException:
            await _exit(blocks[:depth], keep=False)
            raise
