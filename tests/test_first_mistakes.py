"""What a newcomer tries first fails with a message that names the cure."""

import asyncio
import inspect
import json
import typing

import asyncpg
import pytest
from sqlalchemy import exc, text

import trio_pgpool
from trio_pgpool import open_lanes, open_listener, open_lock, open_pool
from trio_pgpool.sqlalchemy import create_engine

OPENERS = pytest.mark.parametrize(
    ("opener", "args"),
    [(open_pool, []), (open_lanes, ["t", ["c"]]), (open_listener, ["c"]), (open_lock, [1])],
)
NEVER_DIALLED = "postgresql://app@127.0.0.1:1/shop"


@OPENERS
def test_opening_under_asyncio_or_without_async(opener, args):
    async def main():
        async with opener(NEVER_DIALLED, *args):
            pass

    with pytest.raises(RuntimeError, match=rf"trio_pgpool\.asyncio\.{opener.__name__}.*trio\.run"):
        asyncio.run(main())
    with pytest.raises(TypeError, match=r"async with .*trio_pgpool\.sync"):
        with opener(NEVER_DIALLED, *args):
            pass


@OPENERS
async def test_awaiting_it(opener, args):
    with pytest.raises(TypeError, match=f"async with {opener.__name__}"):
        await opener(NEVER_DIALLED, *args)


@pytest.mark.parametrize("option", ["min_size", "max_size"])
def test_another_pools_sizes(option):
    with pytest.raises(TypeError, match=f"no option {option}=.* size=.* idle_timeout="):
        open_pool(NEVER_DIALLED, **{option: 5})


async def test_another_pools_methods(pg_pool):
    with pytest.raises(AttributeError, match=r"async with pool\.transaction\(\)"):
        pg_pool.acquire()
    async with pg_pool.transaction() as tx:
        with pytest.raises(AttributeError, match=r"tx\.savepoint\(\)"):
            tx.transaction()
    with pytest.raises(AttributeError, match=r"statistics\(\)"):
        create_engine(pg_pool).pool.size()
    with pytest.raises(AttributeError, match=r"^'Pool' object has no attribute 'nonsense'$"):
        pg_pool.nonsense()


async def test_a_dict_for_jsonb(pg_pool, pg_dsn):
    await pg_pool.execute("create table documents (body jsonb)")
    for call in (
        lambda pool: pool.execute("insert into documents values ($1)", {"a": 1}),
        lambda pool: pool.executemany("insert into documents values ($1)", [[{}]] * 50),
        lambda pool: pool.copy_records_to_table("documents", records=[[{"a": 1}]]),
    ):
        with pytest.raises(asyncpg.DataError, match="pass json=json to open_pool"):
            await call(pg_pool)
        async with open_pool(pg_dsn, size=1, json=json) as cured:
            await call(cured)


async def test_what_cannot_run_in_a_transaction(pg_pool):
    await pg_pool.execute("create procedure commits() language plpgsql as 'begin commit; end'")
    for sql in ("vacuum items", "create index concurrently on items (note)", "call commits()"):
        with pytest.raises(asyncpg.PostgresError, match="autocommit=True"):
            await pg_pool.execute(sql)
        await pg_pool.execute(sql, autocommit=True)
    with pytest.raises(asyncpg.ActiveSQLTransactionError, match="a call of its own"):
        await pg_pool.execute("select 1; vacuum items", autocommit=True)
    with pytest.raises(exc.DBAPIError, match='isolation_level="AUTOCOMMIT"'):
        async with create_engine(pg_pool).connect() as connection:
            await connection.execute(text("vacuum items"))
    with pytest.raises(asyncpg.ActiveSQLTransactionError) as caught:
        await pg_pool.execute("select 1; set transaction isolation level serializable")
    assert "autocommit" not in str(caught.value)


def test_the_types_of_public_signatures_are_exported():
    public = [getattr(trio_pgpool, name) for name in trio_pgpool.__all__]
    functions = [one for one in public if inspect.isfunction(one)]
    for kind in filter(inspect.isclass, public):
        members = inspect.getmembers(kind, inspect.isfunction)
        functions += [one for name, one in members if not name.startswith("_")]

    def private_in(hint):
        if any(hint is one for one in (*public, *typing.get_args(trio_pgpool.Sql))):
            return set()
        is_ours = inspect.isclass(hint) and hint.__module__.startswith("trio_pgpool")
        parts = hint if isinstance(hint, list) else typing.get_args(hint)
        return {hint} if is_ours else set().union(*map(private_in, parts))

    ours = [one for one in functions if one.__module__.startswith("trio_pgpool")]
    hints = [hint for one in ours for hint in typing.get_type_hints(one).values()]
    assert len(hints) > 100
    assert set().union(*map(private_in, hints)) == set()
    aliases = [
        "Isolation",
        "Key",
        "Output",
        "Password",
        "Records",
        "Settings",
        "Setup",
        "Source",
        "Sql",
    ]
    assert set(aliases) <= set(trio_pgpool.__all__)
