"""Spans and metrics for a pool, by OpenTelemetry's database conventions."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter

import asyncpg

from ._config import Endpoint, Host, SchemaList, check_flag, check_settings
from ._errors import PoolError, PoolTimeout, sole
from ._sql import LONGEST_TEXT, redact
from ._supervisor import PoolStatistics

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ImportError(
        "trio_pgpool.otel needs opentelemetry-api: install trio_pgpool[otel]"
    ) from error

__all__ = ["OpenTelemetry"]

_Attributes = dict[str, str | int]

_SCOPE = "trio_pgpool"
_POOL_NAME = "db.client.connection.pool.name"
_BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1.0, 5.0, 10.0)
_LONGEST_SUMMARY = 255
_MANY = ("executemany", "fetchmany")
_MOST_TEXTS = 32  # of a batch's different statements; reading more would hold up the event loop
_OPERATIONS = {
    "savepoint": "SAVEPOINT",
    "set": "SET",
    "copy_from_query": "COPY",
    "copy_from_table": "COPY",
    "copy_to_table": "COPY",
    "copy_records_to_table": "COPY",
}

# A provider keeps an instrument's first callback for ever, and drops later ones. So a callback
# holds no pool: it looks here for all those of its provider.
_open_pools: set[_Pool] = set()
_open_pools_lock = threading.Lock()


class OpenTelemetry:
    """Pass one as :func:`~trio_pgpool.open_pool`'s ``telemetry``. It can serve several pools.

    No argument, SQL literal, error message or password is recorded, and no setting but ``tenant``.

    Args:
        name: The metrics' ``db.client.connection.pool.name``, by default ``host:port/database``
            of the pool's first server. Pools of one name are added up.
        tenant: The name of the setting that holds the tenant, such as ``"app.tenant"`` or
            ``"role"``. Its value is recorded on each transaction's span, as ``tenant.id``.
        propagate: Set ``application_name`` to each transaction's W3C ``traceparent``, so that
            ``pg_stat_activity`` and the server's log show its trace. It costs no round trip.
        tracer_provider: By default the global one, which may be set later.
        meter_provider: Likewise.
    """

    def __init__(
        self,
        *,
        name: str | None = None,
        tenant: str | None = None,
        propagate: bool = False,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        if not (name is None or isinstance(name, str)):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        if not (tenant is None or isinstance(tenant, str)):
            raise TypeError(f"tenant must be the name of a setting, not {type(tenant).__name__}")
        check_flag("propagate", propagate)
        self._tenant = None if tenant is None else next(iter(check_settings({tenant: "-"})))
        self._propagate = propagate
        if meter_provider is metrics.get_meter_provider():
            meter_provider = None  # it may be the stand-in for one that is set later
        self._name = name
        self._meter_provider = meter_provider
        self._tracer = trace.get_tracer(_SCOPE, tracer_provider=tracer_provider)
        meter = metrics.get_meter(_SCOPE, meter_provider=meter_provider)

        def seconds(name: str, description: str) -> metrics.Histogram:
            return meter.create_histogram(
                f"db.client.{name}", "s", description, explicit_bucket_boundaries_advisory=_BUCKETS
            )

        self._duration = seconds("operation.duration", "Time of a call on a transaction.")
        self._create_time = seconds("connection.create_time", "Time of a login that succeeded.")
        self._wait_time = seconds("connection.wait_time", "Time until a connection was lent.")
        self._use_time = seconds("connection.use_time", "Time for which a connection was lent.")
        self._timeouts = meter.create_counter(
            "db.client.connection.timeouts", "{timeout}", "Waits that ended in PoolTimeout."
        )
        levels = _Levels(meter_provider)
        for level, unit, description, callback in (
            ("count", "{connection}", "Connections that are logged in.", levels.count),
            ("max", "{connection}", "The pool's size.", levels.size),
            ("pending_requests", "{request}", "Tasks that wait for a connection.", levels.waiting),
        ):
            meter.create_observable_up_down_counter(
                f"db.client.connection.{level}", [callback], unit, description
            )

    def _observe(
        self, endpoints: list[Endpoint], statistics: Callable[[], PoolStatistics]
    ) -> _Pool:
        first = endpoints[0].target
        pool = _Pool(self, self._name or f"{first.hosts[0]}/{first.database}", statistics)
        self._timeouts.add(0, pool.attributes)  # so that the first timeout shows as an increase
        with _open_pools_lock:
            _open_pools.add(pool)
        return pool


class _Levels:
    """The callbacks of one meter provider. Its readers call them from their own threads."""

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        self._provider = provider

    def count(self, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for name, totals in self._totals().items():
            for state in ("idle", "used"):
                attributes = {_POOL_NAME: name, "db.client.connection.state": state}
                yield metrics.Observation(totals[state], attributes)

    def size(self, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for name, totals in self._totals().items():
            yield metrics.Observation(totals["size"], {_POOL_NAME: name})

    def waiting(self, _: metrics.CallbackOptions) -> Iterator[metrics.Observation]:
        for name, totals in self._totals().items():
            yield metrics.Observation(totals["waiting"], {_POOL_NAME: name})

    def _totals(self) -> dict[str, Counter[str]]:
        with _open_pools_lock:
            pools = list(_open_pools)
        default = metrics.get_meter_provider()
        totals: dict[str, Counter[str]] = {}
        for pool in pools:
            if (pool.telemetry._meter_provider or default) is (self._provider or default):
                now = pool.statistics()
                totals.setdefault(pool.name, Counter()).update(
                    idle=now.idle, used=now.busy, size=now.size, waiting=now.tasks_waiting
                )
        return totals


class _Pool:
    def __init__(
        self, telemetry: OpenTelemetry, name: str, statistics: Callable[[], PoolStatistics]
    ) -> None:
        self.telemetry = telemetry
        self.name = name
        self.statistics = statistics
        self.attributes = {_POOL_NAME: name}
        self.redact = functools.lru_cache(maxsize=1024)(redact)

    def logged_in(self, endpoint: Endpoint, seconds: float) -> None:
        self.telemetry._create_time.record(seconds, self.attributes)

    def transaction(self, settings: Mapping[str, str]) -> _Transaction:
        return _Transaction(self, settings)

    def close(self) -> None:
        self.redact.cache_clear()
        with _open_pools_lock:
            _open_pools.discard(self)


class _Transaction:
    """Its span is never made current: the task that ends it need not be the one that began it."""

    def __init__(self, pool: _Pool, settings: Mapping[str, str]) -> None:
        self.telemetry = pool.telemetry
        self.server: _Attributes = {"db.system.name": "postgresql"}
        self.redact = pool.redact
        self._pool = pool.attributes
        attributes = self.server | self._pool
        if tenant := settings.get(self.telemetry._tenant or ""):
            attributes["tenant.id"] = tenant.first if isinstance(tenant, SchemaList) else tenant
        self._span = self.telemetry._tracer.start_span("TRANSACTION", attributes=attributes)
        self.application_name = _traceparent(self._span) if self.telemetry._propagate else None
        self.context = trace.set_span_in_context(self._span)
        self._asked_at = perf_counter()
        self._lent_at: float | None = None

    def started(self, endpoint: Endpoint, host: Host) -> None:
        self._lent_at = perf_counter()
        self.telemetry._wait_time.record(self._lent_at - self._asked_at, self._pool, self.context)
        self.server |= {
            "db.namespace": endpoint.target.database,
            "server.address": host.socket_path if host.is_socket else host.name,
            "server.port": host.port,
        }
        self._span.set_attributes(self.server)

    def statement(
        self, operation: str, sql: str | Sequence[str] | None, argument_sets: int | None = None
    ) -> _Statement:
        size: int | None
        if operation == "batch" and isinstance(sql, list | tuple):
            texts, size = sql, len(sql)
        else:
            texts = [sql] if isinstance(sql, str) else []  # anything else is about to be refused
            size = argument_sets if operation in (*_MANY, "batch") else 1
        if size != 1:
            return self._batch(texts, size)
        text, summary = self.redact(texts[0][:LONGEST_TEXT]) if texts else (None, None)
        return _Statement(self, _OPERATIONS.get(operation), summary, text)

    def _batch(self, texts: Sequence[str], size: int | None) -> _Statement:
        """The conventions give a batch the text and the summary that its statements share."""
        different = list(dict.fromkeys(texts))
        # Each by itself, so that a quote left open in one cannot expose the values of the next.
        queries = {sql: self.redact(sql[:LONGEST_TEXT]) for sql in different[:_MOST_TEXTS]}
        summaries = {query.summary for query in queries.values()}
        shared = summaries.pop() if len(summaries) == 1 and len(different) <= _MOST_TEXTS else ""
        parts = [query.text for query in queries.values()]
        if len(set(parts)) > 1:
            known = itertools.takewhile(queries.__contains__, texts[:LONGEST_TEXT])
            parts = [queries[sql].text for sql in known]
        else:
            del parts[1:]
        text = "; ".join(parts)[:LONGEST_TEXT] or None
        return _Statement(self, "BATCH", f"BATCH {shared}".strip()[:_LONGEST_SUMMARY], text, size)

    def ended(self, error: BaseException | None) -> None:
        if self._lent_at is not None:
            held = perf_counter() - self._lent_at
            self.telemetry._use_time.record(held, self._pool, self.context)
        elif isinstance(error, PoolTimeout):
            self.telemetry._timeouts.add(1, self._pool, self.context)
        _end(self._span, _failure(error))


class _Statement:
    def __init__(
        self,
        transaction: _Transaction,
        operation: str | None,
        summary: str | None,
        text: str | None,
        batch_size: int | None = None,
    ) -> None:
        self._transaction = transaction
        self._attributes = dict(transaction.server)  # of the span and of the metric
        self._details: _Attributes = {}  # too varied for the metric
        if text is not None:
            self._details["db.query.text"] = text
        if batch_size is not None:
            self._details["db.operation.batch.size"] = batch_size
        if operation:
            self._attributes["db.operation.name"] = operation
        if summary:
            self._attributes["db.query.summary"] = summary
        self._name = summary or operation or "postgresql"

    def __enter__(self) -> None:
        self._span = self._transaction.telemetry._tracer.start_span(
            self._name,
            self._transaction.context,
            trace.SpanKind.CLIENT,
            self._attributes | self._details,
        )
        self._began_at = perf_counter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = _failure(error)
        self._transaction.telemetry._duration.record(
            perf_counter() - self._began_at,
            self._attributes | failure,
            trace.set_span_in_context(self._span),
        )
        _end(self._span, failure)


def _traceparent(span: trace.Span) -> str | None:
    """Its 55 characters fit into `application_name`. A comment would make each statement new."""
    context = span.get_span_context()
    if not context.is_valid:
        return None
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


def _end(span: trace.Span, failure: _Attributes) -> None:
    if failure:
        span.set_attributes(failure)
        span.set_status(trace.StatusCode.ERROR)
    span.end()


def _failure(error: BaseException | None) -> _Attributes:
    """Its kind and never its text, in which the server and asyncpg quote values."""
    # The SQLAlchemy engine's rollback() leaves the block with an exception, which is no failure.
    if error is None or getattr(error, "is_plain_rollback", False):
        return {}
    error = sole(error)
    if code := _sqlstate(error):
        return {"error.type": code, "db.response.status_code": code}
    kind = type(error)
    module = "" if kind.__module__ == "builtins" else kind.__module__.partition("._")[0] + "."
    failure: _Attributes = {"error.type": module + kind.__qualname__}
    if isinstance(error, PoolError) and (code := _sqlstate(error.__cause__)):
        failure["db.response.status_code"] = code
    return failure


def _sqlstate(error: BaseException | None) -> str | None:
    # asyncpg raises these classes for a bad argument too, but then with no severity.
    if isinstance(error, asyncpg.PostgresError) and error.as_dict().get("severity"):
        return error.as_dict().get("sqlstate")
    return None
