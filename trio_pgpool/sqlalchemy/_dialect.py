"""SQLAlchemy's asyncpg dialect, whose types and SQL we keep, over our driver."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg, PGIdentifierPreparer_asyncpg
from sqlalchemy.dialects.postgresql.base import PGExecutionContext, PGInspector
from sqlalchemy.sql import expression

from trio_pgpool import ConnectionLost

from .._transaction import VirtualSession
from . import _dbapi
from ._compiler import Compiler
from ._driver import DriverConnection
from ._errors import handle_error
from ._options import NAMES, checked, merged, options_in
from ._pool import NoPool
from ._waiter import Waiter

_SURVEY = """
    select pg_catalog.current_setting('server_version_num')::int as version,
        current_schema::text as schema,
        pg_catalog.current_setting('default_transaction_isolation') as isolation,
        pg_catalog.current_setting('standard_conforming_strings') as standard_strings,
        'true'::json as json, 'true'::jsonb as jsonb
"""

_SAVEPOINT_STEPS: dict[type, Callable[[DriverConnection, str], Any]] = {
    expression.SavepointClause: DriverConnection.savepoint,
    expression.ReleaseSavepointClause: lambda driver, name: driver.leave(name, keep=True),
    expression.RollbackToSavepointClause: lambda driver, name: driver.leave(name, keep=False),
}


class ExecutionContext(PGExecutionContext):
    def pre_exec(self) -> None:
        """A transaction option for a single statement is refused, unless it changes nothing."""
        # Where the connection has the same option, `execution_options` hides the statement's.
        own = getattr(self.invoked_statement, "_execution_options", {})
        for options in (self.execution_options, own):
            if NAMES.isdisjoint(options):
                continue
            given, current = options_in(options), self._dbapi_connection.options
            if given != current and merged(current, checked(given)) != current:
                names = ", ".join(name for name in given if given[name] != current.get(name))
                raise exc.InvalidRequestError(
                    f"{names}: this holds for a whole transaction, not for one statement; give it "
                    "to the Session, the connection or the engine"
                )

    def create_server_side_cursor(self) -> Any:
        options = self.execution_options
        prefetch = options.get("yield_per") or options.get("max_row_buffer") or 1000
        return self._dbapi_connection.streaming_cursor(prefetch)


class Inspector(PGInspector):
    @property
    def dialect(self) -> Any:
        """The connection's, which knows its default schema. SQLAlchemy assigns the engine's."""
        return self.bind.dialect

    @dialect.setter
    def dialect(self, dialect: object) -> None:
        pass


class Preparer(PGIdentifierPreparer_asyncpg):
    def _render_schema_translates(self, statement: str, schema_translate_map: Any) -> str:
        """A schema that is mapped to None is left to the connection's `search_path`.

        SQLAlchemy would write the engine's default schema, which is not the tenant's.
        """
        for name, target in schema_translate_map.items():
            if not target:
                statement = statement.replace(f"__[SCHEMA_{name or '_none'}].", "")
        return super()._render_schema_translates(statement, schema_translate_map)


class Dialect(PGDialect_asyncpg):
    __slots__ = ("_assigned_schema", "_connection")  # all that `for_connection` does not share

    driver = "trio_pgpool"
    supports_statement_cache = True
    supports_sane_multi_rowcount = True
    statement_compiler = Compiler
    execution_ctx_cls = ExecutionContext  # type: ignore[assignment]
    inspector = Inspector
    preparer = Preparer

    _engines_schema: str | None = None
    _found: Any = None  # the survey's row
    _knows_defaults = False

    def __init__(self, trio_pgpool: Waiter | None = None, **options: Any) -> None:
        self._connection: weakref.ref[Connection] | None = None
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self._trio_pgpool = trio_pgpool
        self._applying_survey = threading.Lock()

    @property
    def waiter(self) -> Waiter:
        if self._trio_pgpool is None:
            raise exc.ArgumentError("make this engine by trio_pgpool.sqlalchemy.create_engine")
        return self._trio_pgpool

    @classmethod
    def import_dbapi(cls) -> Any:
        return _dbapi

    @classmethod
    def get_pool_class(cls, url: object) -> type[NoPool]:
        return NoPool

    @classmethod
    def engine_created(cls, engine: Engine) -> None:
        event.listen(engine, "handle_error", handle_error, retval=True)

    def connect(self, *args: Any, **options: Any) -> Any:
        return DriverConnection(self.waiter, VirtualSession(self._json_deserializer or json.loads))

    def on_connect(self) -> None:
        return None

    def get_driver_connection(self, connection: Any) -> Any:
        return connection

    def is_disconnect(self, e: Exception, connection: object, cursor: object) -> bool:
        return isinstance(e.__cause__, ConnectionLost)

    def do_ping(self, dbapi_connection: object) -> bool:
        return True  # the pool checks its own connections

    def do_begin(self, dbapi_connection: Any) -> None:
        dbapi_connection.begin()

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        clause: Any = context and context.compiled and context.compiled.statement
        if step := _SAVEPOINT_STEPS.get(type(clause)):
            # As the pool's own savepoints, these can be rolled back while cancelled.
            cursor.connection.wait(step(cursor.connection, clause.ident))
        else:
            cursor.execute(statement, parameters)

    def do_begin_twophase(self, connection: object, xid: object) -> NoReturn:
        raise exc.InvalidRequestError("trio_pgpool does not support two-phase commit")

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        return dbapi_connection.ask("show transaction isolation level").upper()

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.rollback()
        dbapi_connection.set_isolation_level(level.lower().replace(" ", "_"))

    def get_isolation_level_values(self, dbapi_connection: object) -> list[Any]:
        levels = ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
        return ["AUTOCOMMIT", *levels]

    def reset_isolation_level(self, dbapi_conn: Any) -> None:
        dbapi_conn.set_isolation_level(None)
        if self._on_connect_isolation_level is not None:
            self.set_isolation_level(dbapi_conn, self._on_connect_isolation_level)

    # SQLAlchemy and Alembic read the default schema from the dialect, which an engine's connections
    # share. But each connection may have another tenant's `search_path`. With the wrong default,
    # Alembic takes the tenant's tables for another schema's, and proposes to drop them.

    def for_connection(self, connection: Connection) -> Self:
        """This dialect, but with the connection's own `default_schema_name`."""
        view = object.__new__(type(self))
        view.__dict__ = self.__dict__
        view._connection = weakref.ref(connection)  # cached statements refer to their dialect
        view._assigned_schema = None
        return view

    # A dialect is part of a compiled statement's cache key, so those views must equal each other.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dialect) and self.__dict__ is other.__dict__

    def __hash__(self) -> int:
        return id(self.__dict__)

    @property
    def default_schema_name(self) -> Any:
        if self._connection is None:
            return self._engines_schema
        if self._assigned_schema is not None:
            return self._assigned_schema
        connection = self._connection()
        if connection is None or connection.closed or not self.waiter.can_wait:
            return self._engines_schema
        return self._get_default_schema_name(connection)

    @default_schema_name.setter
    def default_schema_name(self, name: str | None) -> None:
        if self._connection is None:
            self._engines_schema = name
        else:
            self._assigned_schema: str | None = name

    def _get_default_schema_name(self, connection: Any) -> Any:
        if (driver := connection.connection.dbapi_connection) is None:
            return self._found["schema"]  # `survey` asks
        try:
            return driver.ask("select current_schema::text")
        except BaseException as error:
            connection._handle_dbapi_exception(error, None, None, None, None)

    # SQLAlchemy learns about the server in its first connection, and has other tasks wait for that.
    # One of those may hold the pool's only connection. Instead, each task that finds the dialect
    # uninformed asks one question, and applies the answer in one step.

    def initialize(self, connection: Any) -> None:
        """A `connect` listener with `insert=True` has run, and may have set the engine's schema."""
        driver = connection.connection.dbapi_connection
        if "search_path" in driver.virtual.settings:
            self.default_schema_name = self._get_default_schema_name(connection)

    def survey(self, options: dict[str, Any], within: object) -> None:
        if self._knows_defaults or (within is not None and self._found is not None):
            return
        waiter = self.waiter
        if within is None:
            where: Any = {"replica": options["replica"]} if "replica" in options else {}
            asking = waiter.pool.fetchrow(_SURVEY, **where)
        else:
            # Its task may hold the only connection. But its schema may be one tenant's, so the
            # first use without `within` asks again.
            asking = waiter.transaction_of(within).fetchrow(_SURVEY)
        found = waiter.wait(asking, waiter.deadline(within))
        with self._applying_survey:
            if self._knows_defaults:
                return
            self._check_json(found)
            self._found = found
            unused: Any = SimpleNamespace(connection=SimpleNamespace(dbapi_connection=None))
            super().initialize(unused)  # type: ignore[no-untyped-call]
            self._knows_defaults = within is None

    def _get_server_version_info(self, connection: object) -> tuple[int, int]:
        return divmod(int(self._found["version"]), 10_000)

    def get_default_isolation_level(self, dbapi_conn: object) -> Any:
        level = self._on_connect_isolation_level
        return level if level and level != "AUTOCOMMIT" else self._found["isolation"].upper()

    def _set_backslash_escapes(self, connection: object) -> None:
        self._backslash_escapes = self._found["standard_strings"] == "off"

    def _check_json(self, found: Any) -> None:
        for name in ("json", "jsonb"):
            if self._json_deserializer is not None and not isinstance(found[name], str):
                raise exc.ArgumentError(
                    f"the pool decodes {name} itself, so json_deserializer would never be "
                    "called; give either that or the pool's json="
                )
