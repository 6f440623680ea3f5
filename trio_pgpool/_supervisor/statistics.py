"""Snapshots that `statistics()` returns."""

from collections import Counter
from dataclasses import dataclass

from .dispatcher import Dispatcher
from .server_state import ServerState
from .worker import Worker


@dataclass(frozen=True, kw_only=True)
class _Counts:
    size: int
    """The sum of the next four. It includes those that :meth:`Pool.resize` has yet to end."""
    idle: int
    """Logged in, and in no transaction. The reset after a commit, or a ping, may be under way."""
    busy: int
    """Lent to a transaction, or being cleaned up after one that failed or was cancelled."""
    connecting: int
    """Logging in."""
    closed: int
    """Closing, waiting to try again, or logged out by ``idle_timeout``."""
    tasks_waiting: int
    """Tasks that wait for a connection. Each counts for every server that could serve it."""
    transactions: int
    """Total of the times that a connection was lent."""
    logins: int
    """Total of the logins that succeeded."""
    failed_logins: int
    """Total of the logins that failed."""
    connections_lost: int
    """Total of the connections that died, or had to be given up."""
    commits_settled: int
    """Total of the COMMITs whose answer was lost, and whose outcome the server then told."""


@dataclass(frozen=True, kw_only=True)
class ServerStatistics(_Counts):
    """One server's part of a pool: the counts of :class:`PoolStatistics` but for its last four."""

    name: str
    """Its hosts and database."""
    replica: bool
    """Whether it was given as a replica."""


@dataclass(frozen=True, kw_only=True)
class PoolStatistics(_Counts):
    """A pool at one moment."""

    timeouts: int
    """Total of the :exc:`PoolTimeout` errors."""
    overloads: int
    """Total of the :exc:`PoolOverloaded` errors."""
    abandoned: int
    """Total of the tasks that were cancelled while they waited for a connection."""
    servers: tuple[ServerStatistics, ...]
    """In the order given to :func:`open_pool`."""


def pool_statistics(
    servers: list[ServerState], workers: list[Worker], dispatcher: Dispatcher
) -> PoolStatistics:
    parts = tuple(
        _server_statistics(server, [w for w in workers if w.server is server], dispatcher)
        for server in servers
    )
    sums = {
        name: sum(getattr(part, name) for part in parts)
        for name in vars(parts[0]).keys() - {"name", "replica", "tasks_waiting"}
    }
    return PoolStatistics(
        **sums,
        tasks_waiting=dispatcher.tasks_waiting,
        timeouts=dispatcher.timeouts,
        overloads=dispatcher.overloads,
        abandoned=dispatcher.abandoned.total,
        servers=parts,
    )


def _server_statistics(
    server: ServerState, workers: list[Worker], dispatcher: Dispatcher
) -> ServerStatistics:
    states = Counter(worker.counts_as for worker in workers)
    return ServerStatistics(
        name=server.endpoint.name,
        replica=server.endpoint.replica,
        size=len(workers),
        idle=states["idle"],
        busy=states["busy"],
        connecting=states["connecting"],
        closed=states["closed"],
        tasks_waiting=len(workers[0].channel.queue.waiters),
        transactions=dispatcher.lent[server],
        logins=server.logins,
        failed_logins=server.failed_logins,
        connections_lost=server.connections_lost,
        commits_settled=server.lost_commits.settled,
    )
