"""Rows into a table, by COPY."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from operator import length_hint
from typing import Any, TypeAlias

import asyncpg

from .._asyncpg import BUILT_IN_NAMES
from .._protocol import Column, Flight, messages
from .._session import Session, describe_afresh
from .._sql import quote_names, quote_text
from .._steps import run_steps
from .._values import ArraysEncoder, BadRow, CopyEncoder, Row
from . import copy

# Encodes so many more rows, and counts them: they are fewer only at the end.
Take: TypeAlias = Callable[[int], Awaitable[tuple[bytes, int]]]
# Makes that from the number of columns, and a function that encodes rows.
MakeTake: TypeAlias = Callable[[int, Callable[[Iterable[Row]], bytes]], Take]

_IMMUTABLE_TYPES = frozenset(
    {"bool", "int2", "int4", "int8", "float4", "float8", "numeric", "text", "varchar", "bpchar"}
    | {"date", "time", "timetz", "timestamp", "timestamptz", "interval", "uuid", "inet", "cidr"}
)
_GENERATED = """
    SELECT attname FROM pg_catalog.pg_attribute
    WHERE attrelid = {}::pg_catalog.regclass AND attgenerated <> '' AND NOT attisdropped
"""

# Rows are encoded a little at a time, so that other tasks never wait long.
_FIRST_ROWS = 32
_MOST_ROWS = 1000
_BYTES_AT_ONCE = 64 * 1024
_MOST_ENCODERS = 32  # that a session remembers


def _first_count(rows: Sequence[Any]) -> int:
    """How many rows to encode in the first step: only one, unless they are seen to be short."""
    try:
        size = sum(map(length_hint, itertools.chain.from_iterable(rows[:_FIRST_ROWS])))
    except Exception:  # encoding them will say what is wrong
        return 1
    return _FIRST_ROWS if size <= _BYTES_AT_ONCE else 1


class Destination:
    """Columns of a table, and the COPY that fills them. Without names, all that can be written."""

    def __init__(self, quoted_table: str, names: Sequence[str], where: str | None) -> None:
        self.table, self.names = quoted_table, names
        self._select = f"SELECT {quote_names(names) or '*'} FROM {quoted_table}"
        self._condition = f" WHERE {where}" if where else ""

    async def mutable_columns(self, session: Session) -> list[int]:
        """The positions of the columns that could be given a list, a dict or the like."""
        custom = session.codec.registry.custom  # whose codecs may take any object
        return [
            position
            for position, (_, oid) in enumerate(await self.describe(session))
            if oid in custom or BUILT_IN_NAMES.get(oid) not in _IMMUTABLE_TYPES
        ]

    async def write(self, session: Session, make_take: MakeTake, rows: Sequence[Any] | None) -> str:
        """`rows` are those that will be taken, if they are all at hand."""
        first = 1 if rows is None else _first_count(rows)
        is_small = rows is not None and len(rows) <= first == _FIRST_ROWS
        if is_small and (tag := await self._write_as_before(session, make_take)):
            return tag
        encoder = CopyEncoder(session.codec, await self.describe(session))

        def encode(rows: Iterable[Row]) -> bytes:
            session.check_usable()  # it may have broken while a row was awaited
            return encoder.encode(rows)

        take = make_take(len(encoder.columns), encode)
        if is_small:
            data, _ = await take(_FIRST_ROWS)
            whole = encoder.header + data + encoder.trailer
            tag = await copy.copy_bytes(session, self._sql(encoder), whole)
            await self.confirm_fields(session, encoder)
            self._remember(session, encoder)
            return tag
        reply = await copy.start(session, "start copy", self._sql(encoder))
        return await self._send(session, encoder, reply, take, first)

    async def _write_as_before(self, session: Session, make_take: MakeTake) -> str | None:
        """For a few rows, by the last COPY's encoder. None if the columns must be described first.

        Only a transaction's first call can be undone and made again.
        """
        if session.executions:
            return None
        session.drop_stale_statements()
        if (encoder := session.codec.row_encoders.pop(self._select, None)) is None:
            return None
        try:
            data, _ = await make_take(len(encoder.columns), encoder.encode)(_FIRST_ROWS)
        except Exception:  # perhaps only for the former types; if not, it will be raised again
            return None
        whole, sql = encoder.header + data + encoder.trailer, self._sql(encoder)
        tag = await copy.copy_if_unchanged(session, sql, whole, self._select, encoder.columns)
        if tag is not None:
            self._remember(session, encoder)
        return tag

    def _remember(self, session: Session, encoder: CopyEncoder) -> None:
        """Unless a description would miss a change, as of a row type or a generated column."""
        encoders = session.codec.row_encoders
        if self.names and encoder.binary and not (encoder.row_types or session.pooled):
            encoders[self._select] = encoder
            if len(encoders) > _MOST_ENCODERS:
                del encoders[next(iter(encoders))]

    async def write_again(self, session: Session, rows: list[Row]) -> str:
        """For a session that runs no other COPY. Saves a round trip, but may find it stale."""
        codec = session.codec
        encoder: CopyEncoder | None = codec.row_encoders.pop(self, None)
        if encoder is None or encoder.row_types:  # a description does not show their fields
            encoder = CopyEncoder(codec, await self.describe(session))
        await run_steps(encoder.choose_format(rows))
        sql = self._sql(encoder)
        # The COPY starts in the same write, but gets no data unless its columns are as expected.
        before = session.take_preamble()
        request = before.request + messages.describe(self._select) + messages.SYNC
        check = Flight(request, before, interruptible=True)
        reply = Flight(messages.query(sql), interruptible=True)
        await session.send("start copy", check, reply).wait()
        described = b"".join(session.check(check, sql).walked.descriptions[0])
        if list(messages.read_description(described).columns) != encoder.columns:
            raise self._changed()
        remaining, done = iter(rows), 0

        async def take(count: int) -> tuple[bytes, int]:
            nonlocal done
            some = list(itertools.islice(remaining, count))
            try:
                data = encoder.encode_list(some)
            except BadRow as bad:
                raise bad.after(done) from None
            done += len(some)
            return data, len(some)

        tag = await self._send(session, encoder, reply, take, _first_count(rows))
        codec.row_encoders[self] = encoder
        return tag

    async def describe(self, session: Session) -> list[Column]:
        """The columns' types now. The server would take a former type's bytes for a value."""
        columns = (await describe_afresh(session, self._select)).description.columns
        if self.names:
            return list(columns)
        question = messages.query(_GENERATED.format(quote_text(self.table)))
        generated = (await session.look_up(question)).text_rows
        return [column for column in columns if [column.name] not in generated]

    async def confirm_fields(self, session: Session, encoder: CopyEncoder | ArraysEncoder) -> None:
        """After a write. The lock on a table does not keep its columns' row types from changing."""
        if encoder.row_types:
            oids = [oid for _, oid in await self.describe(session)]
            now = session.codec.registry.row_types(oids)
            if [[*one.fields.items()] for one in now] != [
                [*one.fields.items()] for one in encoder.row_types
            ]:
                raise self._changed()

    def _changed(self) -> Exception:
        return asyncpg.InvalidCachedStatementError(f"{self.table}'s columns have changed")

    def _sql(self, encoder: CopyEncoder) -> str:
        names = quote_names([column.name for column in encoder.columns])
        form = "binary" if encoder.binary else "text"
        target = f"{self.table} ({names})" if names else self.table
        return f"COPY {target} FROM STDIN (FORMAT {form}){self._condition}"

    async def _send(
        self, session: Session, encoder: CopyEncoder, reply: Flight, take: Take, count: int
    ) -> str:
        """Encodes `count` rows while the COPY starts. If this raises, `recover` ends the COPY."""
        stream, sql = session.stream, self._sql(encoder)
        unsent, copied = encoder.header, 0

        async def started() -> None:
            if not reply.walked.streamed:
                await reply.wait()

        async def finish(data: bytes) -> int:
            await started()
            return int((await copy.finish(session, reply, sql, data)).removeprefix("COPY "))

        is_last = False
        while not is_last and session.state == "copying":  # the server may refuse a row early
            was_binary, trailer, size_before = encoder.binary, encoder.trailer, encoder.binary_size
            data, taken = await take(count)
            is_last, size = taken < count, len(data)
            if was_binary and not encoder.binary:  # a COPY has one format, so a second follows
                split = encoder.binary_size - size_before
                copied = await finish(unsent + data[:split] + trailer)
                unsent, data = b"", data[split:]
                sql = self._sql(encoder)
                reply = await copy.start(session, "start copy", sql)
            unsent += data + encoder.trailer if is_last else data
            if not is_last:
                if len(unsent) >= _BYTES_AT_ONCE // 2:
                    await started()
                    if not reply.settled:
                        copy.send_data(session, unsent)
                    unsent = b""
                count = max(1, min(_MOST_ROWS, count * _FIRST_ROWS, count * _BYTES_AT_ONCE // size))
                await stream.drain()
        try:
            copied += await finish(unsent)
        except asyncpg.PostgresError as error:
            if copied:
                error.add_note(f"the server's line numbers leave out the first {copied} records")
            raise
        await self.confirm_fields(session, encoder)
        return f"COPY {copied}"
