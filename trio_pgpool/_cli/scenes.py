"""What the demo shows: tenants, a cancellation, a killed connection and overload."""

from statistics import median

import asyncpg
import trio

from .. import ConnectionLost, Pool, Transaction, TransactionOptions, open_pool
from .claims import claim, claim_soon, heading, note
from .scratch import Scratch

_TENANTS = ("acme", "globex", "hooli", "initech", "stark", "umbrella", "wayne", "wonka")
_ORDERS_EACH = 25
_FLOOD = 40


async def isolate_tenants(pool: Pool, scratch: Scratch) -> None:
    tasks = len(_TENANTS) * _ORDERS_EACH
    heading(f"{len(_TENANTS)} tenants, {tasks} tasks, {pool.statistics().size} connections")
    note("each task adds an order, then reads the table with no WHERE clause")
    seen: dict[str, set[str]] = {tenant: set() for tenant in _TENANTS}

    async def order(tenant: str, number: int) -> None:
        async with pool.transaction(**scratch.tenant(tenant)) as tx:
            await _insert(tx, scratch, number, f"order {number} of {tenant}")
            rows = await tx.fetch(f"select distinct tenant from {scratch.table}")
        seen[tenant].update(row["tenant"] for row in rows)

    async with trio.open_nursery() as nursery:
        for number in range(_ORDERS_EACH):
            for tenant in _TENANTS:
                nursery.start_soon(order, tenant, number)

    confused = [tenant for tenant in _TENANTS if seen[tenant] != {tenant}]
    claim("every tenant saw its own rows, and no others", confused, [])
    count = f"select count(*) from {scratch.table}"
    counts = {await pool.fetchval(count, **scratch.tenant(tenant)) for tenant in _TENANTS}
    claim(f"all {tasks} orders were committed", counts, {_ORDERS_EACH})
    claim("with no tenant set, no row is visible", await pool.fetchval(count), 0)

    async def forge(options: TransactionOptions) -> str:
        forgery = f"insert into {scratch.table} values ($1, -1, 'forged')"
        try:
            return await pool.execute(forgery, _TENANTS[1], **options)
        except asyncpg.InsufficientPrivilegeError:
            return "refused"

    claim("with no tenant set, no row can be written", await forge({}), "refused")
    outcome = await forge(scratch.tenant(_TENANTS[0]))
    claim(f"{_TENANTS[0]} cannot write a row for {_TENANTS[1]}", outcome, "refused")


async def cancel_slow_transaction(admin: Pool, scratch: Scratch, dsn: str) -> None:
    heading("Cancelling a slow transaction")
    note("it adds an order, then runs pg_sleep(30)")
    slow = f"select pg_sleep(30) /* {scratch.table} */"

    async def running() -> object:
        return await admin.fetchval(
            "select count(*) from pg_stat_activity where state = 'active' and query = $1", slow
        )

    # With one connection, the next transaction can only get the cancelled one's.
    async with open_pool(dsn, size=1, role=scratch.role) as single:

        async def dawdle() -> None:
            async with single.transaction(**scratch.tenant("slow")) as tx:
                await _insert(tx, scratch, 1, "never stored")
                await tx.execute(slow)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(dawdle)
            await claim_soon("the query is running on the server", running, 1)
            cancelled_at = trio.current_time()
            nursery.cancel_scope.cancel()
        note(f"cancelled: the task left after {(trio.current_time() - cancelled_at) * 1e3:.1f} ms")

        await claim_soon("the query has stopped on the server", running, 0)
        claim("the order was not committed", await _count(single, scratch, "slow"), 0)
        claim("the connection was reused without a new login", single.statistics().logins, 1)


async def heal(pool: Pool, scratch: Scratch) -> None:
    heading("Killing a connection in the middle of a transaction")
    before = pool.statistics()
    attempts = 0

    async def order(tx: Transaction) -> None:
        nonlocal attempts
        attempts += 1
        await _insert(tx, scratch, attempts, "stored once")
        if attempts > 1:
            return
        await tx.execute("set local role none")  # the scratch role may not signal our session
        try:
            # From within, so that even behind a pooler it can be nobody else's.
            await tx.execute("select pg_terminate_backend(pg_backend_pid())")
        except ConnectionLost as error:
            note(f"ConnectionLost: {error}")
            raise

    async def health() -> object:
        now = pool.statistics()
        return {"idle": now.idle, "new logins": now.logins - before.logins}

    await pool.run_transaction(order, **scratch.tenant("unlucky"))
    claim("run_transaction tried again, and succeeded", attempts, 2)
    claim("the order was stored once", await _count(pool, scratch, "unlucky"), 1)
    await claim_soon(
        f"the pool logged in again by itself, and is back to {before.size} connections",
        health,
        {"idle": before.size, "new logins": 1},
    )


async def overload(pool: Pool, scratch: Scratch) -> None:
    heading("Overload")
    await _flood(pool, scratch)
    await _rush(pool)


async def _flood(pool: Pool, scratch: Scratch) -> None:
    note(f"one tenant sends {_FLOOD} slow transactions at once; then another sends one")
    size = pool.statistics().size
    served: list[str] = []
    all_queued = trio.Event()

    async def work(tenant: str) -> None:
        async with pool.transaction(**scratch.tenant(tenant)) as tx:
            served.append(tenant)
            await all_queued.wait()
            await tx.execute("select pg_sleep(0.02)")

    async def waiting() -> object:
        return pool.statistics().tasks_waiting

    async with trio.open_nursery() as nursery:
        for _ in range(_FLOOD):
            nursery.start_soon(work, "loud")
        await claim_soon(f"{_FLOOD - size} of them have to wait", waiting, _FLOOD - size)
        nursery.start_soon(work, "quiet")
        await claim_soon("the other tenant waits behind them", waiting, _FLOOD - size + 1)
        all_queued.set()
    # Those that get a connection in the same moment may run in any order.
    claim("it got the next free connection", "quiet" in served[size : 2 * size], True)


async def _rush(pool: Pool) -> None:
    async def work() -> None:
        async with pool.transaction() as tx:
            await tx.execute("select pg_sleep(0.02)")

    # The times follow from how long a transaction takes here, since the server may be far away.
    began = trio.current_time()
    for _ in range(3):
        await work()
    each = (trio.current_time() - began) / 3
    deadline, gap = min(12 * each, 2.5), each / pool.statistics().size / 3
    note(f"requests come three times as fast as they can be served, each with {deadline:.2f} s")
    count = round(3 * deadline / gap)
    latencies: list[float] = []  # of the second half, who came when the queue was long since full

    async def request(number: int) -> None:
        await trio.sleep(number * gap)
        arrived = trio.current_time()
        with trio.move_on_after(deadline):
            await work()
            if number >= count // 2:
                latencies.append(trio.current_time() - arrived)

    async def served_promptly() -> object:
        latencies.clear()
        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(request, number)
        # Oldest first, these would all have waited until their time was nearly up.
        return any(latency < deadline / 2 for latency in latencies)

    await claim_soon("the newest went first, and were served promptly", served_promptly, True)
    note(
        f"{len(latencies)} of the last {count - count // 2} finished in time, half of them within "
        f"{median(latencies):.2f} s; the rest were the excess"
    )


async def _insert(tx: Transaction, scratch: Scratch, number: int, text: str) -> None:
    await tx.execute(f"insert into {scratch.table} (id, item) values ($1, $2)", number, text)


async def _count(pool: Pool, scratch: Scratch, tenant: str) -> object:
    return await pool.fetchval(f"select count(*) from {scratch.table}", **scratch.tenant(tenant))
