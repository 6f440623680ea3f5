"""What a large catalog costs: at entry, in the background, in a migration and in a tenant's read.

The server's share is the CPU time of the backends that serve the pool, so that other work on the
machine changes it little.
"""

import asyncio
import contextlib
import itertools
import time
from statistics import median

import asyncpg
import psutil
import trio

from trio_pgpool import open_pool
from trio_pgpool._config import replace_dsn
from trio_pgpool.testing import open_fault_proxy

from . import report
from .checks import expect

SCHEMAS, TENANTS_IN_USE, TABLES = 2000, 1000, 20
WINDOW = 20  # times --seconds, so that each measurement spans several looks at the catalog
MAKE_SCHEMAS = f"""
    do $do$ begin for n in 1..{SCHEMAS} loop
        execute format('create schema t%s', n);
        perform set_config('search_path', 't' || n, true);
        create function tenant() returns text stable language sql
            as $$ select current_setting('app.tenant', true) $$;
        create function shard_of(tenant_id int) returns int immutable language sql
            as $$ select tenant_id % 16 $$;
        create function touch() returns trigger language plpgsql
            as $$ begin new.note := trim(new.note); return new; end $$;
        create function total(wanted int) returns bigint language plpgsql
            as $$ begin return (select count(*) from table0 where id = wanted); end $$;
        create function add_note(wanted int, added text) returns void language plpgsql
            as $$ begin update table0 set note = added where id = wanted; end $$;
        for t in 0..{TABLES - 1} loop
            execute format($$
                create table table%s (id int, tenant varchar(20), note varchar(40));
                insert into table%1$s values (1, 't%2$s', 't%2$s.%1$s');
                alter table table%1$s enable row level security;
                create policy own on table%1$s using (tenant = tenant());
                create trigger touch before update on table%1$s
                    for each row execute function touch()$$, t, n);
        end loop;
        for v in 0..4 loop
            execute format('create view view%s as select id, upper(note) as note, shard_of(id)
                from table%1$s where tenant = tenant()', v);
        end loop;
        execute format('grant usage, create on schema t%s to app;
            grant select on all tables in schema t%1$s to app', n);
        commit;
    end loop; end $do$;
    vacuum analyze
"""
SCRATCH = """
    drop schema if exists scratch cascade; create schema scratch;
    create table scratch.events (n int) partition by list (n)
"""
CHANGES = {
    "nothing": None,
    "views": "create view scratch.v{0} as select {0} as n",
    "temporary views": "create temp view v{0} as select {0} as n; select",
    "partitions": "create table scratch.p{0} partition of scratch.events for values in ({0})",
    "functions": "create function scratch.f{0}() returns int language sql as 'select {0}'",
}
COPIES_A_TYPE = """
    create function scratch.copies() returns text language plpgsql
        as $$ declare note t1.table0.note%type; begin return note; end $$
"""


def run(stage, rounds, seconds):
    report.heading("A large catalog")
    report.progress(f"making {SCHEMAS:,} schemas")
    stage.sql("create database empty; create database large")
    stage.sql(MAKE_SCHEMAS, "large")
    empty, large = (replace_dsn(stage.dsn(), dbname=name) for name in ("empty", "large"))
    measure(empty, large, stage.server.url(database="large"), rounds, seconds)
    stage.sql("drop database large with (force)")


def measure(empty, large, as_owner, rounds, seconds):
    report.paragraph(
        f"{SCHEMAS:,} schemas, each with {TABLES} tables that have a policy and a trigger, 5 views "
        "and 5 functions."
    )
    trio.run(_entry, empty, large, rounds)
    trio.run(_background, large, as_owner, WINDOW * seconds)
    trio.run(_migration, large)
    with asyncio.Runner() as runner:
        trio.run(_tenants, large, runner)


