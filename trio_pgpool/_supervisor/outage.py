"""Cuts the workers' back-off short while callers wait for a primary that is gone.

After a long outage each worker pauses for seconds between logins, and a promotion would go
unnoticed for as long. So while somebody waits, the workers take turns to try once a second.
"""

import math
from collections.abc import Callable

import trio

from .._config import Limits
from .primary import Primary

_RETRY_SECONDS = 1.0
_LOOKS_PER_RETRY = 4


class Outage:
    def __init__(self, limits: Limits, primary: Primary) -> None:
        self._interval = max(_RETRY_SECONDS, limits.reconnect_delay[0])
        self._primary = primary
        self._tried_at = -math.inf

    @property
    def _is_on(self) -> bool:
        return self._primary.last_writable is not None and not self._primary.members

    async def back_off(self, pause: float, is_wanted: Callable[[], object]) -> None:
        """Returns when it is time for this worker's next login."""
        with trio.move_on_after(pause):
            has_seen_outage = False
            while True:
                has_seen_outage |= self._is_on
                await trio.sleep(self._interval / _LOOKS_PER_RETRY)
                is_turn = trio.current_time() >= self._tried_at + self._interval
                if is_wanted() and (is_turn if self._is_on else has_seen_outage):
                    break
        self._tried_at = trio.current_time()
