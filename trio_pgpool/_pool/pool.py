"""The pool that users hold."""

from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar, TypeVarTuple, Unpack

import trio

from .._backoff import delays
from .._config import (
    BeginOptions,
    Isolation,
    Settings,
    TransactionOptions,
    VirtualSession,
    check_count,
)
from .._errors import PoolOverloaded, PoolTimeout, involves, is_retryable
from .._supervisor import PoolStatistics
from .._transaction import Transaction
from .single_calls import SingleCalls

T = TypeVar("T")
Args = TypeVarTuple("Args")

_RETRY_DELAYS = (0.02, 1.0)


class Pool(SingleCalls):
    """What :func:`open_pool` gives.

    Where a method takes ``**options``, they are the arguments of :meth:`transaction`.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        now = self.statistics()
        names = ", ".join(server.name for server in now.servers)
        return f"<trio_pgpool.Pool {names}: {now.idle} idle, {now.busy} busy of {now.size}>"

    def transaction(
        self,
        *,
        settings: Settings | None = None,
        role: str | None = None,
        isolation: Isolation | None = None,
        read_only: bool = False,
        deferrable: bool = False,
        replica: bool = False,
        queue_key: Hashable = None,
        timeout: None = None,
    ) -> Transaction:
        """A transaction, for ``async with``. Entry waits for a connection.

        If the block exits normally, it has committed. If it raises or is cancelled, it has not.
        A cancellation after COMMIT was sent waits up to ``grace`` for the outcome: then the block
        exits normally, or raises the commit's error or :exc:`CommitUnknown`.

        Args:
            settings: Values for this transaction alone, by name: each a ``str``, ``int``,
                ``bool`` or ``UUID``, or for ``search_path`` a list of schema names. No statement
                runs without them.
            role: Run as this role, in place of the pool's.
            isolation: ``"read_committed"``, ``"repeatable_read"`` or ``"serializable"``. The
                default is the server's.
            read_only: Refuse writes.
            deferrable: With ``serializable`` and ``read_only``, wait for a safe snapshot.
            replica: Read-only, and on a replica while any can be reached.
            queue_key: Whose turn this is when connections are short: a free one goes to the key
                that holds the fewest. By default, ``settings`` and ``role`` together.
            timeout: Only ``None``, for code written for asyncpg. Use a cancel scope.
        """
        under = self._defaults.settings
        options = BeginOptions(
            under, settings, role, isolation, read_only, deferrable, replica, queue_key, timeout
        )
        options.virtual = self._defaults.virtual
        return Transaction(self._supervisor, options)

    def _for_session(self, virtual: VirtualSession) -> "Pool":
        """For trio_pgpool.sqlalchemy: a handle whose transactions continue this session."""
        defaults = BeginOptions(self._defaults.settings)
        defaults.virtual = virtual
        return Pool(self._supervisor, self._submissions, defaults)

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

    def statistics(self) -> PoolStatistics:
        """The state of the connections now, and totals since the pool opened."""
        return self._supervisor.statistics()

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

    def recycle(self) -> None:
        """Replace each connection at its next idle moment."""
        self._supervisor.recycle()
