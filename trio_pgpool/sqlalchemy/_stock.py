"""Refuses SQLAlchemy's own `AsyncSession`, which needs asyncio, when it is made.

At its first statement it would be too late: its `async with` ends in asyncio's "no running event
loop", even after a commit, and that hides any other error. SQLAlchemy has no hook this early. All
that an engine sees is that its blocking engine is read, so the call stack has to tell by whom.
"""

import inspect
from contextvars import ContextVar

from sqlalchemy.ext.asyncio import AsyncSession

making_our_session = ContextVar("trio_pgpool is making a Session", default=False)
_CONSTRUCTOR = AsyncSession.__init__.__code__
# This function, the property, SQLAlchemy's helper, a comprehension on Python 3.11, the constructor.
_DEEPEST_CALL = 5


def refuse_stock_session() -> None:
    if making_our_session.get():
        return
    frame = inspect.currentframe()
    for _ in range(_DEEPEST_CALL):
        if frame is None:
            return
        if frame.f_code is _CONSTRUCTOR:
            raise TypeError(
                "AsyncSession cannot run here. Use trio_pgpool.sqlalchemy.Session in its place, "
                "as async_sessionmaker's class_, or as a further base of your own session class"
            )
        frame = frame.f_back
