"""``python -m trio_pgpool check``, against real servers."""

import functools
import os
import re
import socket
import sys

import pytest
import trio
import trustme

from trio_pgpool import ConnectError, open_pool
from trio_pgpool.testing import (
    find_pgbouncer,
    open_fault_proxy,
    temporary_pgbouncer,
    temporary_pgpool,
    temporary_server,
)

PASSWORD = "opensesame"
CA = trustme.CA()


async def run(*arguments, **environment):
    done = await trio.run_process(
        [sys.executable, "-m", "trio_pgpool", *arguments],
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        env=os.environ | environment,
    )
    output, errors = done.stdout.decode(), done.stderr.decode()
    assert PASSWORD not in output + errors
    assert "Traceback" not in errors
    return done.returncode, re.sub(" +", " ", output), errors


async def check(dsn, *, usable=True):
    """The report, once its verdict is seen to be that of `open_pool`."""
    status, output, errors = await run("check", dsn)
    assert (status, errors) == (0 if usable else 1, "")
    try:
        async with open_pool(dsn, size=1):
            assert usable
    except ConnectError:
        assert not usable
    return output


@pytest.fixture(scope="module")
def server():
    leaf = CA.issue_cert("127.0.0.1")
    tls = leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes()
    with temporary_server({"max_connections": 30, "autovacuum": "off"}, tls=tls) as server:
        yield server


@pytest.fixture
def login(server):
    """Makes a role and a database for this test alone, and gives their DSN."""

    def make(name, role="", database=""):
        server.sql(f"""
            create role {name} login password '{PASSWORD}' {role};
            create database {name} owner {name} {database};
        """)
        return server.url(user=name, password=PASSWORD, database=name)

    return make


@pytest.fixture
def dead_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def at_ports(server, *ports):
    hosts = ",".join(f"{server.host}:{port}" for port in ports)
    return f"postgresql://{server.user}:{server.password}@{hosts}/postgres"


async def test_a_usable_server_is_described_and_not_written_to(server):
    next_write = functools.partial(server.sql, "select pg_snapshot_xmax(pg_current_snapshot())")
    before = next_write()
    output = await check(server.dsn)
    assert next_write() == before
    assert re.search(rf"{server.host}:{server.port}\n login ok in \d+ ms\n", output)
    for line in (
        "TLS TLSv1.3, certificate NOT verified",
        "server primary",
        "pooler none",
        f"version PostgreSQL {server.sql('show server_version')}",
        "row security BYPASSED: postgres is a superuser",
    ):
        assert f" {line}\n" in output
    assert server.password not in output


@pytest.mark.parametrize(
    ("mode", "line"),
    [
        ("disable", "none"),
        ("verify-ca", "TLSv1.3, certificate verified, host name NOT verified"),
        ("verify-full", "TLSv1.3, certificate and host name verified"),
    ],
)
async def test_tls_is_reported_as_it_was_used(server, mode, line):
    with CA.cert_pem.tempfile() as root:
        assert f" TLS {line}\n" in await check(f"{server.dsn}?sslmode={mode}&sslrootcert={root}")


async def test_an_untrusted_certificate_is_not_usable(server):
    with trustme.CA().cert_pem.tempfile() as root:
        output = await check(f"{server.dsn}?sslmode=verify-full&sslrootcert={root}", usable=False)
    assert "certificate verify failed" in output


async def test_a_wrong_password_is_not_usable_and_is_tried_once(server):
    logged = len(server.log_path.read_text())
    status, output, _ = await run("check", server.url(password=PASSWORD))
    assert status == 1
    assert re.search("login FAILED: .*password authentication failed", output)
    assert server.log_path.read_text()[logged:].count("password authentication failed") == 1


async def test_a_refusing_and_a_silent_host_each_get_their_cause(server, dead_port):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dsn = at_ports(server, dead_port, silent.getsockname()[1]) + "?connect_timeout=0.2"
        _, refused, unanswered, verdict = (await check(dsn, usable=False)).split("\n\n")
    assert "Connection refused" in refused
    assert "no answer within 0.2 s" in unanswered
    assert verdict.startswith("Not usable")


