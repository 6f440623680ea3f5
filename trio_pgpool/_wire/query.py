"""One statement or script inside a transaction, and savepoints around them."""

import contextlib
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import asyncpg

from .._prepared import PreparedStatement, ReadNotCommitted, raise_if_stale
from .._protocol import PendingReply, messages
from . import flights
from .guard import admit, refuse_parameters
from .prepare import from_description, prepare, remembered
from .results import split_results
from .session import Session
from .single_read import ending_for_read, is_pure, raise_if_not_committed
from .types import decode


async def fetch(
    session: Session,
    sql: str,
    args: Sequence[Any],
    limit: int,
    record_class: type | None,
    is_last: bool = False,
) -> tuple[list[Any], bytes | None]:
    """The rows, all of them or `limit`, and the tag.

    With `is_last`, nothing follows in the transaction, which may have ended when this returns.
    """
    codec, statements = session.codec, session.statements
    if (statement := remembered(session, sql, record_class)) is not None:
        try:
            reply = codec.bind(statement.coder, args, limit)
        except asyncpg.DataError:
            statement = None  # perhaps the argument misfits only the types from before a migration
    if statement is None:
        statement = await prepare(session, sql, record_class)
        reply = codec.bind(statement.coder, args, limit)
    bound = codec.take_bound()
    recheck = statements.recheck(statement, converted=codec.converted)
    if recheck or statement.has_records:
        is_plain = not (statement.has_records or statement.probes)
        flights.keep_messages(reply, b"".join(statement.described) if is_plain else b"")
        sent_at = monotonic()
    ending = ending_for_read(session) if is_last and is_pure(statement) else b""
    preamble = session.take_preamble(False)
    if recheck:  # as for each statement that is new to this session, and may have evicted another
        preamble = statements.take_closes() + preamble
    session.send(flights.execution(preamble + recheck, bound, reply, ending))
    await session.stream.wait(reply)
    if not reply.status:
        raise session.error()
    try:
        if reply.for_asyncpg:
            rows, tag, _ = reply.result()
        else:
            again = None if ending else (args, limit, record_class, bound)
            rows, tag = await _decode_kept(session, statement, reply, preamble, again)
    except asyncpg.PostgresError as error:
        if ending:
            raise_if_not_committed(error, [statement])
        raise_if_stale(error, trusted=not recheck)
        raise
    if recheck is statement.reparse:
        statements.parsed(statement, sent_at)
    return rows, tag


async def _decode_kept(
    session: Session,
    statement: PreparedStatement,
    reply: PendingReply,
    preamble: bytes,
    again: tuple[Sequence[Any], int, type | None, memoryview] | None,
) -> tuple[list[Any], bytes | None]:
    result = split_results(reply.kept, preamble)[0]
    try:
        statement.confirm(result.described)
    except asyncpg.InvalidCachedStatementError:
        if again is None or reply.error or statement.probes:
            raise
        # If the new description gives the same Bind, as for `select *` after ADD COLUMN, then the
        # execution was just what a fresh session would have done, and its rows are good.
        args, limit, record_class, bound = again
        sql, name, traits = statement.sql, statement.name, statement.traits
        session.forget_descriptions()
        statement = await from_description(
            session, sql, name, traits, result.described, record_class
        )
        with contextlib.suppress(asyncpg.DataError):
            session.codec.bind(statement.coder, args, limit)
        if session.codec.take_output() != bound:
            raise
    if reply.error:
        result.note_notices(session.codec)
        session.stream.check(reply, statement.sql)
    return await decode(session, statement, result.pieces), (result.tag or "").encode()


async def execute(session: Session, sql: str) -> str:
    """Run SQL without arguments, which may be a script. Gives the last tag."""
    traits = await admit(session, sql)
    refuse_parameters(traits)
    preamble = session.take_preamble(traits.before_snapshot)
    if preamble and traits.statements <= 1:
        return messages.read_tag((await session.ask(flights.statement(preamble, sql), sql)).tag)
    if preamble:
        await session.ask(flights.preamble_alone(preamble))
    return messages.read_tag((await session.ask(flights.script(sql), sql)).tag)


async def savepoint(session: Session, name: str) -> None:
    await session.ask(flights.savepoint(session.take_preamble(True), name))


def release_savepoint(session: Session, name: str) -> None:
    """With the next flight, so it costs no round trip."""
    session.current.release_savepoint(name)


def undo_savepoint(session: Session, name: str) -> None:
    """Have `recover` roll back to it."""
    session.current.undo_savepoint(name)
    session.statements.rolled_back()


async def listen(session: Session, sql: str, on_notification: Callable[[str, str], object]) -> None:
    """Run LISTEN commands for the life of a session that runs no transactions."""
    session.codec.on_notification = on_notification
    await session.ask(flights.question(sql))


def restart_if_stale(session: Session, error: Exception, may_replay: bool) -> bool:
    """After a stale statement or a stopped read. True if the call can be made again, unseen."""
    if not (after_guard := isinstance(error, ReadNotCommitted)):
        session.forget_descriptions()
    if may_replay and session.state != "broken":
        session.restart(after_guard=after_guard)
        return True
    return False
