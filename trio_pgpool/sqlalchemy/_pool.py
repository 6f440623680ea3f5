"""What stands in for SQLAlchemy's pool. Its connections own no socket, so they cost no I/O."""

import contextlib
from typing import TYPE_CHECKING, Any

from sqlalchemy.pool import ConnectionPoolEntry, NullPool, PoolProxiedConnection
from sqlalchemy.pool.base import _ConnectionRecord

from trio_pgpool import Transaction

from .._mistakes import explaining
from ._driver import DriverConnection

_QUEUE_POOL_METHODS = dict.fromkeys(
    ["size", "checkedin", "checkedout", "overflow", "timeout"],
    "the engine keeps no connections; call statistics() on the pool that open_pool gave",
)


class NoPool(NullPool):
    """An engine's pool. It holds the listeners, and each user gets a `PrivatePool` of it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # SQLAlchemy runs the first connection's listeners under an asyncio lock, which fails in
        # Trio as soon as a second task has to wait for it.
        dispatch: Any = self.dispatch
        for listeners in (dispatch.first_connect, dispatch.connect):
            listeners.for_modify(dispatch)._exec_once_mutex = contextlib.nullcontext()

    if not TYPE_CHECKING:
        __getattr__ = explaining(_QUEUE_POOL_METHODS)

    def connect(self) -> PoolProxiedConnection:
        return PrivatePool(self, None).connect_with({})


class PrivatePool(NullPool):
    """The pool of one Connection, or of one Session's transactions on one engine.

    SQLAlchemy asks for a connection anew for each transaction of a Session, and after one was
    invalidated. This pool then continues the first: what SET has left is still in force, and
    `connect` listeners do not run again, which would undo it.
    """

    def __init__(self, shared: Any, within: Transaction | None) -> None:
        vars(self).update(vars(shared), dispatch=shared.dispatch, _invalidate_time=0)
        self._create_driver = vars(self).pop("_invoke_creator")
        self._within = within
        self._options: dict[str, Any] = {}
        self._first: DriverConnection | None = None  # as the `connect` listeners left it
        self._info: dict[Any, Any] = {}  # what listeners note about the connection

    def connect_with(self, options: dict[str, Any]) -> PoolProxiedConnection:
        dialect: Any = self._dialect
        dialect.survey(options, self._within)
        self._options = options
        connection = self.connect()
        connection.checked_out()
        return connection

    def _invoke_creator(self, record: ConnectionPoolEntry) -> DriverConnection:  # type: ignore[override]
        driver = self._create_driver(record) if self._first is None else self._first.continued()
        driver.lend(self._options, self._within)
        return driver

    def _do_get(self) -> ConnectionPoolEntry:
        record: Any = _ConnectionRecord(self, connect=self._first is None)
        if self._first is None:
            self._first, self._info = record.dbapi_connection.continued(), record.info
        else:
            record.dbapi_connection, record.info = self._invoke_creator(record), self._info
            record.is_continued = True
        return record  # type: ignore[no-any-return]

    def _do_return_conn(self, record: Any) -> None:
        if not getattr(record, "is_continued", False):
            record.close()
        elif record.dbapi_connection is not None:
            # Listeners that count connections get one `close` for each `connect`.
            self._close_connection(record.dbapi_connection)
