"""A broker client's threads enqueue messages for a few Trio handlers, one connection each."""

import os

import trio

import trio_pgpool

HANDLERS = 3
THREADS = 5


def deliver(queue: trio.MemorySendChannel, partition: int):
    """Stands for the thread in which a broker's client calls you with each message."""
    for number in range(40):
        # Blocks while the queue is full, which holds the broker back.
        trio.from_thread.run(queue.send, (f"{partition}-{number}", f"message {number}"))


async def store(tx: trio_pgpool.Transaction, key: str, body: str):
    # Brokers deliver some messages twice.
    await tx.execute("insert into deliveries values ($1, $2) on conflict do nothing", key, body)


async def handle(pool: trio_pgpool.Pool, queue: trio.MemoryReceiveChannel):
    async for key, body in queue:
        await pool.run_transaction(store, key, body)
        # It is committed: acknowledge the message here, not when it is enqueued.


async def main():
    send, receive = trio.open_memory_channel(2 * HANDLERS)
    async with trio_pgpool.open_pool(os.environ["DATABASE_URL"], size=HANDLERS) as pool:
        await pool.execute("create table if not exists deliveries (key text unique, body text)")
        async with trio.open_nursery() as handlers:
            for _ in range(HANDLERS):
                handlers.start_soon(handle, pool, receive)
            # Closing `send` after the last thread lets the handlers empty the queue and return.
            async with send, trio.open_nursery() as threads:
                for partition in range(THREADS):
                    threads.start_soon(trio.to_thread.run_sync, deliver, send, partition)
        stored = await pool.fetchval("select count(*) from deliveries")
        print(f"{stored} messages stored over {pool.statistics().logins} connections")


if __name__ == "__main__":
    trio.run(main)
