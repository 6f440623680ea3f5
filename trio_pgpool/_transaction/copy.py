"""A transaction's COPY methods."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from .. import _bulk
from .._config import check_no_timeout
from .._session import Session
from .._sql import Sql, quote_names, quote_table, resolve
from .copy_io import (
    CopyInOptions,
    CopyOutOptions,
    Output,
    Records,
    Source,
    reading,
    row_taker,
    writing,
)
from .state import TransactionState


class CopyMethods:
    __slots__ = ("_state",)

    _state: TransactionState

    async def copy_from_table(
        self,
        table_name: str,
        *,
        output: Output,
        columns: Iterable[str] | None = None,
        schema_name: str | None = None,
        timeout: None = None,
        **options: Unpack[CopyOutOptions],
    ) -> str:
        """COPY a table to a path, a binary file or a Trio-async function of ``bytes``.

        The options are ``format``, ``delimiter``, ``null``, ``header``, ``quote``, ``escape``,
        ``force_quote`` and ``encoding``. A slow ``output`` holds the server back.
        """
        table = _target(table_name, schema_name, columns)
        check_no_timeout(timeout)
        _check_names(options, CopyOutOptions)
        step = _copy_out
        return await self._state.run("copy_from_table", None, step, table, output, options)

    async def copy_from_query(
        self,
        sql: Sql,
        /,
        *args: Any,
        output: Output,
        timeout: None = None,
        **options: Unpack[CopyOutOptions],
    ) -> str:
        """Like :meth:`copy_from_table`, for the result of a query."""
        check_no_timeout(timeout)
        _check_names(options, CopyOutOptions)
        step, (text, values) = _copy_query_out, resolve(sql, args)
        return await self._state.run("copy_from_query", text, step, text, values, output, options)

    async def copy_to_table(
        self,
        table_name: str,
        *,
        source: Source,
        columns: Iterable[str] | None = None,
        schema_name: str | None = None,
        where: Sql | None = None,
        timeout: None = None,
        **options: Unpack[CopyInOptions],
    ) -> str:
        """COPY a path, a binary file, ``bytes`` or a Trio-async iterable of them into a table.

        The options are ``format``, ``freeze``, ``delimiter``, ``null``, ``header``, ``quote``,
        ``escape``, ``force_not_null``, ``force_null`` and ``encoding``. ``where`` is SQL. A slow
        server holds ``source`` back.
        """
        table = _target(table_name, schema_name, columns)
        check_no_timeout(timeout)
        _check_names(options, CopyInOptions)
        step, where = _copy_in, _condition(where)
        return await self._state.run("copy_to_table", None, step, table, source, options, where)

    async def copy_records_to_table(
        self,
        table_name: str,
        *,
        records: Records,
        columns: Iterable[str] | None = None,
        schema_name: str | None = None,
        where: Sql | None = None,
        timeout: None = None,
    ) -> str:
        """COPY rows from an iterable, or a Trio-async one, into a table.

        Without ``columns``, a row has a value for each column that is not generated.
        """
        check_no_timeout(timeout)
        into = destination(table_name, schema_name, columns, _condition(where))
        take = functools.partial(row_taker, records)
        at_hand = records if type(records) is list or type(records) is tuple else None
        return await self._state.run("copy_records_to_table", None, into.write, take, at_hand)


def destination(
    table: str, schema: str | None, columns: Iterable[str] | None, where: str | None = None
) -> _bulk.Destination:
    return _bulk.Destination(quote_table(table, schema), column_names(columns), where)


def column_names(columns: Iterable[str] | None) -> list[str]:
    """Checked, and in a list: a generator can be read only once."""
    if isinstance(columns, str | set | frozenset):
        quote_names(columns)  # type: ignore[arg-type]  # which says what is wrong with these
    names = [] if columns is None else list(columns)
    quote_names(names)
    return names


def _condition(where: Sql | None) -> str:
    text, values = resolve(where or "")
    if values:
        raise ValueError(
            "where: COPY takes no parameters, so a template here may hold only {name:i}. Filter "
            "the rows before you send them"
        )
    return text


def _target(table: str, schema: str | None, columns: Iterable[str] | None) -> str:
    names = column_names(columns)
    return quote_table(table, schema) + (f" ({quote_names(names)})" if names else "")


def _copy_from(target: str, options: Mapping[str, Any], where: str | None) -> str:
    condition = f" WHERE {where}" if where else ""
    return f"COPY {target} FROM STDIN {_bulk.format_options(options)}{condition}"


async def _copy_out(session: Session, what: str, output: Output, options: Mapping[str, Any]) -> str:
    async with writing(output) as write:
        sql = f"COPY {what} TO STDOUT {_bulk.format_options(options)}"
        return await _bulk.copy_out(session, sql, write)


async def _copy_query_out(
    session: Session, sql: str, args: Sequence[Any], output: Output, options: Mapping[str, Any]
) -> str:
    return await _copy_out(session, await _bulk.copyable_query(session, sql, args), output, options)


async def _copy_in(
    session: Session,
    target: str,
    source: Source,
    options: Mapping[str, Any],
    where: str | None,
) -> str:
    sql = _copy_from(target, options, where)
    if isinstance(source, bytes | bytearray | memoryview):
        return await _bulk.copy_bytes(session, sql, source)
    async with reading(source) as data:
        return await _bulk.copy_in(session, sql, data)


def _check_names(options: Mapping[str, object], allowed: type) -> None:
    for name in options.keys() - allowed.__annotations__.keys():
        raise TypeError(f"COPY got an unexpected keyword argument {name!r}")
