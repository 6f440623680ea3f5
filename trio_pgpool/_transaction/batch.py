"""Many statements in one call: batches, and `executemany`."""

import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import asyncpg

from .._config import check_flag
from .._errors import RowCountError
from .._sql import Sql, resolve
from .._steps import ITEMS_PER_STEP, Steps
from .._wire import Column, Notice, Pipeline, Session, prepare
from .rows import detached


class _Result(NamedTuple):
    rows: list[asyncpg.Record]
    """Empty for a statement that returns none."""
    status: str
    """The command tag, such as ``"UPDATE 3"``."""
    notices: list[asyncpg.PostgresLogMessage]
    """What the server said while it ran: the last 10,000 notices."""


class Result(_Result):
    """What one statement of a batch gave. It unpacks as ``rows, status, notices``."""

    columns: tuple[Column, ...] = ()
    """Each column's ``name`` and ``type_oid``, also when there is no row."""


@dataclass(frozen=True, init=False)
class Statement:
    """One statement of a batch.

    Args:
        sql: A single statement, or a template string.
        args: The values of ``$1``, ``$2`` and so on.
        one_row: Roll the batch back with :exc:`RowCountError` unless the statement returns or
            changes exactly one row.
    """

    sql: str
    args: Sequence[Any] = field(repr=False)
    one_row: bool

    def __init__(self, sql: Sql, args: Sequence[Any] = (), one_row: bool = False) -> None:
        if type(args) is not tuple:
            if isinstance(args, str | bytes | Mapping | Set) or not isinstance(args, Iterable):
                raise TypeError(f"args must be a tuple or a list, not {type(args).__name__}")
            args = tuple(args)
        if not isinstance(sql, str):
            sql, args = resolve(sql, args)
            if not isinstance(sql, str):
                raise TypeError(f"sql must be a str, not {type(sql).__name__}")
        if one_row is not False:
            check_flag("one_row", one_row)
        fields = self.__dict__  # past the frozen class's __setattr__
        fields["sql"], fields["args"], fields["one_row"] = sql, tuple(args), one_row


def _check_row_count(statement: Statement, result: Result, position: int) -> None:
    tail = result.status.rpartition(" ")[2]
    count = int(tail) if tail.isdigit() else len(result.rows)
    if count != 1:
        raise RowCountError(
            f"statement {position} of the batch gave {count} rows instead of one, "
            f"so the batch was rolled back: {statement.sql[:200]}"
        )


def check_statements(statements: Iterable[Statement], copy: bool = False) -> Steps[list[Statement]]:
    """With `copy`, the caller's later changes to an argument do not reach them."""
    if isinstance(statements, str | Statement):
        raise TypeError("statements must be a list of Statement, not a single one")
    checked = []
    for statement in statements:
        if not isinstance(statement, Statement):
            raise TypeError(f"statements must hold Statement, not {type(statement).__name__}")
        if copy:
            args = detached(tuple(statement.args), range(len(statement.args)))
            if any(map(operator.is_not, args, statement.args)):
                statement = Statement(statement.sql, args, statement.one_row)
                yield  # the copy may have been large
        checked.append(statement)
        if not len(checked) % ITEMS_PER_STEP:
            yield
    return checked


async def execute_many(
    session: Session,
    sql: str,
    argument_lists: Iterable[Sequence[Any]],
    record_class: type | None,
    with_rows: bool,
    is_last: bool = False,
) -> list[Any]:
    rows: list[Any] = []
    pipeline = Pipeline(session, (lambda found, *_: rows.extend(found)) if with_rows else None)
    statement = None
    for number, args in enumerate(argument_lists):
        if type(args) is not tuple and (
            isinstance(args, str | bytes | Mapping) or not hasattr(args, "__getitem__")
        ):
            raise TypeError(f"item {number} is a {type(args).__name__}, not a list of arguments")
        try:
            if statement is None:
                statement = await pipeline.add(sql, args, record_class)
            else:
                statement = await pipeline.repeat(statement, args, record_class)
        except Exception as error:
            error.add_note(f"at item {number} of the arguments, counting from 0")
            raise
    if statement is None:
        await prepare(session, sql, record_class, keep=False)  # bad SQL is still an error
    await pipeline.flush(is_last)
    return rows


async def run_batch(
    session: Session, statements: Sequence[Statement], is_last: bool = False
) -> list[Result]:
    results: list[Result] = []

    def on_result(
        rows: list[Any], status: str, notices: list[Notice], columns: tuple[Column, ...]
    ) -> None:
        result = Result(rows, status, notices)
        result.columns = columns
        if (statement := statements[len(results)]).one_row:
            _check_row_count(statement, result, len(results))
        results.append(result)

    pipeline = Pipeline(session, on_result)
    await pipeline.add_batch([(statement.sql, statement.args) for statement in statements])
    await pipeline.flush(is_last)
    return results
