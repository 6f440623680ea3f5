"""Finds a session that shows every write which an `after=` token covers."""

import trio

from .._backoff import delays
from .._config import BeginOptions
from .._connect import Position, read_progress_and_hold, spreads_reads
from .._errors import ConnectionLost, PoolTimeout
from .checkout import Borrower, Checkout
from .dispatcher import Dispatcher
from .positions import PRIMARY_ONLY


async def check_out_after(
    dispatcher: Dispatcher, borrower: Borrower, wait_timeout: float
) -> Checkout:
    options = borrower.options
    assert options.after is not None
    position = Position.from_token(options.after)
    # A standby has no serializable level, and whether a read works must not depend on the lag.
    needs_primary = position is None or "SERIALIZABLE" in options.begin
    on_primary, pauses = needs_primary, delays(0.05, 0.5)
    give_up_at = trio.current_time() + wait_timeout
    while True:
        checkout = await dispatcher.check_out(borrower, on_primary=on_primary)
        is_replica, may_serve = checkout.worker.server.endpoint.replica, False
        try:
            if is_replica:
                assert position is not None
                may_serve = await _has_reached(checkout, options, position, dispatcher)
            else:
                may_serve = await _may_stand_for_primary(checkout, options, position, dispatcher)
        except ConnectionLost:
            pass
        finally:
            if not may_serve:
                checkout.release()
        if may_serve:
            return checkout
        on_primary = is_replica or needs_primary
        if not is_replica:
            if trio.current_time() >= give_up_at:
                raise PoolTimeout(
                    f"no server reached the position in after= within {wait_timeout:g} s "
                    f"(wait_timeout). {checkout.session.host} is a standby that stands in for the "
                    "primary, or a primary from before a failover."
                )
            await trio.sleep(next(pauses))


async def _may_stand_for_primary(
    checkout: Checkout, options: BeginOptions, position: Position | None, dispatcher: Dispatcher
) -> bool:
    """A writable `Server` may have fallen back on a standby, or have missed a failover."""
    member = checkout.worker.server.primary.members.get(checkout.session)
    if member is None:
        return False
    if position is None and options.after != PRIMARY_ONLY:
        return True
    server = member.login.server
    is_standby, system_id, timeline = server.standby, int(server.system_id or 0), server.timeline
    # A pooler keeps its clients through a failover, so the login may have met another server.
    if server.behind_pooler and (progress := await member.read_progress()):
        is_standby, (system_id, timeline, _) = progress.standby, progress.visible
    if position is None:
        return not is_standby
    if not timeline or system_id % 2**64 != position.system_id:
        return True
    if is_standby:
        return await _has_reached(checkout, options, position, dispatcher)
    return timeline >= position.timeline


async def _has_reached(
    checkout: Checkout, options: BeginOptions, position: Position, dispatcher: Dispatcher
) -> bool:
    """It asks before the transaction takes its snapshot, which could else be from too early."""
    session = checkout.session
    member = checkout.worker.server.primary.members.get(session)
    if member is None or spreads_reads(member.login):
        return False
    # A standby on the primary's own, later timeline has all that survived of the earlier ones.
    primaries = (worker.server.primary.server for worker in dispatcher.writes.workers)
    timeline = max((server.timeline for server in primaries if server), default=0)
    if timeline > position.timeline:
        position = Position(position.system_id, timeline, 0)
    if session.pooled or member.login.server.behind_pooler:
        session.begin(options)
        progress = await read_progress_and_hold(member.login)
    else:
        # Within a session replay only moves forward, so an earlier answer may do.
        progress = member.progress
        if progress is None or not progress.visible.covers(position):
            progress = await member.read_progress()
    return progress is not None and progress.visible.covers(position)
