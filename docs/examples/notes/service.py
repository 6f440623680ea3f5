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
    # In earnest, take the tenant from a verified token.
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


# A streamed export
class Export(StreamingResponse):
    """A query's rows as JSON lines. Its transaction lasts for as long as they are being sent."""

    def __init__(self, transaction, sql):
        super().__init__((), media_type="application/x-ndjson")
        self._transaction, self._sql = transaction, sql

    async def __call__(self, scope, receive, send):
        with trio.fail_after(EXPORT_DEADLINE):
            async with self._transaction as tx:  # before the status is sent, which may be 503
                self._rows = tx.cursor(self._sql)
                self.body_iterator = self
                await super().__call__(scope, receive, send)

    def __aiter__(self):
        return self

    async def __anext__(self):
        return json.dumps(dict(await anext(self._rows))) + "\n"


@app.get("/export")
async def export(request: Request, tenant: Tenant):
    reading = request.app.state.pool.transaction(**tenant, read_only=True)
    return Export(reading, "select id, title from notes order by id")


# Errors
def answer(status, detail, headers=None):
    async def handler(request, error):
        return JSONResponse({"detail": detail}, status, headers)

    return handler


try_again = answer(503, "nothing was stored; try again", {"Retry-After": "1"})
for kind, handler in {
    asyncpg.UniqueViolationError: answer(409, "there is a note with this title"),
    asyncpg.DataError: answer(422, "this value cannot be stored"),
    trio_pgpool.PoolOverloaded: try_again,
    trio_pgpool.PoolTimeout: try_again,
    trio_pgpool.ConnectionLost: try_again,
    trio_pgpool.CommitUnknown: answer(502, "it may have been stored; look before you try again"),
    trio.TooSlowError: answer(504, "it took too long, and nothing was stored"),
}.items():
    app.add_exception_handler(kind, handler)
