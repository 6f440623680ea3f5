"""A transaction's settings as SET commands, for where `set_config` will not do."""

import re
from collections.abc import Iterable

from .._protocol import Commands, commands
from .._sql import LONGEST_NAME, quote_text

# Phrased to return no row, so that their reply is always the same.
SET_LOCAL = "SELECT WHERE pg_catalog.set_config($1, $2, true) IS NULL"
SET_SESSION = "SELECT WHERE pg_catalog.set_config($1, $2, false) IS NULL"

# SET quotes each of its arguments for these, and so would take a whole list for one name.
_LISTS = ("search_path", "temp_tablespaces", "local_preload_libraries", "session_preload_libraries")
_SPACE = r" \t\n\r\f\v"
_ITEM = rf'[{_SPACE}]*+(?:"((?>[^"]|"")*+)"|([^",{_SPACE}][^,{_SPACE}]*+))[{_SPACE}]*+'


def in_order(settings: dict[str, str]) -> Iterable[tuple[str, str]]:
    if "transaction_timeout" in settings:
        # Where the role has one too, BEGIN has started its timer, and only 0 stops that.
        return [("transaction_timeout", "0"), *settings.items()]
    return settings.items()


def set_commands(settings: dict[str, str], *, is_local: bool) -> Commands:
    """They do what `set_config` would, but take no snapshot, and show the values in their SQL."""
    return commands.join(_set(name, value, is_local) for name, value in in_order(settings))


def _set(name: str, value: str, is_local: bool) -> Commands:
    parts = name.split(".")
    if any(len(part.encode()) > LONGEST_NAME for part in parts):
        raise ValueError(f"settings: a part of {name} is longer than {LONGEST_NAME} bytes")
    items = _split_list(name, value) if name in _LISTS else [value]
    if items is None:  # the server will refuse it in its own words
        return commands.command(SET_LOCAL, name, value)
    quoted = ".".join('"' + part.replace('"', '""') + '"' for part in parts)
    verb = "SET LOCAL" if is_local else "SET"
    return commands.command(f"{verb} {quoted} TO {', '.join(map(quote_text, items))}")


def _split_list(name: str, value: str) -> list[str] | None:
    """The names in a list, as the server reads them; None if it would not."""
    if re.fullmatch(f"[{_SPACE}]*", value):
        return [""]  # SET cannot say "no name", and no schema has an empty one
    if not re.fullmatch(f"{_ITEM}(?>,{_ITEM})*+", value):
        return None
    folds = not name.endswith("_libraries")
    return [
        quoted.replace('""', '"') or (bare.encode().lower().decode() if folds else bare)
        for quoted, bare in re.findall(f"{_ITEM}(?:,|$)", value)
    ]
