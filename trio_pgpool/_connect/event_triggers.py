"""Refuses a login whose event trigger leaves a role or settings on the session.

The first reset would drop them, and later transactions would run with the login's own rights.
They cannot be restored instead, since the server does not list custom settings. So we look for
their names in the trigger's routines, and then ask whether this session got any of them.
"""

import contextlib

import asyncpg

from .._protocol import commands, messages
from .._session import TO_DEFAULTS, Session
from .._sql import COMPUTED, settings_changed_by
from .server_info import BEGIN

_FIRST_VERSION = 17
_HAS_TRIGGER = """SELECT evtname FROM pg_catalog.pg_event_trigger
    WHERE evtevent = 'login' AND evtenabled <> 'D' ORDER BY 1"""
# The triggers' routines, and all whose names these have in them. A SQL-standard body has none.
_BODIES = r"""
    WITH RECURSIVE reached (body) AS (
        SELECT prosrc COLLATE "C" FROM pg_catalog.pg_proc
        JOIN pg_catalog.pg_event_trigger ON evtfoid = pg_proc.oid
        WHERE evtevent = 'login' AND evtenabled <> 'D'
        UNION SELECT coalesce(pg_catalog.pg_get_function_sqlbody(oid), prosrc)
        FROM reached, pg_catalog.regexp_matches(body, '(\w+)"?\s*\(', 'g') called
        JOIN pg_catalog.pg_proc ON proname IN (called[1]::name, lower(called[1])::name)
        WHERE oid >= 16384
    ) SELECT lower(body) FROM reached
"""
_VALUES = """SELECT name, pg_catalog.current_setting(name, true) FROM (
    SELECT pg_catalog.unnest(pg_catalog.string_to_array($1, ' '))
    UNION SELECT name FROM pg_catalog.pg_settings WHERE source = 'session') names (name)"""

# The word after SET in a body may also be a column of an UPDATE, or a part of a message.
_NOT_SETTINGS = """SELECT name FROM pg_catalog.unnest(pg_catalog.string_to_array($1, ' ')) name
    WHERE name !~ '[.]|^(|all|authorization|characteristics|names|schema|time|xml)$'
    AND pg_catalog.current_setting(name, true) IS NULL"""


async def refuse_state_from_login_triggers(session: Session, *, is_shared: bool) -> None:
    """A `ValueError` is a refusal that waiting will not mend."""
    if int(session.reported["server_version"][:2]) < _FIRST_VERSION:
        return
    triggers = await session.query(messages.command(_HAS_TRIGGER))
    if not triggers:
        return
    names = {COMPUTED}
    with contextlib.suppress(asyncpg.InsufficientPrivilegeError):
        bodies = await session.query(messages.command(_BODIES))
        names = {name for (body,) in bodies for name in settings_changed_by(body)}
        others = await session.query(messages.command(_NOT_SETTINGS, " ".join(names)))
        names -= {name for (name,) in others}
    # A pooler's session may have been reset since its login, and then shows nothing.
    if not (is_shared or COMPUTED in names):
        names = await _set_on_session(session, names)
    if names:
        raise ValueError(
            f"the login event trigger {', '.join(name for (name,) in triggers)} may set "
            f"{', '.join(sorted(name or 'any setting' for name in names))} for the session, which "
            "the reset after the first transaction would drop. Use ALTER ROLE ... SET, or "
            "open_pool's role= and settings=, in place of that trigger"
        )


async def _set_on_session(session: Session, candidates: set[str]) -> set[str]:
    custom = [name for name in candidates if "." in name]
    values = messages.command(_VALUES, " ".join([*custom, "role", "session_authorization"]))
    now, defaults = [
        {
            (name, value)
            for name, value in await session.query(
                BEGIN + first + values + commands.ROLLBACK.request
            )
        }
        for first in (b"", TO_DEFAULTS)
    ]
    return {name for name, _ in now - defaults}
