"""What a login learns of its server's identity, and how it does without."""

import pytest

from trio_pgpool import open_pool

from ..support import database_of


@pytest.mark.parametrize(
    "function", ["pg_control_system", "pg_current_wal_insert_lsn", "pg_last_wal_replay_lsn"]
)
async def test_a_pool_does_without_a_function_that_is_refused(
    admin, pg_server, pg_dsn, role, function
):
    await admin.execute(f"revoke execute on function {function} from public")
    await admin.execute(f"grant member to {role}")
    as_role = pg_server.url(user=role, password="first", database=database_of(pg_dsn))
    async with open_pool(as_role, size=1) as pool:
        await pool.execute("insert into items values (1)")
    async with open_pool(pg_dsn, size=1, role="member") as pool:
        await pool.execute("insert into items values (2)")
    assert await admin.fetchval("select count(*) from items") == 2
