"""A cache that follows a table, and reloads whenever it may have missed a change."""

import contextlib
import os

import trio

import trio_pgpool

SCHEMA = """
create table if not exists prices (item text primary key, cents int not null);
create or replace function announce_price() returns trigger language plpgsql as $$ begin
    if tg_op = 'TRUNCATE' then perform pg_notify('prices', ''); end if;
    perform pg_notify('prices', item) from unnest(array[old.item, new.item]) item
    where item is not null;
    return null;
end $$;
create or replace trigger announce after insert or update or delete on prices
    for each row execute function announce_price();
create or replace trigger announce_all after truncate on prices execute function announce_price();
"""


async def load(tx: trio_pgpool.Transaction, item: str | None = None) -> dict[str, int]:
    if item is None:
        return dict(await tx.fetch("select item, cents from prices order by item"))
    return dict(await tx.fetch("select item, cents from prices where item = $1", item))


async def main():
    dsn = os.environ["DATABASE_URL"]
    async with trio_pgpool.open_pool(dsn, size=1) as pool:
        await pool.execute(SCHEMA)
        async with trio_pgpool.open_listener(dsn, "prices") as events:
            cache = await pool.run_transaction(load)  # after LISTEN, so no change slips between
            print("loaded", cache, flush=True)
            async for event in events:
                match event:
                    case trio_pgpool.Gap(reason):
                        cache = await pool.run_transaction(load)
                        print(f"reloaded after {reason}", cache, flush=True)
                    case trio_pgpool.Notification(payload=""):
                        cache = await pool.run_transaction(load)
                        print("reloaded", cache, flush=True)
                    case trio_pgpool.Notification(payload=item):
                        fresh = await pool.run_transaction(load, item)
                        cache.pop(item, None)
                        cache |= fresh
                        print("updated", cache, flush=True)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        trio.run(main)
