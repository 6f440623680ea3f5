"""asyncpg's side of the demo's race, run as a script.

It needs a process of its own, since trio-asyncio patches asyncio in one that has logged in. Each
line in and out is JSON: a plan, answered by null; then the seconds of each round, answered by
transactions a second. A string in place of an answer says why there will be no more.
"""

import asyncio
import itertools
import json
import sys
import time
from typing import Any

import asyncpg
from asyncpg.connect_utils import SessionAttribute

WRITABLE = SessionAttribute.read_write  # of several hosts, the one that our pool chose


async def behind_pooler(dsn: str) -> bool:
    # With no cache, no prepared statement stays on a session that others share.
    connection = await asyncpg.connect(dsn, target_session_attrs=WRITABLE, statement_cache_size=0)
    try:
        pid = await connection.fetchval("select pg_backend_pid()")
        return bool(pid != connection.get_server_pid())
    finally:
        await connection.close()


async def rate(pool: asyncpg.Pool, plan: dict[str, Any], seconds: float) -> float:
    # One statement for both, which spares asyncpg a round trip.
    settings, role = "select set_config('app.tenant', $1, true)", []
    if plan["role"]:
        settings, role = settings + ", set_config('role', $2, true)", [plan["role"]]
    work = itertools.cycle(plan["orders"])
    done = 0
    started = time.perf_counter()

    async def client() -> None:
        nonlocal done
        while time.perf_counter() - started < seconds:
            tenant, number, expected = next(work)
            async with pool.acquire() as connection, connection.transaction():
                await connection.execute(settings, tenant, *role)
                if await connection.fetchval(plan["read"], number) != expected:
                    raise LookupError(expected)
            done += 1

    await asyncio.gather(*(client() for _ in range(plan["tasks"])))
    return done / (time.perf_counter() - started)


def answer(value: float | str | None) -> None:
    print(json.dumps(value), flush=True)


async def serve(plan: dict[str, Any]) -> None:
    dsn, size = plan["dsn"], plan["size"]
    if not dsn.startswith("postgres"):
        return answer("asyncpg takes a connection string only as a URL")
    if await behind_pooler(dsn):
        return answer("behind a pooler, asyncpg's pool does not work with its default settings")
    async with asyncpg.create_pool(
        dsn, min_size=size, max_size=size, target_session_attrs=WRITABLE
    ) as pool:
        answer(None)
        for line in sys.stdin:  # blocks, while there is nothing else to do
            answer(await rate(pool, plan, json.loads(line)))
    return None


if __name__ == "__main__":
    try:
        asyncio.run(serve(json.loads(input())))
    except Exception as error:
        # Only its class: the text may quote the password.
        answer(f"asyncpg's pool failed with this connection string ({type(error).__name__})")
