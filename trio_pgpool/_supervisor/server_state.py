"""What the connections to one server share: totals, news, and what is known of its catalog."""

from collections.abc import Callable
from functools import partial

import trio

from .._config import Endpoint, Limits
from .._errors import ConnectError, PoolError
from .._log import QuietLog, logger
from .._prepared import Databases
from .._session import Session
from .._steps import Steps, run_steps
from .._transport import Poller
from .errands import Errands
from .failover import FailoverMonitor
from .lag import LagCheck
from .lost_commits import LostCommits
from .member import ServerContext, StartTask
from .outage import Outage
from .positions import PositionReader
from .primary import Primary
from .writable_search import WritableSearch


class ServerState:
    def __init__(
        self,
        endpoint: Endpoint,
        limits: Limits,
        poller: Poller,
        start_task: StartTask,
        wake_a_worker: Callable[["ServerState"], None],
        *,
        runs_transactions: bool,
    ) -> None:
        self.endpoint = endpoint
        context = ServerContext(endpoint, limits, poller, start_task, self.wake_workers, self._tell)
        self.errands = Errands(partial(wake_a_worker, self))
        self.primary: Primary = Primary(context, lambda: self.writable_search.review())
        self.writable_search = WritableSearch(context, self.primary)
        self.failover = FailoverMonitor(context, self.primary, self.errands)
        self.outage = Outage(limits, self.primary)
        self.positions = PositionReader(context, self.primary, self.errands, self.failover)
        self.lost_commits = LostCommits(self.primary, self.errands, self.wake_workers)
        self.lag = None if endpoint.max_lag is None else LagCheck(context, endpoint.max_lag)
        self.databases = Databases(self, limits.grace, are_watched=runs_transactions)
        self.checking_types = trio.Lock()
        self.generation = 0  # a login that began in an earlier one is made again
        self.on_recycle: list[Callable[[], None]] = []
        self.last_failure: ConnectError | None = None
        self.logins = 0
        self.failed_logins = 0
        self.connections_lost = 0
        self._start_task = start_task
        self._log = QuietLog(endpoint.name)
        self._troubled = False

    def silence(self) -> str | None:
        """Words for a host that has stopped acknowledging what we send, if it has."""
        for member in self.primary.members.values():
            if (seconds := member.login.silent_for()) > 0.5:
                return (
                    f"{member.login.place.host} has acknowledged nothing for {seconds:.0f} s, "
                    "so the host or the network is down"
                )
        return None

    def recycle(self) -> None:
        self.generation += 1
        self.primary.start_over(any_timeline=True)

    def wake_workers(self) -> None:
        for wake in self.on_recycle:
            wake()

    def replace_sessions(self, only: Session | None = None) -> None:
        self.primary.outdate(only)

    def run_in_background(self, steps: Steps[None]) -> None:
        self._start_task(partial(run_steps, steps), f"{self.endpoint.name}: reads the catalog")

    def warn(self, news: str) -> None:
        logger.warning("%s: %s", self.endpoint.name, news)

    def _tell(self, news: str) -> None:
        self._warn("%s: %s", news)

    def logged_in(self, task_name: str, host: object) -> None:
        self.logins += 1
        logger.debug("%s: logged in at %s", task_name, host)
        if self._troubled:
            self._troubled = False
            logger.info("%s: logged in again, at %s", self.endpoint.name, host)

    def login_failed(self, error: ConnectError) -> None:
        self.failed_logins += 1
        self.last_failure = error
        outlook = "" if error.retryable else ", though waiting alone will not help"
        self._warn("%s: %s; trying again" + outlook, error)

    def lost(self, error: PoolError) -> None:
        self.connections_lost += 1
        self._warn("%s: lost a connection: %s", error)

    def _warn(self, template: str, cause: object) -> None:
        self._troubled |= self._log.warn(template, cause)


def introduce(servers: list[ServerState]) -> None:
    """To each other, as the servers of one pool."""
    writers = [server for server in servers if not server.endpoint.replica]
    for server in writers:
        server.primary.peers.extend(other.primary for other in writers if other is not server)
    for server in servers:
        if server.lag is not None:
            server.lag.primaries.extend(writer.positions for writer in writers)
