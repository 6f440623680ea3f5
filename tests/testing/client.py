"""A client that speaks the protocol itself, to see what the pool takes care not to show."""

import struct
from contextlib import asynccontextmanager

import scramp
import trio

from trio_pgpool._config import parse_dsn
from trio_pgpool.testing._framing import MessageBuffer


def message(kind, body):
    return kind + struct.pack("!i", len(body) + 4) + body


class Client:
    def __init__(self, stream):
        self.stream, self.buffer = stream, MessageBuffer()

    async def receive(self):
        while not (messages := self.buffer.take(bytes(range(256)))):
            data = await self.stream.receive_some()
            assert data
            self.buffer.feed(data)
        return messages[0][:1], messages[0][5:]

    async def skip_to(self, kind):
        while (await self.receive())[0] != kind:
            pass

    async def start_up(self, target):
        names = f"user\0{target.user}\0database\0{target.database}\0\0".encode()
        await self.stream.send_all(message(b"", struct.pack("!i", 3 << 16) + names))
        await self.receive()

    async def start_scram(self, first):
        body = b"SCRAM-SHA-256\0" + struct.pack("!i", len(first)) + first
        await self.stream.send_all(message(b"p", body))

    async def log_in(self, target):
        await self.start_up(target)
        scram = scramp.ScramClient(["SCRAM-SHA-256"], target.user, target.password)
        await self.start_scram(scram.get_client_first().encode())
        scram.set_server_first((await self.receive())[1][4:].decode())
        await self.stream.send_all(message(b"p", scram.get_client_final().encode()))
        self.key = (await self.answer())[b"K"]

    async def answer(self):
        messages = {}
        while b"Z" not in messages:
            kind, messages[kind] = await self.receive()
        return messages

    async def send(self, *queries):
        await self.stream.send_all(b"".join(message(b"Q", f"{q}\0".encode()) for q in queries))

    async def values(self, *queries):
        await self.send(*queries)
        return [(await self.answer()).get(b"D", b"")[6:].decode() for _ in queries]

    async def cancel(self, proxy):
        async with await trio.open_tcp_stream(proxy.host, proxy.port) as stream:
            await stream.send_all(message(b"", struct.pack("!i", 80877102) + self.key))
            assert await stream.receive_some() == b""


@asynccontextmanager
async def client_of(dsn, *, log_in=True):
    target = parse_dsn(dsn)
    async with await trio.open_tcp_stream(target.hosts[0].name, target.hosts[0].port) as stream:
        client = Client(stream)
        if log_in:
            await client.log_in(target)
        yield client
