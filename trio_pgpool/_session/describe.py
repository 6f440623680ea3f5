"""From SQL to a statement that can be bound: remembered, or described by the server."""

from time import monotonic

from .._prepared import Described, PreparedStatement
from .._protocol import NO_COMMANDS, Flight, messages
from .._sql import SqlTraits, before_comment, is_closed
from .admission import admit, standard_strings
from .session import Session
from .types import learn_types, recall_types


def recall(session: Session, sql: str, record_class: type | None) -> PreparedStatement | None:
    """For SQL that is new to this session: the statement, if another has had it described."""
    session.drop_stale_statements()
    statements, key = session.statements, (record_class, sql, session.scope)
    descriptions = statements.database.descriptions
    shared = descriptions.get(key[1:])
    if shared is None:
        return _recall_commented(session, sql, record_class)
    if recall_types(session, _types_in(shared.answers)):
        return None
    descriptions.mark_used(key[1:])
    statements.put(key, _bindable(session, sql, statements.new_name(), shared, record_class))
    return statements.find(key)


def _recall_commented(
    session: Session, sql: str, record_class: type | None
) -> PreparedStatement | None:
    """SQL that differs from a known statement only in its last comment has the same description.

    The server must see the comment, so the result is parsed with each flight, and is not cached.
    """
    statements = session.statements
    if (start := before_comment(sql)) is None:
        return None
    # The server has described the start, so it is a whole statement, and the rest is a comment.
    key = record_class, start, session.scope
    if statements.database.descriptions.get(key[1:]) is None:
        return None
    if (model := statements.find(key) or recall(session, start, record_class)) is None:
        return None
    session.current.forget_statements_except(statements.statements.values())
    statement = PreparedStatement(sql, "", model.shared, model.description, model.codec)
    statement.assess(statements.effects)
    return statement


async def describe_and_remember(
    session: Session, sql: str, record_class: type | None
) -> PreparedStatement:
    """Has the server describe it, which takes a round trip."""
    statements, was_reshaped = session.statements, session.current.reshaped
    traits = await admit(session, sql)
    if was_reshaped or not traits.cacheable:
        return await describe(session, sql, traits, record_class)
    session.drop_stale_statements()
    key, name = (record_class, sql, session.scope), statements.new_name()
    version, sent_at = statements.database.version, monotonic()
    try:
        statement = await describe(session, sql, traits, record_class, name)
    except BaseException:
        statements.discard(name)
        raise
    statements.parsed(statement, sent_at)
    statements.put(key, statement)
    if version == statements.database.version:
        statements.database.add_description(key[1:], sql, statement.shared)
        if (start := before_comment(sql)) and is_closed(start, standard_strings(session)):
            statements.database.add_description((start, session.scope), start, statement.shared)
    return statement


async def describe_afresh(
    session: Session, sql: str, record_class: type | None = None
) -> PreparedStatement:
    """Whatever is remembered of it, and without remembering it."""
    return await describe(session, sql, await admit(session, sql), record_class)


async def describe(
    session: Session, sql: str, traits: SqlTraits, record_class: type | None, name: str = ""
) -> PreparedStatement:
    """For SQL that has been admitted."""
    session.drop_stale_statements()
    # Only a new name can have evicted another. Without one, a flight may be waiting to use it.
    before = session.statements.take_closes() if name else NO_COMMANDS
    before += session.take_preamble(before_snapshot=traits.before_snapshot)
    request = before.request + messages.describe(sql, name) + messages.SYNC
    flight = await session.ask("prepare", Flight(request, before, interruptible=True), sql)
    answers = flight.walked.descriptions[0]
    statement = await from_description(session, sql, name, traits, answers, record_class)
    session.current.confirmed.add(statement)
    return statement


async def from_description(
    session: Session,
    sql: str,
    name: str,
    traits: SqlTraits,
    answers: list[bytes],
    record_class: type | None,
) -> PreparedStatement:
    probes, fields = await learn_types(session, _types_in(answers))
    return _bindable(session, sql, name, Described(traits, answers + fields, probes), record_class)


def _bindable(
    session: Session, sql: str, name: str, shared: Described, record_class: type | None
) -> PreparedStatement:
    session.current.forget_statements_except(session.statements.statements.values())
    description = messages.read_description(b"".join(shared.answers[:2]))
    codec = session.codec.for_statement(description, record_class)
    statement = PreparedStatement(sql, name, shared, description, codec)
    statement.assess(session.statements.effects)
    return statement


def _types_in(answers: list[bytes]) -> list[int]:
    parameters, columns = messages.read_description(b"".join(answers[:2]))
    return [*parameters, *(oid for _, oid in columns)]
