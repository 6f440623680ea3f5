"""Which errors show that what we remember of a statement is out of date."""

import asyncpg

# The server parses a statement again after a migration, but keeps its parameter types. If a
# column's type has changed, that shows as a type error in a statement that used to work.
_ONLY_FROM_TYPES = (asyncpg.CannotCoerceError, asyncpg.DatatypeMismatchError)
_TYPE_ERRORS = (*_ONLY_FROM_TYPES, asyncpg.AmbiguousFunctionError, asyncpg.UndefinedFunctionError)


class ReadNotCommitted(asyncpg.InvalidCachedStatementError):
    """A read went out with its COMMIT, and the check between the two has stopped that."""


def stale(why: str) -> asyncpg.InvalidCachedStatementError:
    return asyncpg.InvalidCachedStatementError(
        f"a cached statement no longer fits the schema: {why}"
    )


def raise_if_stale(error: asyncpg.PostgresError, trusted: bool) -> None:
    """`trusted` tells that the server did not describe the statement afresh."""
    text = str(error.args[0])
    inside_a_function = getattr(error, "context", None) is not None
    # Without a position it is about a value, such as the name given for a `regproc`.
    from_parsing = getattr(error, "position", None) or isinstance(error, _ONLY_FROM_TYPES)
    if getattr(error, "server_source_function", None) == "record_recv":
        is_stale = "has type" in text  # a field's domain has changed, which no description shows
    elif isinstance(error, asyncpg.InvalidSQLStatementNameError):
        is_stale = "trio_pgpool_" in text  # and not one that the user's EXECUTE names
    elif isinstance(error, asyncpg.InternalServerError):
        is_stale = "cache lookup failed" in text
    else:
        is_stale = bool(isinstance(error, _TYPE_ERRORS) and from_parsing and not inside_a_function)
        is_stale &= trusted
    if is_stale:
        raise stale(text) from error
