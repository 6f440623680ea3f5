"""The blocking engine and connection, which `run_sync`, listeners and Alembic see."""

from __future__ import annotations

from typing import Any, NoReturn, Self

import sqlalchemy
from sqlalchemy.engine.base import OptionEngine
from sqlalchemy.pool import PoolProxiedConnection

from trio_pgpool import Transaction

from ._options import checked, merged, options_in
from ._pool import PrivatePool


class SyncEngine(OptionEngine):
    """Its connections have their transaction options before any listener can run SQL."""

    within: Transaction | None = None

    def __init__(self, engine: sqlalchemy.Engine, execution_options: Any) -> None:
        self.within = getattr(engine, "within", None)
        super().__init__(engine, execution_options)

    def update_execution_options(self, **options: Any) -> None:
        given = checked(options_in(options), self.within)
        super().update_execution_options(**_combined(self._execution_options, options, given))

    def with_options(self, options: dict[str, Any], within: Transaction | None) -> SyncEngine:
        """A view with further options, which have been `checked`."""
        if within is None and not options:
            return self
        # Each session makes one. OptionEngine's own way makes a logger and a list of listeners too.
        view = object.__new__(SyncEngine)
        vars(view).update(vars(self), _proxied=self, dispatch=self.dispatch)
        options = merged(options_in(self._execution_options), options)
        view._execution_options = self._execution_options.union(options)
        view.within = self.within if within is None else within
        if view.within is not None:
            checked(options, view.within)
        return view

    def private_pool(self) -> PrivatePool:
        return PrivatePool(self.pool, self.within)

    def connect(self) -> SyncConnection:
        return SyncConnection(self, self.private_pool())

    def raw_connection(self) -> PoolProxiedConnection:
        return self.private_pool().connect_with(options_in(self._execution_options))


SyncEngine._option_cls = SyncEngine


class SyncConnection(sqlalchemy.Connection):
    engine: SyncEngine

    def __init__(self, engine: SyncEngine, pool: PrivatePool) -> None:
        dialect: Any = engine.dialect
        try:
            connection = pool.connect_with(options_in(engine._execution_options))
        except dialect.loaded_dbapi.Error as error:
            self._handle_dbapi_exception_noconnection(error, dialect, engine)
        self._pool = pool
        super().__init__(engine, connection)
        self.dialect = dialect.for_connection(self)

    def execution_options(self, **options: Any) -> Self:
        if given := checked(options_in(options), self.engine.within):
            self.connection.change_options(given)
        super().execution_options(**_combined(self._execution_options, options, given))
        return self

    def _handle_dbapi_exception(self, *args: Any, **options: Any) -> NoReturn:
        """Leaves nothing that holds the error, whose traceback holds the user's Session.

        So a Session that the error leaves unclosed frees its connection at once.
        """
        if self._dbapi_connection is not None and self._dbapi_connection.is_valid:
            self._dbapi_connection.forget_traceback()
        try:
            super()._handle_dbapi_exception(*args, **options)
        except BaseException as error:
            # This frame and SQLAlchemy's are in the traceback, and their variables hold the error.
            del args, options
            if error.__traceback__ is not None and (handler := error.__traceback__.tb_next):
                handler.tb_frame.clear()
            raise

    def _revalidate_connection(self) -> PoolProxiedConnection:
        if not self.invalidated or self._transaction is not None:
            return super()._revalidate_connection()  # which says why there can be none
        self._dbapi_connection = self._pool.connect_with(options_in(self._execution_options))
        return self._dbapi_connection


def _combined(earlier: Any, options: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Execution `options`, in which the transaction options `given` join the `earlier` ones."""
    others = {name: options[name] for name in options.keys() - options_in(options).keys()}
    return others | merged(options_in(earlier), given) if given else others
