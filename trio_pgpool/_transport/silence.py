"""Tells a host that has gone silent from one that is only slow, by what its kernel acknowledges.

Keepalive runs only while nothing that we sent is outstanding. Otherwise TCP tries for a quarter of
an hour. TCP_USER_TIMEOUT would shorten that, but it also ends a link whose live peer has stopped
reading, as in a COPY that waits for a lock. Such a peer still answers each packet, if only to say
that its window is closed. So we ask our kernel whether its last packet was answered.
"""

import math
import socket
import struct
import sys
from time import monotonic

from .._config import Keepalive

# From Linux's tcp_info: retransmits, probes, unacked, last_data_sent and last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB20xI16xI8xI")
_SHORTEST_RETRY = 0.2  # seconds that Linux waits, at least, before it sends a packet again


class SilenceWatch:
    def __init__(self, sock: socket.socket, keepalive: Keepalive) -> None:
        self.seconds = 0.0  # for which packets had gone unanswered, at the last `check`
        self._sock = sock
        self._since = math.inf
        self._limit = math.inf
        self._can_ask = sys.platform == "linux" and sock.family != socket.AF_UNIX
        if self._can_ask and keepalive.enabled and keepalive.user_timeout_ms is None:
            idle, interval, count = (
                sock.getsockopt(socket.IPPROTO_TCP, getattr(socket, name))
                for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT")
            )
            self._limit = idle + interval * count  # as long as keepalive bears on a quiet link

    def check(self) -> bool:
        """Call it at least once a second. True once it is time to give up."""
        if not self._can_ask:
            return False
        try:
            info = self._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            retries, probes, unacked, sent_ago, heard_ago = _TCP_INFO.unpack(info)
        except (OSError, struct.error):  # a sandbox's imitation of Linux
            self._can_ask = False
            return False
        data_unanswered = unacked > 0 and sent_ago < heard_ago
        if not (data_unanswered or probes):
            self._since, self.seconds = math.inf, 0.0
            return False
        now = monotonic()
        sent_at = now - sent_ago / 1000 - retries * _SHORTEST_RETRY if data_unanswered else now
        self._since = max(min(self._since, sent_at), now - heard_ago / 1000)
        self.seconds = now - self._since
        # Probes of a closed window come up to two minutes apart, and one may simply be lost.
        return self.seconds >= self._limit and (data_unanswered or probes > 1)

    def drop_unsent(self) -> None:
        """Or the kernel would go on sending after we close, and a COMMIT might land much later."""
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
