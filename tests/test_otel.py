"""Telemetry, through the real SDK and a real server."""

import contextlib
import gc
import sys
import threading
import weakref
from urllib.parse import urlsplit

import asyncpg
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import trio_pgpool
from trio_pgpool import Statement, open_pool
from trio_pgpool._sql.redaction import LONGEST_SUMMARY, LONGEST_TEXT, redact
from trio_pgpool.otel import OpenTelemetry
from trio_pgpool.sqlalchemy import create_engine

from .support import all_idle

POOL_NAME = "db.client.connection.pool.name"


class Sdk:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracing = TracerProvider(shutdown_on_exit=False)
        self.tracing.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.metering = MeterProvider([self.reader], shutdown_on_exit=False)
        self.current_span = self.tracing.get_tracer("test").start_as_current_span

    def open_pool(self, dsn, name="main", size=1, **options):
        providers = {"tracer_provider": self.tracing, "meter_provider": self.metering}
        return open_pool(dsn, size=size, telemetry=OpenTelemetry(name=name, **providers), **options)

    def spans(self, name=None):
        return [span for span in self.exporter.get_finished_spans() if name in (None, span.name)]

    def parent(self, span):
        return next(one for one in self.spans() if one.context.span_id == span.parent.span_id)

    def metrics(self):
        data = self.reader.get_metrics_data()
        return {
            metric.name.removeprefix("db.client."): metric
            for resource in (data.resource_metrics if data else [])
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }

    def points(self, name):
        metric = self.metrics().get(name)
        return list(metric.data.data_points) if metric else []

    def values(self, name, by=POOL_NAME):
        return {point.attributes[by]: point.value for point in self.points(f"connection.{name}")}


@pytest.fixture
def sdk(caplog):
    yield Sdk()
    # The SDK logs misuse, such as a bad attribute or a failed callback, and does not raise it.
    assert not [one for one in caplog.get_records("call") if one.name.startswith("opentelemetry")]


def failure(span):
    assert span.status.status_code is trace.StatusCode.ERROR
    return span.attributes["error.type"], span.attributes.get("db.response.status_code")


async def test_spans_follow_the_conventions(sdk, pg_dsn):
    async with sdk.open_pool(pg_dsn) as pool:
        with sdk.current_span("request"):
            await pool.fetch("select oid from pg_class where relname = $1 limit 3", "pg_class")
    statement, transaction, request = sdk.spans()
    url = urlsplit(pg_dsn)
    server = {
        "db.system.name": "postgresql",
        "db.namespace": url.path[1:],
        "server.address": url.hostname,
        "server.port": url.port,
    }
    assert (statement.name, statement.kind) == ("SELECT pg_class", trace.SpanKind.CLIENT)
    assert statement.attributes == server | {
        "db.query.summary": "SELECT pg_class",
        "db.query.text": "select oid from pg_class where relname = $1 limit ?",
    }
    assert (transaction.name, transaction.kind) == ("TRANSACTION", trace.SpanKind.INTERNAL)
    assert transaction.attributes == server | {POOL_NAME: "main"}
    assert (sdk.parent(statement), sdk.parent(transaction)) == (transaction, request)
    assert statement.status.is_unset and transaction.status.is_unset
    [duration] = sdk.points("operation.duration")
    assert duration.attributes == server | {"db.query.summary": "SELECT pg_class"}


async def test_every_kind_of_call_has_a_span(sdk, pg_dsn):
    async with sdk.open_pool(pg_dsn) as pool:
        await pool.execute("create table t (n int)", autocommit=True)
        async with pool.transaction() as tx, tx.savepoint():
            await tx.executemany("insert into t values ($1)", [(1,), (2,)])
            await tx.copy_records_to_table("t", records=[(3,)])
            assert [n async for (n,) in tx.cursor("select n from t", prefetch=2)] == [1, 2, 3]
        await pool.batch([Statement("delete from t"), Statement("select 1")])
    assert [span.name for span in sdk.spans()] == [
        *["CREATE t", "TRANSACTION"],
        *["SAVEPOINT", "BATCH INSERT t", "COPY", "SELECT t", "SELECT t", "TRANSACTION"],
        *["BATCH", "TRANSACTION"],
    ]


