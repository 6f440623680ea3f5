"""A supervised PostgreSQL connection pool for Trio."""

from ._batch import Result, Statement
from ._cursor import Cursor
from ._errors import (
    CommitUnknown,
    ConnectError,
    ConnectionLost,
    LaneError,
    PoolClosed,
    PoolDeadlock,
    PoolError,
    PoolOverloaded,
    PoolTimeout,
    RowCountError,
    TransactionAborted,
    is_retryable,
)
from ._lanes import Lanes, open_lanes
from ._listener import Gap, Notification, open_listener
from ._options import Server, Types
from ._pool import Pool, open_pool
from ._statistics import LaneStatistics, PoolStatistics, ServerStatistics
from ._terms import TransactionOptions
from ._tickets import Ticket
from ._transaction import Transaction

__all__ = [
    "CommitUnknown",
    "ConnectError",
    "ConnectionLost",
    "Cursor",
    "Gap",
    "LaneError",
    "LaneStatistics",
    "Lanes",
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
    "open_pool",
]
