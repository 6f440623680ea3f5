"""The pool's own errors, and the rule for which errors are worth another attempt."""

import sys
from collections.abc import Sequence
from typing import Any, Self

import asyncpg
import trio

# What a statement raises once a migration has made its cached description wrong.
STALE_STATEMENT = (
    asyncpg.InvalidCachedStatementError,
    asyncpg.OutdatedSchemaCacheError,
)
_RETRYABLE = (asyncpg.SerializationError, asyncpg.DeadlockDetectedError, *STALE_STATEMENT)
_NO_RETRY = "_trio_pgpool_no_retry"


class PoolError(Exception):
    """Base of the pool's own errors. SQL errors arrive as asyncpg's classes instead."""

    retryable: bool = False
    """Whether the whole transaction may run again, safely and with a chance of success."""

    def _with_retryable(self, retryable: bool) -> Self:
        self.retryable = retryable
        return self


class ConnectError(PoolError):
    """Opening failed. The message names each host and its cause.

    Retryable, unless a host refused the password, the database or the certificate.
    """

    def __init__(self, message: str, retryable: bool = True) -> None:
        super().__init__(message)
        self.retryable = retryable


class PoolTimeout(PoolError):
    """No connection came free within ``wait_timeout``. Retryable.

    The message says which code holds the connections, or why the server is out of reach.
    """

    retryable = True


class PoolOverloaded(PoolError):
    """``max_waiting`` tasks wait, and this one's ``queue_key`` has the most. Retryable."""

    retryable = True


class PoolDeadlock(PoolError):
    """Each connection that this task may have is held by a task that waits too. Retryable."""

    retryable = True


class ConnectionLost(PoolError):
    """The connection broke, or the server stopped being writable.

    Nothing was committed: COMMIT was not sent, or the server has rolled it back. Retryable.
    """

    retryable = True


class CommitUnknown(PoolError):
    """COMMIT, or an autocommit statement, was sent, and the server cannot tell what became of it.

    The message says why. The work may or may not be stored, so it is **not** retryable: look before
    you repeat it.
    """


class TransactionAborted(PoolError):
    """The block went on after a failed or cancelled statement, and was rolled back.

    As retryable as its ``__cause__``.
    """

    def __init__(self, message: str, retryable: bool = False) -> None:
        super().__init__(message)
        self.retryable = retryable


class RowCountError(PoolError):
    """A ``one_row`` statement gave another count, and its batch was rolled back."""


class PoolClosed(PoolError, trio.ClosedResourceError):
    """The pool's ``async with`` block has ended."""


class LockLost(PoolError):
    """The lock's connection was lost or went silent.

    Its block was cancelled, or a transaction that had it as ``fence`` was rolled back.
    """


class LaneError(PoolError):
    """The lanes stopped. Each accepted row is in the table once, or in one of the two lists."""

    unwritten: list[tuple[Any, ...]]
    """Rows that are not in the table. Rows of one key are in the order sent."""

    uncertain: list[tuple[Any, ...]]
    """Rows whose COMMIT has an unknown outcome. They precede the unwritten rows of their key."""

    bad_row: tuple[Any, ...] | None = None
    """The row that stopped the lanes, where the encoder or the server tells. It is unwritten."""

    def __init__(
        self,
        message: str,
        unwritten: Sequence[tuple[Any, ...]] = (),
        uncertain: Sequence[tuple[Any, ...]] = (),
        bad_row: tuple[Any, ...] | None = None,
    ) -> None:
        super().__init__(message)
        self.unwritten = list(unwritten)
        self.uncertain = list(uncertain)
        self.bad_row = bad_row


def is_retryable(error: BaseException) -> bool:
    """May the whole transaction be run again, safely and with a chance of success?

    Answers for the pool's errors and for asyncpg's, also inside SQLAlchemy's.
    An exception group is retryable when
    everything in it is.
    """
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_retryable, error.exceptions))
    error = _unwrapped(error)
    if isinstance(error, PoolError):
        return error.retryable
    return isinstance(error, _RETRYABLE) and not hasattr(error, _NO_RETRY)


def forbid_retry(error: Exception, why: str) -> Exception:
    """For an error whose class would say that the work can be repeated."""
    if is_retryable(error):
        setattr(error, _NO_RETRY, True)
        if isinstance(error, PoolError):
            error.retryable = False
        error.add_note(f"not retryable: {why}")
    return error


def _unwrapped(error: BaseException) -> BaseException:
    """SQLAlchemy wraps a DB-API error, which in turn is raised from ours or asyncpg's."""
    wrappers = sys.modules.get("sqlalchemy.exc")
    if wrappers is None or not isinstance(error, wrappers.StatementError):
        return error
    inner: BaseException | None = error.orig
    while not (inner is None or isinstance(inner, PoolError | asyncpg.PostgresError)):
        inner = inner.__cause__
    return inner or error


def involves(error: BaseException | None, kind: type[BaseException]) -> bool:
    """Is this error of that kind, or a group with one in it?"""
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(kind) is not None
    return error is not None and isinstance(_unwrapped(error), kind)


def is_only(error: BaseException, kind: type[BaseException]) -> bool:
    """Is this error of that kind, or a group with nothing else in it?"""
    if isinstance(error, BaseExceptionGroup):
        return error.split(kind)[1] is None
    return isinstance(error, kind)


def sole(error: BaseException) -> BaseException:
    """The error, less any groups around it that hold nothing else."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """One line about an error, for a message or a log."""
    return str(error).partition("\n")[0] or type(error).__name__


def describe_for_log(error: BaseException) -> str:
    """Only errors about the connection keep their text.

    A statement's error can quote an argument, a literal or a setting's value, whatever its
    SQLSTATE: even the name in `relation "x" does not exist` may be the argument of `nextval`.
    """
    if isinstance(error, ConnectError | ConnectionLost | PoolClosed | PoolTimeout):
        return describe(error)
    sqlstate = getattr(error, "sqlstate", None)
    return f"{type(error).__name__} ({sqlstate})" if sqlstate else type(error).__name__
