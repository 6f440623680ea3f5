"""The pool that users hold."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, Unpack, overload

import asyncpg
import trio

from .. import _session
from .._backoff import delays
from .._config import (
    BeginOptions,
    TransactionOptions,
    VirtualSession,
    check_count,
    check_flag,
    check_settings,
)
from .._errors import PoolOverloaded, PoolTimeout, involves, is_retryable
from .._mistakes import POOL_METHODS, explaining
from .._sql import Sql, resolve
from .._steps import run_steps
from .._supervisor import Holder, PoolStatistics, Supervisor
from .._transaction import (
    CopyInOptions,
    CopyOutOptions,
    Output,
    Records,
    Result,
    Source,
    Statement,
    Transaction,
    TransactionState,
    calls,
    check_into,
    check_statements,
    convert,
)
from .tickets import Submissions, Ticket

T = TypeVar("T")
Args = TypeVarTuple("Args")

_RETRY_DELAYS = (0.02, 1.0)
_WITHOUT_A_TRANSACTION = ("settings", "role", "queue_key")


class PoolCopyOutOptions(CopyOutOptions, TransactionOptions, total=False):
    """The options of the pool's ``copy_from_*`` calls: COPY's, and the transaction's."""


class PoolCopyInOptions(CopyInOptions, TransactionOptions, total=False):
    """The options of :meth:`Pool.copy_to_table`: COPY's, and the transaction's."""


