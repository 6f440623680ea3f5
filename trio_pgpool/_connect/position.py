"""Positions in a cluster's write-ahead log (WAL): asking for them, and carrying them as tokens."""

import re
import zlib
from typing import NamedTuple

import asyncpg

from .._errors import describe
from .._protocol import messages
from .._routes import ON_PRIMARY, PGPOOL
from .attempt import Login
from .server_info import BEGIN

# An ordinary role sees a standby's timeline only in its control file, which follows a promotion
# late. Until it does, the standby counts as being behind.
_PROGRESS = f"""{ON_PRIMARY}SELECT standby, (pg_catalog.pg_control_system()).system_identifier,
    CASE WHEN standby THEN pg_catalog.to_hex(GREATEST(
            (pg_catalog.pg_control_checkpoint()).timeline_id,
            (pg_catalog.pg_control_recovery()).min_recovery_end_timeline))
        ELSE pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()), 8) END,
    CASE WHEN standby THEN pg_catalog.pg_last_wal_replay_lsn()
        ELSE pg_catalog.pg_current_wal_insert_lsn() END,
    CASE WHEN standby THEN pg_catalog.pg_last_wal_replay_lsn()
        ELSE pg_catalog.pg_current_wal_flush_lsn() END,
    extract(epoch FROM CASE WHEN standby THEN pg_catalog.pg_last_xact_replay_timestamp()
        ELSE pg_catalog.clock_timestamp() END),
    pg_catalog.current_setting('wal_block_size'),
    pg_catalog.pg_size_bytes(pg_catalog.current_setting('wal_segment_size'))
    FROM pg_catalog.pg_is_in_recovery() AS standby"""
_QUESTION, _ROLLBACK = BEGIN + messages.command(_PROGRESS), messages.command("ROLLBACK")
_COLUMNS = 8
_PAGE_HEADER, _SEGMENT_HEADER = 24, 40  # bytes

_TOKEN = re.compile(r"([0-9a-f]{1,16})-([0-9a-f]{1,8})-([0-9a-f]{1,16})-[0-9a-f]{4}")


class Position(NamedTuple):
    system_id: int
    timeline: int
    lsn: int

    def token(self) -> str:
        """With a checksum, so that a damaged token is not taken for an earlier position."""
        text = f"{self.system_id:x}-{self.timeline:x}-{self.lsn:x}"
        return f"{text}-{zlib.crc32(text.encode()) & 0xFFFF:04x}"

    @classmethod
    def from_token(cls, token: str) -> "Position | None":
        if not (match := _TOKEN.fullmatch(token)):
            return None
        position = cls(*(int(part, 16) for part in match.groups()))
        return position if position.token() == token else None

    def covers(self, other: "Position") -> bool:
        """Timelines fork, so the same number on two of them may stand for different writes."""
        is_same_history = (self.system_id, self.timeline) == (other.system_id, other.timeline)
        return is_same_history and self.lsn >= other.lsn


class Progress(NamedTuple):
    """How far one server has come."""

    standby: bool
    visible: Position  # covers every commit that a query there can see
    flushed: Position  # as far as its standbys can get without further writes
    # By the primary's clock: now, or on a standby the time of the last commit that it has replayed.
    clock: float | None


def has_positions(login: Login) -> bool:
    server = login.server
    return bool(server.system_id and server.timeline)


def spreads_reads(login: Login) -> bool:
    """Pgpool-II sends our question to its primary, and the reads to any of its servers."""
    return login.server.proxy is PGPOOL


async def read_progress(login: Login) -> Progress | None:
    """None if the server will never tell. Any other failure costs the session."""
    if not has_positions(login):
        return None
    try:
        question = login.clean_start + _QUESTION + _ROLLBACK
        return _progress(await login.session.query_values(question, _COLUMNS))
    except (asyncpg.SyntaxOrAccessError, asyncpg.FeatureNotSupportedError):
        await login.session.query(_ROLLBACK)
        return None
    except asyncpg.PostgresError as error:
        login.session.abort(f"asking for its position failed: {describe(error)}", error)
        raise login.session.error() from error


async def read_progress_and_hold(login: Login) -> Progress | None:
    """Behind a pooler, which may give each transaction another server.

    The question's transaction stays open, so the pooler keeps that server for us. The user's first
    flight rolls it back and begins anew, which also gives it a snapshot from after the answer.
    """
    if not has_positions(login):
        return None
    try:
        rows = (
            await login.session.look_up(login.clean_start + _QUESTION + messages.SYNC)
        ).text_rows
    except asyncpg.PostgresError:
        return None
    return _progress(rows[0])


def _progress(values: list[str]) -> Progress | None:
    standby, system_id, timeline, visible, flushed, clock, page_size, segment_size = values
    if not visible:
        return None
    history = int(system_id) % 2**64, int(timeline, 16)
    lsn = _number(visible)
    # When the last record fills its page, the insert position lies behind the next page's header.
    # A standby stops at the end of the record, and would not get there while the primary is idle.
    if lsn % int(segment_size) == _SEGMENT_HEADER:
        lsn -= _SEGMENT_HEADER
    elif lsn % int(page_size) == _PAGE_HEADER:
        lsn -= _PAGE_HEADER
    return Progress(
        standby=standby == "t",
        visible=Position(*history, lsn),
        flushed=Position(*history, min(lsn, _number(flushed))),
        clock=float(clock) if clock else None,
    )


def _number(lsn: str) -> int:
    high, low = lsn.split("/")
    return int(high, 16) << 32 | int(low, 16)
