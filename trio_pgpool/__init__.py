"""A supervised PostgreSQL connection pool for Trio."""

from ._config import HeldLock, Server, TransactionOptions, Types
from ._errors import (
    CommitUnknown,
    ConnectError,
    ConnectionLost,
    LaneError,
    LockLost,
    PoolClosed,
    PoolDeadlock,
    PoolError,
    PoolOverloaded,
    PoolTimeout,
    RowCountError,
    TransactionAborted,
    is_retryable,
)
from ._lanes import Lanes, LaneStatistics, open_lanes
from ._listener import Gap, Notification, open_listener
from ._lock import open_lock
from ._pool import Pool, Ticket, open_pool
from ._protocol import Column
from ._supervisor import PoolStatistics, ServerStatistics
from ._transaction import Cursor, Result, ServerReadOnly, Statement, Transaction

__all__ = [
    "Column",
    "CommitUnknown",
    "ConnectError",
    "ConnectionLost",
    "Cursor",
    "Gap",
    "HeldLock",
    "LaneError",
    "LaneStatistics",
    "Lanes",
    "LockLost",
    "Notification",
    "Pool",
    "PoolClosed",
    "PoolDeadlock",
    "PoolError",
    "PoolOverloaded",
    "PoolStatistics",
    "PoolTimeout",
    "Result",
    "RowCountError",
    "Server",
    "ServerReadOnly",
    "ServerStatistics",
    "Statement",
    "Ticket",
    "Transaction",
    "TransactionAborted",
    "TransactionOptions",
    "Types",
    "is_retryable",
    "open_lanes",
    "open_listener",
    "open_lock",
    "open_pool",
]
