"""Errors that are both SQLAlchemy's and the pool's, so that a handler for either catches them."""

from asyncio import CancelledError

import trio
from sqlalchemy import exc
from sqlalchemy.engine import ExceptionContext

import trio_pgpool


class PoolTimeout(exc.OperationalError, exc.TimeoutError, trio_pgpool.PoolTimeout): ...


class PoolOverloaded(exc.OperationalError, trio_pgpool.PoolOverloaded): ...


class PoolDeadlock(exc.OperationalError, trio_pgpool.PoolDeadlock): ...


class PoolClosed(exc.OperationalError, trio_pgpool.PoolClosed): ...


class ConnectionLost(exc.OperationalError, trio_pgpool.ConnectionLost): ...


class CommitUnknown(exc.OperationalError, trio_pgpool.CommitUnknown): ...


class LockLost(exc.OperationalError, trio_pgpool.LockLost): ...


class TransactionAborted(exc.InternalError, trio_pgpool.TransactionAborted): ...


class ServerReadOnly(exc.InternalError, trio_pgpool.ServerReadOnly): ...  # type: ignore[misc]


_BOTH = {
    both.__bases__[-1]: both
    for both in (
        PoolTimeout,
        PoolOverloaded,
        PoolDeadlock,
        PoolClosed,
        ConnectionLost,
        CommitUnknown,
        LockLost,
        TransactionAborted,
        ServerReadOnly,
    )
}


def handle_error(context: ExceptionContext) -> BaseException | None:
    """The engine's listener for SQLAlchemy's event of this name."""
    error, wrapper = context.original_exception, context.sqlalchemy_exception
    if isinstance(error, trio.Cancelled | CancelledError | TimeoutError):
        # SQLAlchemy would throw the connection away, and the whole transaction with it. The pool
        # stops the query by itself, so a savepoint around it can still be rolled back.
        context.is_disconnect = False  # type: ignore[misc,unused-ignore]
        return None
    cause = error.__cause__
    if wrapper is None or type(cause) not in _BOTH:
        return None
    assert isinstance(cause, trio_pgpool.PoolError)
    both = _BOTH[type(cause)](
        wrapper.statement,
        wrapper.params,
        error,
        hide_parameters=wrapper.hide_parameters,
        connection_invalidated=context.is_disconnect,
        ismulti=wrapper.ismulti,
    )
    return both._with_retryable(cause.retryable)
