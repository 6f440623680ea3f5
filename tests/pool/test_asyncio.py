"""The pool beside a program's own use of asyncio."""

import asyncio
import subprocess
import sys

from trio_pgpool import open_pool
from trio_pgpool._wire.trio_asyncio_compat import load_trio_asyncio


async def test_the_pool_works_inside_the_programs_own_trio_asyncio_loop(pg_dsn, pg_server):
    trio_asyncio = load_trio_asyncio()

    async def asyncio_code():
        _, writer = await asyncio.open_connection(pg_server.host, pg_server.port)
        writer.close()
        await writer.wait_closed()
        answer = await trio_asyncio.trio_as_aio(pool.fetchval)("select 1")
        return answer, asyncio.get_running_loop()

    async with trio_asyncio.open_loop() as loop:
        async with open_pool(pg_dsn, size=2) as pool:
            pool.recycle()
            assert await trio_asyncio.aio_as_trio(asyncio_code)() == (1, loop)
        assert await trio_asyncio.aio_as_trio(asyncio.sleep)(0, "still runs") == "still runs"


def test_plain_asyncio_still_runs_after_a_pool_has(pg_dsn):
    program = """
import asyncio, trio, trio_pgpool

async def main(dsn):
    async with trio_pgpool.open_pool(dsn, size=1):
        print(await trio.to_thread.run_sync(asyncio.run, asyncio.sleep(0.001, "in a thread")))

trio.run(main, input())
print(asyncio.run(asyncio.wait_for(asyncio.sleep(0.001, "afterwards"), 30)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], input=pg_dsn, text=True)
    assert output.splitlines() == ["in a thread", "afterwards"]
