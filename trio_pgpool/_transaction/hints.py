"""Hints for the server's errors whose cure is an option of the pool's."""

import asyncpg

_ALONE = "Run it as a call of its own, with no other statement in the same string."
_AUTOCOMMIT = "Run it outside a transaction, with pool.execute(sql, autocommit=True)."
_IN_SQLALCHEMY = 'Run it on a connection with the execution option isolation_level="AUTOCOMMIT".'


def hint_at_autocommit(error: BaseException, *, is_autocommit: bool, is_sqlalchemy: bool) -> None:
    """For VACUUM and the like, and for a procedure that commits."""
    if not isinstance(
        error, asyncpg.ActiveSQLTransactionError | asyncpg.InvalidTransactionTerminationError
    ):
        return
    # The message may be in any language, and other errors share these two codes.
    source = error.as_dict().get("server_source_function", "")
    if source in ("PreventInTransactionBlock", "_SPI_commit", "_SPI_rollback", "SPI_commit"):
        cure = _ALONE if is_autocommit else _IN_SQLALCHEMY if is_sqlalchemy else _AUTOCOMMIT
        error.hint = error.hint or cure
