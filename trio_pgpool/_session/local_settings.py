"""Settings that hold only inside a savepoint.

PostgreSQL undoes a local setting when its savepoint is rolled back, but not when it is released.
So the earlier values are read first, and set again before a release. They are read from the server,
because the transaction's own SQL may have changed them since BEGIN.
"""

from .._protocol import Commands, Flight, messages
from .._sql import quote_text
from .admission import admit
from .session import Session

# In the order in which to restore them. The others may need the earlier role's rights.
_ROLES = ("session_authorization", "role")
_READ = "SELECT coalesce(pg_catalog.current_setting($1, true), '')"


async def override_settings(
    session: Session, settings: dict[str, str], in_force: dict[str, str]
) -> tuple[dict[str, str], bool]:
    """Gives the earlier values, for `restore_settings`, and whether any of them has changed."""
    names = list(settings)
    if "session_authorization" in settings:  # which drops the role
        names.append("role")
    names = [name for name in _ROLES if name in names] + [n for n in names if n not in _ROLES]
    route = session.route
    if (rehearsal := route.rehearse_settings(settings)).request:
        await _send(session, names, rehearsal)
    change = route.change_settings(settings)
    if names[0] in _ROLES and "search_path" not in settings:
        change += route.require_schema(in_force)  # the new role might pass over it unseen
    read = b"".join(messages.command(route.on_primary(_READ), name) for name in names)
    values = [value for (value,) in await _send(session, names, change, around=read)]
    earlier, now = values[: len(names)], values[len(names) :]
    return dict(zip(names, earlier, strict=True)), earlier != now


async def restore_settings(session: Session, earlier: dict[str, str]) -> None:
    await _send(session, list(earlier), session.route.change_settings(earlier))


async def _send(
    session: Session, names: list[str], change: Commands, around: bytes = b""
) -> list[list[str]]:
    # The session must distrust its statements and plans just as if the user had run this.
    calls = ", ".join(f"set_config({quote_text(name)}, '', true)" for name in names)
    await admit(session, f"SELECT {calls}")
    preamble = session.take_preamble()
    request = preamble.request + around + change.request + around + messages.SYNC
    return (await session.ask("read", Flight(request, preamble, interruptible=True))).text_rows
