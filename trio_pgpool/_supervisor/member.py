"""What a server's state knows of each session that is logged in."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from .._config import Endpoint, Limits
from .._connect import Login, Progress, ServerInfo, read_progress
from .._transport import Poller

StartTask: TypeAlias = Callable[[Callable[[], Awaitable[object]], str], None]


@dataclass(frozen=True)
class ServerContext:
    """What the parts of a server's state need in order to log in, run tasks and report."""

    endpoint: Endpoint
    limits: Limits
    poller: Poller
    start_task: StartTask
    wake_workers: Callable[[], None]
    warn: Callable[[str], None]

    def start(self, work: Callable[[], Awaitable[object]], purpose: str) -> None:
        self.start_task(work, f"{self.endpoint.name}: {purpose}")


@dataclass(eq=False)
class Member:
    login: Login
    term: int  # it is replaced between transactions once this is not `Primary.term`
    read_only: bool  # by the latest ping, refused write or reported parameter
    reported_read_only: bool  # by the reported parameters alone, when they were last read
    progress: Progress | None = None  # how far its server had come, when this session last asked

    def join_term(self, term: int) -> None:
        self.term = term

    def note_server(self, server: ServerInfo) -> None:
        self.login = replace(self.login, server=server)

    def note_access(self, *, read_only: bool) -> None:
        self.read_only = read_only

    def note_report(self, *, read_only: bool) -> None:
        self.reported_read_only = read_only

    async def read_progress(self) -> Progress | None:
        self.progress = await read_progress(self.login)
        return self.progress
