"""Refuses, before it is sent, the SQL that would break a promise."""

from collections.abc import Hashable

import asyncpg

from .._sql import LONGEST_CACHED, SqlTraits, before_comment, classify, is_closed, last_part
from .._steps import run_steps
from .session import Session


def standard_strings(session: Session) -> bool:
    return session.setting("standard_conforming_strings") == "on"


async def traits_of(session: Session, sql: str) -> SqlTraits:
    database, standard = session.statements.database, standard_strings(session)
    cacheable = isinstance(sql, str) and len(sql) <= LONGEST_CACHED
    keys: list[Hashable] = [(sql, standard)] if cacheable else []
    if start := cacheable and before_comment(sql):
        keys.append((start, standard, "and any comment"))
    for key in keys:
        if traits := database.traits.get(key):
            database.traits.mark_used(key)
            return traits
    traits = await run_steps(classify(sql, standard))
    session.check_usable()  # other tasks may have run meanwhile
    if cacheable:
        database.add_traits(keys[-1 if start and is_closed(start, standard) else 0], sql, traits)
    return traits


async def admit(session: Session, sql: str, *, streaming: bool = False) -> SqlTraits:
    """Refuse SQL that has no place in a transaction, and take note of the rest."""
    traits = await traits_of(session, sql)
    if traits.ending:
        raise ValueError(
            f"{traits.ending} would end the transaction and drop its settings. Leave the "
            "block to commit, raise an exception to roll back, or use tx.savepoint(); run a "
            "script with its own transactions by pool.execute(sql, autocommit=True)"
        )
    encoding = session.reported["client_encoding"]
    may_mend = traits.before_snapshot or traits.rolls_back_to_savepoint
    if encoding not in ("UTF8", "UNICODE") and not (
        may_mend and traits.statements == 1 and sql.isascii()
    ):
        raise ValueError(
            f"client_encoding is {encoding} since a SET or RESET in this transaction, and "
            "would garble text. Run SET client_encoding = 'UTF8' first; COPY takes an "
            "encoding of its own"
        )
    for name in session.route.login.settings:
        if not traits.resets.isdisjoint({"all", last_part(name)}):
            raise ValueError(
                f"behind a pooler, resetting {name} would give the server's default and not "
                "the connection string's value; SET that value instead"
            )
    if not streaming:
        refuse_streams(traits)
    session.note(sql, traits, session.statements.effects.of(traits))
    return traits


def refuse_parameters(traits: SqlTraits) -> None:
    """For SQL that is sent without arguments."""
    if traits.has_parameters:
        raise asyncpg.InterfaceError(
            "the SQL has a parameter such as $1, but no argument was passed"
        )


def refuse_streams(traits: SqlTraits) -> None:
    if traits.streams:
        raise ValueError("COPY with STDIN or STDOUT needs one of the transaction's copy_* methods")
