"""Carries calls from asyncio tasks and from threads to the Trio run that has the pool.

It holds no rule of a transaction. `trio_pgpool.asyncio` and `trio_pgpool.sync` give it types.
"""

from .data import with_caller_data
from .from_asyncio import AsyncioBridge
from .from_threads import ThreadBridge
from .handles import (
    CursorHandle,
    LanesHandle,
    ListenerHandle,
    PoolHandle,
    TicketHandle,
    TransactionHandle,
    deadline_after,
)
from .opening import attached, opener
from .options import CopyIn, CopyOut, TransactionOptions
