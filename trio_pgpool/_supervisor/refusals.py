"""Why a request cannot be served, in words that tell the user what to change.

No message shows a key: by default it is made of settings, whose values may be secret.
"""

from collections import Counter

from .._errors import PoolDeadlock, PoolOverloaded, PoolTimeout
from .channel import Receiver, RequestChannel, channel_of
from .checkout import Checkout
from .holders import held_by
from .worker_states import RETIRING, UP


def is_deadlocked(request: Checkout, channel: RequestChannel) -> bool:
    """Does it wait only for tasks that wait, in the end, only for each other?"""
    if not request.nested:
        # It can still hold a connection of another pool. This look is all that most requests pay.
        held = channel.workers[0].checkout
        if held is None or held.released or type(held.caller.custom_sleep_data) is not Checkout:
            return False
    stuck, channels = {request}, list(channel.siblings)
    for one in channels:
        for worker in one.workers:
            if wanted := _wanted_by_holder(worker):
                stuck.add(wanted)
                if channel_of(wanted) not in channels:
                    channels += channel_of(wanted).siblings
    # Assume that all of them are stuck, and strike out those who then still have a way forward.
    while request in stuck:
        if not (free := _with_a_way_forward(stuck)):
            return True
        stuck -= free
    return False


def _with_a_way_forward(stuck: set[Checkout]) -> set[Checkout]:
    free = set()
    for channel in {channel_of(request) for request in stuck}:
        if all(w.state in RETIRING or _wanted_by_holder(w) in stuck for w in channel.workers):
            continue
        kept = Counter(
            worker.checkout.key
            for sibling in channel.siblings
            for worker in sibling.workers
            if worker.checkout and _wanted_by_holder(worker) in stuck
        )
        most = channel.queue.max_per_key
        free |= {r for r in stuck if r.channel is channel and not (most and kept[r.key] >= most)}
    return free


def _wanted_by_holder(worker: Receiver) -> Checkout | None:
    held = worker.checkout
    if held is None or held.released or held.dropped:
        return None
    wanted = held.caller.custom_sleep_data
    return wanted if type(wanted) is Checkout and wanted in wanted.channel.queue.waiters else None


def deadlock(request: Checkout) -> PoolDeadlock:
    which = " that its queue_key may hold (max_per_key)" if _is_at_limit(request) else ""
    return PoolDeadlock(
        f"every connection{which} is held by a task that waits for another one; pass the open "
        f"transaction down instead of starting a second. {held_by(channel_of(request).workers)}"
    )


def overloaded(waiting: int, *, blames_key: bool) -> PoolOverloaded:
    message = f"{waiting} tasks already wait for a connection (max_waiting)"
    if blames_key:
        message += ", and no queue_key has more of them than this transaction's"
    return PoolOverloaded(f"{message}; shed some load")


def timeout(seconds: float, request: Checkout) -> PoolTimeout:
    return PoolTimeout(f"no connection within {seconds:g} s (wait_timeout). {why_waiting(request)}")


def why_waiting(request: Checkout) -> str:
    workers = channel_of(request).workers
    for server in dict.fromkeys(worker.server for worker in workers):
        if silence := server.silence():
            return f"{silence}."
    down = [w.server for w in workers if not (w.state in UP or w in channel_of(request).resting)]
    if _is_at_limit(request):
        cause = (
            f"This transaction's queue_key already holds {request.channel.queue.max_per_key}, "
            "which is max_per_key: shorten its transactions or raise that."
        )
    elif down:
        causes = dict.fromkeys(
            str(server.last_failure or f"{server.endpoint.name} has not answered yet")
            for server in down
        )
        cause = f"The server is unreachable for {len(down)} of {len(workers)}: {'; '.join(causes)}."
    else:
        cause = f"All {len(workers)} are busy: shorten the transactions or raise size."
    return " ".join(filter(None, (cause, _keys(request), held_by(workers))))


def _is_at_limit(request: Checkout) -> bool:
    return request.channel.queue.room(request.group) <= 0


def _keys(request: Checkout) -> str:
    """Whether one key holds the pool."""
    held = Counter(w.checkout.group for w in channel_of(request).workers if w.checkout)
    if not held or _is_at_limit(request):
        return ""
    [(group, most)] = held.most_common(1)
    if len(held) > 1:
        return f"{len(held)} queue_keys share the connections, and none holds more than {most}."
    if group is request.group:
        return "One queue_key holds all that are in use: this transaction's own."
    return "One queue_key holds all that are in use, and not this transaction's: see max_per_key."
