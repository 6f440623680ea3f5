"""Each example, run as a script against a real server, with the public API and plugin alone."""

import functools
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import asyncpg
import httpx
import pytest
import trio

import trio_pgpool
from trio_pgpool.testing import temporary_pgbouncer

from .support import database_of

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"

# The examples' sessions are told from the test's own by PGAPPNAME.
SESSIONS = (
    "from pg_stat_activity where datname = current_database() and application_name = 'example'"
)
BLOCKED = f"select count(*) {SESSIONS} and wait_event_type = 'Lock'"


def command(name, dsn, *arguments, **environment):
    return {
        "command": [sys.executable, str(EXAMPLES / name), *arguments],
        "env": os.environ | {"DATABASE_URL": dsn, "PGAPPNAME": "example"} | environment,
    }


async def run(name, dsn, *arguments):
    finished = await trio.run_process(**command(name, dsn, *arguments), capture_stdout=True)
    return finished.stdout.decode().splitlines()


@asynccontextmanager
async def running(name, dsn, environment=None, **streams):
    start = functools.partial(
        trio.run_process, **command(name, dsn, **environment or {}), check=False, **streams
    )
    async with trio.open_nursery() as nursery:
        process = await nursery.start(start)
        try:
            yield process
        finally:
            process.kill()
    for pipe in (process.stdout, process.stderr):
        if pipe is not None:
            await pipe.aclose()


async def read_line(pipe):
    line = b""
    while not line.endswith(b"\n"):
        byte = await pipe.receive_some(1)
        assert byte, f"the example ended after {line!r}"
        line += byte
    return line.decode().strip()


async def until(pool, sql, expected):
    """The server announces neither a wait for a lock nor a session's end, so ask it."""
    with trio.fail_after(30):
        while await pool.fetchval(sql) != expected:
            await trio.lowlevel.checkpoint()


@pytest.fixture(scope="session")
def pg_migrate():
    return lambda dsn: run("notes/main.py", dsn, "migrate")


@asynccontextmanager
async def service(dsn, deadline=60, stdout=subprocess.DEVNULL, script="notes/main.py"):
    environment = {"BIND": "127.0.0.1:0", "DEADLINE": str(deadline)}
    streams = {"stdout": stdout, "stderr": subprocess.PIPE}
    async with running(script, dsn, environment, **streams) as process:
        url = re.search(r"http://\S+", await read_line(process.stderr))[0]
        async with httpx.AsyncClient(
            base_url=url, headers={"x-tenant": "acme"}, timeout=None, trust_env=False, verify=False
        ) as client:
            yield process, client


def post(client, title, **options):
    return client.post("/notes", json={"title": title}, **options)


async def test_the_services_own_tests_pass(pg_admin_dsn, tmp_path):
    folder = shutil.copytree(EXAMPLES / "notes", tmp_path / "notes")
    environment = os.environ | {"PYTEST_ADDOPTS": f"--pg-dsn={pg_admin_dsn}"}
    finished = await trio.run_process(
        [sys.executable, "-m", "pytest", "-q", "-W", "error"],
        cwd=folder,
        env={name: value for name, value in environment.items() if "XDIST" not in name},
        capture_stdout=True,
        check=False,
    )
    assert re.search(r"^4 passed in", finished.stdout.decode(), re.MULTILINE), finished.stdout


async def test_the_service_shows_each_tenant_its_own_notes(pg_dsn, pg_pool):
    async def visit(tenant):
        headers = {"x-tenant": tenant}
        added = await post(client, f"note of {tenant}", headers=headers)
        assert added.status_code == 201
        listed = await client.get("/notes", headers=headers)
        assert listed.json() == [{"id": added.json()["id"], "title": f"note of {tenant}"}]

    async with service(pg_dsn) as (_, client):
        async with trio.open_nursery() as nursery:
            for tenant in ["acme", "globex", "initech", "x' or true --", "a", "b", "c", "d"]:
                nursery.start_soon(visit, tenant)
        assert (await client.get("/notes", headers={"x-tenant": ""})).status_code == 422
        assert (await post(client, "\0")).status_code == 422
        assert (await post(client, "note of acme")).status_code == 409  # from the COMMIT

    count = "select count(*) from notes"
    assert await pg_pool.fetchval(count) == 8
    await pg_pool.execute("insert into notes (tenant, title) values ('', 'of no tenant')")
    assert await pg_pool.fetchval(count, role="notes_app", settings={"app.tenant": ""}) == 0


