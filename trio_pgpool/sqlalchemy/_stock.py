"""Refuses SQLAlchemy's own `AsyncSession`, which needs asyncio, when it is made.

At its first statement it would be too late: its `async with` ends in asyncio's "no running event
loop", even after a commit, and that hides any other error. SQLAlchemy has no hook this early. All
that an engine sees is that its blocking engine is read, so the call stack has to tell by whom.
"""

import contextlib
import inspect
from collections.abc import Iterator
from contextvars import ContextVar

from sqlalchemy.ext.asyncio import AsyncSession

_is_ours = ContextVar("trio_pgpool is making a Session", default=False)
_CONSTRUCTOR = AsyncSession.__init__.__code__
# This function, the property, SQLAlchemy's helper, a comprehension on Python 3.11, the constructor.
_DEEPEST_CALL = 5


@contextlib.contextmanager
def making_our_session() -> Iterator[None]:
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def refuse_stock_session() -> None:
    frame = inspect.currentframe()
    for _ in range(_DEEPEST_CALL):
        if frame is None:
            return
        if frame.f_code is _CONSTRUCTOR and not _is_ours.get():
            raise TypeError(
                "AsyncSession cannot run here. Use trio_pgpool.sqlalchemy.Session in its place, "
                "as async_sessionmaker's class_, or as a further base of your own session class"
            )
        frame = frame.f_back
