"""What a pool tells an observer. `trio_pgpool.otel` has the one implementation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from .._config import Endpoint, Host
from .statistics import PoolStatistics


class TransactionObserver(Protocol):
    application_name: str | None  # what the server should show while the transaction lasts

    def started(self, endpoint: Endpoint, host: Host) -> None:
        """It has a connection."""

    def statement(
        self, operation: str, sql: str | Sequence[str] | None, argument_sets: int | None = None
    ) -> AbstractContextManager[object]:
        """Surrounds one call on the transaction; `operation` is the method's name.

        A batch gives the SQL of each statement. `executemany` and `fetchmany` give the number of
        their sets of arguments, if that is known beforehand.
        """

    def ended(self, error: BaseException | None) -> None:
        """Called once, also if it never got a connection."""


class PoolObserver(Protocol):
    def logged_in(self, endpoint: Endpoint, seconds: float) -> None: ...

    def transaction(self, settings: Mapping[str, str]) -> TransactionObserver:
        """Called in the task that asks for a connection, before it waits."""

    def close(self) -> None: ...


@runtime_checkable
class Telemetry(Protocol):
    def _observe(
        self, endpoints: list[Endpoint], statistics: Callable[[], PoolStatistics]
    ) -> PoolObserver: ...
