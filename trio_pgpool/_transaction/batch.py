"""Many statements in one call: batches, and `executemany`."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import asyncpg
from trio.lowlevel import checkpoint

from .._config import check_flag
from .._errors import RowCountError
from .._protocol import BatchNotices, Column, Notice, messages
from .._session import Execution, Outcome, Repetition, Session, TakeArguments
from .._sql import Sql, resolve
from .._steps import ITEMS_PER_STEP, Steps
from .rows import as_tuples, detached, take_unchanging


class _Result(NamedTuple):
    rows: list[asyncpg.Record]
    """Empty for a statement that returns none."""
    status: str
    """The command tag, such as ``"UPDATE 3"``."""
    notices: list[asyncpg.PostgresLogMessage]
    """The server's notices. A batch keeps its last 10,000, and each statement's last."""


class Result(_Result):
    """What one statement of a batch gave. It unpacks as ``rows, status, notices``."""

    columns: tuple[Column, ...] = ()
    """Each column's ``name`` and ``type_oid``, also when there is no row."""

    @classmethod
    def of(
        cls, rows: list[Any], status: str, notices: list[Notice], columns: tuple[Column, ...]
    ) -> "Result":
        """:meta private:"""
        result = cls._make((rows, status, notices))
        result.columns = columns
        return result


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


def _check_row_count(statement: Statement, outcome: Outcome, position: int) -> None:
    rows, tag, _, _ = outcome
    tail = messages.read_tag(tag).rpartition(" ")[2]
    count = int(tail) if tail.isdigit() else len(rows)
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


def _argument_taker(argument_lists: Iterable[Sequence[Any]]) -> TakeArguments:
    remaining, taken = iter(argument_lists), 0

    def take(count: int) -> list[Any]:
        nonlocal taken
        some: list[Any] = []
        if type(argument_lists) in (list, tuple):
            some += itertools.islice(remaining, count)
        else:
            take_unchanging(remaining, some, min(count, ITEMS_PER_STEP))
        if (tuples := as_tuples(some)) is None:
            for number, args in enumerate(some, taken):
                if isinstance(args, str | bytes | Mapping) or not hasattr(args, "__getitem__"):
                    kind = type(args).__name__
                    raise TypeError(f"item {number} is a {kind}, not a list of arguments")
        taken += len(some)
        return tuples or some

    return take


async def execute_many(
    session: Session,
    sql: str,
    argument_lists: Iterable[Sequence[Any]],
    record_class: type | None,
    *,
    with_rows: bool,
) -> list[Any]:
    repetition = Repetition(sql, lambda: _argument_taker(argument_lists), with_rows=with_rows)
    can_restart = type(argument_lists) in (list, tuple)
    return await repetition.rows(session, record_class, can_restart=can_restart)


class _Batch(Execution):
    def __init__(self) -> None:
        self.notices = BatchNotices()


class _CountedOutcomes(list[Outcome]):
    """It raises at the first `one_row` statement that has missed, before any later flight."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self._statements = statements

    def append(self, outcome: Outcome) -> None:
        if (statement := self._statements[len(self)]).one_row:
            _check_row_count(statement, outcome, len(self))
        super().append(outcome)


async def run_batch(session: Session, statements: Sequence[Statement]) -> list[Result]:
    session.expect_batch(len(statements))
    requests = [(statement.sql, statement.args) for statement in statements]
    counts_rows = any(map(operator.attrgetter("one_row"), statements))
    outcomes = _CountedOutcomes(statements) if counts_rows else []
    await _Batch().run(session, requests, None, outcomes)
    results: list[Result] = []
    for rows, tag, statement, notices in outcomes:
        columns = statement.description.columns
        results.append(Result.of(rows, messages.read_tag(tag), notices or [], columns))
        if not len(results) % (10 * ITEMS_PER_STEP):
            await checkpoint()
    return results