async def test_batches_follow_the_conventions(sdk, pg_dsn):
    insert, other = "insert into items values ($1, 'secret')", "insert into items values (9, $1)"
    text = "insert into items values ($1, ?)"
    async with sdk.open_pool(pg_dsn) as pool:
        await pool.batch([Statement(insert, [1]), Statement(insert, [2])])
        await pool.batch([Statement(insert, [3]), Statement(other, ["secret"])])
        await pool.batch([Statement(insert, [4]), Statement("select 'secret'")])
        await pool.batch([Statement(insert, [5])])
        await pool.executemany(insert, [(6,), (7,), (8,)])
        await pool.executemany(insert, [(10,)])
        await pool.executemany(insert, iter([(11,), (12,)]))
    names = "db.operation.name", "db.operation.batch.size", "db.query.text"
    spans = [span for span in sdk.spans() if span.name != "TRANSACTION"]
    assert [(span.name, *map(span.attributes.get, names)) for span in spans] == [
        ("BATCH INSERT items", "BATCH", 2, text),
        ("BATCH INSERT items", "BATCH", 2, f"{text}; insert into items values (?, $1)"),
        ("BATCH", "BATCH", 2, f"{text}; select ?"),
        ("INSERT items", None, None, text),
        ("BATCH INSERT items", "BATCH", 3, text),
        ("INSERT items", None, None, text),
        ("BATCH INSERT items", "BATCH", None, text),
    ]
    assert all(span.attributes["db.query.summary"] == span.name for span in spans)
    assert not any(names[1] in point.attributes for point in sdk.points("operation.duration"))


async def test_tasks_that_share_a_connection_keep_their_own_parents(sdk, pg_dsn):
    async def request(name):
        with sdk.current_span(name):
            await pool.fetch(f"select 1 as {name}")

    async with sdk.open_pool(pg_dsn) as pool, trio.open_nursery() as nursery:
        for name in "abcdef":
            nursery.start_soon(request, name)
    assert {
        span.attributes["db.query.text"]: sdk.parent(sdk.parent(span)).name
        for span in sdk.spans("SELECT")
    } == {f"select ? as {name}": name for name in "abcdef"}


async def test_another_task_may_use_and_exit_a_transaction(sdk, pg_dsn):
    async def finish():
        with sdk.current_span("other") as other:
            await tx.fetch("select 1")
            await stack.aclose()
            assert trace.get_current_span() is other

    async with sdk.open_pool(pg_dsn) as pool, contextlib.AsyncExitStack() as stack:
        with sdk.current_span("made"):
            transaction = pool.transaction()
        with sdk.current_span("entered") as entered:
            tx = await stack.enter_async_context(transaction)
            assert trace.get_current_span() is entered
        async with trio.open_nursery() as nursery:
            nursery.start_soon(finish)
    parent = sdk.parent(*sdk.spans("SELECT"))
    assert (parent.name, sdk.parent(parent).name) == ("TRANSACTION", "entered")


async def test_a_submitted_batch_belongs_to_its_submitter(sdk, pg_dsn):
    with sdk.current_span("opener"):
        async with sdk.open_pool(pg_dsn) as pool:
            for name in "abc":
                with sdk.current_span(name):
                    await pool.submit([Statement("select 1")])
    assert sorted(sdk.parent(span).name for span in sdk.spans("TRANSACTION")) == ["a", "b", "c"]


