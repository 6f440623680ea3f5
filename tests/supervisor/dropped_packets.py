"""Run by test_dropped_packets.py inside a network namespace, where it may drop packets.

Each "host" is a relay on the namespace's loopback, to a server's Unix socket outside it. Give
`defaults` as a third argument to time a move between two routes under the default options, or
`promoted` and a second socket for a failover to that server.
"""

import contextlib
import json
import subprocess
import sys
from functools import partial

import trio

from trio_pgpool import ConnectionLost, PoolTimeout, open_pool
from trio_pgpool._config.dsn import replace_dsn

from ..support import all_idle, until, waiting_for

DSN, SOCKET = sys.argv[1:3]
SHORT = {"keepalives_idle": "1", "keepalives_interval": "1", "keepalives_count": "1"}
LONGER_THAN_THE_LIMIT = 4.5


class Host:
    sessions = 0

    def __init__(self, socket=SOCKET):
        self._socket = socket

    async def start(self, nursery):
        serve = partial(trio.serve_tcp, self._relay, 0, host="127.0.0.1")
        (listener,) = await nursery.start(serve)
        self.port = listener.socket.getsockname()[1]
        return self

    async def _relay(self, client):
        async def pump(source, sink):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    await sink.send_all(data)
            nursery.cancel_scope.cancel()

        self.sessions += 1
        async with (
            await trio.open_unix_socket(self._socket) as server,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(pump, client, server)
            nursery.start_soon(pump, server, client)

    def drop_packets(self):
        for end in ("dport", "sport"):
            nft(f"add rule inet faults input tcp {end} {self.port} drop")

    def has_closed_window(self):
        command = ["ss", "-tno", "dport", f"{self.port}"]
        return "persist" in subprocess.run(command, capture_output=True, text=True).stdout


def nft(command):
    subprocess.run(["nft", command], check=True)


def at(*hosts, **parameters):
    names, ports = ",".join(["127.0.0.1"] * len(hosts)), ",".join(str(h.port) for h in hosts)
    return replace_dsn(DSN, host=names, port=ports, **parameters)


async def fail_over(nursery, parameters, after_sending=False, **options):
    first, second = await Host().start(nursery), await Host().start(nursery)
    errors = []

    async def statement(sql="select 1"):
        try:
            async with pool.transaction() as tx:  # a single read would be repeated unseen
                await tx.execute(sql)
        except (ConnectionLost, PoolTimeout) as error:
            errors.append(f"{type(error).__name__}: {error}")
            return False
        return True

    async with open_pool(at(first, second, **parameters), size=2, **options) as pool:
        await all_idle(pool)
        async with trio.open_nursery() as callers:
            for _ in range(2):
                callers.start_soon(statement, "select pg_sleep(600)" if after_sending else "select")
            if after_sending:
                await trio.sleep(1)
            first.drop_packets()
            started = trio.current_time()
            await until(lambda: pool.statistics().busy == 2)
            while not await statement():
                pass
        return {
            "seconds": trio.current_time() - started,
            "errors": errors,
            "at second": second.sessions,
        }


async def reach_promoted(nursery, socket):
    """With no time limit that could end the wait. Gives the port of the server that answers."""
    first, second = await Host().start(nursery), await Host(socket).start(nursery)
    dsn = at(first, second, keepalives_idle="600", connect_timeout="600")
    async with open_pool(dsn, size=2, health_interval=600, grace=600) as pool:
        first.drop_packets()
        return await pool.run_transaction(lambda tx: tx.fetchval("select current_setting('port')"))


async def block(nursery, admin, key, then_drop=False):
    """A COPY whose first row waits for a lock, so that the server stops reading."""
    host = await Host().start(nursery)
    rows = [(key + n, "x" * 20_000) for n in range(1500)]
    outcome = {}

    async def copy():
        try:
            outcome["result"] = await pool.run_transaction(
                lambda tx: tx.copy_records_to_table("items", records=rows), attempts=1
            )
        except ConnectionLost as error:
            outcome["result"] = str(error)

    async with open_pool(at(host, **SHORT), size=1) as pool, trio.open_nursery() as callers:
        async with admin.transaction() as locker:
            await locker.execute("insert into items values ($1)", key)
            callers.start_soon(copy)
            await waiting_for(admin, "transactionid")
            await until(host.has_closed_window)
            if then_drop:
                host.drop_packets()
                await until(lambda: outcome)
            else:
                await trio.sleep(LONGER_THAN_THE_LIMIT)
            await locker.execute("delete from items where id = $1", key)
    return outcome["result"]


async def be_slow(nursery):
    async with open_pool(at(await Host().start(nursery), **SHORT), size=1) as pool:
        return await pool.execute(f"select pg_sleep({LONGER_THAN_THE_LIMIT})")


async def main():
    results = {}

    async def note(name, scenario, *args, **options):
        results[name] = await scenario(relays, *args, **options)

    async with trio.open_nursery() as relays:
        admin_dsn = at(await Host().start(relays), application_name="admin")
        async with open_pool(admin_dsn, size=3) as admin, trio.open_nursery() as scenarios:
            if sys.argv[3:] == ["defaults"]:
                scenarios.start_soon(note, "before sending", fail_over, {})
                scenarios.start_soon(note, "after sending", fail_over, {}, True)
            elif sys.argv[3:4] == ["promoted"]:
                scenarios.start_soon(note, "port", reach_promoted, sys.argv[4])
            else:
                quick = partial(note, wait_timeout=1.2, connect_timeout=1.5)
                scenarios.start_soon(quick, "failover", fail_over, SHORT)
                scenarios.start_soon(note, "slow", be_slow)
                scenarios.start_soon(note, "blocked", block, admin, 0)
                scenarios.start_soon(note, "blocked, then dropped", block, admin, 10_000, True)
        relays.cancel_scope.cancel()
    print(json.dumps(results))


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    nft("add table inet faults; add chain inet faults input { type filter hook input priority 0; }")
    trio.run(main)
