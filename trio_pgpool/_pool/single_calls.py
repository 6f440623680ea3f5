"""The pool's methods that run one call as a transaction of its own."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack, overload

import asyncpg

from .. import _wire as wire
from .._config import BeginOptions, TransactionOptions, check_flag
from .._sql import Sql, resolve
from .._steps import run_steps
from .._supervisor import Supervisor
from .._transaction import (
    Result,
    Statement,
    TransactionState,
    calls,
    check_into,
    check_statements,
    convert,
)
from .single_copies import SingleCopies
from .tickets import Submissions, Ticket

T = TypeVar("T")

_WITHOUT_A_TRANSACTION = ("settings", "role", "queue_key")


class SingleCalls(SingleCopies):
    __slots__ = ("_submissions",)

    def __init__(
        self, supervisor: Supervisor, submissions: Submissions, defaults: BeginOptions
    ) -> None:
        self._supervisor = supervisor
        self._submissions = submissions
        self._defaults = defaults

    @overload
    async def fetch(
        self,
        sql: Sql,
        /,
        *args: Any,
        record_class: type[asyncpg.Record] | None = None,
        into: None = None,
        autocommit: bool = False,
        **options: Unpack[TransactionOptions],
    ) -> list[asyncpg.Record]: ...
    @overload
    async def fetch(
        self,
        sql: Sql,
        /,
        *args: Any,
        into: Callable[..., T],
        autocommit: bool = False,
        **options: Unpack[TransactionOptions],
    ) -> list[T]: ...
    async def fetch(
        self,
        sql: Sql,
        /,
        *args: Any,
        record_class: type[asyncpg.Record] | None = None,
        into: Callable[..., Any] | None = None,
        autocommit: bool = False,
        **options: Unpack[TransactionOptions],
    ) -> list[Any]:
        """:meth:`Transaction.fetch` as a transaction of its own.

        See :meth:`execute` for ``autocommit``.
        """
        if autocommit is not False:
            return (
                await self._autocommit("fetch", sql, args, autocommit, options, record_class, into)
            )[0]
        async with self._single_call(options) as state:
            rows, _ = await calls.fetch_rows(state, "fetch", sql, args, 0, record_class, into)
            return rows

    @overload
    async def fetchrow(
        self,
        sql: Sql,
        /,
        *args: Any,
        record_class: type[asyncpg.Record] | None = None,
        into: None = None,
        autocommit: bool = False,
        **options: Unpack[TransactionOptions],
    ) -> asyncpg.Record | None: ...
    @overload
    async def fetchrow(
        self,
        sql: Sql,
        /,
        *args: Any,
        into: Callable[..., T],
        autocommit: bool = False,
        **options: Unpack[TransactionOptions],
    ) -> T | None: ...
    async def fetchrow(
        self,
        sql: Sql,
        /,
        *args: Any,
        record_class: type[asyncpg.Record] | None = None,
        into: Callable[..., Any] | None = None,
        autocommit: bool = False,
        **options: Unpack[TransactionOptions],
    ) -> Any:
        """:meth:`Transaction.fetchrow` as a transaction of its own."""
        if autocommit is not False:
            rows, _, _ = await self._autocommit(
                "fetchrow", sql, args, autocommit, options, record_class, into
            )
        else:
            async with self._single_call(options) as state:
                rows, _ = await calls.fetch_rows(
                    state, "fetchrow", sql, args, 1, record_class, into
                )
        return rows[0] if rows else None

    async def fetchval(
        self,
        sql: Sql,
        /,
        *args: Any,
        column: int = 0,
        autocommit: bool = False,
        **options: Unpack[TransactionOptions],
    ) -> Any:
        """:meth:`Transaction.fetchval` as a transaction of its own."""
        if autocommit is not False:
            rows, _, _ = await self._autocommit("fetchval", sql, args, autocommit, options)
            return rows[0][column] if rows else None
        async with self._single_call(options) as state:
            rows, _ = await calls.fetch_rows(state, "fetchval", sql, args, 1)
            return rows[0][column] if rows else None

    async def execute(
        self,
        sql: Sql,
        /,
        *args: Any,
        autocommit: bool = False,
        **options: Unpack[TransactionOptions],
    ) -> str:
        """:meth:`Transaction.execute` as a transaction of its own.

        ``autocommit=True`` runs what a transaction block forbids, such as ``VACUUM``, a procedure
        that commits, or a script with its own BEGIN and COMMIT. It has no COMMIT to hold back, so
        a cancelled call may have taken effect. Of the options it takes only ``queue_key``,
        ``settings`` and ``role``.
        """
        if autocommit is not False:
            return (await self._autocommit("execute", sql, args, autocommit, options))[1]
        async with self._single_call(options) as state:
            return await calls.execute(state, sql, args)

    async def executemany(
        self, sql: Sql, /, args: Iterable[Sequence[Any]], **options: Unpack[TransactionOptions]
    ) -> None:
        """:meth:`Transaction.executemany` as a transaction of its own."""
        async with self._single_call(options) as state:
            await calls.repeat(state, "executemany", sql, args, None)

    async def fetchmany(
        self,
        sql: Sql,
        /,
        args: Iterable[Sequence[Any]],
        *,
        record_class: type[asyncpg.Record] | None = None,
        **options: Unpack[TransactionOptions],
    ) -> list[asyncpg.Record]:
        """:meth:`Transaction.fetchmany` as a transaction of its own."""
        async with self._single_call(options) as state:
            return await calls.repeat(state, "fetchmany", sql, args, record_class)

    async def batch(
        self, statements: Iterable[Statement], /, **options: Unpack[TransactionOptions]
    ) -> list[Result]:
        """Run the statements as one transaction, and return a result for each.

        Statements that the pool has seen before share one round trip.
        """
        begin = self._defaults.with_options(options)
        return await self._run_batch(begin, await run_steps(check_statements(statements)), False)

    async def submit(
        self, statements: Iterable[Statement], /, **options: Unpack[TransactionOptions]
    ) -> Ticket:
        """Run :meth:`batch` in the background. Waits while 1,000 tickets are unfinished.

        The arguments are copied. Tickets have no order and no retry. A cancelled call has submitted
        nothing. A failure that nobody read is raised when the pool exits, several as an
        :exc:`ExceptionGroup`.
        """
        begin = self._defaults.with_options(options)
        checked = await run_steps(check_statements(statements, copy=True))
        return await self._submissions.submit(
            lambda: self._run_batch(begin, checked, True), begin.queue_key
        )

    def _single_call(self, options: TransactionOptions) -> TransactionState:
        return TransactionState(
            self._supervisor, self._defaults.with_options(options), None, False, True
        )

    async def _run_batch(
        self, begin: BeginOptions, statements: list[Statement], background: bool
    ) -> list[Result]:
        async with TransactionState(self._supervisor, begin, None, background, True) as state:
            return await calls.batch(state, statements, is_last=True)

    async def _autocommit(
        self,
        method: str,
        sql: Sql,
        args: Sequence[Any],
        flag: object,
        options: TransactionOptions,
        record_class: type | None = None,
        into: Callable[..., Any] | None = None,
    ) -> Result:
        check_flag("autocommit", flag)
        if into is not None:
            check_into(into)
        state, (text, values) = self._single_call(options), resolve(sql, args)
        for name, value in options.items():
            if value and name not in _WITHOUT_A_TRANSACTION:
                raise ValueError(f"{name} needs a transaction, which autocommit=True forgoes")
        async with state:
            rows, tag, columns = await state.run(
                method, text, wire.autocommit, text, values, method != "execute", record_class
            )
        rows = rows if method == "fetch" else rows[:1]
        result = Result(rows if into is None else await convert(rows, into), tag, [])
        result.columns = columns
        return result

    async def _autocommit_result(
        self, statement: Statement, /, **options: Unpack[TransactionOptions]
    ) -> Result:
        """For trio_pgpool.sqlalchemy, which needs the status and the columns too."""
        return await self._autocommit("fetch", statement.sql, statement.args, True, options)
