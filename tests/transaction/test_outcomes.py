"""A call that reports success has done its work, and one that may have done some is not retried."""

import asyncpg
import pytest
import trio

from trio_pgpool import CommitUnknown, Statement, TransactionAborted, is_retryable, open_pool

from ..support import meanwhile, stored

PUT = "insert into items values ($1)"


async def test_a_savepoint_does_not_silently_undo_another_tasks_write(pool):
    inside, written = trio.Event(), trio.Event()

    async def outsider(tx):
        await inside.wait()
        await tx.execute(PUT, 2)
        written.set()

    with pytest.raises(TransactionAborted, match="outside its block"):
        async with pool.transaction() as tx, meanwhile(outsider, tx):
            await tx.execute(PUT, 1)
            with pytest.raises(KeyError):
                async with tx.savepoint():
                    inside.set()
                    await written.wait()
                    raise KeyError
    assert await stored(pool) == []


async def test_a_task_started_inside_a_savepoint_works_in_it(pool):
    async with pool.transaction() as tx:
        async with tx.savepoint(), meanwhile(tx.execute, PUT, 1):
            pass
        with pytest.raises(KeyError):
            async with tx.savepoint():
                async with meanwhile(tx.execute, PUT, 2):
                    pass
                raise KeyError
    assert await stored(pool) == [1]


@pytest.mark.parametrize(
    "lock", ["pg_try_advisory_lock(1)", 'pg_catalog."pg_advisory_lock_shared" (1, 2)']
)
async def test_a_session_lock_is_refused_in_a_single_call(pool, lock):
    sql = f"select {lock}"
    async with pool.transaction() as tx:  # so that it is remembered, too
        await tx.fetchval(sql)
    for call in (
        lambda: pool.fetchval(sql),
        lambda: pool.execute(sql),
        lambda: pool.fetchval(sql, autocommit=True),
        lambda: pool.batch([Statement(sql)]),
    ):
        with pytest.raises(ValueError, match=r"pg_advisory_xact_lock.*open_lock"):
            await call()
    assert await pool.fetchval("select 'pg_advisory_lock(1)'") == "pg_advisory_lock(1)"


async def test_a_procedure_that_fails_after_a_commit_is_not_retryable(pool):
    await pool.execute(
        """create procedure half(n int) language plpgsql as $$ begin
            insert into items values (n); commit; raise serialization_failure; end $$"""
    )
    for sql, args in [("call half($1)", [1]), ("do $$ begin call half(2); end $$", [])]:
        with pytest.raises(asyncpg.SerializationError) as caught:
            await pool.execute(sql, *args, autocommit=True)
        assert not is_retryable(caught.value)
    assert await stored(pool) == [1, 2]


async def test_statement_completion_unknown_at_commit_is_an_unknown_commit(pool):
    await pool.execute(
        """create function unsure() returns trigger language plpgsql
            as $$ begin raise statement_completion_unknown; end $$;
        create constraint trigger unsure after insert on items initially deferred
            for each row execute function unsure()"""
    )
    with pytest.raises(CommitUnknown):
        await pool.run_transaction(lambda tx: tx.execute(PUT, 1))


@pytest.mark.parametrize(
    "seeding",
    [
        "select setseed(0.5)",
        "do $$ begin perform setseed(0.5); end $$",
        "set seed = 0.5",
        "do $$ begin set local seed = 0.5; end $$",
        "do $$ begin perform set_config('seed', '0.5', true); end $$",
        "select sow()",
    ],
)
async def test_a_seed_does_not_reach_the_next_transaction(pool, seeding):
    await pool.execute("create function sow() returns void language sql as 'select setseed(0.5)'")
    drawn = set()
    for _ in range(3):
        await pool.execute(f"{seeding}; select")
        drawn.add(await pool.fetchval("select random()"))
    assert len(drawn) == 3


@pytest.mark.parametrize(
    "body", ["prepare secret as select 1", "execute 'prepare secret as select 1'"]
)
async def test_a_statement_prepared_in_a_do_block_is_gone(pool, body):
    await pool.execute(f"do $$ begin {body}; end $$")
    assert not await pool.fetch("select from pg_prepared_statements where name = 'secret'")


async def test_a_cursor_takes_any_statement_and_quotes_it_in_errors(pool):
    async with pool.transaction() as tx:
        sql = "insert into items select generate_series(1, $1) returning id"
        assert [row[0] async for row in tx.cursor(sql, 5, prefetch=2)] == [1, 2, 3, 4, 5]
    with pytest.raises(asyncpg.UndefinedColumnError) as caught:
        async with pool.transaction() as tx:
            await anext(tx.cursor("select typo"))
    assert (caught.value.query, caught.value.position) == ("select typo", "8")
    assert await stored(pool) == [1, 2, 3, 4, 5]


async def test_submit_stores_the_arguments_as_they_were(pool):
    numbers = [[1], [2]]
    async with pool.transaction():  # which keeps the ticket waiting
        ticket = await pool.submit([Statement("select $1::int[]", (numbers,))])
        numbers[0][0] = 9
    assert (await ticket.result())[0].rows[0][0] == [[1], [2]]


@pytest.mark.parametrize("args", [(), (1,)])
async def test_a_missing_argument_is_named(pool, args):
    for call in (pool.execute, pool.fetch):
        with pytest.raises(asyncpg.InterfaceError, match="argument"):
            await call("select $1::int, $2::int", *args)


async def test_a_composite_type_may_have_a_tuple_codec(dsn, admin):
    await admin.execute("create type pair as (re float8, im float8)")

    async def setup(connection):
        await connection.set_type_codec(
            "pair",
            encoder=lambda z: (z.real, z.imag),
            decoder=lambda pair: complex(*pair),
            format="tuple",
        )

    async with open_pool(dsn, size=1, setup=setup) as pool:
        assert await pool.fetchval("select $1::pair", 1 + 2j) == 1 + 2j


async def test_only_the_last_notices_are_kept(pool):
    noisy = "do $$ begin for n in 1..10005 loop raise notice '%', n; end loop; end $$"
    async with pool.transaction() as tx:
        (result,) = await tx.batch([Statement(noisy)])
    assert result.notices == tx.notices
    assert [n.message for n in tx.notices] == [str(n) for n in range(6, 10006)]
    assert tx.notices_dropped == 5
