"""Why the check in front of a fenced transaction's COMMIT has failed. `_lock.py` explains it."""

from .._config import Fence
from .._errors import LockLost
from .._protocol import Flight, messages
from .._routes import LOCK_IS_ELSEWHERE, LOCK_WAS_LOST, news_in


def fence_error(check: Flight, fence: Fence) -> Exception:
    error = messages.read_error(check.error)
    news = news_in(error)
    if news == LOCK_WAS_LOST:
        return LockLost(
            f"the lock {fence.key!r} is no longer held on this transaction's server, so the "
            "transaction was rolled back"
        )
    if news == LOCK_IS_ELSEWHERE:
        return ValueError(
            f"fence: the lock {fence.key!r} is in the database {fence.database!r} and cannot guard "
            "another, so the transaction was rolled back; open the lock in the pool's database"
        )
    return error