async def test_a_server_error_is_recorded_by_its_sqlstate(sdk, pg_dsn):
    async with sdk.open_pool(pg_dsn) as pool:
        with pytest.raises(trio_pgpool.TransactionAborted):
            async with pool.transaction() as tx:
                with pytest.raises(asyncpg.DivisionByZeroError):
                    await tx.fetch("select 1 / 0")
    assert list(map(failure, sdk.spans())) == [
        ("22012", "22012"),
        ("trio_pgpool.TransactionAborted", "22012"),
    ]
    [point] = sdk.points("operation.duration")
    assert point.attributes["error.type"] == point.attributes["db.response.status_code"] == "22012"


async def test_a_failed_commit_fails_the_transaction_alone(sdk, pg_dsn, pg_pool):
    await pg_pool.execute("create table t (n int unique deferrable initially deferred)")
    async with sdk.open_pool(pg_dsn) as pool:
        with pytest.raises(asyncpg.UniqueViolationError):
            async with pool.transaction() as tx:
                await tx.execute("insert into t values (1), (1)")
    statement, transaction = sdk.spans()
    assert statement.status.is_unset
    assert failure(transaction) == ("23505", "23505")


@pytest.mark.parametrize(
    ("arguments", "kind", "name"),
    [
        (["select $1::int", "one"], asyncpg.DataError, "asyncpg.exceptions.DataError"),
        ([b"select 1"], TypeError, "TypeError"),
        (["commit"], ValueError, "ValueError"),
    ],
)
async def test_a_refused_call_has_no_status_code(sdk, pg_dsn, arguments, kind, name):
    async with sdk.open_pool(pg_dsn) as pool:
        with pytest.raises(kind):
            await pool.fetch(*arguments)
    assert list(map(failure, sdk.spans())) == [(name, None)] * 2


async def test_a_cancellation_ends_both_spans(sdk, pg_proxy):
    async with sdk.open_pool(pg_proxy.dsn) as pool, trio.open_nursery() as nursery:
        sent = pg_proxy.watch(b"pg_sleep")
        nursery.start_soon(pool.fetch, "select pg_sleep(60)")
        await sent.reached()
        nursery.cancel_scope.cancel()
    assert list(map(failure, sdk.spans())) == [("trio.Cancelled", None)] * 2


async def test_no_value_is_recorded(sdk, pg_dsn):
    async with sdk.open_pool(pg_dsn, name=None, settings={"app.a": "secret"}) as pool:
        async with pool.transaction(settings={"app.b": "secret"}) as tx:
            await tx.fetch("select $1::text, 'secret', $x$secret$x$ /* secret */", "secret")
            await tx.execute("set local app.c = secret; select 1 -- secret")
        for sql in ["select $1::int", "select $1::text::int"]:
            with pytest.raises(asyncpg.DataError, match="secret"):
                await pool.fetch(sql, "secret")
        with pytest.raises(KeyError):
            async with pool.transaction():
                raise KeyError("secret")
        recorded = sdk.reader.get_metrics_data().to_json()
    recorded += "".join(span.to_json() for span in sdk.spans())
    assert len(sdk.spans()) == 8
    assert "secret" not in recorded
    assert urlsplit(pg_dsn).password not in recorded


async def test_instruments_have_the_conventional_kinds_units_and_buckets(sdk, pg_dsn):
    async with sdk.open_pool(pg_dsn, size=2) as pool:
        for _ in range(3):
            async with pool.transaction() as tx:
                await tx.execute("select pg_sleep(0.002)")
                await tx.execute("select pg_sleep(0.002)")
        metrics = sdk.metrics()
    for name, count in [
        ("operation.duration", 6),
        ("connection.create_time", 2),
        ("connection.wait_time", 3),
        ("connection.use_time", 3),
    ]:
        metric = metrics.pop(name)
        [point] = metric.data.data_points
        assert (metric.unit, point.count) == ("s", count)
        assert tuple(point.explicit_bounds) == (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10)
        assert point.sum > (0.012 if name.endswith(("duration", "use_time")) else 0)
    assert {name: (metric.unit, metric.data.is_monotonic) for name, metric in metrics.items()} == {
        "connection.count": ("{connection}", False),
        "connection.max": ("{connection}", False),
        "connection.pending_requests": ("{request}", False),
        "connection.timeouts": ("{timeout}", True),
    }


