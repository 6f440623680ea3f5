"""From SQL to a statement that can be bound: remembered, or described by the server."""

from collections.abc import Hashable
from time import monotonic

from .._protocol import messages
from .._sql import SqlTraits
from . import flights
from .cache import Described, Prepared
from .guard import admit
from .session import Session
from .types import learn_types, recall_types


def remembered(session: Session, sql: str, record_class: type | None) -> Prepared | None:
    """The statement, admitted, if any session of the database has had it described."""
    current, statements = session.current, session.statements
    if current.reshaped or not isinstance(sql, str):
        return None
    schema = statements.schema
    if statements.version != schema.version:
        statements.catch_up()
    key = _key(session, sql, record_class)
    if (statement := statements.kept.get(key)) is None:
        shared = schema.described.get(key[1:])
        if shared is None or recall_types(session, _types_in(shared.answers)):
            return None
        statement = _bindable(session, sql, _new_name(session), shared, record_class)
        statements.put(key, statement)
    statements.kept.move_to_end(key)
    if statement.survey is not schema.survey:
        statement.assess(schema.survey)
    virtual = current.options.virtual
    if not statement.is_plain or (virtual is not None and virtual.has_lost_state):
        current.note(sql, statement.traits, statement.effects)
    elif not statement.is_read:
        current.writes += 1
    return statement


async def prepare(
    session: Session, sql: str, record_class: type | None, *, keep: bool = True
) -> Prepared:
    """Has the server describe it, which takes a round trip."""
    statements, current = session.statements, session.current
    keep = keep and not current.reshaped
    traits = await admit(session, sql)
    if not (keep and traits.cacheable):
        return await describe_statement(session, sql, traits, record_class)
    statements.catch_up()
    key, name = _key(session, sql, record_class), _new_name(session)
    version = statements.schema.version
    sent_at = monotonic()
    try:
        statement = await describe_statement(session, sql, traits, record_class, name)
    except BaseException:
        statements.discard(name)
        raise
    statements.parsed(statement, current, sent_at)
    statements.put(key, statement)
    if version == statements.schema.version:
        statements.schema.remember(key[1:], statement.shared)
    return statement


async def describe_statement(
    session: Session, sql: str, traits: SqlTraits, record_class: type | None, name: str = ""
) -> Prepared:
    session.statements.catch_up()
    preamble = session.take_preamble(traits.before_snapshot)
    flight = flights.describe(session.statements.take_closes() + preamble, sql, name)
    answers = (await session.ask(flight, sql)).kept
    return await from_description(session, sql, name, traits, answers, record_class)


async def from_description(
    session: Session,
    sql: str,
    name: str,
    traits: SqlTraits,
    answers: list[bytes],
    record_class: type | None,
) -> Prepared:
    probes, fields = await learn_types(session, _types_in(answers))
    return _bindable(session, sql, name, Described(traits, answers + fields, probes), record_class)


def _bindable(
    session: Session, sql: str, name: str, shared: Described, record_class: type | None
) -> Prepared:
    coder = session.codec.coder(sql, name, b"".join(shared.answers[:2]), record_class)
    statement = Prepared(sql, name, shared, coder)
    statement.assess(session.statements.schema.survey)
    return statement


def _types_in(answers: list[bytes]) -> list[int]:
    parameters, columns = messages.read_description(b"".join(answers[:2]))
    return [*parameters, *(oid for _, oid in columns)]


def _new_name(session: Session) -> str:
    """A pooler may give the next transaction another session, where a name is another's."""
    return "" if session.baseline.pooled else session.statements.new_name()


def _key(session: Session, sql: str, record_class: type | None) -> tuple[Hashable, ...]:
    # The reported values also catch a function or a reload that changed them.
    reported, current = session.codec.reported, session.current
    zone, style = reported["TimeZone"], reported["DateStyle"]
    if current.context:  # a transaction's own are reported only once it has begun
        settings = current.options.settings
        zone, style = settings.get("timezone", zone), settings.get("datestyle", style)
    # Without the first, it is the key of the statement's description.
    return record_class, sql, current.context, zone, style, reported["client_encoding"]
