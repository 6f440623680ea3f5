"""A transaction's settings where they go as SET LOCAL, and the user's own time limits."""

import asyncpg
import pytest

from trio_pgpool import ConnectionLost, is_retryable, open_pool
from trio_pgpool._config.dsn import replace_dsn

from ..support import FOREVER, until

SCHEMAS = ["acme", "Acme", "a,b", 'q"t', "it's", "É", "back\\slash"]


async def both_ways(pool, settings, sql):
    """What set_config makes of the settings, and what SET LOCAL does."""
    for first in ("select", "lock items"):
        try:
            async with pool.transaction(settings=settings) as tx:
                await tx.execute(first)
                yield await tx.fetchval(sql)
        except asyncpg.PostgresError as error:
            yield type(error)


async def test_set_local_reads_a_list_as_set_config_does(pg_pool):
    for name in SCHEMAS:
        await pg_pool.execute('create schema "{}"'.format(name.replace('"', '""')))
    for path in [
        "acme,public",
        ' "Acme" ,\tacme , "$user",public ',
        '"a,b","q""t",it\'s,É,back\\slash,public',
        'q"t,"",public',
        "acme,,public",
        "acme public",
        '"acme"x,public',
        '"open',
        "public,",
    ]:
        sql = "select current_schemas(false)"
        by_function, by_set = [x async for x in both_ways(pg_pool, {"search_path": path}, sql)]
        assert by_function == by_set, path
    async with pg_pool.transaction(settings={"search_path": ""}) as tx:
        await tx.execute("lock public.items")
        assert await tx.fetchval("select current_schemas(false)") == []


@pytest.mark.parametrize("strings", ["on", "off"])
async def test_set_local_keeps_any_value_as_data(pg_dsn, strings):
    async with open_pool(f"{pg_dsn}?standard_conforming_strings={strings}", size=1) as pool:
        for value in ["", "'; drop table items; --", "\\'", "a\\", 'a, "b"', "$1 é\n", "DEFAULT"]:
            sql = "select current_setting('user.order')"
            assert [x async for x in both_ways(pool, {"user.order": value}, sql)] == [value] * 2
        with pytest.raises(ValueError, match="longer than 63 bytes"):
            await pool.execute("lock items", settings={"app." + "x" * 64: "a"})
        assert await pool.fetchval("select 1") == 1


async def test_a_session_that_idled_past_its_own_limit_is_not_retried(pool):
    async def dawdle(tx):
        attempts.append(await tx.execute("select"))
        await until(lambda: pool.statistics().connections_lost)
        await tx.execute("select")

    attempts = []
    with pytest.raises(ConnectionLost, match="idle-in-transaction") as caught:
        await pool.run_transaction(dawdle, settings={"idle_in_transaction_session_timeout": 50})
    assert (is_retryable(caught.value), len(attempts)) == (False, 1)


@pytest.mark.parametrize("first", ["select", "lock items"])
async def test_transaction_timeout_wins_over_the_roles(pg_dsn, admin, role, first):
    if int(await admin.fetchval("show server_version_num")) < 170000:
        pytest.skip("transaction_timeout came with PostgreSQL 17")
    await admin.execute(f"grant all on items to {role}")
    await admin.execute(f"alter role {role} set transaction_timeout = '1h'")
    async with open_pool(replace_dsn(pg_dsn, user=role, password="first"), size=1) as pool:
        for call in ("execute", "fetch"):
            with pytest.raises(ConnectionLost, match="transaction timeout") as caught:
                async with pool.transaction(settings={"transaction_timeout": "100ms"}) as tx:
                    await tx.execute(first)
                    await getattr(tx, call)(FOREVER)
            assert not is_retryable(caught.value)
