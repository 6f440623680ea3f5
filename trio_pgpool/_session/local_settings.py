"""Settings that hold only inside a savepoint.

PostgreSQL undoes a local setting when its savepoint is rolled back, but not when it is released.
So the earlier values are read first, and set again before a release. They are read from the server,
because the transaction's own SQL may have changed them since BEGIN.
"""

from .._protocol import Flight, commands, messages
from .._sql import LONGEST_NAME, quote_name, quote_text
from .admission import admit
from .session import Session

# In the order in which to restore them. The others may need the earlier role's rights.
_ROLES = ("session_authorization", "role")
_READ = "SELECT coalesce(pg_catalog.current_setting($1, true), '')"
_RESET = "SELECT pg_catalog.set_config($1, NULL, true)"  # gives the default


async def override_settings(
    session: Session, settings: dict[str, str], in_force: dict[str, str]
) -> tuple[dict[str, str | None], bool]:
    """Gives the earlier values, for `restore_settings`, and whether any of them has changed.

    None stands for the default. An extension's setting reads as '' until its library is loaded,
    and may refuse that value afterwards.
    """
    names = list(settings)
    if "session_authorization" in settings:  # which drops the role
        names.append("role")
    names = [name for name in _ROLES if name in names] + [n for n in names if n not in _ROLES]
    route = session.route
    change = route.change_settings(settings)
    if names[0] in _ROLES and "search_path" not in settings:
        change += route.require_schema(in_force)  # the new role might pass over it unseen
    custom = [name for name in names if "." in name and len(name.encode()) <= LONGEST_NAME]
    read = b"".join(messages.command(route.on_primary(_READ), name) for name in names)
    reset = b"".join(messages.command(route.on_primary(_RESET), name) for name in custom)
    rows = await _send(session, names, read + reset + change.request + read)
    values = (value for (value,) in rows)
    earlier, defaults, now = ({n: next(values) for n in part} for part in (names, custom, names))
    to_restore = {n: None if value == defaults.get(n) else value for n, value in earlier.items()}
    return to_restore, earlier != now


async def restore_settings(session: Session, earlier: dict[str, str | None]) -> None:
    values = {name: value for name, value in earlier.items() if value is not None}
    change = session.route.change_settings(values)
    for name in earlier.keys() - values.keys():
        change += commands.command(f"SET LOCAL {quote_name(name)} TO DEFAULT")
    await _send(session, list(earlier), change.request)


async def _send(session: Session, names: list[str], change: bytes) -> list[list[str]]:
    # The session must distrust its statements and plans just as if the user had run this.
    calls = ", ".join(f"set_config({quote_text(name)}, '', true)" for name in names)
    await admit(session, f"SELECT {calls}")
    preamble = session.take_preamble()
    request = preamble.request + change + messages.SYNC
    return (await session.ask("read", Flight(request, preamble, interruptible=True))).text_rows