async def test_a_standby_is_usable_for_reads_unless_the_dsn_asks_for_writes(server, dead_port):
    with server.standby() as standby:
        output = await check(at_ports(server, dead_port, standby.port, server.port))
        _, dead, second, third, verdict = output.split("\n\n")
        assert "login FAILED" in dead
        assert " server standby\n" in second
        assert "reads only it is a standby" in second
        assert " server primary\n" in third
        assert verdict == f"Usable, at {server.host}:{server.port}.\n"

        assert "Usable for reads only" in await check(standby.dsn)
        output = await check(f"{standby.dsn}?target_session_attrs=read-write", usable=False)
        assert "unsuitable it is a standby" in output
        assert "unsuitable" not in await check(f"{standby.dsn}?target_session_attrs=standby")


async def test_a_read_only_primary_is_usable_for_reads(server):
    output = await check(f"{server.dsn}?default_transaction_read_only=on")
    assert " server read-only primary\n" in output
    assert "reads only it is read-only" in output


@pytest.mark.skipif(not (find_pgbouncer() or os.environ.get("CI")), reason="needs pgbouncer")
async def test_a_pooler_is_detected(server):
    with temporary_pgbouncer(server) as bouncer:
        output = await check(bouncer.dsn)
    assert " pooler PgBouncer\n nothing stays prepared" in output
    assert "shares sessions between transactions" in output
    assert "costs its connection" not in output
    assert "max_connections 30, 3 reserved, 1 in use" in output


async def test_a_proxy_that_keeps_sessions_is_told_with_its_costs(server):
    async with open_fault_proxy(server.dsn, imitate="proxy") as proxy:
        output = await check(proxy.dsn)
    assert " pooler detected, kind unknown\n" in output
    assert "a cancellation costs its connection" in output
    assert "keeps each client on one session" in output


async def test_pgpool_is_named(needs_pgpool, server):
    with temporary_pgpool(server) as pgpool:
        assert " pooler Pgpool-II\n" in await check(pgpool.dsn)


@pytest.mark.parametrize(
    ("name", "role_limit", "database_limit", "lines"),
    [
        ("unlimited", -1, -1, ["22 left"]),
        ("few_logins", 6, 20, ["4 left", "role: limit 6, 2 in use"]),
        ("small_database", 20, 8, ["3 left", "database: limit 8, 5 in use"]),
    ],
)
async def test_the_tightest_limit_gives_the_connections_left(
    server, login, name, role_limit, database_limit, lines
):
    dsn = login(name, f"connection limit {role_limit}", f"connection limit {database_limit}")
    async with open_pool(dsn, size=2), open_pool(server.url(database=name), size=3):
        output = await check(dsn)
    for line in (*lines, "server: max_connections 30, 3 reserved, 5 in use"):
        assert f" {line}\n" in output
    assert f" row security applies to {name}\n" in output


async def test_bypassrls_is_reported(login):
    assert "BYPASSED: backup has BYPASSRLS\n" in await check(login("backup", "bypassrls"))


async def test_owned_tables_are_named_unless_forced(server, login):
    dsn = login("keeper")
    server.sql(
        """
        create role team role keeper;
        create table foreign_ (); create table plain (); create table forced ();
        create table unforced (); create table teams ();
        alter table foreign_ enable row level security;
        alter table plain owner to keeper;
        alter table forced owner to keeper, enable row level security, force row level security;
        alter table unforced owner to keeper, enable row level security;
        alter table teams owner to team, enable row level security;
        """,
        "keeper",
    )
    assert "BYPASSED on tables that keeper owns: teams, unforced\n" in await check(dsn)


async def test_an_immutable_function_that_reads_a_setting_is_named(server, login):
    dsn = login("folder")
    assert "IMMUTABLE" not in await check(dsn)
    server.sql(
        """
        create function tenant() returns text immutable return current_setting('app.tenant');
        create function honest() returns text stable return current_setting('app.tenant');
        create function pure() returns int immutable return 1;
        """,
        "folder",
    )
    assert re.search(r"functions IMMUTABLE, .* user: \S*tenant\S*\n", await check(dsn))