async def test_levels_show_holders_and_waiters(sdk, pg_dsn):
    state = "db.client.connection.state"
    async with sdk.open_pool(pg_dsn, size=2) as pool, trio.open_nursery() as nursery:
        assert sdk.values("count", by=state) == {"idle": 2, "used": 0}
        async with pool.transaction(), pool.transaction():
            for _ in range(3):
                nursery.start_soon(pool.fetch, "select 1")
            await trio.testing.wait_all_tasks_blocked()
            assert sdk.values("count", by=state) == {"idle": 0, "used": 2}
            assert sdk.values("pending_requests") == {"main": 3}
            assert sdk.values("max") == {"main": 2}


async def test_a_timeout_is_counted_for_the_pool_that_had_it(sdk, pg_dsn, steady_catalog):
    async def wait_in_vain():
        async with outer.transaction():
            await full.fetch("select 1")

    async with (
        sdk.open_pool(pg_dsn, "outer") as outer,
        sdk.open_pool(pg_dsn, "full", wait_timeout=0.05) as full,
        full.transaction(),
    ):
        with pytest.RaisesGroup(trio_pgpool.PoolTimeout):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(wait_in_vain)
    assert sdk.values("timeouts") == {"outer": 0, "full": 1}
    assert failure(sdk.spans()[0]) == ("trio_pgpool.PoolTimeout", None)
    assert [point.count for point in sdk.points("connection.use_time")] == [1, 1]


async def test_each_open_pool_reports_to_its_own_provider(sdk, pg_dsn):
    other, default_name = Sdk(), pg_dsn.rpartition("@")[2]  # host:port/database
    async with sdk.open_pool(pg_dsn, "first"):
        assert sdk.values("max") == {"first": 1}
    assert sdk.values("max") == {}
    async with (
        sdk.open_pool(pg_dsn, "second"),
        sdk.open_pool(pg_dsn, None),
        sdk.open_pool(pg_dsn, None, size=2),
        other.open_pool(pg_dsn, "elsewhere"),
    ):
        assert sdk.values("max") == {"second": 1, default_name: 3}
        assert other.values("max") == {"elsewhere": 1}
    assert sdk.values("max") == sdk.values("count") == sdk.values("pending_requests") == {}


async def test_a_pool_that_failed_to_open_does_not_report(sdk, pg_proxy):
    pg_proxy.refuse()
    with pytest.raises(trio_pgpool.ConnectError):
        async with sdk.open_pool(pg_proxy.dsn):
            pass
    assert sdk.values("max") == {}


async def test_a_closed_pool_is_not_kept_alive(sdk, pg_dsn):
    async def use():
        async def setup(types):  # lives as long as the pool's options do
            await trio.lowlevel.checkpoint()

        async with open_pool(pg_dsn, size=1, setup=setup, telemetry=telemetry) as pool:
            await pool.fetch("select 1")
            assert sdk.values("max") == {"main": 1}
        return weakref.ref(setup)

    telemetry = OpenTelemetry(name="main", tracer_provider=sdk.tracing, meter_provider=sdk.metering)
    witness = await use()
    await trio.testing.wait_all_tasks_blocked()
    gc.collect()
    assert witness() is None


async def test_a_reader_may_collect_from_another_thread(sdk, pg_dsn):
    finished, seen = threading.Event(), set()

    def collect():
        while not finished.is_set():
            seen.add(sdk.values("max")["main"])
            trio.from_thread.run(trio.lowlevel.checkpoint)

    async with sdk.open_pool(pg_dsn, size=2) as pool, trio.open_nursery() as nursery:
        nursery.start_soon(trio.to_thread.run_sync, collect)
        try:
            for _ in range(3):
                async with sdk.open_pool(pg_dsn, "passing"), trio.open_nursery() as load:
                    for _ in range(20):
                        load.start_soon(pool.fetch, "select 1")
        finally:
            finished.set()
    assert seen == {2}


