"""Paused replicas, hung or crashed primaries and promotions, on a cluster of their own.

The pools live through all rounds, while each round's standby becomes the next one's primary.
Replication is synchronous, so the new primary must have every write that was acknowledged.
"""

import contextlib
import itertools
import random
from collections import Counter, deque

import trio

from trio_pgpool import CommitUnknown, ConnectionLost, PoolTimeout, Server, is_retryable, open_pool
from trio_pgpool._config.dsn import replace_dsn
from trio_pgpool.testing import open_fault_proxy, temporary_server

from .report import describe
from .rig import PATIENCE

MAX_LAG = 0.5
_CALLERS = 2  # for each pool
_WRITE = "insert into writes values ($1) returning inet_server_port()"
_READ = "select pg_is_in_recovery(), exists (select from writes where id = $1)"
_TAKE_WRITES = "begin; lock writes; select id from writes; delete from writes; commit"

in_thread = trio.to_thread.run_sync


@contextlib.asynccontextmanager
async def open_failovers(rng, report):
    cluster = _Cluster()
    try:
        await in_thread(cluster.start)
        async with contextlib.AsyncExitStack() as stack:
            enter, primary, standby = stack.enter_async_context, cluster.primary, cluster.standby
            servers = primary, standby, primary, standby
            *hosts, address, reader = [await enter(open_fault_proxy(s.dsn)) for s in servers]
            both = replace_dsn(
                primary.dsn,
                host=",".join(host.host for host in hosts),
                port=",".join(str(host.port) for host in hosts),
            )
            replica = Server(reader.dsn, replica=True, max_lag=MAX_LAG)
            pools = {
                name: await enter(open_pool(dsn, replica, size=2))
                for name, dsn in {"two hosts": both, "one host": address.dsn}.items()
            }
            yield Failovers(rng, report, cluster, pools, hosts, address, reader)
    finally:
        cluster.close()


class _Cluster:
    def __init__(self):
        self._lives = deque()  # of the servers, oldest first

    def start(self):
        self.primary = self._keep(temporary_server())
        self.primary.sql("create table writes (id bigint)")
        self.standby = self._keep(self.primary.standby())
        for server in (self.primary, self.standby):
            server.sql("alter system set synchronous_standby_names = '*'; select pg_reload_conf()")

    def replace_standby(self):
        """Call it once the standby has been promoted."""
        self.primary, self.standby = self.standby, self._keep(self.standby.standby())

    def remove_old_primary(self):
        self._lives.popleft().close()

    def close(self):
        while self._lives:
            self._lives.pop().close()

    def _keep(self, server):
        self._lives.append(life := contextlib.ExitStack())
        return life.enter_context(server)


