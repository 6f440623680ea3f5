"""What `open_lock` gives its block, and what a transaction takes as `fence=`."""

from typing import NamedTuple

from .._errors import PoolError


class Fence(NamedTuple):
    """The advisory locks that stand for one holder's term. `_lock.py` explains them."""

    key: int | str  # the user's, for messages
    database: str
    gate: int  # a 64-bit key, which all terms share
    term: tuple[int, int]  # a pair of 32-bit keys, of which all terms share the first


class HeldLock:
    """What :func:`open_lock` gives. Pass it to a transaction as ``fence=``."""

    __slots__ = ("_fence", "_token")

    def __init__(self, fence: Fence, token: int | str) -> None:
        self._fence = fence
        self._token = token  # or why there is none

    def __repr__(self) -> str:
        return f"<trio_pgpool.HeldLock {self._fence.key!r}>"

    @property
    def token(self) -> int:
        """A number that is higher for each later holder, also after a crash or a failover.

        It fits in a ``bigint``. Give it to another system, which then refuses any lower one.

        Raises:
            PoolError: If the server refuses the WAL functions that it is made with.
        """
        if isinstance(self._token, str):
            raise PoolError(f"this lock has no token ({self._token}); fence= works without one")
        return self._token


def check_fence(lock: object, *, replica: bool) -> Fence:
    if not isinstance(lock, HeldLock):
        raise TypeError(
            "fence must be what `async with open_lock(...) as lock` gives, "
            f"not {type(lock).__name__}"
        )
    if replica:
        raise ValueError("fence needs the primary, which has the lock; leave out replica=True")
    return lock._fence
