"""The calls that a transaction and the pool both have, on an open `TransactionState`."""

import functools
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

from trio.lowlevel import checkpoint

from .._protocol import messages
from .._session import run_script
from .._sql import Sql, resolve
from .._values import refuse_table
from .batch import Result, Statement, execute_many, run_batch
from .into import check_into, convert
from .state import TransactionState


async def fetch(
    state: TransactionState,
    method: str,
    sql: Sql,
    args: Sequence[Any],
    record_class: type | None,
    into: Callable[..., Any] | None,
) -> list[Any]:
    """All rows for `fetch`, and at most one for `fetchrow`."""
    if into is not None:
        check_into(into)
    rows = (await state.execute(method, sql, args, record_class))[0][0]
    return rows if into is None else await convert(rows, into)


async def execute(state: TransactionState, sql: Sql, args: Sequence[Any]) -> str:
    if not isinstance(sql, str):
        sql, args = resolve(sql, args)
    if not args:
        return await state.run("execute", sql, run_script, sql)
    ((_, tag, _, _),) = await state.execute("execute", sql, args)
    return messages.read_tag(tag)


async def repeat(
    state: TransactionState,
    method: str,
    sql: Sql,
    args: Iterable[Sequence[Any]],
    record_class: type | None,
) -> list[Any]:
    """`executemany` or `fetchmany`."""
    text, values = resolve(sql)
    if values:
        raise TypeError(f"{method} takes its values from its lists: use $1 in the template")
    refuse_table(args)
    step = functools.partial(execute_many, with_rows=method == "fetchmany")
    sets = len(args) if isinstance(args, Sized) else None
    return await state.run(method, text, step, text, args, record_class, sets=sets)


async def batch(state: TransactionState, statements: list[Statement]) -> list[Result]:
    texts = [statement.sql for statement in statements]
    if not statements:  # so nothing else would let other tasks run
        await checkpoint()
    return await state.run("batch", texts, run_batch, statements)
