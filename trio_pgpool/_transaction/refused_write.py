"""What a caller is told when the server refuses a write."""

import asyncpg

from .._errors import PoolError, describe
from .._session import refused_as_read_only
from .._supervisor import Checkout


class ServerReadOnly(PoolError, asyncpg.ReadOnlySQLTransactionError):
    """A write was refused because no host takes writes at present. Retryable.

    Reads go on, and writes resume by themselves once a host takes them.
    """

    retryable = True


async def explain_read_only(checkout: Checkout, error: asyncpg.PostgresError) -> Exception | None:
    """For SQLSTATE 25006. Gives the error to raise instead, if there is a truer one."""
    session = checkout.session
    if not refused_as_read_only(session, error):
        return None
    search = checkout.worker.server.writable_search
    if session.has_ended:
        # It was autocommit: a part may have committed, so the error must not become retryable.
        # Its SQL may also have made the session read-only, so first let the reset undo that.
        await checkout.cleaned_up()
        await search.explain_refused_write(session)
        return None
    refusal = await search.explain_refused_write(session)
    if refusal is None:
        return None
    if refusal == "moved":
        session.abort(f"the server stopped being writable: {describe(error)}", error)
        return session.error()
    truer = ServerReadOnly(
        f"{describe(error)}: no host takes writes at present. {session.host} is a standby, or has "
        "default_transaction_read_only on, as a hosted server does when its disk is full"
    )
    vars(truer).update(vars(error))
    return truer
