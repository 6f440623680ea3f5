"""Looks up the types for which asyncpg has no codec, and the fields of row types."""

from collections.abc import Iterable, Iterator

import asyncpg

from .._asyncpg import UnknownType
from .._prepared import PreparedStatement
from .._protocol import messages
from .._steps import run_steps
from .._values import TypeInfo, read_types, types_query
from .session import Session


def recall_types(session: Session, oids: Iterable[int]) -> set[int]:
    """Make codecs from what any session has looked up. Gives the types that nobody has."""
    registry, found = session.codec.registry, session.statements.database.types
    wanted = pending = registry.unknown(oids)
    missing: set[int] = set()
    while pending:
        missing |= pending - found.keys()
        pending = registry.unknown(p for oid in pending & found.keys() for p in found[oid].parts)
    for oid in () if missing else wanted:
        registry.learn(oid, found)
    return missing


async def learn_types(session: Session, oids: list[int]) -> tuple[bytes, list[bytes]]:
    """Gives the probes for the row types among them, and the server's answers to those."""
    for _ in range(2):
        await _look_up(session, oids)
        row_types = list(_row_types(session, oids))
        probes = b"".join(messages.describe_row_type(info.oid) for info in row_types)
        answers = []
        if probes:
            answers = (await session.look_up(probes + messages.SYNC)).walked.descriptions[0]
        if all(
            _fits(session, info, answers[2 * n : 2 * n + 2]) for n, info in enumerate(row_types)
        ):
            return probes, answers
        session.forget_descriptions()
    raise _newer_than_snapshot()


async def decode(
    session: Session, statement: PreparedStatement, pieces: list[bytes]
) -> list[asyncpg.Record]:
    """The records in these DataRows. Only they tell which types an anonymous record holds."""
    if not statement.has_records:
        return await run_steps(statement.codec.decode(_consumed(pieces)))
    registry = session.codec.registry
    known = [oid for oid, info in registry.types.items() if info.kind == "c"]
    await learn_types(session, [oid for oid in known if any(oid.to_bytes(4) in p for p in pieces)])
    while True:
        try:
            return await run_steps(statement.codec.decode(pieces))
        except UnknownType as unknown:
            if not registry.unknown(unknown.args):
                raise asyncpg.UnsupportedClientFeatureError(
                    f"a record holds a value of the type {unknown.args[0]}, which has no decoder"
                ) from None
            await learn_types(session, list(unknown.args))


def _consumed(pieces: list[bytes]) -> Iterator[bytes]:
    """So that a large result is not held twice, as bytes and as records."""
    pieces.reverse()
    while pieces:
        yield pieces.pop()


async def _look_up(session: Session, oids: list[int]) -> None:
    while missing := recall_types(session, oids):
        version = session.statements.database.version
        found = read_types((await session.look_up(messages.query(types_query(missing)))).text_rows)
        if missing - found.keys():
            raise _newer_than_snapshot()
        if version == session.statements.database.version:
            session.statements.database.types.update(found)


def _row_types(session: Session, oids: Iterable[int]) -> Iterator[TypeInfo]:
    types, pending = session.codec.registry.types, list(dict.fromkeys(oids))
    for oid in pending:  # grows as we go
        if info := types.get(oid):
            pending += (part for part in dict.fromkeys(info.parts) if part not in pending)
            if info.kind == "c":
                yield info


def _fits(session: Session, info: TypeInfo, answer: list[bytes]) -> bool:
    def base(oid: int) -> int:
        domain = session.codec.registry.types.get(oid)
        return base(domain.inner) if domain and domain.kind == "d" else oid

    columns = messages.read_description(b"".join(answer)).columns
    return list(columns) == [(name, base(oid)) for name, oid in info.fields.items()]


def _newer_than_snapshot() -> Exception:
    return asyncpg.OutdatedSchemaCacheError("a type has changed since this transaction's snapshot")
