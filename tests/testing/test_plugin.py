"""The pytest plugin, in pytest runs of their own."""

import contextlib
from pathlib import Path

import pytest

from trio_pgpool.testing import temporary_server

pytest_plugins = ["pytester"]

WITH_AND_WITHOUT_XDIST = pytest.mark.parametrize("workers", ["-n0", "-n2"])

MIGRATE = """
import pytest, trio_pgpool

@pytest.fixture(scope="session")
def pg_migrate():
    async def migrate(dsn):
        with open("migrations", "a") as log:
            log.write("ran\\n")
        async with trio_pgpool.open_pool(dsn, size=1) as pool:
            await pool.execute({sql!r})
    return migrate
"""

ISOLATED = """
import pytest

@pytest.mark.trio
@pytest.mark.parametrize("n", range(4))
async def test_alone(pg_pool, n):
    await pg_pool.execute("insert into items values ($1)", n)
    assert await pg_pool.fetchval("select array_agg(n) from items") == [n]
"""


@pytest.fixture(autouse=True)
def few_plugins(pytester, monkeypatch):
    """Spare each run the import of whatever else is installed."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p trio -p xdist -p trio_pgpool")


@pytest.fixture(scope="module")
def own_server():
    with temporary_server() as server:
        server.sql("create database precious")
        yield server


@pytest.fixture
def no_programs(own_server, monkeypatch, tmp_path):
    """Make any try to start a server fail."""
    monkeypatch.setenv("TRIO_PGPOOL_BINDIR", str(tmp_path))


def databases(server):
    return server.sql("select datname from pg_database where not datistemplate order by 1").split()


@WITH_AND_WITHOUT_XDIST
def test_one_server_one_migration_and_a_database_for_each_test(pytester, workers):
    pytester.makeconftest(MIGRATE.format(sql="create table items (n int)"))
    pytester.makepyfile(
        ISOLATED
        + """
from trio_pgpool.testing import ServerError, find_pgbouncer, temporary_pgbouncer

@pytest.mark.parametrize("n", range(4))
def test_server(pg_server, worker_id, n):
    if worker_id != "master":
        with pytest.raises(ServerError, match="share this server"):
            pg_server.stop()
    assert pg_server.sql("show max_connections") == "300"
    with open("servers", "a") as log:
        print(pg_server.data_dir, file=log)
    if find_pgbouncer():
        with temporary_pgbouncer(pg_server) as bouncer:
            assert bouncer.password == pg_server.password
"""
    )
    pytester.runpytest_subprocess(workers, "-Werror").assert_outcomes(passed=8)
    assert (pytester.path / "migrations").read_text() == "ran\n"
    (data_dir,) = set((pytester.path / "servers").read_text().splitlines())
    assert not Path(data_dir).exists()


async def test_the_pool_logs_in_once_and_has_four_connections_when_they_are_needed(pg_pool):
    assert await pg_pool.fetchval("select 1") == 1
    assert (pg_pool.statistics().size, pg_pool.statistics().logins) == (4, 1)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(4):
            await stack.enter_async_context(pg_pool.transaction())
        assert len({holder.pid for holder in pg_pool.holders()}) == 4


def test_overrides_in_trio_mode(pytester, own_server):
    pytester.makeini(f"[pytest]\ntrio_mode = true\npg_dsn = {own_server.dsn}")
    pytester.makepyfile(
        test_migrated="""
import asyncio, asyncpg, pytest

@pytest.fixture(scope="session")
def pg_migrate():
    loop, left_open = asyncio.new_event_loop(), []
    def migrate(dsn):
        left_open.append(loop.run_until_complete(asyncpg.connect(dsn)))
        loop.run_until_complete(left_open[0].execute("create table items ()"))
    return migrate

@pytest.fixture
def pg_pool_options():
    return {"size": 2}

async def test_pool(pg_pool):
    assert pg_pool.statistics().size == 2
    assert await pg_pool.fetchval("select count(*) from items") == 0
""",
        test_plain="""
import trio_pgpool

async def test_proxy(pg_proxy):
    async with trio_pgpool.open_pool(pg_proxy.dsn, size=1) as pool:
        assert await pool.fetchval("select to_regclass('items')") is None
    assert pg_proxy.logins == 1
""",
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


@WITH_AND_WITHOUT_XDIST
def test_the_users_own_server_is_left_as_it_was(pytester, own_server, no_programs, workers):
    pytester.makeconftest(MIGRATE.format(sql="create table items (n int)"))
    pytester.makepyfile(
        ISOLATED
        + """
def test_fails(pg_dsn, pg_admin_dsn):
    assert pg_dsn is None
