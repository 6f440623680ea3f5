"""The rules that tell, from a server's answers, what became of a COMMIT whose reply was lost.

`pg_xact_status` alone would often be wrong. After a crash or a promotion, the server hands out
again the id of any transaction that it has no record of, and then reports on that newer one. So the
server that is asked is first compared with the one that ran the transaction. No I/O.
"""

from collections.abc import Hashable
from decimal import Decimal
from typing import Literal, NamedTuple

from .._connect import ServerInfo
from .._session import TransactionId

NOT_YET_GIVEN_OUT = "not yet given out"  # stands for the error with which the server says so


class Verdict(NamedTuple):
    kind: Literal["committed", "rolled back", "unknown", "ask again"]
    reason: str = ""  # why it is not known, or not yet


COMMITTED, ROLLED_BACK = Verdict("committed"), Verdict("rolled back")
IN_PROGRESS = Verdict("ask again", "the server has yet to finish the transaction")


class Origin(NamedTuple):
    """The transaction, and where it ran."""

    transaction: TransactionId
    login: ServerInfo  # as its session found it. A pooler may since have changed servers
    address: Hashable


class Answer(NamedTuple):
    """What a server says now, all of it in one transaction."""

    server: ServerInfo
    address: Hashable
    status: str  # from `pg_xact_status`; empty if the server no longer knows
    has_foreign_tables: bool


def judge(origin: Origin, answer: Answer, *, has_one_primary: bool) -> Verdict:
    """Without `has_one_primary`, the pool spreads its writes over hosts that may be copies."""
    ours, theirs = origin.login, answer.server
    is_other_cluster = ours.system_id and theirs.system_id and ours.system_id != theirs.system_id
    if is_other_cluster and not _is_same_incarnation(origin, theirs):
        return _unknown("another cluster answers now")
    if theirs.standby:
        return Verdict("ask again", "only a standby answers")
    if origin.transaction.position is None or not theirs.timeline:
        verdict = _without_wal_functions(origin, answer)
    elif _is_same_incarnation(origin, theirs):
        verdict = _by_status(answer.status)
    else:
        verdict = _after_recovery(origin, answer, has_one_primary=has_one_primary)
    if verdict == ROLLED_BACK and answer.has_foreign_tables:
        return _unknown("it was rolled back here, but a foreign table's server commits first")
    return verdict


def _is_same_incarnation(origin: Origin, server: ServerInfo) -> bool:
    started_at, replayed_to = server.incarnation
    transaction = origin.transaction
    return transaction.server_started_at == Decimal(started_at) and (
        transaction.replayed_to == _position(replayed_to)
    )


def _by_status(status: str) -> Verdict:
    """For a server that has been up all along, where the id can only be ours."""
    verdicts = {"committed": COMMITTED, "aborted": ROLLED_BACK, "in progress": IN_PROGRESS}
    return verdicts.get(status) or _unknown("the server has no record of the transaction")


def _without_wal_functions(origin: Origin, answer: Answer) -> Verdict:
    """A backend's crash would go unseen, but an id that has not committed is still proof."""
    ours, theirs = origin.login, answer.server
    is_same_server = not ours.behind_pooler and ours.server_started_at == theirs.server_started_at
    if is_same_server and answer.status != "committed":
        return _by_status(answer.status)
    return _unknown(
        "the server refuses pg_current_wal_insert_lsn or pg_last_wal_replay_lsn, without which a "
        "crash that has reused the transaction's id cannot be ruled out"
    )


def _after_recovery(origin: Origin, answer: Answer, *, has_one_primary: bool) -> Verdict:
    """It is not the incarnation that ran the transaction. Only that one's successor can tell."""
    transaction, ours, theirs = origin.transaction, origin.login, answer.server
    # The login tells the transaction's cluster and timeline only if it met the same primary.
    is_known = not ours.standby and transaction.server_started_at == Decimal(ours.server_started_at)
    if not (is_known and ours.system_id and theirs.system_id):
        return _unknown("another server answers now, and it may not have the same history")
    if theirs.timeline < ours.timeline:
        return Verdict("ask again", "only a server on an older timeline answers")
    is_same_address = answer.address == origin.address
    if theirs.timeline > ours.timeline:
        is_successor = has_one_primary or is_same_address
    else:
        # A server that was up beside ours is a copy of it, and not ours after a restart.
        is_successor = is_same_address and (
            theirs.server_started_at == ours.server_started_at
            or Decimal(theirs.server_started_at) > Decimal(ours.read_at)
        )
    if not is_successor:
        return _unknown("a copy of the server answers now, and not the server itself")
    # Our backend has not survived, so a transaction that is in progress is a newer one.
    if answer.status in ("aborted", "in progress", NOT_YET_GIVEN_OUT):
        return ROLLED_BACK
    recovered_to = _position(theirs.replayed_to)
    assert transaction.position is not None
    if recovered_to is not None and recovered_to <= transaction.position:
        return ROLLED_BACK
    return _unknown(
        "the server has restarted or failed over, and may have reused the transaction's id"
    )


def _position(text: str) -> int | None:
    high, _, low = text.partition("/")
    return int(high, 16) << 32 | int(low, 16) if text else None


def _unknown(reason: str) -> Verdict:
    return Verdict("unknown", reason)