class Pool:
    """What :func:`open_pool` gives.

    Where a method takes ``**options``, they are the arguments of :meth:`transaction`.
    """

    __slots__ = ("_defaults", "_own_settings", "_submissions", "_supervisor")

    def __init__(
        self,
        supervisor: Supervisor,
        submissions: Submissions,
        defaults: BeginOptions,
        own_settings: dict[str, str] | None = None,
    ) -> None:
        self._supervisor = supervisor
        self._submissions = submissions
        self._defaults = defaults
        self._own_settings = own_settings  # those from `with_options`, the role among them

    if not TYPE_CHECKING:
        __getattr__ = explaining(POOL_METHODS)

    def __repr__(self) -> str:
        now = self.statistics()
        names = ", ".join(server.name for server in now.servers)
        return f"<trio_pgpool.Pool {names}: {now.idle} idle, {now.busy} busy of {now.size}>"

    def transaction(self, **options: Unpack[TransactionOptions]) -> Transaction:
        """A transaction, for ``async with``. Entry waits for a connection.

        If the block exits normally, it has committed. If it raises or is cancelled, it has not,
        unless the error is :exc:`CommitUnknown`. When the answer to COMMIT is lost, the pool asks
        the server what became of it. That takes up to ``grace``, which a cancellation after COMMIT
        was sent waits for too.

        Args:
            settings: Values for this transaction alone, by name: each a ``str``, ``int``,
                ``bool`` or ``UUID``, or for ``search_path`` a list of schema names. No statement
                runs without them.
            role: Run as this role, in place of the pool's.
            isolation: ``"read_committed"``, ``"repeatable_read"`` or ``"serializable"``. The
                default is the server's.
            read_only: Refuse writes.
            deferrable: With ``serializable`` and ``read_only``, wait for a safe snapshot.
            replica: Read-only, and on a replica while any can be reached and is within its
                ``max_lag``.
            after: A token from :meth:`position`. A replica serves only if it has reached that
                position, and else the primary does. A bad or foreign token means the primary.
            fence: What :func:`open_lock` gave. Commit only if no later holder of that lock has
                entered, and else raise :exc:`LockLost`.
            queue_key: Whose turn this is when connections are short: a free one goes to the key
                that holds the fewest. By default, ``settings`` and ``role`` together.
            timeout: Only ``None``, for code written for asyncpg. Use a cancel scope.
        """
        return Transaction(self._supervisor, self._defaults.with_options(options))

    def with_options(self, **options: Unpack[TransactionOptions]) -> "Pool":
        """A handle on the same connections, whose transactions start from these options.

        It can stand wherever a pool can, and needs no closing. A call's own options win, unless
        they are ``None``, and ``settings`` are merged by name. :meth:`statistics`, :meth:`resize`
        and the like concern the whole pool.
        """
        defaults = self._defaults.for_handle(options)
        own = check_settings(options.get("settings"), options.get("role"), self._own_settings)
        return Pool(self._supervisor, self._submissions, defaults, own)

    def _for_session(self, virtual: VirtualSession) -> "Pool":
        """For trio_pgpool.sqlalchemy: a handle whose transactions continue this session."""
        return Pool(self._supervisor, self._submissions, self._defaults.for_session(virtual))

    async def run_transaction(
        self,
        fn: Callable[[Transaction, *Args], Awaitable[T]],
        /,
        *args: *Args,
        attempts: int = 5,
        **options: Unpack[TransactionOptions],
    ) -> T:
        """``await fn(tx, *args)`` in a transaction, and return its result once committed.

        The whole is repeated, with jittered back-off, while its error :func:`is_retryable`. So
        ``fn`` should have no effect outside the database. :exc:`CommitUnknown` is never repeated,
        and nor are :exc:`PoolTimeout` and :exc:`PoolOverloaded`, which would add to an overload.
        The last attempt's error is raised.
        """
        check_count("attempts", attempts)
        pauses = delays(*_RETRY_DELAYS)
        while True:
            attempts -= 1
            try:
                async with self.transaction(**options) as tx:
                    return await fn(tx, *args)
            except Exception as error:
                overloaded = involves(error, PoolTimeout) or involves(error, PoolOverloaded)
                if not attempts or overloaded or not is_retryable(error):
                    raise
            await trio.sleep(next(pauses))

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
            return await calls.fetch(state, "fetch", sql, args, record_class, into)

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
                rows = await calls.fetch(state, "fetchrow", sql, args, record_class, into)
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
        begin = self._defaults.with_options(options) if options else self._defaults
        async with TransactionState(self._supervisor, begin, is_single_call=True) as state:
            rows = (await state.execute("fetchval", sql, args))[0][0]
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
        return await self._run_batch(
            begin, await run_steps(check_statements(statements)), background=False
        )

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
            lambda: self._run_batch(begin, checked, background=True), begin.queue_key
        )

    async def copy_from_table(
        self,
        table_name: str,
        *,
        output: Output,
        columns: Sequence[str] | None = None,
        schema_name: str | None = None,
        **options: Unpack[PoolCopyOutOptions],
    ) -> str:
        """:meth:`Transaction.copy_from_table` as a transaction of its own."""
        transaction, rest = self._for_copy(options)
        async with transaction as tx:
            return await tx.copy_from_table(
                table_name, output=output, columns=columns, schema_name=schema_name, **rest
            )

    async def copy_from_query(
        self, sql: Sql, /, *args: Any, output: Output, **options: Unpack[PoolCopyOutOptions]
    ) -> str:
        """:meth:`Transaction.copy_from_query` as a transaction of its own."""
        transaction, rest = self._for_copy(options)
        text, values = resolve(sql, args)
        async with transaction as tx:
            return await tx.copy_from_query(text, *values, output=output, **rest)

    async def copy_to_table(
        self,
        table_name: str,
        *,
        source: Source,
        columns: Sequence[str] | None = None,
        schema_name: str | None = None,
        where: str | None = None,
        **options: Unpack[PoolCopyInOptions],
    ) -> str:
        """:meth:`Transaction.copy_to_table` as a transaction of its own."""
        transaction, rest = self._for_copy(options)
        async with transaction as tx:
            return await tx.copy_to_table(
                table_name,
                source=source,
                columns=columns,
                schema_name=schema_name,
                where=where,
                **rest,
            )

    async def copy_records_to_table(
        self,
        table_name: str,
        *,
        records: Records,
        columns: Sequence[str] | None = None,
        schema_name: str | None = None,
        where: str | None = None,
        **options: Unpack[TransactionOptions],
    ) -> str:
        """:meth:`Transaction.copy_records_to_table` as a transaction of its own."""
        async with Transaction(self._supervisor, self._defaults.with_options(options)) as tx:
            return await tx.copy_records_to_table(
                table_name, records=records, columns=columns, schema_name=schema_name, where=where
            )

    async def position(self) -> str:
        """A short token for ``after=``, which covers every commit that this pool has acknowledged.

        It may travel to another process, as in a cookie. It costs a round trip to the primary, and
        does not wait in the queue. If the primary cannot tell within ``grace``, the token is one
        that no replica reaches.
        """
        return await self._supervisor.position()

    def statistics(self) -> PoolStatistics:
        """The state of the connections now, and totals since the pool opened."""
        return self._supervisor.statistics()

    def holders(self) -> list[Holder]:
        """The transactions that have a connection now, the longest first."""
        return self._supervisor.holders()

    async def wait_ready(self) -> None:
        """Return once a writable connection is logged in, be it busy or idle.

        If ``idle_timeout`` has logged them all out, one logs in.
        """
        await self._supervisor.wait_ready()

    def resize(self, size: int) -> None:
        """Change the number of connections to each server that has no ``size`` of its own.

        Returns at once. New connections log in in the background. Free ones are the first to
        go, and one that is in use goes when its transaction has ended.
        """
        check_count("size", size)
        self._supervisor.resize(size)
        self._submissions.resized()

    def _grow_on_demand(self, size: int) -> None:
        """For the pytest plugin: like `resize`, but a connection logs in only when it is needed."""
        self._supervisor.resize(size, on_demand=True)
        self._submissions.resized()

    def recycle(self) -> None:
        """Replace each connection at its next idle moment."""
        self._supervisor.recycle()

    def _single_call(self, options: TransactionOptions) -> TransactionState:
        begin = self._defaults.with_options(options)
        return TransactionState(self._supervisor, begin, is_single_call=True)

    async def _run_batch(
        self, begin: BeginOptions, statements: list[Statement], *, background: bool
    ) -> list[Result]:
        async with TransactionState(
            self._supervisor, begin, background=background, is_single_call=True
        ) as state:
            return await calls.batch(state, statements)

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
        begin, (text, values) = self._defaults.with_options(options), resolve(sql, args)
        state = TransactionState(self._supervisor, begin, is_single_call=True, is_autocommit=True)
        for name, value in self._defaults.merged(options).items():
            if value and name not in _WITHOUT_A_TRANSACTION:
                raise ValueError(f"{name} needs a transaction, which autocommit=True forgoes")
        async with state:
            rows, tag, columns = await state.run(
                method, text, _session.autocommit, text, values, method != "execute", record_class
            )
        rows = rows if method == "fetch" else rows[:1]
        return Result.of(rows if into is None else await convert(rows, into), tag, [], columns)

    async def _autocommit_result(
        self, statement: Statement, /, **options: Unpack[TransactionOptions]
    ) -> Result:
        """For trio_pgpool.sqlalchemy, which needs the status and the columns too."""
        return await self._autocommit("fetch", statement.sql, statement.args, True, options)

    def _for_copy(self, options: Mapping[str, Any]) -> tuple[Transaction, dict[str, Any]]:
        """The transaction, and the options that are COPY's."""
        rest = dict(options)
        ours = {name: rest.pop(name) for name in TransactionOptions.__annotations__ if name in rest}
        return Transaction(self._supervisor, self._defaults.with_options(ours)), rest
