"""A multi-tenant web service: FastAPI, for Hypercorn's Trio worker."""

import json
import os
from contextlib import asynccontextmanager
from typing import Annotated

import asyncpg
import trio
from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from opentelemetry import trace

import trio_pgpool
from trio_pgpool.otel import OpenTelemetry

DEADLINE = float(os.environ.get("DEADLINE", "2"))  # seconds for a request
EXPORT_DEADLINE = 30 * DEADLINE


# The pool
@asynccontextmanager
async def lifespan(app):
    async with trio_pgpool.open_pool(
        os.environ["DATABASE_URL"],
        role="notes_app",  # the policy binds this role, even if the login would bypass it
        size=4,
        max_per_key=3,
        max_waiting=16,
        telemetry=OpenTelemetry(name="notes"),
    ) as app.state.pool:
        yield


app = FastAPI(lifespan=lifespan)


# A transaction for each request
async def tenant_options(x_tenant: Annotated[str, Header(min_length=1)]):
    # In a real service, take the tenant from a verified token.
    return {"settings": {"app.tenant": x_tenant}}


Tenant = Annotated[trio_pgpool.TransactionOptions, Depends(tenant_options)]


async def transaction(request: Request, tenant: Tenant):
    with trace.get_tracer("notes").start_as_current_span("request"), trio.fail_after(DEADLINE):
        async with request.app.state.pool.transaction(**tenant) as tx:
            yield tx


# scope="function" commits before the response is sent. The default commits after it.
Tx = Annotated[trio_pgpool.Transaction, Depends(transaction, scope="function")]


# The routes
@app.post("/notes", status_code=201)
async def add_note(tx: Tx, title: Annotated[str, Body(embed=True, max_length=200)]):
    return {"id": await tx.fetchval("insert into notes (title) values ($1) returning id", title)}


@app.get("/notes")
async def latest_notes(tx: Tx):
    rows = await tx.fetch("select id, title from notes order by id desc limit 100")
    return [dict(row) for row in rows]


# Streamed exports
class Export(StreamingResponse):
    """Sends what `produce(tx, write)` writes. The transaction lasts until all of it is sent."""

    def __init__(self, request, tenant, produce, media_type):
        super().__init__((), media_type=media_type)
        self._transaction = request.app.state.pool.transaction(**tenant, read_only=True)
        self._produce = produce

    async def stream_response(self, send):
        async def write(chunk):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})

        with trio.fail_after(EXPORT_DEADLINE):
            # Enter the transaction before sending the status, so that a full pool still gives 503.
            async with self._transaction as tx:
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
                await self._produce(tx, write)
        await send({"type": "http.response.body"})


@app.get("/export")
async def export(request: Request, tenant: Tenant):
    async def json_lines(tx, write):
        async for row in tx.cursor("select id, title from notes order by id"):
            await write(json.dumps(dict(row)).encode() + b"\n")

    return Export(request, tenant, json_lines, "application/x-ndjson")


@app.get("/export.csv")
async def export_csv(request: Request, tenant: Tenant):
    async def csv(tx, write):
        query = "select id, title from notes order by id"
        await tx.copy_from_query(query, output=write, format="csv", header=True)

    return Export(request, tenant, csv, "text/csv")


# Errors
def answer(status, detail, headers=None):
    async def handler(request, error):
        return JSONResponse({"detail": detail}, status, headers)

    return handler


try_again = answer(503, "nothing was stored; try again", {"Retry-After": "1"})
too_slow = answer(504, "it took too long, and nothing was stored")


async def try_again_if_retryable(request, error):
    if not trio_pgpool.is_retryable(error):
        raise error  # a bug in the service, which gets a 500 and a traceback in the log
    return await try_again(request, error)


for kind, handler in {
    asyncpg.UniqueViolationError: answer(409, "there is a note with this title"),
    asyncpg.DataError: answer(422, "this value cannot be stored"),
    asyncpg.QueryCanceledError: too_slow,  # by statement_timeout
    trio.TooSlowError: too_slow,
    trio_pgpool.RowCountError: answer(409, "the data has changed; nothing was stored"),
    trio_pgpool.CommitUnknown: answer(502, "it may have been stored; look before you try again"),
    trio_pgpool.PoolClosed: try_again,  # the service is shutting down, and another may answer
    # A full queue, a lost connection, a read-only server, a serialization failure and the like.
    trio_pgpool.PoolError: try_again_if_retryable,
    asyncpg.PostgresError: try_again_if_retryable,
}.items():
    app.add_exception_handler(kind, handler)
