"""`into=`, template strings, batches in a transaction, and the remaining single calls."""

import io
import sys
from dataclasses import dataclass
from decimal import Decimal

import asyncpg
import pytest

from trio_pgpool import RowCountError, Statement, TransactionAborted

from ..support import stored

needs_templates = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs template strings")
ITEMS = "select n as id, 'x' as note from generate_series(1, $1) n"


@dataclass
class Item:
    id: int
    note: str


def t(source, **names):
    """The literal itself would be a syntax error before Python 3.14."""
    return eval(f"t{source!r}", names)


async def test_into_builds_each_row_by_its_names(pool):
    items = [Item(n, "x") for n in range(1, 5001)]
    assert await pool.fetch(ITEMS, 5000, into=Item) == items
    assert await pool.fetchrow(ITEMS, 2, into=dict) == {"id": 1, "note": "x"}
    assert await pool.fetchrow(ITEMS, 0, into=Item) is None
    assert await pool.fetch(ITEMS, 2, into=Item, autocommit=True) == items[:2]
    async with pool.transaction() as tx:
        assert await tx.fetch(ITEMS, 2, into=Item) == items[:2]
        assert await tx.fetchrow(ITEMS, 2, into=Item) == items[0]
        assert [item async for item in tx.cursor(ITEMS, 5, into=Item, prefetch=2)] == items[:5]


async def test_a_single_call_whose_rows_do_not_fit_stores_nothing(pool):
    with pytest.raises(TypeError, match="note"):
        await pool.fetch("insert into items values (1) returning id", into=Item)
    with pytest.raises(TypeError, match="into must be"):
        await pool.fetch("insert into items values (1) returning id", into="Item")
    assert await stored(pool) == []


async def test_into_refuses_two_columns_of_one_name(pool):
    with pytest.raises(TypeError, match=r"multiple values.*'id'"):
        await pool.fetch("select 1 as id, 2 as id", into=dict)
    with pytest.raises(TypeError, match=r"multiple values.*'id'"):
        async with pool.transaction() as tx:
            await anext(tx.cursor("select 1 as id, 2 as id", into=dict))


async def test_a_batch_joins_an_open_transaction(pool):
    put = "insert into items values ($1) returning id, note"
    async with pool.transaction() as tx:
        await tx.execute(put, 1)
        added, none = await tx.batch([Statement(put, (2,)), Statement("table items limit 0")])
        rows, status, notices = added
        assert (rows, status, notices) == ([(2, None)], "INSERT 0 1", [])
        assert [(c.name, c.type_oid) for c in none.columns] == [("id", 23), ("note", 25)]
    with pytest.raises(TransactionAborted):
        async with pool.transaction() as tx:
            with pytest.raises(RowCountError):
                await tx.batch([Statement("delete from items", one_row=True)])
    assert await stored(pool) == [1, 2]


async def test_rows_come_from_a_procedure_that_commits(pool):
    await pool.execute(
        """create procedure put(inout n int) language plpgsql
            as $$ begin insert into items values (n); commit; n := n + 1; end $$"""
    )
    assert await pool.fetchval("call put($1)", 1, autocommit=True) == 2
    assert await pool.fetchrow("call put(2)", autocommit=True) == (3,)
    assert await stored(pool) == [1, 2]


async def test_fetchmany_and_copy_are_single_calls(pool):
    put = "insert into items values ($1) returning id"
    assert await pool.fetchmany(put, [(1,), (2,)], timeout=None) == [(1,), (2,)]
    await pool.copy_records_to_table("items", records=[(3, "x")], role="member")
    await pool.copy_to_table("items", source=io.BytesIO(b"4\ty\n"))
    with pytest.raises(asyncpg.UniqueViolationError):
        await pool.copy_records_to_table("items", records=[(5, "x"), (1, "x")])
    tenant, output = {"settings": {"app.tenant": "a"}, "role": "member"}, io.BytesIO()
    await pool.copy_from_table("secrets", output=output, **tenant)
    await pool.copy_from_query("select max(id) + $1 from items", 1, output=output)
    assert output.getvalue() == b"a\tof a\n5\n"


async def test_a_timeout_is_explained_by_whichever_call_got_it(pool):
    async def check(call):
        assert await call("select 1", timeout=None)
        with pytest.raises(TypeError, match=r"cancel scope|fail_after") as caught:
            await call("select 1", timeout=3)
        assert "Pool.transaction" not in str(caught.value)

    await check(pool.fetch)
    await check(pool.execute)
    async with pool.transaction() as tx:
        await check(tx.fetchval)


@needs_templates
@pytest.mark.parametrize("value", ["x'); drop table items; --", '"; $1 {x} \\', "名前 ' */"])
async def test_a_templates_values_stay_data(pool, value):
    await pool.execute(t("create table {value:i} ({value:i} text)", value=value))
    await pool.execute(t("insert into {value:i} values ({value})", value=value))
    where = t("{value:i} = {value} and 1 = {1}", value=value)
    query = t("select * from {value:i} where {where} and 2 = {2}", value=value, where=where)
    assert await pool.fetch(query, into=dict) == [{value: value}]
    assert (await pool.batch([Statement(query)]))[0].rows == [(value,)]
    output = io.BytesIO()
    async with pool.transaction() as tx:
        assert await tx.fetchval(query) == value
        assert [row async for row in tx.cursor(query)] == [(value,)]
        await tx.executemany(t("insert into {value:i} values ($1)", value=value), [("more",)])
        await tx.copy_from_query(query, output=output)
    assert output.getvalue().decode() == value.replace("\\", "\\\\") + "\n"


