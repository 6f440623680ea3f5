"""Corners where a value or a promise could be lost without an error."""

import asyncpg
import pytest

from trio_pgpool import ConnectError, Statement, open_pool
from trio_pgpool._wire import statements

INSERT = "insert into t values ($1) returning x"


async def by_fetch(tx, value):
    return await tx.fetchval(INSERT, value)


async def by_fetchmany(tx, value):
    return (await tx.fetchmany(INSERT, [(value,), (value,)]))[1][0]


@pytest.mark.parametrize("insert", [by_fetch, by_fetchmany])
@pytest.mark.parametrize("former", ["real", "int"])
async def test_a_former_parameter_type_does_not_round_a_value(
    pg_proxy, admin, monkeypatch, insert, former
):
    monkeypatch.setattr(statements, "TRUSTED_SECONDS", 0)
    await admin.execute(f"create table t (x {former})")
    async with open_pool(pg_proxy.dsn, size=1) as pool:
        await pool.run_transaction(insert, 1)
        before = pg_proxy.round_trips
        assert await pool.run_transaction(insert, 2, attempts=1, settings={"a.b": 1}) == 2
        assert pg_proxy.round_trips - before == 2  # the check costs none
        await admin.execute("truncate t; alter table t alter x type float8")
        assert await pool.run_transaction(insert, 0.1) == 0.1
    assert {row["x"] for row in await admin.fetch("table t")} == {0.1}


async def test_errors_come_out_as_usual_while_types_are_checked(pg_dsn, admin, monkeypatch):
    monkeypatch.setattr(statements, "TRUSTED_SECONDS", 0)
    await admin.execute("create table t (x int primary key)")
    async with open_pool(pg_dsn, size=1) as pool:
        await pool.execute(INSERT, 1)
        with pytest.raises(asyncpg.UniqueViolationError):
            await pool.execute(INSERT, 1)
        with pytest.raises(asyncpg.InvalidParameterValueError):
            await pool.execute(INSERT, 2, settings={"work_mem": "plenty"})
        results = await pool.batch([Statement(INSERT, [n]) for n in (3, 4)])
        assert [result.rows[0][0] for result in results] == [3, 4]
        await admin.execute("drop table t")
        with pytest.raises(asyncpg.UndefinedTableError):
            await pool.execute(INSERT, 5)
        assert pool.statistics().logins == 1


async def test_a_missing_password_is_named_as_the_cause(pg_server, role, monkeypatch, tmp_path):
    monkeypatch.delenv("PGPASSWORD", raising=False)
    monkeypatch.setenv("PGPASSFILE", str(tmp_path / "none"))
    with pytest.raises(ConnectError, match="no password was given"):
        async with open_pool(f"postgresql://{role}@{pg_server.host}:{pg_server.port}/postgres"):
            pass
