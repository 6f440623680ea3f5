"""SQLAlchemy's asyncpg dialect, whose types and SQL we keep, over our driver."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from sqlalchemy import Engine, event, exc
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlalchemy.dialects.postgresql.base import PGExecutionContext
from sqlalchemy.pool import NullPool, PoolProxiedConnection
from sqlalchemy.sql import expression

from trio_pgpool import ConnectionLost, Pool, Transaction

from . import _dbapi
from ._bridge import wait
from ._compiler import Compiler
from ._cursor import Decoders
from ._driver import DriverConnection
from ._errors import handle_error

_SURVEY = """
    select pg_catalog.current_setting('server_version_num')::int as version,
        current_schema::text as schema,
        pg_catalog.current_setting('default_transaction_isolation') as isolation,
        pg_catalog.current_setting('standard_conforming_strings') as standard_strings,
        'true'::json as json, 'true'::jsonb as jsonb
"""
_JSON_OIDS = {"json": (114, 199), "jsonb": (3802, 3807)}  # the type's, and its array's

_SAVEPOINT_STEPS: dict[type, Callable[[DriverConnection, str], Any]] = {
    expression.SavepointClause: DriverConnection.savepoint,
    expression.ReleaseSavepointClause: lambda driver, name: driver.leave(name, keep=True),
    expression.RollbackToSavepointClause: lambda driver, name: driver.leave(name, keep=False),
}


class ExecutionContext(PGExecutionContext):
    def create_server_side_cursor(self) -> Any:
        options = self.execution_options
        prefetch = options.get("yield_per") or options.get("max_row_buffer") or 1000
        return self._dbapi_connection.streaming_cursor(prefetch)


class NoPool(NullPool):
    """Makes a `DriverConnection` for each use, which costs no I/O."""

    def connect(self) -> PoolProxiedConnection:
        return self.connect_with({}, None)

    def connect_with(
        self, options: dict[str, Any], within: Transaction | None
    ) -> PoolProxiedConnection:
        dialect: Any = self._dialect
        dialect.survey(options, within)
        connection = super().connect()
        connection.lend(options, within)
        return connection


class Dialect(PGDialect_asyncpg):
    driver = "trio_pgpool"
    supports_statement_cache = True
    supports_sane_multi_rowcount = True
    statement_compiler = Compiler
    execution_ctx_cls = ExecutionContext  # type: ignore[assignment]

    _found: Any = None  # the survey's row
    _knows_defaults = False

    def __init__(self, trio_pgpool: Pool | None = None, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self._trio_pgpool = trio_pgpool
        self._decoders: Decoders = {}

    @property
    def pool(self) -> Pool:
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
        return DriverConnection(self.pool, self._decoders)

    def on_connect(self) -> None:
        return None

    def get_driver_connection(self, connection: Any) -> Any:
        return connection

    def is_disconnect(self, e: Exception, connection: object, cursor: object) -> bool:
        return isinstance(e.__cause__, ConnectionLost)

    def do_ping(self, dbapi_connection: object) -> bool:
        return True  # the pool checks its own connections

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        clause: Any = context and context.compiled and context.compiled.statement
        if step := _SAVEPOINT_STEPS.get(type(clause)):
            # As the pool's own savepoints, these can be rolled back while cancelled.
            wait(step(cursor.connection, clause.ident))
        else:
            cursor.execute(statement, parameters)

    def do_begin_twophase(self, connection: object, xid: object) -> NoReturn:
        raise exc.InvalidRequestError("trio_pgpool does not support two-phase commit")

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        was_open = dbapi_connection.in_transaction
        try:
            return super().get_isolation_level(dbapi_connection)  # type: ignore[no-untyped-call]
        finally:
            if not was_open:
                dbapi_connection.rollback()

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.rollback()
        dbapi_connection.isolation_level = level.lower().replace(" ", "_")

    def get_isolation_level_values(self, dbapi_connection: object) -> list[Any]:
        levels = ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
        return ["AUTOCOMMIT", *levels]

    def reset_isolation_level(self, dbapi_conn: Any) -> None:
        dbapi_conn.isolation_level = None
        if self._on_connect_isolation_level is not None:
            self.set_isolation_level(dbapi_conn, self._on_connect_isolation_level)

    # SQLAlchemy learns about the server in its first connection, under an asyncio lock that fails
    # in Trio as soon as a second task has to wait for it. So we do no I/O there. Instead, each
    # task that finds the dialect uninformed asks one question, and applies the answer in one step.

    def initialize(self, connection: object) -> None:
        """See `survey`."""

    def survey(self, options: dict[str, Any], within: Transaction | None) -> None:
        if self._knows_defaults or (within is not None and self._found is not None):
            return
        if within is None:
            found = wait(self.pool.fetchrow(_SURVEY, replica=options.get("replica", False)))
        else:
            # Its task may hold the only connection. But its schema may be one tenant's, so the
            # first use without `within` asks again.
            found = wait(within.fetchrow(_SURVEY))
        if self._knows_defaults:
            return
        self._choose_decoders(found)
        self._found, self._knows_defaults = found, within is None
        unused: Any = SimpleNamespace(connection=SimpleNamespace(dbapi_connection=None))
        super().initialize(unused)  # type: ignore[no-untyped-call]

    def _get_server_version_info(self, connection: object) -> tuple[int, int]:
        return divmod(int(self._found["version"]), 10_000)

    def _get_default_schema_name(self, connection: object) -> Any:
        return self._found["schema"]

    def get_default_isolation_level(self, dbapi_conn: object) -> Any:
        level = self._on_connect_isolation_level
        return level if level and level != "AUTOCOMMIT" else self._found["isolation"].upper()

    def _set_backslash_escapes(self, connection: object) -> None:
        self._backslash_escapes = self._found["standard_strings"] == "off"

    def _choose_decoders(self, found: Any) -> None:
        """SQLAlchemy expects JSON as Python values. We decode it, unless the pool has."""
        loads = self._json_deserializer or json.loads

        def decode(value: Any) -> Any:
            if isinstance(value, list):
                return [decode(item) for item in value]
            return None if value is None else loads(value)

        for name, oids in _JSON_OIDS.items():
            if isinstance(found[name], str):
                self._decoders.update(dict.fromkeys(oids, decode))
            elif self._json_deserializer is not None:
                raise exc.ArgumentError(
                    f"the pool decodes {name} itself, so json_deserializer would never be "
                    "called; give either that or the pool's json="
                )