@pytest.mark.parametrize("login", ["superuser", "owner"])
@pytest.mark.parametrize("pooled", [False, True])
async def test_the_services_pool_fails_closed(
    request, monkeypatch, pg_server, pg_dsn, pg_pool, role, login, pooled
):
    await pg_pool.execute(f"""
        insert into notes (tenant, title) values ('acme', 'secret'), ('', 'of no tenant');
        alter table notes owner to {role}; grant notes_app to {role}
    """)
    address = {"database": database_of(pg_dsn)}
    if login == "owner":
        address |= {"user": role, "password": "first"}
    notes = runpy.run_path(str(EXAMPLES / "notes" / "service.py"))
    with ExitStack() as stack:
        server = pg_server
        if pooled:
            request.getfixturevalue("needs_pgbouncer")
            server = stack.enter_context(temporary_pgbouncer(pg_server, users={role: "first"}))
        monkeypatch.setenv("DATABASE_URL", server.url(**address))
        async with notes["lifespan"](notes["app"]):
            pool, titles = notes["app"].state.pool, "select title from notes"
            for _ in range(5):  # also on connections that a tenant has used
                assert await pool.fetch(titles) == []
                assert await pool.fetch(titles, settings={"app.tenant": "acme"}) == [("secret",)]
            for tenant in "default", "''", "'acme'":
                with pytest.raises(asyncpg.InsufficientPrivilegeError, match="row-level security"):
                    await pool.execute(f"insert into notes (tenant, title) values ({tenant}, 'x')")


async def test_the_obvious_dependency_answers_201_and_stores_nothing(pg_dsn, pg_pool, tmp_path):
    folder = shutil.copytree(EXAMPLES / "notes", tmp_path / "notes")
    source = (folder / "service.py").read_text()
    (folder / "service.py").write_text(source.replace(', scope="function")', ")"))
    await pg_pool.execute("insert into notes (tenant, title) values ('acme', 'twice')")
    async with service(pg_dsn, script=folder / "main.py") as (process, client):
        answer = await post(client, "twice")
        assert (answer.status_code, answer.json()) == (201, {"id": 2})
        assert "Error in ASGI Framework" in await read_line(process.stderr)
    assert await pg_pool.fetchval("select array_agg(id) from notes") == [1]


async def test_a_request_past_its_deadline_gets_504_and_stores_nothing(pg_dsn, pg_pool):
    async with service(pg_dsn, deadline=0.3) as (_, client), pg_pool.transaction() as tx:
        await tx.execute("lock table notes")
        assert (await post(client, "late")).status_code == 504
        await until(pg_pool, BLOCKED, 0)
    assert await pg_pool.fetchval("select count(*) from notes") == 0


async def test_the_service_sheds_overload_with_503(pg_dsn, pg_pool):
    answered, answers = trio.open_memory_channel(100)

    async def add(number):
        await answered.send(await post(client, f"note {number}"))

    async with service(pg_dsn) as (_, client), trio.open_nursery() as nursery:
        async with pg_pool.transaction() as tx:
            await tx.execute("lock table notes")
            for number in range(3 + 16 + 3):  # max_per_key, max_waiting, and too many
                nursery.start_soon(add, number)
            shed = [await answers.receive() for _ in range(3)]
            shed.append(await client.get("/export"))
        served = [await answers.receive() for _ in range(19)]
    assert {(one.status_code, one.headers["retry-after"]) for one in shed} == {(503, "1")}
    assert {one.status_code for one in served} == {201}
    assert await pg_pool.fetchval("select count(*) from notes") == 19


async def test_the_service_answers_each_error_of_the_pool():
    app = runpy.run_path(str(EXAMPLES / "notes" / "service.py"))["app"]
    statuses = [
        (trio_pgpool.PoolTimeout(), 503),
        (trio_pgpool.PoolOverloaded(), 503),
        (trio_pgpool.PoolDeadlock(), 503),
        (trio_pgpool.PoolClosed(), 503),
        (trio_pgpool.ConnectionLost(), 503),
        (trio_pgpool.ServerReadOnly("no host takes writes"), 503),
        (trio_pgpool.TransactionAborted("after a deadlock", retryable=True), 503),
        (trio_pgpool.TransactionAborted("after a swallowed error"), 500),
        (trio_pgpool.CommitUnknown(), 502),
        (trio_pgpool.RowCountError(), 409),
        (asyncpg.SerializationError(), 503),
        (asyncpg.DeadlockDetectedError(), 503),
        (asyncpg.InvalidCachedStatementError(), 503),
        (asyncpg.QueryCanceledError(), 504),
        (asyncpg.UndefinedTableError(), 500),
    ]

    @app.get("/fail/{number}")
    async def fail(number: int):
        raise statuses[number][0]

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport, base_url="http://notes") as client:
        for number, (error, status) in enumerate(statuses):
            assert (await client.get(f"/fail/{number}")).status_code == status, repr(error)


async def test_an_export_streams_and_never_passes_for_complete(pg_dsn, pg_pool):
    await pg_pool.execute("""
        insert into notes (tenant, title) select 'acme', n from generate_series(1, 1200) n;
        alter table notes drop constraint notes_tenant_title_key;
    """)
    await pg_pool.execute("""
        insert into notes (tenant, title)  -- far more than the sockets' buffers hold
        select 'big', repeat('x', 20000) from generate_series(1, 2500)
    """)
    # By its lock, since a look at the catalog is a transaction too.
    readers = "select pid from pg_locks where relation = 'notes'::regclass"
    exporting = f"{SESSIONS} and pid in ({readers})"
    big = {"headers": {"x-tenant": "big"}}
    async with service(pg_dsn) as (_, client):
        lines = (await client.get("/export")).text.splitlines()
        assert [json.loads(line)["title"] for line in lines] == [str(n + 1) for n in range(1200)]

        for path in ("/export", "/export.csv"):
            async with client.stream("GET", path, **big):
                await until(pg_pool, f"select count(*) {exporting}", 1)
            await until(pg_pool, f"select count(*) {exporting}", 0)  # since the client has left

            async with client.stream("GET", path, **big) as broken:
                await until(pg_pool, f"select count(pg_terminate_backend(pid)) {exporting}", 1)
                with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
                    await broken.aread()


