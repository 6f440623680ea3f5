"""A TCP relay that adds a delay to each round trip: `relay HOST PORT SECONDS`.

It prints its port, and runs until its input ends. Then it prints how long it really held data.
The whole delay is on the way to the server, which halves the timers and looks the same to both.
"""

import collections
import contextlib
import json
import select
import selectors
import socket
import sys
from time import perf_counter

from .jobs.meters import percentiles


def relay(listener, upstream, delay):
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)
    selector.register(sys.stdin, selectors.EVENT_READ)
    queue = collections.deque()
    held = []
    while True:
        if queue:
            # epoll rounds its timeout up to a millisecond, so wait for it with select.
            select.select([selector], [], [], max(queue[0][0] + delay - perf_counter(), 0))
        for key, _ in selector.select(0 if queue else None):
            source = key.fileobj
            if source is sys.stdin:
                return held
            if source is listener:
                client, server = listener.accept()[0], socket.create_connection(upstream)
                for end, other in (client, server), (server, client):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(end, selectors.EVENT_READ, (other, end is client))
                continue
            sink, delayed = key.data
            try:
                data = source.recv(65536)
            except ConnectionError:
                data = b""
            if not data:
                selector.unregister(source)
            if delayed:
                queue.append((perf_counter(), sink, data))
            else:
                forward(sink, data)
        while queue and (waited := perf_counter() - queue[0][0]) >= delay:
            forward(*queue.popleft()[1:])
            held.append(waited)


def forward(sink, data):
    with contextlib.suppress(OSError):  # that end has left
        if data:
            sink.sendall(data)  # messages here are far smaller than a socket's buffer
        else:
            sink.shutdown(socket.SHUT_WR)


def main():
    host, port, delay = sys.argv[1:]
    with socket.create_server((host, 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        held = relay(listener, (host, int(port)), float(delay))
    print(json.dumps(percentiles(held or [0])))


if __name__ == "__main__":
    main()
