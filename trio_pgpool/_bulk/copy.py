"""COPY in both directions, with back-pressure."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import asyncpg

from .._protocol import Column, Flight, messages
from .._session import (
    PARSED_AND_BOUND,
    Event,
    Execution,
    Session,
    admit,
    describe_afresh,
    finish_writing,
    flight_of_writes,
    question_alone,
    send_alone,
    standard_strings,
    take_id,
)
from .._sql import SqlTraits, as_subquery, quote_names, quote_text
from .._steps import run_steps

_PIECE = 256 * 1024


def format_options(options: Mapping[str, Any]) -> str:
    """The option list of a COPY, from asyncpg's keyword arguments."""
    parts = []
    for name, value in options.items():
        if value is None or (value is False and name.startswith("force_")):
            continue
        if name.startswith("force_"):
            value = "*" if value is True else f"({quote_names(value)})"
        elif not isinstance(value, bool):
            value = quote_text(str(value))
        parts.append(f"{name.upper()} {value}")
    return f"({', '.join(parts)})" if parts else ""


async def copyable_query(session: Session, sql: str, args: Sequence[Any]) -> str:
    """A query as COPY takes it: in parentheses, and with no parameters."""
    _refuse_script(await admit(session, sql))
    literals = await _literals(session, sql, args) if args else []
    if literals or ";" in sql:
        sql = await run_steps(as_subquery(sql, literals, standard_strings(session)))
    return f"({sql}\n)"  # the line break ends a comment at the end of the query


async def _literals(session: Session, sql: str, args: Sequence[Any]) -> list[str]:
    """Have the server turn each argument into a typed literal."""
    oids = (await describe_afresh(session, sql)).description.parameters
    if len(oids) != len(args):
        raise asyncpg.InterfaceError(f"the query takes {len(oids)} arguments, not {len(args)}")
    naming = "SELECT pg_catalog.format_type(pg_catalog.unnest($1::pg_catalog.oid[]), -1)"
    ((rows, *_),) = await Execution().run(session, [(naming, (oids,))])
    types = [row[0] for row in rows]
    quoting = ", ".join(
        f"pg_catalog.format('%L', ${number}::{name})" for number, name in enumerate(types, 1)
    )
    (((quoted,), *_),) = await Execution().run(session, [(f"SELECT {quoting}", args)])
    return [f"({text}::{name})" for text, name in zip(quoted, types, strict=True)]


def _refuse_script(traits: SqlTraits) -> None:
    if traits.statements > 1:
        raise ValueError("a COPY takes one statement, not a script")


async def start(session: Session, event: Event, sql: str, *behind: Flight) -> Flight:
    _refuse_script(await admit(session, sql, streaming=True))
    await send_alone(session, session.take_preamble())
    return session.send(event, Flight(messages.query(sql), interruptible=True), *behind)


async def _send_whole(session: Session, sql: str, data: bytes = b"", first: bytes = b"") -> Flight:
    """BEGIN, the COPY and its data in one flight. After an error the server skips the data.

    Not every pooler follows a COPY in the extended protocol, so this is for a direct connection.
    """
    _refuse_script(await admit(session, sql, streaming=True))
    request = first + messages.command(sql) + data
    flight = flight_of_writes(session, session.take_preamble(), request, [PARSED_AND_BOUND])
    return session.send("execute", flight)


async def _finish_whole(session: Session, flight: Flight, sql: str) -> str:
    while not flight.settled:
        await flight.wait()
    take_id(session, session.check(flight, sql))
    return messages.read_tag(flight.results[0][1])


def send_data(session: Session, data: bytes) -> None:
    session.send_more("copy data", messages.message(b"d", data))


async def finish(session: Session, flight: Flight, sql: str, data: bytes = b"") -> str:
    """Send the last data, unless the server has refused a row already. Gives the tag."""
    questions: list[Flight] = []
    if not flight.settled:
        end = messages.message(b"d", data) + messages.COPY_DONE
        questions = session.stop_copy(end, question_alone(session))
    return await finish_writing(session, flight, sql, questions)


async def copy_out(session: Session, sql: str, write: Callable[[bytes], Awaitable[object]]) -> str:
    stream = session.stream
    # Its query may write, as an INSERT with RETURNING does.
    questions = question_alone(session) if session.pooled else None
    if questions is None:
        flight = await _send_whole(session, sql)
    else:
        flight = await start(session, "execute", sql, *questions)
    pieces = flight.walked.streamed
    try:
        while pieces or not flight.settled:
            if not pieces:
                await flight.wait()
                continue
            data = session.codec.protocol.unframe_copy(pieces)
            pieces.clear()
            stream.pause(not flight.settled)
            await write(data)
            stream.pause(False)
    finally:
        flight.configure(keeps_rows=False)
        stream.pause(False)
    if questions is None:
        return await _finish_whole(session, flight, sql)
    return await finish_writing(session, flight, sql, questions)


async def copy_bytes(session: Session, sql: str, data: bytes | bytearray | memoryview) -> str:
    """For data that is all at hand."""
    with memoryview(data) as view:
        is_small = view.nbytes <= _PIECE
    if session.pooled or not is_small:
        return await copy_in(session, sql, _Once(data))
    whole = messages.message(b"d", bytes(data)) + messages.COPY_DONE
    return await _finish_whole(session, await _send_whole(session, sql, whole), sql)


async def copy_if_unchanged(
    session: Session, sql: str, data: bytes, select: str, columns: Sequence[Column]
) -> str | None:
    """As a transaction's first call, for data that was encoded for these columns of a `select`.

    Its description travels with the data. If that differs, all is undone, and this gives None.
    """
    whole = messages.message(b"d", data) + messages.COPY_DONE
    flight = await _send_whole(session, sql, whole, messages.describe(select))
    while not flight.settled:
        await flight.wait()
    answers = flight.walked.descriptions.get(0, [])
    if len(answers) < 2 and not flight.results:  # it failed before the COPY
        session.check(flight, select)
    if flight.status and list(messages.read_description(b"".join(answers)).columns) != columns:
        session.restart()
        return None
    return await _finish_whole(session, flight, sql)


class _Once(AsyncIterator[object]):
    def __init__(self, item: object) -> None:
        self._items = [item]

    async def __anext__(self) -> object:
        if not self._items:
            raise StopAsyncIteration
        return self._items.pop()


async def copy_in(session: Session, sql: str, source: AsyncIterator[Any]) -> str:
    """If this raises half-way, `recover` ends the COPY."""
    flight = await start(session, "start copy", sql)
    await flight.wait()
    if not flight.settled:
        async for data in source:
            view = memoryview(data).cast("B")
            for at in range(0, len(view) or 1, _PIECE):
                if not flight.settled:  # the server may refuse a row early
                    send_data(session, bytes(view[at : at + _PIECE]))
                    await session.stream.drain()
            view.release()
            if flight.settled:
                break
    return await finish(session, flight, sql)
