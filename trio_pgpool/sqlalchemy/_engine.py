"""The engine and its connections."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Unpack, overload

import sqlalchemy
from sqlalchemy.dialects import registry
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncResult
from sqlalchemy.ext.asyncio.base import asyncstartablecontext

from trio_pgpool import Pool, Transaction, TransactionOptions

from ._dialect import Dialect
from ._options import checked, merged, options_in
from ._stock import refuse_stock_session
from ._sync import SyncEngine
from ._waiter import Waiter

if TYPE_CHECKING:
    from .. import asyncio, sync

_ABOUT_CONNECTIONS = {
    *("async_creator", "connect_args", "creator", "max_overflow", "native_inet_types", "pool"),
    *("pool_recycle", "pool_reset_on_return", "pool_size", "pool_timeout", "poolclass"),
}


@overload
def create_engine(pool: Pool | asyncio.Pool, /, **options: Any) -> Engine: ...
@overload
def create_engine(pool: sync.Pool, /, **options: Any) -> sqlalchemy.Engine: ...
def create_engine(pool: object, /, **options: Any) -> Engine | sqlalchemy.Engine:
    """An ``AsyncEngine`` whose every transaction is one of ``pool``'s. It does no I/O.

    For a pool of :mod:`trio_pgpool.sync` it is a plain ``Engine``, for SQLAlchemy's own
    ``Session``.

    ``options`` are those of SQLAlchemy's ``create_engine``, such as ``echo``, less those about
    connections and pooling. The engine needs no closing.
    """
    if isinstance(pool, Pool):
        waiter = Waiter(pool)
    else:
        from ._outside import OutsideWaiter  # which a Trio program need not import

        waiter = OutsideWaiter(pool)
    if refused := sorted(_ABOUT_CONNECTIONS & options.keys()):
        raise TypeError(f"{', '.join(refused)}: the pool makes the connections; see open_pool")
    if refused := sorted(TransactionOptions.__annotations__.keys() & options.keys()):
        raise TypeError(
            f"{', '.join(refused)}: give it to Session, connect(), begin() or execution_options()"
        )
    registry.register("postgresql.trio_pgpool", Dialect.__module__, Dialect.__name__)
    url = "postgresql+trio_pgpool://"
    execution_options = options.pop("execution_options", None) or {}
    # As the engine's own, a handle's tenant wins over a listener's SET, and holds in `within`.
    tenant = checked({"settings": own} if (own := waiter.pool._own_settings) else {})
    given = merged(tenant, checked(options_in(execution_options)))
    execution_options = {**execution_options, **given}
    stock = sqlalchemy.create_engine(url, trio_pgpool=waiter, **options)
    engine = SyncEngine(stock, execution_options)
    return Engine(engine) if waiter.is_async else engine


def with_options(engine: Any, options: dict[str, Any], within: Transaction | None) -> SyncEngine:
    if not isinstance(engine, SyncEngine):  # it would ignore them
        raise TypeError("this engine is not from trio_pgpool.sqlalchemy.create_engine")
    return engine.with_options(options, within)


class Connection(AsyncConnection):
    """SQLAlchemy's ``AsyncConnection``, for Trio."""

    __slots__ = ()

    @property
    def _proxied(self) -> sqlalchemy.Connection:
        refuse_stock_session()
        return self.sync_connection or self._raise_for_not_started()

    async def __aexit__(self, type_: object, value: object, traceback: object) -> None:
        await self.close()  # a rollback needs no shield: the connection's own task does it

    @asyncstartablecontext
    async def stream(self, *args: Any, **options: Any) -> AsyncIterator[AsyncResult[Any]]:
        """As SQLAlchemy's: await it, or use it in ``async with``."""
        result = await super().stream(*args, **options)
        try:
            yield result
        except GeneratorExit:  # it was awaited, so the result is the caller's to close
            return
        except BaseException:
            await result.close()
            raise
        await result.close()


class Engine(AsyncEngine):
    """What :func:`create_engine` gives: SQLAlchemy's ``AsyncEngine``, for Trio."""

    __slots__ = ("_sync_engine",)

    @property
    def sync_engine(self) -> sqlalchemy.Engine:
        refuse_stock_session()
        return self._sync_engine

    @sync_engine.setter
    def sync_engine(self, engine: sqlalchemy.Engine) -> None:
        self._sync_engine = engine

    def connect(
        self, *, within: Transaction | None = None, **options: Unpack[TransactionOptions]
    ) -> Connection:
        """A connection whose transactions have these options, as a :class:`Session`'s do."""
        if within is None and not options:
            return Connection(self)
        return Connection(Engine(with_options(self.sync_engine, checked(options, within), within)))

    @contextlib.asynccontextmanager
    async def begin(
        self, *, within: Transaction | None = None, **options: Unpack[TransactionOptions]
    ) -> AsyncIterator[Connection]:
        """:meth:`connect`, in a transaction that commits if the block exits normally."""
        connection = self.connect(within=within, **options)
        async with connection, connection.begin():
            yield connection

    def execution_options(self, **options: Any) -> Engine:
        """As SQLAlchemy's. It also takes the options of :meth:`connect`, but for ``within``."""
        return Engine(self.sync_engine.execution_options(**options))
