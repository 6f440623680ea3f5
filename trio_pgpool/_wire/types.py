"""Looks up the types for which asyncpg has no codec, and the fields of row types."""

from collections.abc import Iterable, Iterator

import asyncpg

from .._prepared import PreparedStatement
from .._protocol import messages
from .._steps import run_steps
from . import flights
from .codec import TypeInfo, UnknownType, read_types, types_query
from .session import Session

_FEW_BYTES = 1024


def recall_types(session: Session, oids: Iterable[int]) -> set[int]:
    """Make codecs from what any session has looked up. Gives the types that nobody has."""
    codec, found = session.codec, session.statements.database.types
    wanted = pending = codec.unknown_types(oids)
    missing: set[int] = set()
    while pending:
        missing |= pending - found.keys()
        pending = codec.unknown_types(p for oid in pending & found.keys() for p in found[oid].parts)
    for oid in () if missing else wanted:
        codec.learn_type(oid, found)
    return missing


async def learn_types(session: Session, oids: list[int]) -> tuple[bytes, list[bytes]]:
    """Gives the probes for the row types among them, and the server's answers to those."""
    for _ in range(2):
        await _look_up(session, oids)
        row_types = list(_row_types(session, oids))
        probes = b"".join(messages.describe_row_type(info.oid) for info in row_types)
        answers = (
            (await session.ask(_in_place(session, flights.probe(probes)))).kept if probes else []
        )
        if all(
            _fits(session, info, answers[2 * n : 2 * n + 2]) for n, info in enumerate(row_types)
        ):
            return probes, answers
        session.forget_descriptions()
    raise _newer_than_snapshot()


def decode_at_once(
    session: Session, statement: PreparedStatement, pieces: list[bytes]
) -> list[asyncpg.Record] | None:
    """`decode` for the usual case: few rows, no notice and no type to look up. Else None."""
    if not pieces:
        return []
    if len(pieces) > 1 or statement.has_records:
        return None
    (piece,) = pieces
    if len(piece) > _FEW_BYTES or not piece.startswith(b"D"):
        return None
    return session.codec.decode_few(statement.coder, piece)


async def decode(
    session: Session, statement: PreparedStatement, pieces: list[bytes]
) -> list[asyncpg.Record]:
    """The rows among these messages. Only they tell which types an anonymous record holds."""
    codec = session.codec
    if statement.has_records:
        known = [oid for oid, info in codec.types.items() if info.kind == "c"]
        await learn_types(session, [o for o in known if any(o.to_bytes(4) in p for p in pieces)])
    while True:
        try:
            return await run_steps(codec.decode(statement.coder, pieces))
        except UnknownType as unknown:
            if not codec.unknown_types(unknown.args):
                raise asyncpg.UnsupportedClientFeatureError(
                    f"a record holds a value of the type {unknown.args[0]}, which has no decoder"
                ) from None
            await learn_types(session, list(unknown.args))
        pieces = [piece for piece in pieces if piece.startswith(b"D")]  # the notices are noted


async def _look_up(session: Session, oids: list[int]) -> None:
    while missing := recall_types(session, oids):
        version = session.statements.database.version
        reply = await session.ask(_in_place(session, flights.look_up(types_query(missing))))
        found = read_types(messages.read_text_rows(b"".join(reply.kept)))
        if missing - found.keys():
            raise _newer_than_snapshot()
        if version == session.statements.database.version:
            session.statements.database.types |= found


def _in_place(session: Session, flight: flights.Flight) -> flights.Flight:
    """After an autocommit call, there is no transaction for it to run in."""
    data, event, replies = flight
    return data, "ask" if session.has_ended else event, replies


def _row_types(session: Session, oids: Iterable[int]) -> Iterator[TypeInfo]:
    types, pending = session.codec.types, list(dict.fromkeys(oids))
    for oid in pending:  # grows as we go
        if info := types.get(oid):
            pending += (part for part in dict.fromkeys(info.parts) if part not in pending)
            if info.kind == "c":
                yield info


def _fits(session: Session, info: TypeInfo, answer: list[bytes]) -> bool:
    def base(oid: int) -> int:
        domain = session.codec.types.get(oid)
        return base(domain.inner) if domain and domain.kind == "d" else oid

    columns = messages.read_description(b"".join(answer)).columns
    return list(columns) == [(name, base(oid)) for name, oid in info.fields.items()]


def _newer_than_snapshot() -> Exception:
    return asyncpg.OutdatedSchemaCacheError("a type has changed since this transaction's snapshot")
