"""The column types that routines copy with %TYPE.

PL/pgSQL looks such a type up once in a session, and goes on rounding to it after the column has
changed. No command makes it look again, so the session must be replaced.
"""

import math
from collections.abc import Set

from .._protocol import messages
from .._sql import as_name
from . import queries
from .routines import Row


class CopiedTypes:
    def __init__(self) -> None:
        self.columns: Set[tuple[str, str]] = set()  # each with its table, in whatever schema
        self.tables: set[str] = set()  # as `SqlTraits.names` has them
        # From then on, the types must be checked again before a session serves.
        self.checked_until = math.inf
        self._types: dict[tuple[str, str], dict[str, str]] = {}  # in each schema

    def follow(self, columns: Set[tuple[str, str]]) -> None:
        if not columns <= self.columns:
            self.checked_until = -math.inf
        elif not columns:
            self.checked_until, self._types = math.inf, {}
        self.columns, self.tables = columns, {as_name(table) for table, _ in columns}

    def check_again_at(self, moment: float) -> None:
        self.checked_until = moment

    def question(self) -> bytes:
        if not self.columns:
            return b""
        tables, columns = zip(*self.columns, strict=True)
        return messages.command(queries.COLUMN_TYPES, queries.array(tables), queries.array(columns))

    def have_changed(self, rows: list[Row]) -> bool:
        """Take in the answer. A column that is new to us may have been copied and changed since."""
        earlier, self._types = self._types, {}
        for table, column, type_, schemas in rows:
            self._types.setdefault((table, column), {}).update(
                dict.fromkeys(schemas.split(), type_)
            )
        return any(
            column not in earlier
            or any(earlier[column].get(schema, now) != now for schema, now in types.items())
            for column, types in self._types.items()
        )
