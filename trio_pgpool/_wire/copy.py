"""COPY in both directions, with back-pressure."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import asyncpg

from .._protocol import PendingReply, messages
from .._sql import SqlTraits, as_subquery, quote_names, quote_text
from .._steps import run_steps
from . import flights
from .guard import admit, standard_strings
from .prepare import prepare
from .query import fetch
from .session import Session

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
    inner = await run_steps(as_subquery(sql, literals, standard_strings(session)))
    return f"({inner}\n)"  # the line break ends a comment at the end of the query


async def _literals(session: Session, sql: str, args: Sequence[Any]) -> list[str]:
    """Have the server turn each argument into a typed literal."""
    oids = (await prepare(session, sql, None, keep=False)).description.parameters
    if len(oids) != len(args):
        raise asyncpg.InterfaceError(f"the query takes {len(oids)} arguments, not {len(args)}")
    naming = "SELECT pg_catalog.format_type(pg_catalog.unnest($1::pg_catalog.oid[]), -1)"
    types = [row[0] for row in (await fetch(session, naming, (oids,), 0, None))[0]]
    quoting = ", ".join(
        f"pg_catalog.format('%L', ${number}::{name})" for number, name in enumerate(types, 1)
    )
    (quoted,), _ = await fetch(session, f"SELECT {quoting}", args, 0, None)
    return [f"({text}::{name})" for text, name in zip(quoted, types, strict=True)]


def _refuse_script(traits: SqlTraits) -> None:
    if traits.statements > 1:
        raise ValueError("a COPY takes one statement, not a script")


async def start(session: Session, sql: str, flight: flights.Flight) -> PendingReply:
    _refuse_script(await admit(session, sql, streaming=True))
    if preamble := session.take_preamble(False):
        await session.ask(flights.preamble_alone(preamble))
    return session.send(flight)


async def copy_out(session: Session, sql: str, write: Callable[[bytes], Awaitable[object]]) -> str:
    stream = session.stream
    reply = await start(session, sql, flights.copy_out(sql))
    try:
        while reply.kept or not reply.settled:
            if not reply.kept:
                await stream.wait(reply)
                continue
            data = b"".join([whole[5:] for whole in reply.kept])
            reply.kept.clear()
            stream.pause(True)
            await write(data)
            stream.pause(False)
    finally:
        reply.keep = b""
        stream.pause(False)
    return messages.read_tag(stream.check(reply, sql).tag)


async def copy_in(session: Session, sql: str, source: AsyncIterator[Any]) -> str:
    """If this raises half-way, `recover` ends the COPY."""
    stream = session.stream
    reply = await start(session, sql, flights.copy_in(sql))
    await stream.wait(reply)
    if not reply.settled:
        async for data in source:
            view = memoryview(data).cast("B")
            for at in range(0, len(view) or 1, _PIECE):
                if not reply.settled:  # the server may refuse a row early
                    session.send(flights.copy_data(bytes(view[at : at + _PIECE])))
                    await stream.drain()
            view.release()
            if reply.settled:
                break
    if not reply.settled:
        session.send(flights.copy_data(b"", is_last=True))
    await stream.wait(reply)
    return messages.read_tag(stream.check(reply, sql).tag)