async def test_with_a_role_each_table_that_does_not_bind_it_is_listed(server, login):
    dsn = login("auditor")
    protected = ("safe", "owned", "forced", "opened", "narrowed", "half", "writable", "events")
    server.sql(
        """
        create role "Tenant";
        create table events (tenant text) partition by list (tenant);
        create table events_a partition of events for values in ('a');
        create table plain (); create table ungranted (); create table one_column (a int);
        """
        + "".join(f"create table {name} (tenant text);" for name in protected[:-1])
        + "".join(
            f"""alter table {name} enable row level security;
            create policy own on {name} using (tenant = current_setting('app.tenant'));"""
            for name in protected
        )
        + """
        alter table owned owner to "Tenant";
        alter table forced owner to "Tenant", force row level security;
        create policy everyone on opened using (true);
        create policy others on safe to auditor using (true);
        create policy everyone on narrowed using (true);
        create policy narrow on narrowed as restrictive using (tenant = current_user);
        create policy everyone on half for select using (true);
        create policy narrow on half as restrictive for delete using (false);
        create policy anything on writable for insert with check (true);
        create view window_on as table ungranted;
        create view of_plain as table plain;
        create view leaky as table safe;
        create view outer_view as table leaky;
        create view harmless as table safe; alter view harmless owner to "Tenant";
        create materialized view stored as table safe;
        grant select on all tables in schema public to "Tenant";
        revoke all on ungranted, one_column from "Tenant";
        grant select (a) on one_column to "Tenant";
        create function tenant() returns text immutable language sql
            as $$ select current_setting('app.tenant') $$;
        """
        + "create view invoked with (security_invoker = on) as table safe;"
        'grant select on invoked to "Tenant";' * (server.version >= 15),
        "auditor",
    )
    status, output, _ = await run("check", dsn, "--role", "Tenant")
    assert status == 0
    listed = output.partition("does NOT bind Tenant on:\n")[2].partition(" auditor may not")[0]
    assert listed.splitlines() == [
        " events_a: row-level security is not enabled",
        " half: a policy with USING (true) applies to Tenant",
        " leaky, a view of safe: postgres bypasses row-level security",
        " one_column: row-level security is not enabled",
        " opened: a policy with USING (true) applies to Tenant",
        " outer_view, a view of safe: postgres bypasses row-level security",
        " owned: Tenant owns the table; use ALTER TABLE ... FORCE ROW LEVEL SECURITY",
        " plain: row-level security is not enabled",
        " stored, a view of safe: a materialized view stores the rows for everyone",
        " window_on, a view of ungranted: row-level security is not enabled",
        " writable: a policy WITH CHECK (true) lets Tenant write any row",
    ]
    assert re.search(r"functions IMMUTABLE, .* user: \S*tenant\S*\n", output)

    server.sql('grant "Tenant" to auditor')
    _, output, _ = await run(
        "check", server.url(user="auditor", password=PASSWORD), "--role=Tenant"
    )
    assert " role row-level security binds Tenant on every table that it may use\n" in output
    assert "may not switch" not in output
    status, _, errors = await run("check", dsn, "--role", "tenant")
    assert status == 1
    assert "no role named 'tenant'" in errors


async def test_a_hidden_catalog_does_not_make_the_database_unusable(server, login):
    dsn = login("blind")
    server.sql("revoke select on pg_stat_activity from public", "blind")
    output = await check(dsn)
    assert "connections unknown: permission denied" in output
    assert "row security applies to blind" in output


async def test_with_no_dsn_the_environment_applies(server):
    status, output, _ = await run(
        "check",
        PGHOST=server.socket_dir,
        PGPORT=str(server.port),
        PGUSER=server.user,
        PGPASSWORD=server.password,
    )
    assert status == 0
    assert " TLS none (Unix socket)\n" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", f"password={PASSWORD} sslmode=maybe"], "sslmode (from the connection string)"),
        (["check", "user=app", f"password={PASSWORD}"], "in quotes as one argument"),
        ([f"password={PASSWORD}"], "{demo,check}"),
    ],
)
async def test_bad_usage_exits_with_2_and_shows_no_password(arguments, words):
    status, output, errors = await run(*arguments)
    assert (status, output) == (2, "")
    assert words in errors
