"""The tutorial's service, changed as the manual says, under uvicorn and FastAPI's TestClient."""

import functools
import json
import re
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import httpx
import pytest

import trio_pgpool.sync

from ..test_docs import ROOT
from .manual import patched

NOTES = ROOT / "docs" / "examples" / "notes"
WITH_THE_ORM = """
import sqlalchemy as sa
from sqlalchemy import orm
from trio_pgpool.sqlalchemy import Session, create_engine

class Base(orm.DeclarativeBase):
    pass

class Note(Base):
    __tablename__ = "notes"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    title: orm.Mapped[str]

async def transaction(request: Request, tenant: Tenant):
    engine = create_engine(request.app.state.pool.with_options(timeout=DEADLINE))
    async with Session(engine, **tenant) as session, session.begin():
        yield session

Db = Annotated[Session, Depends(transaction, scope="function")]
app.add_exception_handler(sa.exc.IntegrityError, lambda *_: JSONResponse({}, 409))

@app.post("/notes", status_code=201)
async def add_note(session: Db, title: Annotated[str, Body(embed=True, max_length=200)]):
    session.add(note := Note(title=title))
    await session.flush()
    return {"id": note.id}

@app.get("/notes")
async def latest_notes(session: Db):
    notes = await session.scalars(sa.select(Note).order_by(Note.id.desc()).limit(100))
    return [{"id": note.id, "title": note.title} for note in notes]

"""


@pytest.fixture(scope="session")
def pg_migrate():
    def migrate(dsn):
        with trio_pgpool.sync.open_pool(dsn, size=1) as pool:
            pool.execute((NOTES / "schema.sql").read_text())

    return migrate


@pytest.fixture(params=["plain", "ORM"])
def script(request, tmp_path, pg_dsn, monkeypatch):
    source = patched((NOTES / "service.py").read_text(), 0)
    if request.param == "ORM":
        source = re.sub(r"(?s)# The routes.*?(?=# Streamed)", WITH_THE_ORM, source)
    (tmp_path / "service.py").write_text(source)
    monkeypatch.setenv("DATABASE_URL", pg_dsn)
    monkeypatch.setenv("DEADLINE", "60")
    return tmp_path / "service.py"


def check_tenants_and_commits(client):
    def visit(tenant):
        get = functools.partial(client.get, headers={"X-Tenant": tenant})
        post = functools.partial(client.post, "/notes", headers={"X-Tenant": tenant})
        added = post(json={"title": tenant})
        assert added.status_code == 201
        own = {"id": added.json()["id"], "title": tenant}
        assert post(json={"title": tenant}).status_code == 409  # from the COMMIT
        assert get("/notes").json() == [own] == [json.loads(get("/export").text)]
        assert get("/export.csv").text == f"id,title\n{own['id']},{tenant}\n"

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(visit, "abcdef"))


def test_under_uvicorn(script):
    command = [sys.executable, "-m", "uvicorn", "service:app", "--port=0", "--no-access-log"]
    with subprocess.Popen(command, cwd=script.parent, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)))[0]
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client:
                check_tenants_and_commits(client)
            server.send_signal(signal.SIGTERM)
            log = server.stderr.read()
        finally:
            server.kill()
    assert "Application shutdown complete" in log
    assert "Traceback" not in log


@pytest.mark.filterwarnings("ignore:Using `httpx` with")  # newer Starlettes prefer another client
def test_under_the_default_test_client(script, pg_dsn):
    from fastapi.testclient import TestClient

    app = runpy.run_path(str(script))["app"]
    with TestClient(app) as client, trio_pgpool.sync.open_pool(pg_dsn, size=1) as owner:
        check_tenants_and_commits(client)

        assert client.portal.call(app.state.pool.fetch, "select * from notes") == []
        forged = "insert into notes (tenant, title) values ('a', 'forged')"
        with pytest.raises(asyncpg.InsufficientPrivilegeError, match="row-level security"):
            client.portal.call(app.state.pool.execute, forged)

        app.routes[-1].endpoint.__globals__["DEADLINE"] = 0.1
        with owner.transaction() as blocker:
            blocker.execute("lock table notes")
            late = client.post("/notes", json={"title": "late"}, headers={"X-Tenant": "a"})
        assert late.status_code == 504
        assert owner.fetchval("select count(*) from notes") == 6
