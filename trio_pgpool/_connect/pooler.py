"""What a login must settle behind a pooler, whose sessions other clients share."""

import contextlib
import functools
import re
from collections.abc import Mapping

import asyncpg

from .._config import check_settings, fold_unquoted
from .._errors import ConnectionLost
from .._log import logger
from .._protocol import messages
from .._session import Session
from .server_info import BEGIN

# Leaves its transaction open. Not a script, since PgDog refuses one that mixes SET and SELECT.
_ROLES = (
    BEGIN
    + messages.command("SELECT current_user")
    + messages.command("SET LOCAL SESSION AUTHORIZATION DEFAULT")
    + messages.command("SET LOCAL role TO DEFAULT")
    + messages.command("SELECT current_user")
)
_PRESETS = (
    "SELECT pg_catalog.string_agg(name, ' ') FROM pg_catalog.pg_settings"
    " WHERE source = 'session' AND name !~ '^(transaction_|role$|session_authorization$)'"
)
# An unnamed statement is not listed here, unless a pooler has given it a name.
_IS_CACHED = messages.command(
    "SELECT pg_catalog.count(*) FROM pg_catalog.pg_prepared_statement()"
    " WHERE statement = pg_catalog.current_query()"
)
_END_OWN_SESSION = "SELECT pg_catalog.pg_terminate_backend(pg_catalog.pg_backend_pid())"
# Every PgBouncer puts these right for each client, so only they may stay on a session.
_TRACKED = ("application_name", "DateStyle", "standard_conforming_strings", "TimeZone")


class PresetRole(Exception):
    """A pooler's session came with a role."""


def bare_startup(startup: Mapping[str, str]) -> dict[str, str]:
    """Less the settings for which PgBouncer refuses a login. Each transaction applies them."""
    admitted = {name.lower() for name in _TRACKED}
    bare = {name: value for name, value in startup.items() if name.lower() in admitted}
    words = re.findall(r"(?:-c\s*)?(?:\\.|\S)+", startup.get("options", ""))
    if routing := [word for word in words if not word.startswith("-")]:
        bare["options"] = " ".join(routing)  # for a hosting service's own proxy
    return bare


def split_settings(
    asked: Mapping[str, str], session: Session
) -> tuple[dict[str, str], dict[str, str]]:
    """A connection string's settings: those for the session, and those for each transaction."""
    rest = dict(asked)
    rest.pop("client_encoding", None)
    if "search_path" in rest:  # a connection string may have the capitals that `settings` may not
        rest["search_path"] = fold_unquoted(rest["search_path"])
    # Even a server's default is set each time, since the pooler's sessions can have different ones.
    reported = session.reported
    tracked = {name: rest.pop(name.lower(), reported.get(name, "")) for name in _TRACKED}
    try:
        return tracked, check_settings(rest)
    except ValueError as error:
        raise ValueError(
            f"behind a pooler, each transaction applies the connection string's {error}"
        ) from None


async def refuse_statement_cache(session: Session) -> None:
    """A pooler that keeps even unnamed statements answers a Describe from its old copy.

    We could then not learn a parameter's present type, and the server would cast each value through
    the former one. A text that differs at each run would get past that cache, but fill it for good.
    """
    if await session.query_values(BEGIN + _IS_CACHED + messages.command("ROLLBACK"), 1) != ["0"]:
        raise ValueError(
            "this pooler keeps each statement prepared by its text, so after a migration, or in "
            "another tenant's schema, it would silently cut values to a column's former type. "
            "For Odyssey, set pool_reserve_prepared_statement no; for PgCat, set "
            "prepared_statements_cache_size = 0; or use session mode"
        )


async def check_presets(session: Session, ours: list[str], *, may_reuse_session: bool) -> None:
    """What the session came with is not restored, since another client may have left it."""
    role, default_role = await session.query_values(_ROLES, 2)
    if role != default_role:  # the transaction stays open, so hanging up ends the pooler's session
        if may_reuse_session:  # this pooler would only roll it back
            with contextlib.suppress(ConnectionLost, asyncpg.PostgresError):
                await session.query(_END_OWN_SESSION)
        raise PresetRole(
            f"the pooler's session came with the role {role!r}, which the reset would drop for "
            "all its clients. Another client leaves it behind, or a connect_query sets it; "
            "for that, use ALTER ROLE ... SET role instead"
        )
    settings = ""
    with contextlib.suppress(asyncpg.InsufficientPrivilegeError):
        (settings,) = await session.query_values(_PRESETS, 1)
    await session.query("ROLLBACK")
    for name in {*settings.lower().split()} - {*map(str.lower, ours), "client_encoding"}:
        _warn_of_preset(str(session.host), name)


@functools.cache
def _warn_of_preset(host: str, name: str) -> None:
    logger.warning(
        "%s: the pooler's session came with %s set, which the reset drops. If a connect_query "
        "sets it, use ALTER ROLE ... SET or the pool's settings instead",
        host,
        name,
    )
