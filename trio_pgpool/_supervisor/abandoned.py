"""Requests whose callers gave up waiting.

A caller whose deadline is shorter than `wait_timeout` never sees a `PoolTimeout`, only its own
cancellation. So what that error would have said goes to the log.
"""

from collections import deque
from math import inf

import trio

from .._log import logger
from .checkout import Checkout
from .refusals import why_waiting

# So many within so many seconds are logged, and then nothing is for as many seconds.
_MANY, _SECONDS = 3, 30
# One that is cancelled sooner, and before its deadline, probably just shares its nursery's fate.
_LONG_WAIT = 1


class AbandonedWaits:
    def __init__(self) -> None:
        self.total = 0
        self._recent: deque[float] = deque(maxlen=_MANY)
        self._quiet_until = -inf

    def note(self, request: Checkout) -> None:
        self.total += 1
        now = trio.current_time()
        if now < min(request.deadline, request.arrived_at + _LONG_WAIT):
            return
        self._recent.append(now)
        if len(self._recent) == _MANY and self._quiet_until <= now <= self._recent[0] + _SECONDS:
            self._quiet_until = now + _SECONDS
            logger.warning(
                "callers keep giving up their wait for a connection: %d so far, the last after "
                "%.1f s. %s",
                self.total,
                now - request.arrived_at,
                why_waiting(request),
            )
