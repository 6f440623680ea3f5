"""Rows into a table that may have their keys already.

COPY has no ON CONFLICT. So each column travels as an array, in an INSERT that makes rows of them
again. Unlike a temporary table, that needs no privilege and leaves nothing in the catalog.

One statement cannot update a row twice, and runs its AFTER triggers only at its end. Where that
matters, each row is a statement of its own, and many of those travel together.
"""

from collections.abc import Sequence

from .._protocol import Step, messages
from .._session import Session, admit, flight_of_writes, take_id
from .._sql import quote_name, quote_names
from .._values import ArraysEncoder, BadRow, Row
from .copy_rows import Destination
from .upsert_target import UpsertTarget, find_target, look_up

_TYPE_NAMES = "SELECT pg_catalog.format_type(pg_catalog.unnest(ARRAY[{}]::pg_catalog.oid[]), -1)"

# Rows are encoded a little at a time, so that other tasks never wait long.
_FIRST_ROWS = 500
_MOST_ROWS = 2500
_BYTES_AT_ONCE = 256 * 1024
_FIRST_STEP = Step(messages.PARSE_COMPLETE + messages.BIND_COMPLETE)
_LATER_STEP = Step(messages.BIND_COMPLETE)


class Upsert:
    target: UpsertTarget

    def __init__(self, into: Destination, key: Sequence[str], *, update: bool) -> None:
        self._into, self._key, self._update = into, key, update

    async def find_target(self, session: Session) -> None:
        """Call this before the first `write`."""
        self.target = await find_target(session, self._into, self._key, update=self._update)

    async def write(self, session: Session, rows: list[Row], *, row_by_row: bool) -> None:
        encoder, types = await self._encoder(session)
        sql = self._sql(types, encoder.as_text, row_by_row=row_by_row)
        await admit(session, sql)
        done, count, reply = 0, _FIRST_ROWS, None
        while reply is None or done < len(rows):
            some = rows[done : done + count]
            try:  # while the server works on those before
                arguments = encoder.encode_each(some) if row_by_row else [encoder.encode_list(some)]
            except BadRow as bad:
                raise bad.after(done) from None
            if reply is not None:
                await reply.wait()
                take_id(session, session.check(reply, sql))
            data = messages.parse(sql) + b"".join(map(_execution, arguments))
            steps = [_FIRST_STEP, *[_LATER_STEP] * (len(arguments) - 1)] if arguments else []
            flight = flight_of_writes(session, session.take_preamble(), data, steps)
            reply = session.send("execute", flight)
            done += len(some)
            count = max(1, min(_MOST_ROWS, len(some) * _BYTES_AT_ONCE // len(data)))
        await reply.wait()
        take_id(session, session.check(reply, sql))
        await self._into.confirm_fields(session, encoder)

    async def _encoder(self, session: Session) -> tuple[ArraysEncoder, list[str]]:
        """For the columns as they are now, with the names of their types."""
        codec, target = session.codec, self.target
        columns = await self._into.describe(session)
        kept: tuple[ArraysEncoder, list[str]] | None = codec.row_encoders.get(self)
        if kept is None or kept[0].columns != columns or kept[0].row_types:
            key = [column.position for column in target.key] if target.may_drop_replaced else []
            encoder = ArraysEncoder(codec, columns, key)
            oids = ", ".join(str(oid) for _, oid in columns)
            types = [name for (name,) in await look_up(session, _TYPE_NAMES.format(oids))]
            kept = codec.row_encoders[self] = encoder, types
        return kept

    def _action(self) -> str:
        """A row that is delivered again leaves no dead version. `*<>` compares any type's bytes."""
        if not (names := [quote_name(name) for name in self.target.updated]):
            return "NOTHING"
        old, new = (", ".join(f"{row}.{name}" for name in names) for row in ("present", "excluded"))
        return (
            f"UPDATE SET ({', '.join(names)}) = ROW({new}) "
            f"WHERE ROW({old})::pg_catalog.record *<> ROW({new})::pg_catalog.record"
        )

    def _sql(self, types: list[str], as_text: list[bool], *, row_by_row: bool) -> str:
        values = []
        for number, (name, is_text) in enumerate(zip(types, as_text, strict=True), 1):
            parameter = f"${number}::{'pg_catalog.text' if is_text else name}"
            value = parameter if row_by_row else f"pg_catalog.unnest({parameter}[])"
            values.append(f"{value}::{name}" if is_text else value)
        return (
            f"INSERT INTO {self._into.table} AS present ({quote_names(self._into.names)}) "
            f"OVERRIDING SYSTEM VALUE SELECT {', '.join(values)} "
            f"ON CONFLICT {self.target.conflict} DO {self._action()}"
        )


def _execution(arguments: bytes) -> bytes:
    """The portal and the statement have no names, and no format is asked for results."""
    return messages.message(b"B", b"\0\0" + arguments + b"\0\0") + messages.EXECUTE
