"""pgvector's codecs, registered again at each login. Needs `create extension vector`."""

import os

import trio
from pgvector.asyncpg import register_vector

import trio_pgpool

COLOURS = [("red", [1, 0, 0]), ("green", [0, 1, 0]), ("blue", [0, 0, 1])]


async def nearest(tx: trio_pgpool.Transaction, rgb: list[float]) -> str:
    name, found = await tx.fetchrow(
        "select name, rgb from colours order by rgb <-> $1 limit 1", rgb
    )
    return f"{name} {found.to_list()}"


async def main():
    dsn = os.environ["DATABASE_URL"]
    async with trio_pgpool.open_pool(dsn, size=1, setup=register_vector) as pool:
        async with pool.transaction() as tx:
            await tx.execute("create table if not exists colours (name text unique, rgb vector(3))")
            await tx.executemany(
                "insert into colours values ($1, $2) on conflict do nothing", COLOURS
            )
        print(await pool.run_transaction(nearest, [0.9, 0.2, 0.1]))

        try:
            await pool.execute("select pg_terminate_backend(pg_backend_pid())")
        except trio_pgpool.ConnectionLost:
            print("connection lost")

        print(await pool.run_transaction(nearest, [0.1, 0.2, 0.9]))
        print(pool.statistics().logins, "logins")


if __name__ == "__main__":
    trio.run(main)
