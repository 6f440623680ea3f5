"""SQL that differs only in a last comment, as sqlcommenter's does from call to call."""

import itertools

import pytest

from trio_pgpool import Statement, open_pool

from .test_round_trips import warm_trips

SEEN = "select current_query(), $1::int"


@pytest.mark.parametrize("comment", [" /*traceparent='{}'*/", "/* {} */;\n", " -- {}"])
async def test_a_new_comment_costs_no_round_trip_and_reaches_the_server(pool, proxy, comment):
    texts = (SEEN + comment.format(n) for n in itertools.count())

    async def in_a_block():
        async with pool.transaction() as tx:
            for n, sql in enumerate(itertools.islice(texts, 3)):
                assert tuple(await tx.fetchrow(sql, n)) == (sql, n)

    async def in_a_batch():
        batch = [Statement(sql, [1]) for sql in itertools.islice(texts, 3)]
        assert [rows[0][0] for rows, *_ in await pool.batch(batch)] == [one.sql for one in batch]

    assert await warm_trips(pool, proxy, in_a_block) == 4
    assert await warm_trips(pool, proxy, in_a_batch) <= 2


async def test_comments_do_not_fill_the_cache(pg_dsn):
    async with open_pool(pg_dsn, size=1) as pool:
        for n in range(30):
            assert await pool.fetchval(f"select $1::int /*{n}*/", n) == n
        prepared = "select count(*) from pg_prepared_statements where statement like 'select $1%'"
        assert await pool.fetchval(prepared) <= 1


async def test_what_only_looks_like_a_comment_is_not_taken_for_one(pool):
    for start, one, other in [
        ("select '/*", "' as a -- */", "' as b, 2 -- */"),
        ("select '--", "' as a", "' as b, 2"),
        ("select 1 as a --", "", "\n, 2"),
        ("select 1 as a -- /*", "*/", "\n, 2 --*/"),
        ("select 1 as a /*", "*/", "*/, 2 --*/"),
    ]:
        assert len(await pool.fetchrow(start + one)) == 1
        assert len(await pool.fetchrow(start + other)) == 2
        with pytest.raises(ValueError, match="would end the transaction"):
            await pool.execute(start + other.replace(", 2", "; commit"))


async def test_a_commented_statement_outlives_a_migration(pool, admin):
    await pool.execute("create table kept (n int); insert into kept values (1)")
    for n in range(2):
        assert await pool.fetchval(f"select n from kept /*{n}*/") == 1
    await admin.execute("alter table kept alter n type text")
    async with pool.transaction() as tx:
        await tx.execute("update items set note = note")
        assert await tx.fetchval("select n from kept /*2*/") == "1"
