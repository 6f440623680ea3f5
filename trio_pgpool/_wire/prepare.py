"""From SQL to a statement that can be bound: remembered, or described by the server."""

from collections.abc import Hashable
from time import monotonic

from .._prepared import Described, PreparedStatement
from .._protocol import messages
from .._sql import SqlTraits
from . import flights
from .guard import admit, note
from .session import Session
from .types import learn_types, recall_types


def remembered(session: Session, sql: str, record_class: type | None) -> PreparedStatement | None:
    """The statement, admitted, if any session of the database has had it described."""
    current, statements = session.current, session.statements
    if current.reshaped or not isinstance(sql, str):
        return None
    database = statements.database
    if statements.version != database.version:
        session.drop_stale_statements()
    key = _key(session, sql, record_class)
    if (statement := statements.statements.get(key)) is None:
        shared = database.descriptions.get(key[1:])
        if shared is None or recall_types(session, _types_in(shared.answers)):
            return None
        database.descriptions.mark_used(key[1:])
        statement = _bindable(session, sql, statements.new_name(), shared, record_class)
        statements.put(key, statement)
    statements.statements.mark_used(key)
    if statement.assessed_by is not statements.effects:
        statement.assess(statements.effects)
    virtual = current.options.virtual
    if (
        not statement.is_plain
        or statements.setting_has_changed
        or (virtual is not None and virtual.has_lost_state)
    ):
        note(session, sql, statement.traits, statement.effects)
    else:
        statements.has_planned = True
        if not statement.is_read:
            current.writes += 1
    return statement


async def prepare(
    session: Session, sql: str, record_class: type | None, *, keep: bool = True
) -> PreparedStatement:
    """Has the server describe it, which takes a round trip."""
    statements, current = session.statements, session.current
    keep = keep and not current.reshaped
    traits = await admit(session, sql)
    if not (keep and traits.cacheable):
        return await describe_statement(session, sql, traits, record_class)
    session.drop_stale_statements()
    key, name = _key(session, sql, record_class), statements.new_name()
    version = statements.database.version
    sent_at = monotonic()
    try:
        statement = await describe_statement(session, sql, traits, record_class, name)
    except BaseException:
        statements.discard(name)
        raise
    statements.parsed(statement, sent_at)
    statements.put(key, statement)
    if version == statements.database.version:
        statements.database.add_description(key[1:], sql, statement.shared)
    return statement


async def describe_statement(
    session: Session, sql: str, traits: SqlTraits, record_class: type | None, name: str = ""
) -> PreparedStatement:
    session.drop_stale_statements()
    preamble = session.take_preamble(traits.before_snapshot)
    # Only a new name can have evicted another. Without one, a pipeline may be waiting to use it.
    closes = session.statements.take_closes() if name else b""
    flight = flights.describe(closes + preamble, sql, name)
    answers = (await session.ask(flight, sql)).kept
    return await from_description(session, sql, name, traits, answers, record_class)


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
    coder = session.codec.coder(sql, name, b"".join(shared.answers[:2]), record_class)
    statement = PreparedStatement(sql, name, shared, coder)
    statement.assess(session.statements.effects)
    return statement


def _types_in(answers: list[bytes]) -> list[int]:
    parameters, columns = messages.read_description(b"".join(answers[:2]))
    return [*parameters, *(oid for _, oid in columns)]


def _key(session: Session, sql: str, record_class: type | None) -> tuple[Hashable, ...]:
    # The reported values also catch a function or a reload that changed them.
    reported, current = session.codec.reported, session.current
    zone, style = reported["TimeZone"], reported["DateStyle"]
    if current.context:  # a transaction's own are reported only once it has begun
        settings = current.options.settings
        zone, style = settings.get("timezone", zone), settings.get("datestyle", style)
    # Without the first, it is the key of the statement's description.
    return record_class, sql, current.context, zone, style, reported["client_encoding"]
