"""The ORM's session."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import AsyncIterator
from typing import Any, Self

import sqlalchemy
from sqlalchemy import exc, orm
from sqlalchemy.ext.asyncio import (
    AsyncConnection,
    AsyncEngine,
    AsyncSession,
    AsyncSessionTransaction,
)

from trio_pgpool import Transaction, TransactionOptions

from ._engine import Connection, Engine, with_options
from ._options import NAMES, checked, merged, options_in
from ._stock import making_our_session
from ._sync import SyncConnection, SyncEngine


class Session(AsyncSession):
    """SQLAlchemy's ``AsyncSession``, for Trio. Each of its transactions is one of the pool's.

    It takes ``AsyncSession``'s arguments, and those of :meth:`trio_pgpool.Pool.transaction`, which
    hold again after each commit or rollback. A ``SET`` lasts until it closes. If it is dropped
    unclosed, it rolls back.

    Args:
        bind: An engine from :func:`create_engine`, or one of its connections.
        within: Run each transaction as a savepoint of this open one, which has the last word.
            Of the options, it takes only ``settings`` and ``role``, as those savepoints' own.
    """

    _is_ready = False

    def __init__(
        self,
        bind: AsyncEngine | AsyncConnection | None = None,
        *,
        within: Transaction | None = None,
        **options: Any,
    ) -> None:
        ours = {
            name: options.pop(name) for name in TransactionOptions.__optional_keys__ & {*options}
        }
        ours = checked(ours, within)
        if execution_options := options.get("execution_options"):  # from SQLAlchemy 2.1
            ours = merged(checked(options_in(execution_options), within), ours)
            options["execution_options"] = {
                name: value for name, value in execution_options.items() if name not in NAMES
            }
        token = making_our_session.set(True)
        try:
            super().__init__(bind, **options)
            binder = _Binder(self.sync_session, ours, within)
            if isinstance(bind, AsyncEngine):
                engine = bind.sync_engine
                if (view := binder.with_options(engine)) is not engine:
                    self.bind = Engine(view)  # so it keeps the tenant too
        finally:
            making_our_session.reset(token)
        self._is_ready = True

    async def __aexit__(self, type_: object, value: object, traceback: object) -> None:
        await self.close()  # a rollback needs no shield: the connection's own task does it

    # A greenlet is costly, so these two start none where they can do no I/O.

    def begin(self) -> AsyncSessionTransaction:
        """As SQLAlchemy's."""
        return _Begin(self)

    async def close(self) -> None:
        """As SQLAlchemy's: roll back, free the connection, and let go of all objects."""
        session = self.sync_session
        if session.in_transaction() or type(session).close is not orm.Session.close:
            await super().close()
        else:
            session.close()

    @contextlib.asynccontextmanager
    async def _maker_context_manager(self) -> AsyncIterator[Self]:  # type: ignore[override]
        """What `async_sessionmaker.begin()` gives."""
        async with self, self.begin():
            yield self

    async def connection(self, *args: Any, **options: Any) -> Connection:
        """As SQLAlchemy's: the connection of the current transaction."""
        stock = await super().connection(*args, **options)
        if isinstance(stock, Connection):
            return stock
        return Connection(Engine(stock.sync_engine), stock.sync_connection)

    def __del__(self) -> None:
        # The blocking session is in a cycle, and would hold its locks until a garbage collection.
        transaction = self.sync_session.get_transaction() if self._is_ready else None
        if transaction is None:
            return
        # The garbage collector may have cleared the weak reference by which `_Binder` closes it.
        del self.sync_session._close_impl
        connections = {entry[0] for entry in transaction._connections.values() if entry[3]}
        for connection in connections:  # those that it opened itself
            if not (connection.closed or connection.invalidated):
                # If both are collected at once, SQLAlchemy's finalizer may have been here first.
                driver: Any = connection.connection.dbapi_connection
                if driver is not None:
                    driver.drop(self.sync_session.close)
        if connections:
            warnings.warn("a Session was dropped unclosed", ResourceWarning, stacklevel=2)


class _Begin(AsyncSessionTransaction):
    __slots__ = ()

    async def start(self, is_ctxmanager: bool = False) -> AsyncSessionTransaction:
        session = self.session.sync_session
        if (
            session.dispatch.after_transaction_create
            or type(session).begin is not orm.Session.begin
        ):
            return await super().start(is_ctxmanager)  # the user's code may run SQL
        self.sync_transaction = self._assign_proxied(session.begin())
        if is_ctxmanager:
            self.sync_transaction.__enter__()
        return self


class _Bind:
    """An engine as one Session uses it: each connection continues the one before."""

    def __init__(self, engine: SyncEngine) -> None:
        self._engine, self._pool = engine, engine.private_pool()

    def connect(self) -> SyncConnection:
        return SyncConnection(self._engine, self._pool)

    # SQLAlchemy files a transaction's connection under its engine, and looks it up by this object.

    def __eq__(self, other: object) -> bool:
        return other is self._engine

    def __hash__(self) -> int:
        return hash(self._engine)


class _Binder:
    """Gives the transaction options to each engine that one blocking session picks.

    It stands in for three methods of that one object, and so works with any `sync_session_class`,
    with `binds`, and with a `get_bind` of the user's own.
    """

    def __init__(
        self, session: orm.Session, options: dict[str, Any], within: Transaction | None
    ) -> None:
        self._within = within
        self._options = options
        self._session = weakref.ref(session)  # a cycle would keep all its objects alive
        self._views: dict[sqlalchemy.Engine, sqlalchemy.Engine] = {}
        self._binds: dict[SyncEngine, _Bind] = {}
        vars(session).update(
            get_bind=self._get_bind, _connection_for_bind=self._connect, _close_impl=self._close
        )

    def _get_bind(self, *args: Any, **options: Any) -> Any:
        session: Any = self._session()
        return self.with_options(type(session).get_bind(session, *args, **options))

    def _connect(self, bind: Any, *args: Any, **options: Any) -> Any:
        session: Any = self._session()
        bind = self.with_options(bind)
        if isinstance(bind, SyncEngine):
            if bind not in self._binds:
                self._binds[bind] = _Bind(bind)
            bind = self._binds[bind]
        return type(session)._connection_for_bind(session, bind, *args, **options)

    def _close(self, *args: Any, **options: Any) -> None:
        """Behind `close`, `reset` and `invalidate`. A session that is used again starts clean."""
        session: Any = self._session()
        self._binds.clear()
        type(session)._close_impl(session, *args, **options)

    def with_options(self, bind: Any) -> Any:
        if (view := self._views.get(bind)) is not None:
            return view
        plain = self._within is None and not self._options
        if isinstance(bind, sqlalchemy.Connection):
            if not plain and self._views.get(bind.engine) is not bind.engine:
                raise exc.InvalidRequestError(
                    "a Session that is bound to a connection runs in that connection's "
                    "transactions; give the options to engine.connect() instead"
                )
            return bind
        view = with_options(bind, self._options, self._within)
        self._views[bind] = self._views[view] = view
        return view
