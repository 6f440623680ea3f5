"""A multi-tenant web service. Run `python service.py migrate` once, then `python service.py`."""

import functools
import os
import signal
import sys
from contextlib import asynccontextmanager

import hypercorn
import hypercorn.trio
import trio
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import trio_pgpool
from trio_pgpool.otel import OpenTelemetry

DEADLINE = float(os.environ.get("DEADLINE", "2"))  # seconds for each request

# A setting that was reset reads as '', which nullif turns into no tenant at all.
SCHEMA = """
do $$ begin create role notes_app nobypassrls; exception when duplicate_object then end $$;
grant notes_app to current_user;
create table notes (
    id bigint generated always as identity primary key,
    tenant text not null default nullif(current_setting('app.tenant', true), ''),
    body text not null
);
alter table notes enable row level security;
create policy own_notes on notes using (tenant = nullif(current_setting('app.tenant', true), ''));
grant select, insert on notes to notes_app;
"""


class Notes:
    """A repository gets an open transaction. It knows no tenant, pool or password."""

    def __init__(self, tx: trio_pgpool.Transaction):
        self._tx = tx

    async def add(self, body: str) -> int:
        return await self._tx.fetchval("insert into notes (body) values ($1) returning id", body)

    async def all(self) -> list[dict]:
        return [dict(row) for row in await self._tx.fetch("select id, body from notes order by id")]


def for_tenant(handler):
    """Give a handler a span, a deadline and its tenant's transaction."""

    async def endpoint(request):
        tenant = request.headers.get("x-tenant")  # in earnest, take it from a verified token
        if not tenant:
            return Response(status_code=401)
        pool = request.state.pool
        with (
            trace.get_tracer("notes").start_as_current_span(handler.__name__),
            trio.fail_after(DEADLINE),
        ):
            body = await request.body()  # first, so that a slow client holds no connection
            async with pool.transaction(role="notes_app", settings={"app.tenant": tenant}) as tx:
                return await handler(tx, body)  # the response is sent after the commit

    return endpoint


@for_tenant
async def list_notes(tx, body):
    return JSONResponse(await Notes(tx).all())


@for_tenant
async def add_note(tx, body):
    if not body or b"\0" in body:
        return Response(status_code=400)
    return JSONResponse({"id": await Notes(tx).add(body.decode(errors="replace"))}, 201)


async def unavailable(request, error):
    return Response(status_code=503, headers={"Retry-After": "1"})


async def too_slow(request, error):
    return Response(status_code=504)  # cancelled, so nothing was committed


@asynccontextmanager
async def lifespan(app):
    async with trio_pgpool.open_pool(
        os.environ["DATABASE_URL"],
        size=4,
        max_waiting=16,
        wait_timeout=DEADLINE / 2,
        telemetry=OpenTelemetry(name="notes"),
    ) as pool:
        yield {"pool": pool}


app = Starlette(
    routes=[Route("/notes", list_notes), Route("/notes", add_note, methods=["POST"])],
    exception_handlers={
        trio_pgpool.PoolOverloaded: unavailable,
        trio_pgpool.PoolTimeout: unavailable,
        trio_pgpool.ConnectionLost: unavailable,
        trio.TooSlowError: too_slow,
    },
    lifespan=lifespan,
)


async def migrate():
    async with trio_pgpool.open_pool(os.environ["DATABASE_URL"], size=1) as pool:
        await pool.execute(SCHEMA)


async def serve():
    tracing = TracerProvider()  # both print to stdout: put your own exporters here
    tracing.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))
    trace.set_tracer_provider(tracing)
    reader = PeriodicExportingMetricReader(ConsoleMetricExporter())
    metrics.set_meter_provider(MeterProvider([reader]))

    config = hypercorn.Config()
    config.bind = [os.environ.get("BIND", "127.0.0.1:8000")]
    config.graceful_timeout = DEADLINE + 1  # requests in flight finish, and then the pool closes
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        await hypercorn.trio.serve(app, config, shutdown_trigger=functools.partial(anext, signals))


if __name__ == "__main__":
    trio.run(migrate if sys.argv[1:] == ["migrate"] else serve)