GLOBAL_PROVIDER = """
import sys, trio, trio_pgpool
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from trio_pgpool.otel import OpenTelemetry

early = OpenTelemetry(name="early")
stand_in = OpenTelemetry(name="stand-in", meter_provider=metrics.get_meter_provider())
reader = InMemoryMetricReader()
provider = MeterProvider([reader])
explicit = OpenTelemetry(name="explicit", meter_provider=provider)
metrics.set_meter_provider(provider)

async def main(dsn):
    for telemetry in [early, stand_in, explicit, OpenTelemetry(name="late")]:
        async with trio_pgpool.open_pool(dsn, size=1, telemetry=telemetry):
            for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics:
                if metric.name == "db.client.connection.max":
                    for point in metric.data.data_points:
                        print(*point.attributes.values(), point.value)

trio.run(main, sys.stdin.read())
"""


async def test_the_global_provider_may_be_set_before_or_after(pg_dsn):
    command = [sys.executable, "-c", GLOBAL_PROVIDER]
    finished = await trio.run_process(command, stdin=pg_dsn.encode(), capture_stdout=True)
    assert finished.stdout.decode().splitlines() == [
        "early 1",
        "stand-in 1",
        "explicit 1",
        "late 1",
    ]


async def test_without_opentelemetry_the_error_names_the_extra():
    script = "import sys; sys.modules['opentelemetry'] = None; import trio_pgpool.otel"
    command = [sys.executable, "-c", script]
    finished = await trio.run_process(command, capture_stderr=True, check=False)
    last_line = finished.stderr.decode().splitlines()[-1]
    assert last_line.startswith("ImportError") and "trio_pgpool[otel]" in last_line


def test_a_name_must_be_text():
    with pytest.raises(TypeError, match="name must be a str"):
        OpenTelemetry(name=1)


@pytest.mark.parametrize(
    ("sql", "text"),
    [
        ("select 'it''s', E'a\\'b', $$a$$, $q$ $$ $q$", "select ?, ?, ?, ?"),
        ("select -1.5e3, .5, 0xFF, 1_000, TRUE, x'1f', $1", "select -?, ?, ?, ?, ?, x?, $1"),
        ('select t1."it\'s" from t1', 'select t1."it\'s" from t1'),
        ("/* a /* b */ c */select/**/a -- d", "select a"),
        ("alter role app password 'hunter2'", "alter role app password ?"),
        ("set app.tenant = acme; select a", "set app.tenant = ?; select a"),
        ('SET LOCAL search_path TO acme, "Acme"', "SET LOCAL search_path TO ?, ?"),
        ("set role acme", "set role ?"),
        ("create function f() set app.key = acme", "create function f() set app.key = ?"),
        ("alter role app set app.key=acme", "alter role app set app.key=?"),
        ("update t set a = b", "update t set a = b"),
        ("select 'left open", "select ?"),
        ("select 'a\\d', b", "select ?, b"),
        ("select 'a\\' hunter2 ', b", "select ?"),
        ("select a\ud800", "select a?"),
    ],
)
def test_values_are_taken_out_of_the_text(sql, text):
    assert redact(sql).text == text


@given(
    st.lists(st.sampled_from(["secret", "'", "\\", '"', "$$", "--", "/*", "*/", "\n", ";"])),
    st.integers(0, 40),
)
def test_no_quoted_value_survives_wherever_the_text_is_cut(pieces, room):
    value = "".join(pieces)
    escaped = value.replace("\\", "\\\\").replace("'", "\\'")
    doubled = value.replace("'", "''")
    for literal in [f"'{doubled}'", f"E'{escaped}'", f"'{escaped}'", f"$q${value}$q$"]:
        for padding in ["", " " * (LONGEST_TEXT - room)]:
            assert "s" not in repr(redact(f"{padding}f({literal}, {literal})")[:])