def _cpu(pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


async def _backends(pool):
    async with contextlib.AsyncExitStack() as stack:
        size = pool.statistics().size
        held = [await stack.enter_async_context(pool.transaction()) for _ in range(size)]
        return [await tx.fetchval("select pg_backend_pid()") for tx in held]


async def _read(pool, tenant, table):
    settings = {"search_path": [f"t{tenant}"], "app.tenant": f"t{tenant}"}
    note = await pool.fetchval(f"select note from table{table} where id = $1", 1, settings=settings)
    expect("a tenant's note", note, f"t{tenant}.{table}")


async def _entry(empty, large, rounds):
    report.progress("entry")
    times = {empty: [], large: []}
    for _, dsn in itertools.product(range(rounds), times):
        started = time.perf_counter()
        async with open_pool(dsn, size=4) as pool:
            entered = time.perf_counter()
            expect("a first read", await pool.fetchval("select 1"), 1)
            times[dsn].append((entered - started, time.perf_counter() - started))
    report.table(
        ["database", "entry, ms", "and a first read, ms"],
        [
            [name, *(f"{median(column) * 1e3:.0f}" for column in zip(*times[dsn], strict=True))]
            for name, dsn in (("empty", empty), ("large", large))
        ],
    )


async def _background(large, as_owner, seconds):
    async def keep_changing(sql):
        for n in itertools.count():
            await trio.sleep_until(started + n / 5)
            await other(sql.format(n))

    async def read_for(seconds):
        trips, until = [], trio.current_time() + seconds
        while trio.current_time() < until:
            await trio.sleep(0.5)
            before = proxy.round_trips
            await _read(pool, 1, 0)
            trips.append(proxy.round_trips - before)
        return trips

    rows = []
    async with (
        open_fault_proxy(large) as proxy,
        open_pool(proxy.dsn, size=4) as pool,
        open_pool(as_owner, size=1) as other_pool,
    ):
        other = other_pool.execute
        await other(SCRATCH)
        await read_for(seconds / 2)  # the first looks are not paced
        for name, sql in [*CHANGES.items(), ("nothing, with a `%TYPE` function", None)]:
            report.progress(f"background work, while another client makes: {name}")
            if "%TYPE" in name:
                await other(COPIES_A_TYPE)
                await read_for(seconds)  # in which the pool replaces its connections
            pids = await _backends(pool)
            async with trio.open_nursery() as nursery:
                started, cpu = trio.current_time(), _cpu(pids)
                if sql is not None:
                    nursery.start_soon(keep_changing, sql)
                trips = await read_for(seconds)
                share = (_cpu(pids) - cpu) / (trio.current_time() - started)
                nursery.cancel_scope.cancel()
            rows.append([name, f"{share:.2%}", f"{median(trips):g}"])
        await other(SCRATCH)
    report.paragraph(
        "A pool of 4 serves two reads a second. The share is all that its backends do, those reads "
        "included."
    )
    report.table(
        [
            "another client makes, five times a second",
            "share of a server core",
            "median round trips",
        ],
        rows,
    )


async def _migration(large):
    report.progress("a migration")
    rows = []
    async with open_pool(large, size=4) as pool:
        await trio.sleep(3)  # for the first looks
        pids = await _backends(pool)
        for count in (100, 1000):
            started, cpu = time.perf_counter(), _cpu(pids)
            for n in range(1, count + 1):
                await pool.execute(
                    f"""create or replace view added{count} as select id from table0;
                    create or replace function added{count}() returns int return {n}""",
                    settings={"search_path": [f"t{n}"]},
                )
            spent = time.perf_counter() - started, _cpu(pids) - cpu
            rows.append([f"{count:,}", *(f"{each / count * 1e3:.1f}" for each in spent)])
    report.table(["schemas given a view and a function", "ms each", "server CPU ms each"], rows)


async def _tenants(large, runner):
    """One connection each, taking turns. Only the second pass counts, with warm caches."""
    tenants = range(1, TENANTS_IN_USE + 1)
    set_up = "select set_config('search_path', $1, true), set_config('app.tenant', $1, true)"

    async def open_peer():
        peer = await asyncpg.create_pool(large, min_size=1, max_size=1, max_queries=10**9)
        return peer, [await peer.fetchval("select pg_backend_pid()")]

    async def peer_reads(table):
        for tenant in tenants:
            async with peer.acquire() as connection, connection.transaction():
                await connection.execute(set_up, f"t{tenant}")
                note = await connection.fetchval(f"select note from table{table} where id = $1", 1)
            expect("a tenant's note", note, f"t{tenant}.{table}")

    report.progress(f"{TENANTS_IN_USE:,} tenants' reads")
    peer, peer_pids = await trio.to_thread.run_sync(runner.run, open_peer())
    async with open_fault_proxy(large) as proxy, open_pool(proxy.dsn, size=1) as pool:
        pids = await _backends(pool)
        for _ in range(2):
            cpu, peer_cpu, trips = _cpu(pids), _cpu(peer_pids), proxy.round_trips
            for table in range(TABLES):
                for tenant in tenants:
                    await _read(pool, tenant, table)
                await trio.to_thread.run_sync(runner.run, peer_reads(table))
        cpu, peer_cpu = _cpu(pids) - cpu, _cpu(peer_pids) - peer_cpu
        trips, reads = proxy.round_trips - trips, TABLES * len(tenants)
    await trio.to_thread.run_sync(runner.run, peer.close())
    report.table(
        [f"{TENANTS_IN_USE:,} schemas in use, {TABLES} statements each", "server CPU µs", "ratio"],
        [
            [
                f"trio_pgpool, in {trips / reads:.2f} round trips",
                f"{cpu / reads * 1e6:.0f}",
                f"{cpu / peer_cpu:.2f}",
            ],
            ["asyncpg's transaction", f"{peer_cpu / reads * 1e6:.0f}", "1"],
        ],
    )
