"""`open_pool`, and the pool that it gives."""

from .open import open_pool
from .pool import Pool, PoolCopyInOptions, PoolCopyOutOptions
from .tickets import Submissions, Ticket
