"""The setting `search_path`, as a list of names or in PostgreSQL's own syntax."""

import re
from collections.abc import Sequence
from typing import Self

from .dsn import is_text

_LONGEST_NAME = 63  # bytes; the server would cut a longer name, perhaps to another tenant's


class SchemaList(str):
    """The text of a `search_path` that was given as a list. Its first schema must be usable."""

    first: str

    @classmethod
    def of(cls, names: Sequence[object]) -> Self:
        checked = [_checked_schema(name) for name in names]
        if not checked:
            raise ValueError("settings: search_path is an empty list; name at least one schema")
        path = cls(", ".join('"' + name.replace('"', '""') + '"' for name in checked))
        path.first = checked[0]
        return path


def _checked_schema(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"settings: search_path must list str, not {type(name).__name__}")
    if not name or not is_text(name) or len(name.encode()) > _LONGEST_NAME:
        raise ValueError(
            f"settings: a name in search_path must have 1 to {_LONGEST_NAME} bytes, and no NUL"
        )
    if name == "$user":
        raise ValueError(
            "settings: PostgreSQL takes $user in search_path for the current user's schema, even "
            "in quotes. If you mean that, give search_path as a str"
        )
    return str.__str__(name)


def fold_unquoted(search_path: str) -> str:
    """As PostgreSQL reads it: ASCII capitals outside double quotes become lower case."""
    return re.sub(r'("[^"]*")|[A-Z]', lambda found: found[1] or found[0].lower(), search_path)


def refuse_folded_names(search_path: str) -> None:
    if not search_path.islower() and fold_unquoted(search_path) != search_path:
        raise ValueError(
            "settings: PostgreSQL would fold the unquoted capitals in search_path to lower case, "
            'and so read another schema. Give a list, as in {"search_path": ["Acme", "public"]}'
        )
