"""A session's part in knowing its database: the questions at login, and looks at the catalog."""

import contextlib

import asyncpg
import trio

from .._errors import describe
from .._prepared import (
    HAS_NEW_ROUTINE,
    HAS_WRITTEN,
    IDENTITY,
    Databases,
    StatementCache,
    new_probe,
    stale,
)
from .._protocol import Flight, messages
from .._routes import ON_PRIMARY
from .session import Session

_DEFAULTS = f"{ON_PRIMARY}SELECT pg_catalog.current_setting('search_path'), current_user"
_NO_PROBE = "false"


async def join_database(
    session: Session, databases: Databases, *, pooled: bool
) -> tuple[StatementCache, str]:
    """Gives the session's cache, and the probe for its resets.

    A role that may not read the catalog gets in all the same. Nothing is then trusted.
    """
    search_path = user = identity = ""
    probe = _NO_PROBE
    if databases.are_watched:
        search_path, user = await session.query_values(_DEFAULTS, 2)
        with contextlib.suppress(asyncpg.PostgresError):
            tried = new_probe()
            identity, fired = await session.query_values(
                f"{ON_PRIMARY}SELECT {IDENTITY}, {tried}", 2
            )
            if fired == "t":  # as it must the first time, or this server works differently
                probe = tried
    database, has_probe = databases.find(identity), probe != _NO_PROBE
    return StatementCache(database, search_path, user, pooled=pooled, has_probe=has_probe), probe


async def look_at_catalog(session: Session, grace: float, *, only_types: bool) -> None:
    """Between two transactions. A look that the server refuses leaves the session usable."""
    catalog = session.statements.database.catalog
    look = catalog.start_look(only_types=only_types)
    request = session.route.clean_start.request + look.request + messages.SYNC
    seconds, rows, error = grace + look.time_limit, None, None
    try:
        with trio.move_on_after(seconds):
            try:
                flight = await session.ask("ask", Flight(request))
                rows = flight.walked.rows
            except asyncpg.PostgresError as refusal:
                error = refusal
                await session.query("ROLLBACK")
            return
        session.hang_up(f"a look at the catalog got no answer within {seconds:g} s (grace)")
    finally:
        if rows is not None:
            session.statements.set_default_search_path(catalog.finish_look(look, rows))
        else:
            timed_out = isinstance(error, asyncpg.QueryCanceledError)
            catalog.look_failed(look, describe(error) if error else None, timed_out=timed_out)


async def confirm_routines(session: Session) -> None:
    """Raise if a statement that this transaction took for a read may have written.

    The probe cannot tell, since behind a pooler it also fires when nothing has changed.
    """

    async def has_row(sql: str, *values: str) -> bool:
        before = session.take_preamble()
        request = before.request + messages.command(ON_PRIMARY + sql, *values) + messages.SYNC
        return bool((await session.ask("prepare", Flight(request, before))).text_rows)

    scan = session.statements.scan
    if scan and await has_row(HAS_WRITTEN) and await has_row(HAS_NEW_ROUTINE, *scan):
        raise stale("a function has just changed, so a savepoint's rollback may have hit a write")


async def mislabelled_functions(session: Session) -> tuple[str, ...]:
    """Those that are marked IMMUTABLE, but depend on more than their arguments."""
    catalog = session.statements.database.catalog
    while catalog.is_first_look_pending and session.state != "broken":  # noqa: ASYNC110
        await trio.sleep(0.01)
    return catalog.routines.mislabelled
