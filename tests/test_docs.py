"""Runs the Python in the README and the manual."""

import ast
import inspect
import re
import sys
import types
from pathlib import Path

import asyncpg
import pytest
import trio

import trio_pgpool
from trio_pgpool.testing import find_pgbouncer, temporary_server

from .support import until

KILL_OWN_SESSION = "select pg_terminate_backend(pg_backend_pid())"
ROOT = Path(__file__).parent.parent
TESTING = ROOT / "docs" / "testing.md"
EXCERPT = re.compile(r"^<!-- from (\S+) -->\n```\w+\n(.*?)^```", re.DOTALL | re.MULTILINE)
SCHEMA = """
    create table orders (id serial, tenant text, item text);
    create table stock (item text primary key, count int);
    insert into stock values ('anvil', 9);
    do $$ begin create role app; exception when duplicate_object or unique_violation then end $$;
    grant select on orders to app;
"""

pytest_plugins = ["pytester"]


def blocks(page, language="python"):
    """Less the excerpts of the scripts in docs/examples/, which test_examples.py runs."""
    text = EXCERPT.sub("", page.read_text())
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


async def run(source, names):
    code = compile(source, "<example>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.isawaitable(running := eval(code, names)):
        await running


PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if blocks(page) and page != TESTING]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
async def test_the_examples_of_a_page_run(page, pg_pool, pg_dsn, pg_server, tmp_path):
    await pg_pool.execute(";".join([SCHEMA, *blocks(page, "sql")]))
    (tmp_path / "secret").write_text(pg_server.password + "\n")
    names = {"trio": trio, "trio_pgpool": trio_pgpool, "asyncpg": asyncpg, "pool": pg_pool}
    names |= {"dsn": pg_dsn, "standby_dsn": pg_dsn, "secret_file": tmp_path / "secret"}
    for source in blocks(page):
        if sys.version_info >= (3, 14) or not re.search(r'[ (]t"', source):  # a template string
            await run(source, names)
    if page.name == "transactions.md":
        items = [row["item"] for row in await pg_pool.fetch("select item from orders order by id")]
        assert items == ["anvil", "stored", "anvil", "anvil", "rope", "tar"]


def test_each_excerpt_is_as_in_its_script():
    excerpts = [one for page in ROOT.glob("docs/*.md") for one in EXCERPT.findall(page.read_text())]
    assert excerpts
    for script, excerpt in excerpts:
        assert excerpt in (ROOT / "docs" / script).read_text(), script


async def recipes(pool, dsn):
    page = ROOT / "docs" / "recipes.md"
    await pool.execute(";".join([SCHEMA, *blocks(page, "sql")]))
    names = {"trio": trio, "trio_pgpool": trio_pgpool, "asyncpg": asyncpg, "pool": pool, "dsn": dsn}
    for source in blocks(page):
        await run(source, names)
    return types.SimpleNamespace(**names)


async def test_the_job_queue_runs_each_job_once_despite_failures(pg_dsn):
    failing = {"3": "select 1 / 0", "5": KILL_OWN_SESSION, "7": "insert into late values (1), (1)"}
    finished = trio.Semaphore(0)

    async def handle(tx, payload):
        await tx.execute("insert into orders (item) values ($1)", payload)
        await tx.execute(failing.pop(payload, "select"))
        finished.release()

    async with trio_pgpool.open_pool(pg_dsn, size=3) as pool:
        recipe = await recipes(pool, pg_dsn)
        await pool.execute("create table late (n int unique deferrable initially deferred)")
        async with trio.open_nursery() as workers:
            for _ in range(2):
                workers.start_soon(recipe.work, pool, pg_dsn, handle)
            for number in range(10):
                await pool.run_transaction(recipe.enqueue, str(number))
            for _ in range(10):
                await finished.acquire()
            await until(lambda: pool.fetchval("select count(*) = 0 from jobs"))
            workers.cancel_scope.cancel()
        done = await pool.fetchval("select array_agg(item::int order by item) from orders")
    assert (done, failing) == ([*range(10)], {})


async def test_the_outbox_publishes_what_was_committed_at_least_once(pg_pool, pg_dsn):
    recipe, published = await recipes(pg_pool, pg_dsn), []

    async def publish(_, body):
        published.append(body)
        if len(published) == 1:
            raise OSError

    await pg_pool.run_transaction(recipe.place_order, "anvil")
    with pytest.raises(asyncpg.DivisionByZeroError):
        async with pg_pool.transaction() as tx:
            await recipe.place_order(tx, "rope")
            await tx.execute("select 1 / 0")
    with pytest.raises(OSError):
        await pg_pool.run_transaction(recipe.relay_messages, publish)
    for left in (1, 0):
        assert await pg_pool.run_transaction(recipe.relay_messages, publish) == left
    assert published == ["ordered anvil"] * 2


async def test_a_migration_that_waits_for_its_lock_lets_queries_pass(pg_dsn):
    async with trio_pgpool.open_pool(pg_dsn, size=3) as pool:
        recipe = await recipes(pool, pg_dsn)
        async with trio.open_nursery() as nursery, pool.transaction() as long:
            await long.fetch("select * from stock")
            nursery.start_soon(recipe.alter, pool, "alter table stock add column size int")
            waiting = "select from pg_locks where not granted and relation = 'stock'::regclass"
            await until(lambda: pool.fetch(waiting))
            assert await pool.fetch("select * from stock") == [("anvil", 9)]
        assert await pool.fetch("select * from stock") == [("anvil", 9, None)]


def test_the_readmes_program_runs(pg_dsn, monkeypatch, capsys):
    monkeypatch.setenv("DATABASE_URL", pg_dsn)
    (source,) = blocks(ROOT / "README.md")
    exec(source, {})
    assert capsys.readouterr().out == "acme\n"


def test_the_pytest_examples_pass(pytester):
    conftest, *modules = (source for source in blocks(TESTING) if "import pytest" in source)
    pytester.makeconftest(conftest)
    pytester.makepyfile(**{f"test_{number}": source for number, source in enumerate(modules)})
    pytester.runpytest_subprocess().assert_outcomes(passed="".join(modules).count("def test_"))


def test_the_throwaway_server_example_fails_over():
    (source,) = (source for source in blocks(TESTING) if "standby()" in source)
    exec(source + "        assert standby.sql('select pg_is_in_recovery()').strip() == 'f'", {})


@pytest.mark.skipif(find_pgbouncer() is None, reason="PgBouncer is not installed")
def test_the_throwaway_pgbouncer_example_gives_its_address():
    (source,) = (source for source in blocks(TESTING) if "temporary_pgbouncer" in source)
    with temporary_server() as server:
        exec(source, names := {"server": server})
    assert names["dsn"] == f"postgresql://app:secret@127.0.0.1:{names['pgb'].port}/shop"