class Failovers:
    def __init__(self, rng, report, cluster, pools, hosts, address, reader):
        self._rng = rng
        self._report = report
        self._cluster = cluster
        self._pools = pools
        self._hosts = hosts  # the primary's proxy, then the standby's
        self._address = address  # the proxy that always leads to the primary
        self._reader = reader  # and the one that leads to the replica
        self._failures = itertools.cycle(["primary hung", "primary hung", "primary crashed"])
        self._numbers = itertools.count(1)
        self._told = {}
        self._written_at = {}  # the port of each pool's latest write
        self._read_on_replica = set()

    async def play_round(self):
        stop = trio.Event()
        async with trio.open_nursery() as nursery:
            for name in [*self._pools] * _CALLERS:
                nursery.start_soon(self._keep_calling, name, stop, name=f"{name} caller")
            await self._pause_replica()
            await self._fail_over(next(self._failures))
            stop.set()
        await in_thread(self._cluster.remove_old_primary)
        await self._audit()

    async def _pause_replica(self):
        standby, report = self._cluster.standby, self._report
        self._read_on_replica.clear()
        await self._until(lambda: self._read_on_replica == {*self._pools}, "no read on a replica")
        await in_thread(standby.sql, "select pg_wal_replay_pause()")
        await trio.sleep(0.1)
        numbers = {name: await self._write(name, trio.CancelScope()) for name in self._pools}
        await trio.sleep(MAX_LAG)
        for name, number in numbers.items():
            if number and not (await self._pools[name].fetchrow(_READ, number, replica=True))[1]:
                report.violation("a replica served beyond max_lag", f"write {number} ({name})")
        await in_thread(standby.sql, "select pg_wal_replay_resume()")
        report.count("faults", "replica paused", "cluster")

    async def _fail_over(self, failure):
        cluster, (old, new), address = self._cluster, self._hosts, self._address
        if failure == "primary hung":
            old.freeze()
            address.freeze()
        else:
            await in_thread(cluster.primary.stop, "immediate")
        await trio.sleep(self._rng.uniform(0, 1))
        await in_thread(cluster.standby.promote)
        address.retarget(cluster.standby.host, cluster.standby.port)
        address.freeze(new=False)
        await in_thread(cluster.replace_standby)
        self._reader.retarget(cluster.standby.host, cluster.standby.port)
        self._reader.cut()
        await self._until(
            lambda: all(self._written_at.get(name) == cluster.primary.port for name in self._pools),
            "writes did not reach the new primary",
        )
        # What was kept back now reaches the old primary, where it must do no harm.
        old.retarget(cluster.standby.host, cluster.standby.port)
        old.thaw()
        address.thaw()
        self._hosts = [new, old]
        await trio.sleep(0.3)
        self._report.count("faults", failure, "cluster")
        self._report.count("faults", "standby promoted", "cluster")

    async def _until(self, condition, otherwise):
        with trio.move_on_after(PATIENCE):
            while not condition():  # noqa: ASYNC110
                await trio.sleep(0.05)
            return
        self._report.violation(otherwise, f"within {PATIENCE} s")

    async def _keep_calling(self, name, stop):
        rng = random.Random(self._rng.random())
        while not stop.is_set():
            scope = trio.move_on_after(rng.choice([0.002, 0.5, PATIENCE, PATIENCE]))
            with trio.move_on_after(2 * PATIENCE) as patience:
                if number := await self._write(name, scope):
                    await self._read(name, number, rng.choice([None, "repeatable_read"]))
            if patience.cancelled_caught:
                self._report.violation("a caller hung", f"in a failover ({name})")
            await trio.sleep(rng.uniform(0, 0.02))

    async def _write(self, name, scope):
        """Its number, if it was acknowledged."""
        number, outcome = next(self._numbers), "cancelled"
        with scope:
            try:
                self._written_at[name] = await self._pools[name].fetchval(_WRITE, number)
                outcome = "acknowledged"
            except Exception as error:
                outcome = self._judge(error, f"write {number} ({name})")
        self._told[number] = name, outcome
        self._report.count("writes in failovers", outcome, name)
        return number if outcome == "acknowledged" else None

    async def _read(self, name, number, isolation):
        pool, where = self._pools[name], f"the read of write {number} ({name})"
        try:
            options = {"replica": True, "after": await pool.position(), "isolation": isolation}
            on_replica, is_there = await pool.fetchrow(_READ, number, **options)
        except Exception as error:
            outcome = self._judge(error, where)
        else:
            outcome = "on a replica" if on_replica else "on the primary"
            if on_replica:
                self._read_on_replica.add(name)
            if not is_there:
                self._report.violation("a read with a token missed its write", where)
        self._report.count("reads with a token", outcome, name)

    def _judge(self, error, where):
        if not (
            isinstance(error, CommitUnknown | ConnectionLost | PoolTimeout) or is_retryable(error)
        ):
            self._report.violation("an undocumented error", f"{where}: {describe(error)}")
        return type(error).__name__

    async def _audit(self):
        told, self._told = self._told, {}
        stored = Counter(
            map(int, (await in_thread(self._cluster.primary.sql, _TAKE_WRITES)).split())
        )
        for number, (name, outcome) in told.items():
            times = stored.pop(number, 0)
            allowed = {"acknowledged": [1], "CommitUnknown": [0, 1]}.get(outcome, [0])
            if times not in allowed:
                detail = f"write {number} ({name}): {outcome}, stored {times} times"
                self._report.violation("a write's outcome was wrong after a failover", detail)
        for number in stored:
            self._report.violation("a write was stored after its audit", f"write {number}")
