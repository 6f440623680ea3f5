"""The nursery that owns the workers' tasks: how it starts, and how it ends."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

import trio
from trio.lowlevel import enable_ki_protection

from .._config import Endpoint, Limits
from .._errors import ConnectError, describe, involves, is_only, sole
from .._log import logger
from .._transport import Poller
from .channel import pool_closed
from .connection import Connection, LoginHooks
from .dispatcher import Dispatcher
from .holders import Holder, held_by, holders_of
from .positions import position_token
from .server_state import ServerState, introduce
from .statistics import PoolStatistics, pool_statistics
from .telemetry import PoolObserver, Telemetry
from .worker import Worker
from .worker_states import FAILING, RETIRING, UP

_SECONDS_AFTER_CTRL_C = 0.5
# Enough to read a small catalog, so that the first transactions are as fast as later ones.
_SECONDS_FOR_CATALOG = 0.15


class Supervisor:
    def __init__(
        self,
        kind: str,
        endpoints: list[Endpoint],
        limits: Limits,
        hooks: LoginHooks | None = None,
        telemetry: Telemetry | None = None,
        *,
        runs_transactions: bool = True,
    ) -> None:
        self._hooks = hooks or LoginHooks()
        self.limits = limits
        self.dispatcher = Dispatcher(limits)
        self._kind = kind
        try:
            self._poller = Poller(sum(endpoint.size for endpoint in endpoints))
        except OSError as error:
            raise ConnectError(f"this process is out of resources ({describe(error)})") from error
        shared = limits, self._poller, self.start_task, self._wake_a_worker
        self._servers = [
            ServerState(endpoint, *shared, runs_transactions=runs_transactions)
            for endpoint in endpoints
        ]
        introduce(self._servers)
        self._workers: list[Worker] = []
        self._changed = trio.lowlevel.ParkingLot()
        self._scope = trio.CancelScope()
        self._numbers = {server: itertools.count(1) for server in self._servers}
        self.observer: PoolObserver | None = None
        if telemetry is not None:
            self.observer = telemetry._observe(endpoints, self.statistics)
            self._hooks = replace(self._hooks, logged_in=self.observer.logged_in)
        for server in self._servers:
            server.on_recycle.append(self._on_change)
            for _ in range(server.endpoint.size):
                self._add_worker(server)

    @property
    def closing(self) -> bool:
        return self.dispatcher.closing

    def recycle(self) -> None:
        for server in self._servers:
            server.recycle()

    async def position(self) -> str:
        if self._scope.cancel_called:
            raise pool_closed()
        self.dispatcher.check_thread()
        writers = [server for server in self._servers if not server.endpoint.replica]
        return await position_token([(server.primary, server.positions) for server in writers])

    def _wake_a_worker(self, server: ServerState) -> None:
        """For an errand. If none is free, the first whose transaction ends takes it."""
        workers = [worker for worker in self._workers if worker.server is server]
        free = [worker for worker in workers if worker in worker.channel.parked]
        for worker in free[:1] or workers:
            worker.review()
        # Only a worker's login looks for the primary, which may have moved while they all rested.
        resting = [worker for worker in workers if worker in worker.channel.resting]
        if resting and len(resting) == len(workers):
            resting[0].wake()

    def resize(self, size: int, *, on_demand: bool = False) -> None:
        """Of each server that has no size of its own. `on_demand` workers log in when needed."""
        if self.closing:
            raise pool_closed()
        for server in self._servers:
            if server.endpoint.has_own_size:
                continue
            # One that is to end after its transaction can still be kept on.
            workers = [w for w in self._workers if w.server is server and w.state != "retired"]
            workers.sort(key=lambda w: (w.state in RETIRING, w.checkout is None, w.state not in UP))
            for worker in workers[:size]:
                worker.keep()
            for worker in workers[size:]:
                worker.retire()
            for _ in range(size - len(workers)):
                worker = self._add_worker(server, on_demand=on_demand)
                self._nursery.start_soon(self._run_worker, worker, name=worker.name)
        self._on_change()

    @property
    def writable_size(self) -> int:
        return sum(worker.state not in RETIRING for worker in self.dispatcher.writes.workers)

    def _add_worker(self, server: ServerState, *, on_demand: bool = False) -> Worker:
        channel = self.dispatcher.reads if server.endpoint.replica else self.dispatcher.writes
        name = f"trio_pgpool {self._kind} {server.endpoint.name} #{next(self._numbers[server])}"
        connection = Connection(name, server, self.limits, self._poller, self._hooks)
        worker = Worker(
            name,
            server,
            connection,
            self.dispatcher,
            channel,
            self.limits,
            self._on_change,
            on_demand=on_demand,
        )
        self._workers.append(worker)
        channel.workers.append(worker)
        server.on_recycle.append(worker.review)
        self._poller.expect_connections(len(self._workers))
        return worker

    @enable_ki_protection
    async def _run_worker(self, worker: Worker) -> None:
        await worker.run()  # which returns only when it has retired
        self._workers.remove(worker)
        worker.channel.workers.remove(worker)
        worker.server.on_recycle.remove(worker.review)
        self._on_change()

    def statistics(self) -> PoolStatistics:
        return pool_statistics(self._servers, self._workers, self.dispatcher)

    def holders(self) -> list[Holder]:
        self.dispatcher.check_thread()
        return holders_of(self._workers)

    async def wait_ready(self) -> None:
        def is_ready() -> bool:
            if self.closing or self.dispatcher.writes.is_up:
                return True
            self.dispatcher.writes.ensure_awake()
            return False

        await self.until(is_ready)
        if self.closing:
            raise pool_closed()

    async def require_server(self) -> None:
        """Until each worker has had its first try. Raises if no writable one got in."""
        await self.until(lambda: all(worker.state != "starting" for worker in self._workers))
        servers = [server for server in self._servers if not server.endpoint.replica]
        failures = [server.last_failure for server in servers if server.last_failure]
        if failures and not any(server.logins for server in servers):
            raise ConnectError(
                "; ".join(map(str, failures)), any(failure.retryable for failure in failures)
            ) from failures[0].__cause__
        with trio.move_on_after(_SECONDS_FOR_CATALOG):
            await self.until(lambda: not any(s.databases.are_being_read for s in self._servers))

    @property
    def login_failure(self) -> ConnectError | None:
        """Why a worker is without a connection, if its last login failed."""
        return next((w.server.last_failure for w in self._workers if w.state in FAILING), None)

    def _on_change(self) -> None:
        self.dispatcher.review()
        if self._changed:
            self._changed.unpark_all()

    async def until(self, condition: Callable[[], bool]) -> None:
        await trio.lowlevel.checkpoint()
        while not (condition() or self._scope.cancel_called):
            await self._changed.park()

    @asynccontextmanager
    @enable_ki_protection
    async def running(
        self, finish_work: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncIterator[None]:
        """Run the workers around a block, and let its exception out as it went in.

        Afterwards `finish_work` and the transactions still open get `grace`.
        """
        failure: BaseException | None = None
        try:
            async with trio.open_nursery() as nursery:
                started = trio.Event()
                nursery.start_soon(self._run, started, name=f"trio_pgpool {self._kind} supervisor")
                try:
                    await started.wait()
                    yield
                except BaseException as error:
                    failure = error
                grace = self._grace_after(failure)
                try:
                    self.dispatcher.close(background_too=False)
                    self._on_change()
                    with trio.move_on_after(grace, shield=True):
                        if finish_work is not None:
                            await finish_work()
                        await self.until(self._has_no_transactions)
                except KeyboardInterrupt as error:
                    grace = self._grace_after(error)
                    raise
                finally:
                    self._stop(grace)
        except BaseExceptionGroup as group:  # a bug of ours, or Ctrl-C while closing
            interrupted, failure = failure, sole(group)
            if not (interrupted is None or is_only(interrupted, trio.Cancelled)):
                failure.__context__ = interrupted
        if failure is not None:
            context = failure.__context__
            try:
                raise failure
            finally:
                failure.__context__ = context
                del failure, context

    def _has_no_transactions(self) -> bool:
        is_settling = any(server.lost_commits.pending for server in self._servers)
        return not (is_settling or any(worker.checkout for worker in self._workers))

    def start_task(self, work: Callable[[], Awaitable[object]], name: str) -> None:
        """Run work that outlives a cancellation of the block, and ends when the supervisor does."""
        self._nursery.start_soon(work, name=f"trio_pgpool {name}")

    def _grace_after(self, error: BaseException | None) -> float:
        """How long each step of closing may take after a block that ended this way."""
        if involves(error, KeyboardInterrupt):
            return min(self.limits.grace, _SECONDS_AFTER_CTRL_C)
        return self.limits.grace

    @enable_ki_protection
    async def _run(self, started: trio.Event) -> None:
        try:
            # Shielded, so that the clean-up code of a cancelled block can use the pool.
            with trio.CancelScope(shield=True):
                async with trio.open_nursery() as polling:
                    polling.start_soon(self._poller.run, name="trio_pgpool sockets")
                    await self._run_workers(started)
                    polling.cancel_scope.cancel()
        finally:
            self._poller.close()
            for server in self._servers:
                server.databases.close()

    async def _run_workers(self, started: trio.Event) -> None:
        dispatcher = self.dispatcher
        with self._scope:
            async with trio.open_nursery() as self._nursery:
                try:
                    for worker in self._workers:
                        self._nursery.start_soon(self._run_worker, worker, name=worker.name)
                    if dispatcher.reads.workers:
                        self.start_task(lambda: dispatcher.time_out(dispatcher.reads), "timer")
                    started.set()
                    await dispatcher.time_out(dispatcher.writes)
                finally:
                    self._stop(self.limits.grace)  # also after a bug, so that no caller hangs

    def _stop(self, within: float) -> None:
        if not self._scope.cancel_called and (holders := held_by(self._workers)):
            logger.warning("closing: ended the unfinished transactions. %s", holders)
        self.dispatcher.close(background_too=True)
        for server in self._servers:
            server.lost_commits.close()
        for worker in self._workers:
            worker.stop(trio.current_time() + within)
        self._scope.cancel()
        self._on_change()