@pytest.mark.parametrize(
    ("sql", "summary"),
    [
        ("select extract(day from d), a is distinct from b from shop.t", "SELECT shop.t"),
        ('insert into "Odd ""One""" (a) select a from b', 'INSERT "Odd ""One"""'),
        ("with a as (select from b) update only c set d = 1", "UPDATE c"),
        ("select from (select from a) b for update nowait", "SELECT"),
        ("create table if not exists t ()", "CREATE t"),
        ("-- why\n;vacuum; delete from t", "VACUUM"),
        ("", ""),
    ],
)
def test_the_summary_is_a_command_and_its_table(sql, summary):
    assert redact(sql).summary == summary


def test_text_and_summary_are_bounded():
    query = redact("select from " + "t" * 1_000_000)
    assert (len(query.text), len(query.summary)) == (LONGEST_TEXT, LONGEST_SUMMARY)


async def test_the_server_sees_each_transactions_trace(sdk, proxy):
    shown = "select current_setting('application_name')"
    telemetry = OpenTelemetry(propagate=True, tracer_provider=sdk.tracing)
    trips = []
    for options in ({}, {"telemetry": telemetry}):
        async with open_pool(proxy.dsn + "?application_name=shop", size=1, **options) as pool:
            await pool.fetchval(shown)
            await all_idle(pool)
            sdk.exporter.clear()
            before = proxy.round_trips
            names = [await pool.fetchval(shown)]
            async with pool.transaction(settings={"app.tenant": "a"}) as tx:
                names.append(await tx.fetchval(shown))
                assert pool.holders()[0].settings == {"app.tenant": "a"}
            await all_idle(pool)
            trips.append(proxy.round_trips - before)
            assert await pool.fetchval(shown, autocommit=True) == "shop"
    contexts = [span.context for span in sdk.spans("TRANSACTION")[:2]]
    assert names == [f"00-{c.trace_id:032x}-{c.span_id:016x}-{c.trace_flags:02x}" for c in contexts]
    assert trips[0] == trips[1]


async def test_a_trace_is_no_queue_key_and_outlasts_no_transaction(sdk, pg_dsn):
    telemetry = OpenTelemetry(propagate=True, tracer_provider=sdk.tracing)
    async with open_pool(pg_dsn, size=2, max_per_key=1, telemetry=telemetry) as pool:
        async with pool.transaction():
            with pytest.raises(trio_pgpool.PoolDeadlock, match="max_per_key"):
                await pool.fetchval("select 1")
        async with create_engine(pool).connect() as connection:
            names = set()
            for _ in range(3):
                await connection.exec_driver_sql("set app.tenant = 'a'")
                names.add((await connection.exec_driver_sql("show application_name")).scalar())
                await connection.commit()
    assert len(names) == 3


@pytest.mark.parametrize(
    ("tenant", "recorded"),
    [(None, None), ("App.Tenant", "acme"), ("role", "member"), ("search_path", "public")],
)
async def test_the_tenant_is_on_the_span_only_if_asked_for(sdk, pg_dsn, tenant, recorded):
    providers = {"tracer_provider": sdk.tracing, "meter_provider": sdk.metering}
    async with open_pool(pg_dsn, size=1, telemetry=OpenTelemetry(tenant=tenant, **providers)) as p:
        settings = {"app.tenant": "acme", "search_path": ["public"]}
        await p.with_options(settings=settings, role="member").fetchval("select 1")
        await p.fetchval("select 1")
    assert [span.attributes.get("tenant.id") for span in sdk.spans("TRANSACTION")] == [
        recorded,
        None,
    ]
    assert "tenant.id" not in repr(sdk.metrics())
