"""The service's own tests. Run `pytest` in this folder."""

import json

import asyncpg
import httpx
import main
import pytest
import service


@pytest.fixture(scope="session")
def pg_migrate():
    return main.migrate  # runs once; each test then gets a copy of the database


@pytest.fixture
async def pool(pg_dsn, monkeypatch):
    """The service's own pool, on this test's database."""
    monkeypatch.setenv("DATABASE_URL", pg_dsn)
    async with service.lifespan(service.app):
        yield service.app.state.pool


@pytest.fixture
async def client(pool):
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(service.app),
        base_url="http://notes",
        headers={"X-Tenant": "acme"},
    ) as client:
        yield client


async def test_a_tenant_sees_only_its_own_notes(client):
    await client.post("/notes", json={"title": "theirs"}, headers={"X-Tenant": "globex"})
    added = await client.post("/notes", json={"title": "ours"})
    assert added.status_code == 201
    ours = {"id": added.json()["id"], "title": "ours"}
    assert (await client.get("/notes")).json() == [ours]
    assert json.loads((await client.get("/export")).text) == ours
    assert (await client.get("/export.csv")).text == f"id,title\n{ours['id']},ours\n"


async def test_a_query_that_forgets_its_tenant_gets_nothing(client, pool):
    assert (await client.post("/notes", json={"title": "ours"})).status_code == 201
    assert await pool.fetch("select * from notes") == []
    with pytest.raises(asyncpg.InsufficientPrivilegeError, match="row-level security"):
        await pool.execute("insert into notes (tenant, title) values ('acme', 'forged')")


async def test_a_failed_commit_is_not_answered_with_201(client):
    assert (await client.post("/notes", json={"title": "twice"})).status_code == 201
    assert (await client.post("/notes", json={"title": "twice"})).status_code == 409


async def test_a_late_request_stores_nothing(client, pg_pool, monkeypatch):
    monkeypatch.setattr(service, "DEADLINE", 0.1)
    async with pg_pool.transaction() as blocker:
        await blocker.execute("lock table notes")
        assert (await client.post("/notes", json={"title": "late"})).status_code == 504
    assert await pg_pool.fetchval("select count(*) from notes") == 0