async def test_sigterm_lets_a_request_finish_and_the_service_is_observed(pg_dsn, pg_pool):
    async def add():
        assert (await post(client, "confidential")).status_code == 201

    async with service(pg_dsn, stdout=subprocess.PIPE) as (process, client):
        assert await pg_pool.fetchval(f"select count(*) {SESSIONS}") == 4
        # Hypercorn closes an idle connection when it begins to shut down.
        idle = await trio.open_tcp_stream(client.base_url.host, client.base_url.port)
        async with idle, trio.open_nursery() as nursery, pg_pool.transaction() as tx:
            await tx.execute("lock table notes")
            nursery.start_soon(add)
            await until(pg_pool, BLOCKED, 1)
            process.send_signal(signal.SIGTERM)
            assert await idle.receive_some() == b""
        printed = b"".join([chunk async for chunk in process.stdout]).decode()
        assert await process.wait() == 0
        assert await process.stderr.receive_some() == b""
    await until(pg_pool, f"select count(*) {SESSIONS}", 0)
    assert await pg_pool.fetchval("select title from notes") == "confidential"

    records = [json.loads(text) for text in re.findall(r"(?ms)^\{$.*?^\}$", printed)]
    spans = {record["name"]: record for record in records if "name" in record}
    assert spans["INSERT notes"]["parent_id"] == spans["TRANSACTION"]["context"]["span_id"]
    assert spans["TRANSACTION"]["parent_id"] == spans["request"]["context"]["span_id"]
    assert "db.client.operation.duration" in printed
    assert "confidential" not in printed
    assert "acme" not in printed


async def test_delivery_stores_each_message_once(pg_dsn, pg_pool):
    for _ in range(2):
        assert await run("delivery.py", pg_dsn) == ["200 messages stored over 3 connections"]
    assert dict(await pg_pool.fetch("select key, body from deliveries")) == {
        f"{partition}-{number}": f"message {number}"
        for partition in range(5)
        for number in range(40)
    }


@pytest.fixture
def pgvector(pg_dsn):
    # Not in the test itself, where pytest-trio would drop the reason for the skip.
    async def is_available():
        async with trio_pgpool.open_pool(pg_dsn, size=1) as pool:
            return await pool.fetch("select from pg_available_extensions where name = 'vector'")

    if not trio.run(is_available):
        outcome = pytest.fail if os.environ.get("REQUIRE_PGVECTOR") else pytest.skip
        outcome("this PostgreSQL has no pgvector extension")


async def test_vectors_keep_their_codec_over_a_reconnect(pgvector, pg_dsn, pg_pool):
    await pg_pool.execute("create extension vector")
    assert await run("vectors.py", pg_dsn) == [
        "red [1.0, 0.0, 0.0]",
        "connection lost",
        "blue [0.0, 0.0, 1.0]",
        "2 logins",
    ]


async def test_ticks_are_all_written_in_order_while_the_pool_reads(pg_dsn, pg_pool):
    await pg_pool.execute("create table ticks (id serial, symbol text, seq bigint, price float8)")
    *progress, last = await run("ticks.py", pg_dsn)
    assert progress[0].endswith(" ticks so far")
    assert last == "40000 ticks in all"
    rows = await pg_pool.fetch("select symbol, array_agg(seq order by id) from ticks group by 1")
    assert [seqs for _, seqs in rows] == [list(range(10_000))] * 4


async def test_the_cache_follows_changes_and_reloads_after_a_gap(pg_dsn, pg_pool):
    async with running("cache.py", pg_dsn, stdout=subprocess.PIPE) as process:
        assert await read_line(process.stdout) == "loaded {}"
        await pg_pool.execute("insert into prices values ('tea', 300)")
        assert await read_line(process.stdout) == "updated {'tea': 300}"

        # With triggers off nobody is told, so only a reload can find this price.
        silently = {"session_replication_role": "replica"}
        await pg_pool.execute("update prices set cents = 350", settings=silently)
        killed = await pg_pool.fetch(
            f"select pg_terminate_backend(pid) {SESSIONS} and query like 'LISTEN%'"
        )
        assert len(killed) == 1
        assert await read_line(process.stdout) == "reloaded after reconnect {'tea': 350}"

        await pg_pool.execute("delete from prices")
        assert await read_line(process.stdout) == "updated {}"
        await pg_pool.execute("truncate prices")
        assert await read_line(process.stdout) == "reloaded {}"
