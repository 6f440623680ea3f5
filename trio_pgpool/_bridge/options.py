"""The types of the keyword arguments, for which `timeout` is a number outside Trio."""

from collections.abc import Hashable
from typing import TypedDict

from .._config import HeldLock, Isolation, Settings
from .._transaction import CopyInOptions, CopyOutOptions


class TransactionOptions(TypedDict, total=False):
    """As :class:`trio_pgpool.TransactionOptions`, with ``timeout`` in seconds."""

    settings: Settings | None
    role: str | None
    isolation: Isolation | None
    read_only: bool
    deferrable: bool
    replica: bool
    after: str | None
    fence: HeldLock | None
    queue_key: Hashable
    timeout: float | None


class CopyOut(CopyOutOptions, TransactionOptions, total=False):
    pass


class CopyIn(CopyInOptions, TransactionOptions, total=False):
    pass
