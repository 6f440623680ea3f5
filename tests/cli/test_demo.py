"""``python -m trio_pgpool demo``, run as a user runs it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio

from trio_pgpool import open_pool
from trio_pgpool.testing import (
    find_pgbouncer,
    open_fault_proxy,
    temporary_pgbouncer,
    temporary_server,
)

DEMO = [sys.executable, "-m", "trio_pgpool", "demo"]
PASSWORD = "opensesame"
PASSED = "All checks passed"
CATALOG = """
    select relname from pg_class union all select nspname from pg_namespace
    union all select rolname from pg_roles union all select polname from pg_policy
    union all select nspacl::text from pg_namespace order by 1
"""


def demo(*arguments, **environment):
    return subprocess.run(
        [*DEMO, *arguments], capture_output=True, text=True, env=os.environ | environment
    )


@pytest.fixture(scope="module")
def server():
    with temporary_server() as server:
        server.sql(f"""
            create role owner login password '{PASSWORD}';
            create role guest login password '{PASSWORD}';
            create role reader login password '{PASSWORD}';
            revoke create on schema public from public;
            create schema guest authorization guest;
            grant create on database postgres to owner;
        """)
        yield server


@contextlib.contextmanager
def nothing_left(server, database="postgres"):
    before = server.sql(CATALOG, database)
    yield
    assert server.sql(CATALOG, database) == before


async def demo_beside_a_bystander(server, dsn):
    with nothing_left(server):
        async with open_pool(dsn, size=2) as pool, pool.transaction() as busy:
            pid = await busy.fetchval("select pg_backend_pid()")
            done = await trio.to_thread.run_sync(demo, "--dsn", dsn)
            assert await busy.fetchval("select pg_backend_pid()") == pid
            assert await pool.fetchval("select 1") == 1
            assert pool.statistics().logins == 2
    assert (done.returncode, done.stderr) == (0, "")
    assert "ok  with no tenant set, no row is visible" in done.stdout
    assert "ok  with no tenant set, no row can be written" in done.stdout
    assert "ok  the pool asked the server, and the block exited normally" in done.stdout
    return done.stdout


def one_error(done, status):
    assert done.returncode == status
    assert done.stderr.startswith("error: ")
    assert "Traceback" not in done.stderr
    assert PASSWORD not in done.stdout + done.stderr
    assert PASSED not in done.stdout
    return done.stderr


def test_the_demo_passes_on_its_own_server_whatever_the_environment_says():
    done = demo(PGSSLMODE="require", PGOPTIONS="-c default_transaction_read_only=on")
    assert (done.returncode, done.stderr) == (0, "")
    for words in ("its own rows", "without a new login", "back to 4 connections", PASSED):
        assert words in done.stdout
    assert "ok  it got the next free connection" in done.stdout
    assert "ok  the newest went first" in done.stdout


async def test_a_superuser_is_bound_by_the_policy_through_a_scratch_role(server):
    assert PASSED in await demo_beside_a_bystander(server, server.dsn)


async def test_an_ordinary_user_needs_only_a_schema_to_create_in(server):
    dsn = f"host={server.host} port={server.port} dbname=postgres user=guest password={PASSWORD}"
    assert PASSED in await demo_beside_a_bystander(server, dsn)


@pytest.mark.skipif(not (find_pgbouncer() or os.environ.get("CI")), reason="needs pgbouncer")
async def test_the_demo_passes_through_pgbouncer(server):
    with temporary_pgbouncer(server, users={"owner": PASSWORD}) as bouncer:
        dsn = bouncer.url(user="owner", password=PASSWORD)
        assert PASSED in await demo_beside_a_bystander(server, dsn)


def test_a_leak_between_tenants_fails_the_demo(server):
    server.sql("create database leaky")
    server.sql(
        """
        create function open_up() returns event_trigger language plpgsql as $$ begin
            execute format('alter table %s disable row level security',
                (select polrelid::regclass from pg_policy));
        end $$;
        create event trigger open_up on ddl_command_end when tag in ('CREATE POLICY')
            execute function open_up();
        """,
        "leaky",
    )
    with nothing_left(server, "leaky"):
        done = demo("--dsn", server.url(database="leaky"))
    assert "a check failed" in one_error(done, 1)
    assert "FAIL  every tenant saw its own rows" in done.stdout


def test_a_user_who_may_create_nothing_is_told_what_is_needed(server):
    done = demo("--dsn", server.url(user="reader", password=PASSWORD))
    assert "needs CREATE on the database or on the current schema" in one_error(done, 1)


def test_a_wrong_password_is_one_line(server):
    [line] = one_error(demo("--dsn", server.url(password=PASSWORD)), 1).splitlines()
    assert "password authentication failed" in line


def test_a_bad_connection_string_is_one_line():
    done = demo("--dsn", f"postgresql://app:{PASSWORD}%@127.0.0.1/shop")
    [line] = one_error(done, 2).splitlines()
    assert "% that starts no escape" in line


def test_missing_programs_are_named(tmp_path):
    assert "no initdb" in one_error(demo(TRIO_PGPOOL_BINDIR=str(tmp_path)), 1)


@contextlib.contextmanager
def running_demo(*arguments):
    with subprocess.Popen(
        [*DEMO, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does: to the whole group
    process.send_signal(signal.SIGCONT)
    _, errors = process.communicate()
    assert (process.returncode, errors) == (130, "interrupted\n")


def test_ctrl_c_leaves_no_server():
    with running_demo() as process:
        port = next(found[1] for line in process.stdout if (found := re.search(r":(\d+)/", line)))
        process.send_signal(signal.SIGSTOP)  # or it might finish while we look for its server
        [postmaster] = [
            each
            for each in psutil.process_iter(["name", "cmdline"])
            if each.info["name"] == "postgres" and port in (each.info["cmdline"] or ())
        ]
        data_dir = Path(postmaster.cmdline()[postmaster.cmdline().index("-D") + 1])
        assert data_dir.parent.exists()
        children = psutil.Process(process.pid).children(recursive=True)
        press_ctrl_c(process)
    assert psutil.wait_procs([postmaster, *children], timeout=10)[1] == []
    assert not data_dir.parent.exists()


@pytest.mark.parametrize("statement", [b"create policy", b"pg_sleep"])
async def test_ctrl_c_removes_the_scratch_objects(server, statement):
    async with open_fault_proxy(server.dsn) as proxy:
        sent = proxy.watch(statement)
        with nothing_left(server), running_demo("--dsn", proxy.dsn) as process:
            await sent.reached()
            await trio.to_thread.run_sync(press_ctrl_c, process)
    assert server.sql("select count(*) from pg_stat_activity where wait_event = 'PgSleep'") == "0"