"""
    )
    dsn = f"host={own_server.host} port={own_server.port} user=postgres dbname=precious"
    result = pytester.runpytest_subprocess(
        workers, "--showlocals", f"--pg-dsn={dsn} password={own_server.password}"
    )
    result.assert_outcomes(passed=4, failed=1)
    assert own_server.password not in "".join(result.outlines + result.errlines)
    assert databases(own_server) == ["postgres", "precious"]


@WITH_AND_WITHOUT_XDIST
def test_a_failed_migration_fails_each_test_with_its_error(pytester, own_server, workers):
    pytester.makeconftest(MIGRATE.format(sql="select 1 / 0"))
    pytester.makepyfile(ISOLATED + "def test_unaffected(): assert True")
    dsn = own_server.dsn.replace("postgresql:", "postgresql+asyncpg:")
    result = pytester.runpytest_subprocess(workers, "-rN", f"--pg-dsn={dsn}")
    result.assert_outcomes(errors=4, passed=1)
    assert result.stdout.str().count("DivisionByZeroError") >= 4
    assert (pytester.path / "migrations").read_text() == "ran\n"
    assert databases(own_server) == ["postgres", "precious"]


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_migration_that_skips_skips_each_test_that_needs_it(pytester, own_server, workers):
    pytester.makeconftest("""
import pytest

@pytest.fixture(scope="session")
def pg_migrate():
    return lambda dsn: pytest.skip("no such extension")
""")
    pytester.makepyfile(ISOLATED + "def test_unaffected(): assert True")
    result = pytester.runpytest_subprocess(workers, "-rs", f"--pg-dsn={own_server.dsn}")
    result.assert_outcomes(skipped=4, passed=1)
    result.stdout.fnmatch_lines(["SKIPPED*no such extension"])
    assert databases(own_server) == ["postgres", "precious"]


def test_a_worker_that_dies_migrating_leaves_none_waiting(pytester, own_server):
    pytester.makeconftest("""
import os, pytest

@pytest.fixture(scope="session")
def pg_migrate():
    return lambda dsn: os._exit(1)
""")
    pytester.makepyfile(ISOLATED)
    result = pytester.runpytest_subprocess("-n2", f"--pg-dsn={own_server.dsn}")
    result.assert_outcomes(failed=1, errors=3)
    result.stdout.fnmatch_lines(["*died while migrating*"])
    assert databases(own_server) == ["postgres", "precious"]


def test_a_run_that_asks_for_no_fixture_starts_nothing(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p trio_pgpool")  # nor does it need the other two
    pytester.makepyfile("""
import psutil, sys, threading

def test_quiet():
    assert not psutil.Process().children()
    assert threading.active_count() == 1
    assert "trio_asyncio" not in sys.modules
""")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@WITH_AND_WITHOUT_XDIST
def test_each_parameter_of_a_migration_has_a_template_with_its_settings(pytester, workers):
    pytester.makepyfile("""
        import pytest, trio_pgpool

        @pytest.fixture(scope="session", params=["one", "two"])
        def version(request):
            return request.param

        @pytest.fixture(scope="session")
        def pg_migrate(request, version):
            async def migrate(dsn):
                async with trio_pgpool.open_pool(dsn, size=1) as pool:
                    name = await pool.fetchval("select current_database()")
                    await pool.execute(f'''
                        create schema "My App";
                        create table "My App".made as select '{version} {request.param}';
                        alter database {name} set search_path = "My App", public;
                        alter role current_user in database {name} set app.mode = 'a=b';
                        create role {name};
                        alter role {name} in database {name} set role pg_monitor;
                    ''')
            return migrate

        async def check(pool, expected):
            assert await pool.fetchval("table made") == expected
            assert await pool.fetchval("show app.mode") == "a=b"

        @pytest.mark.trio
        @pytest.mark.parametrize("pg_migrate", ["a"], indirect=True)
        async def test_a(pg_pool, version):
            await check(pg_pool, f"{version} a")

        @pytest.mark.trio
        @pytest.mark.parametrize("pg_migrate", ["b"], indirect=True)
        async def test_b(pg_pool, version):
            await check(pg_pool, f"{version} b")
    """)
    pytester.runpytest_subprocess(workers).assert_outcomes(passed=4)


def test_classes_that_inherit_a_migration_have_a_template_each(pytester):
    pytester.makepyfile("""
        import pytest, trio_pgpool

        class Base:
            @pytest.fixture
            def pg_migrate(self):
                async def migrate(dsn):
                    async with trio_pgpool.open_pool(dsn, size=1) as pool:
                        await pool.execute(f"create table {type(self).__name__} ()")
                return migrate

            @pytest.mark.trio
            async def test_table(self, pg_pool):
                assert await pg_pool.fetch(f"table {type(self).__name__}") == []

        class TestA(Base): pass
        class TestB(Base): pass
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


def test_an_override_that_extends_a_migration_has_its_own_template(pytester, own_server):
    pytester.makeconftest(MIGRATE.format(sql="create table items (n int)"))
    test = "def test_it(request): assert request.getfixturevalue('pg_dsn')\n"
    extend = """
import pytest

@pytest.fixture(scope="module")
def pg_migrate(pg_migrate):
    return lambda dsn: pg_migrate(dsn)
"""
    pytester.makepyfile(test_a=test, test_b=extend + test, test_c=test)
    pytester.runpytest_subprocess(f"--pg-dsn={own_server.dsn}").assert_outcomes(passed=3)
    assert (pytester.path / "migrations").read_text() == "ran\n" * 2
