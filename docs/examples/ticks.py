"""Ticks stream through two lanes, while a pool of two stays free for reads."""

import os

import trio

import trio_pgpool

SYMBOLS = ["ACME", "GLOBEX", "INITECH", "UMBRELLA"]
COLUMNS = ["symbol", "seq", "price"]
SCHEMA = "create table if not exists ticks (symbol text, seq bigint, price float8)"


async def feed(lanes: trio_pgpool.Lanes, symbol: str):
    for first in range(0, 10_000, 100):
        packet = [(symbol, seq, 100 + seq / 100) for seq in range(first, first + 100)]
        await lanes.send_many(packet, key=symbol)  # one key, one lane: its ticks stay in order


async def report(pool: trio_pgpool.Pool):
    while True:
        print(await pool.fetchval("select count(*) from ticks"), "ticks so far")
        await trio.sleep(0.1)


async def main():
    dsn = os.environ["DATABASE_URL"]
    async with trio_pgpool.open_pool(dsn, size=2) as pool:
        await pool.execute(SCHEMA)
        async with trio.open_nursery() as readers:
            readers.start_soon(report, pool)
            # In production, give the lanes a writer role and the server's own address.
            async with (
                trio_pgpool.open_lanes(dsn, "ticks", COLUMNS, lanes=2) as lanes,
                trio.open_nursery() as feeds,
            ):
                for symbol in SYMBOLS:
                    feeds.start_soon(feed, lanes, symbol)
            readers.cancel_scope.cancel()  # the lanes have closed, so every tick is committed
        print(await pool.fetchval("select count(*) from ticks"), "ticks in all")


if __name__ == "__main__":
    trio.run(main)