@needs_templates
@pytest.mark.parametrize(
    "source",
    [
        "select '{x}'",
        "select '{x:i}'",
        "select 1 -- {x:i}",
        "select $$ {x:i} $$",
        'select "{x:i}"',
        "select {x!r}",
        "select {x:>5}",
        "select {x}, $2",
        "select {x}0",
        "select 1 as {x * 64:i}",
    ],
)
async def test_a_template_that_could_be_misread_is_refused(pool, source):
    with pytest.raises(ValueError, match=r"template|format|longer"):
        await pool.fetch(t(source, x="x"))


HITS = """
    create table hit (at timestamp, n int, big bigint, price numeric, tags text[], name text);
    create table visit (at date, n bigint, name varchar);
    insert into hit select timestamp '2031-01-30' + n * interval '17 hours', n, n * 3, n / 4.0,
        array['a', n % 2 || ''], 'x' || n % 3 from generate_series(1, 9) n;
    insert into visit select at, big, name from hit
"""
VARIABLES = {"unit": "month", "same": "month", "k": 2, "zone": "Asia/Tokyo", "word": "x1"}
MONTH = "date_trunc({unit}, at)"
REPEATED = [
    f"select {MONTH}, count(*) from hit group by {MONTH}",
    'select DATE_TRUNC( {unit} , h.at) m from hit h group /* */ by date_trunc({unit},"at")',
    f"select {MONTH} from hit group by 1 having {MONTH} > '2031-01-01' order by {MONTH} desc",
    f"select {MONTH} as m, grouping({MONTH}) from hit group by rollup ({MONTH}, n)",
    f"select distinct {MONTH} from hit order by {MONTH} nulls last",
    f"select distinct on ({MONTH}) n from hit order by {MONTH}, n",
    f"select array_agg(distinct {MONTH} order by {MONTH}) from hit",
    f"select rank() over (order by {MONTH}), sum(count(*)) over w from hit group by {MONTH} "
    f"window w as (partition by {MONTH})",
    f"with m as (select {MONTH} from hit group by {MONTH}) select * from m union all "
    f"(select {MONTH} from visit group by {MONTH})",
    "select date_trunc({unit.lower()}, at) from hit group by date_trunc({unit.lower()}, at)",
    "select n / {k} * {k} low, 1 + big / {k}, price / {k} from hit "
    "group by n / {k}, big / {k}, price / {k}",
    "select h.n / {k}, v.n / {k} from hit h, visit v group by v.n / {k}, h.n / {k}",
    "select {k} * -n, {k} * -price from hit group by {k}*-n, {k}*-price",
    "select at at time zone {zone} at from hit group by at at time zone {zone}",
    "select case when n > {k} then {word} else {unit} end from hit "
    "group by case when n > {k} then {word} else {unit} end",
    "select n between {k} and {k} + 3 and true, name not in ({word}, {unit}), tags[{k}] from hit "
    "group by n between {k} and {k} + 3, name not in ({word}, {unit}), tags[{k}]",
    "select name is distinct from {word}, n + {k}::int, substring(name from {k}::int) from hit "
    "group by name is distinct from {word}, n + {k}::int, substring(name from {k}::int)",
    "select (select max(v.n) from visit v where v.n < h.n * {k}) from hit h "
    "group by (select max(v.n) from visit v where v.n < h.n * {k})",
    "select distinct {word}::text, {word}, n from hit order by {word}::text, n",
    "select distinct on (name) (n + 1) * {k} from hit group by name, (n + 1) * {k} order by name,1",
    # These give one variable two types.
    "select count(*) from hit where n = {k} or big = {k} group by name limit {k}",
    "select n / {k} from hit group by n / {k} union select n / {k} from (select 0.5 n) p",
    "select n / {k}, (select max(n / {k}) from (select 0.5 n) s) from hit group by n",
    "select {k} + n, {k} + n * price from hit group by {k} + n, n, price",
]


@needs_templates
async def test_a_repeated_variable_gives_what_its_literal_gives(pool):
    await pool.execute(HITS)
    literals = {name: repr(value) for name, value in VARIABLES.items()}
    async with pool.transaction() as tx:
        for source in REPEATED:
            wanted = await tx.fetch(source.replace(".lower()", "").format(**literals))
            found = await tx.fetch(t(source, **VARIABLES))
            assert sorted(map(repr, map(tuple, found))) == sorted(map(repr, map(tuple, wanted)))


@needs_templates
async def test_uses_of_a_variable_are_joined_only_where_they_must_be(pool):
    await pool.execute(HITS)
    month = t(MONTH, unit="month")
    assert len(await pool.fetch(t("select {m} from hit group by {m}", m=month))) == 2
    pair = t("select distinct {a}, {b} from hit", a=month, b=t(MONTH, unit="year"))
    assert {year.month for _, year in await pool.fetch(pair)} == {1}
    source = "select distinct current_query(), n + {a}, n + {b}, big + {a} from hit"
    equal, unequal = [await pool.fetchval(t(source, a=1, b=b)) for b in (1, 2)]
    assert equal == unequal
    assert "big + $3" in equal
    source = "insert into hit (n, big) select distinct on (n) {k}, {k} from visit order by n"
    assert await pool.execute(t(source, k=1)) == "INSERT 0 9"
    sorted_by = t("select distinct {word}, name from hit where n = 3 order by {word}", word="w")
    assert await pool.fetch(sorted_by) == [("w", "x0")]
    scales = iter([Decimal("1.0"), Decimal("1.00")])
    source = "select distinct ({next(s)}::numeric)::text, ({next(s)}::numeric)::text"
    assert await pool.fetchrow(t(source, s=scales)) == ("1.0", "1.00")
