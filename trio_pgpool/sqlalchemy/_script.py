"""Text that psycopg2 takes in one call: several statements, and BEGIN or COMMIT among them."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from trio_pgpool import Statement

from .._sql import split_script, tokens
from .._steps import ITEMS_PER_STEP, Steps

Control: TypeAlias = Literal[
    "begin", "commit", "rollback", "commit and chain", "rollback and chain"
]

_CONTROLS: dict[tuple[str, ...], Control] = {
    ("commit",): "commit",
    ("commit", "and", "no", "chain"): "commit",
    ("commit", "and", "chain"): "commit and chain",
    ("rollback",): "rollback",
    ("rollback", "and", "no", "chain"): "rollback",
    ("rollback", "and", "chain"): "rollback and chain",
}
_ENDINGS = {"commit": "commit", "end": "commit", "rollback": "rollback", "abort": "rollback"}


def is_one_query(sql: str) -> bool:
    """Is it plain to see, without lexing, that this is no script and ends no transaction?"""
    return sql.startswith(("SELECT ", "INSERT ", "UPDATE ", "DELETE ")) and ";" not in sql


def statements_of(sql: str, args: Sequence[Any]) -> Steps[list[Statement]]:
    """Each has those of the script's arguments that it uses."""
    parts = yield from split_script(sql)
    if len(parts) < 2:
        return [Statement(sql, args)]
    statements = []
    for part in parts:
        statements.append((yield from _renumbered(part, args)) if args else Statement(part))
        if not len(statements) % ITEMS_PER_STEP:
            yield
    return statements


def _renumbered(sql: str, args: Sequence[Any]) -> Steps[Statement]:
    """The server wants a statement's parameters numbered from $1, without a gap."""
    new_numbers: dict[int, int] = {}
    pieces, done = [], 0
    for count, (kind, start, end) in enumerate(tokens(sql), 1):
        if kind == "parameter" and 0 < (number := int(sql[start + 1 : end])) <= len(args):
            pieces += [sql[done:start], f"${new_numbers.setdefault(number, len(new_numbers) + 1)}"]
            done = end
        if not count % ITEMS_PER_STEP:
            yield
    return Statement("".join(pieces) + sql[done:], [args[number - 1] for number in new_numbers])


def first_words(sql: str, count: int) -> list[str]:
    words = (
        sql[start:end].lower()
        for kind, start, end in tokens(sql)
        if kind != "comment" and sql[start] != ";"
    )
    return list(itertools.islice(words, count))


def control_of(statement: Statement) -> Control | None:
    """How it begins or ends a transaction. ROLLBACK TO and COMMIT PREPARED do neither."""
    command = "".join(first_words(statement.sql, 1))
    if command in ("begin", "start"):
        return "begin"
    if command not in _ENDINGS:
        return None
    rest = [
        word for word in first_words(statement.sql, 6)[1:] if word not in ("work", "transaction")
    ]
    return _CONTROLS.get((_ENDINGS[command], *rest))
