"""No cast that SQLAlchemy or the dialect adds rounds or cuts a value."""

import datetime as dt
import operator
from decimal import Decimal

import hypothesis
import pytest
import sqlalchemy as sa
import trio
from hypothesis import strategies as st
from sqlalchemy import exc, select
from sqlalchemy.dialects import postgresql as pg
from sqlalchemy.orm import registry

from trio_pgpool.sqlalchemy import Session

from .models import create_all


class Money(sa.TypeDecorator):
    impl = sa.Numeric(10, 2)
    cache_ok = True


class Named(sa.types.UserDefinedType):
    """A type of which SQLAlchemy knows only the name."""

    cache_ok = True

    def __init__(self, name):
        self.name = name

    def get_col_spec(self):
        return self.name


NOON = dt.datetime(2031, 5, 4, 12)
COMPARISONS = {"=": operator.eq, "<": operator.lt, ">=": operator.ge}
SUMS = {"+": operator.add, "-": operator.sub}
ARITHMETIC = {"*": operator.mul, "/": operator.truediv, **SUMS, **COMPARISONS}


def near(value, step):
    return st.integers(-999, 999).map(lambda count: value + count * step)


DECIMALS = near(Decimal(100), Decimal("0.00001")) | near(Decimal("1.075"), Decimal("0.001"))
FLOATS = near(1.5, 1e-9)
SPANS = near(dt.timedelta(days=1), dt.timedelta(milliseconds=1))
MOMENTS = near(NOON, dt.timedelta(microseconds=501))
TEXTS = st.text("ab", min_size=2, max_size=4)

# The column's type, what it holds, values to bind, their type in SQL, and the operators.
COLUMNS = {
    "price": (sa.Numeric(10, 2), Decimal(100), DECIMALS, "numeric", ARITHMETIC),
    "whole": (sa.DECIMAL(3), Decimal(100), DECIMALS, "numeric", ARITHMETIC),
    "decorated": (Money(), Decimal(100), DECIMALS, "numeric", ARITHMETIC),
    "variant": (
        sa.Numeric().with_variant(sa.Numeric(5, 1), "postgresql"),
        *(Decimal(100), DECIMALS, "numeric", ARITHMETIC),
    ),
    "count": (sa.Integer(), 100, DECIMALS, "numeric", ARITHMETIC),
    "single": (sa.Float(24), 1.5, FLOATS, "float8", ARITHMETIC),
    "real": (sa.REAL(), 1.5, FLOATS, "float8", ARITHMETIC),
    "days": (pg.INTERVAL(fields="day"), dt.timedelta(1), SPANS, "interval", SUMS | COMPARISONS),
    "span": (sa.Interval(second_precision=0), dt.timedelta(1), SPANS, "interval", COMPARISONS),
    "moment": (pg.TIMESTAMP(precision=0), NOON, MOMENTS, "timestamp", COMPARISONS),
    "clock": (
        pg.TIME(precision=0),
        NOON.time(),
        MOMENTS.map(dt.datetime.time),
        "time",
        COMPARISONS,
    ),
    "code": (sa.String(2), "ab", TEXTS, "varchar", COMPARISONS),
    "padded": (sa.CHAR(2), "ab", TEXTS, "bpchar", COMPARISONS),
}
TYPED = sa.Table(
    "typed",
    sa.MetaData(),
    *(sa.Column(name, kind) for name, (kind, *_) in COLUMNS.items()),
    *(sa.Column(f"{name}_list", pg.ARRAY(kind)) for name, (kind, *_) in COLUMNS.items()),
)


@st.composite
def expressions(draw, name):
    """Pairs of a typed expression, and the same in SQL with a literal."""
    _, _, values, type_name, operators = COLUMNS[name]
    column, value = TYPED.c[name], draw(values)
    literal = f"'{value}'::{type_name}"
    pairs = [(column.in_([value]), f"{name} in ({literal})")]
    pairs.append((column.between(value, value), f"{name} between {literal} and {literal}"))
    for sign, apply in operators.items():
        pairs.append((apply(column, value), f"{name} {sign} {literal}"))
        pairs.append((apply(value, column), f"{literal} {sign} {name}"))
    if "/" in operators:
        pairs.append((column / (column * value), f"{name} / ({name} * {literal})"))
    # A fraction for an array of integers is refused, and an array of real is sent as just that.
    if name not in ("count", "real", "single"):
        many = TYPED.c[f"{name}_list"]
        pairs.append((sa.func.unnest(sa.literal([value], many.type)), literal))
    return pairs


async def test_typed_expressions_equal_the_same_sql_in_literals(engine):
    await create_all(engine, TYPED.metadata)

    async def compare(pairs):
        typed, written = zip(*pairs, strict=True)
        found = await connection.execute(
            select(*(one.cast(sa.Text) for one in typed), TYPED.c.code)
        )
        sql = ", ".join(f"({one})::text" for one in written)
        expected = await connection.exec_driver_sql(f"select {sql}, code from typed")
        assert dict(zip(written, found.one(), strict=False)) == dict(
            zip(written, expected.one(), strict=False)
        )

    @hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=8)
    @hypothesis.given(st.tuples(*map(expressions, COLUMNS)))
    def check(groups):
        for pairs in groups:
            trio.from_thread.run(compare, pairs)

    async with engine.connect() as connection:
        await connection.execute(TYPED.insert(), {name: row[1] for name, row in COLUMNS.items()})
        await trio.to_thread.run_sync(check)


async def test_an_update_rounds_only_what_it_stores(engine, admin):
    await create_all(engine, TYPED.metadata)
    async with engine.begin() as connection:
        await connection.execute(TYPED.insert(), {"price": 100})
        await connection.execute(TYPED.update().values(price=TYPED.c.price * Decimal("1.075")))
    assert await admin.fetchval("select price::text from typed") == "107.50"


@pytest.mark.parametrize(
    "kind",
    [pg.DOMAIN("code", sa.String(3)), Named("code"), Named("character varying(3)")],
    ids=["domain", "named domain", "named varchar"],
)
async def test_add_all_refuses_what_one_add_refuses(engine, admin, kind):
    class Row:
        def __init__(self, code):
            self.code, self.amount = code, Decimal("1.075")

    await admin.execute("""
        create domain code as varchar(3); create domain amount as numeric(10, 2);
        create table coded (id serial primary key, code code, amount amount)
    """)
    table = sa.Table(
        "coded",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("code", kind),
        sa.Column("amount", pg.DOMAIN("amount", sa.Numeric(10, 2))),
    )
    registry().map_imperatively(Row, table)
    async with Session(engine) as session:
        for codes in (["abcdef"], ["abc", "abcdef"]):
            session.add_all(map(Row, codes))
            with pytest.raises(exc.DataError, match="too long"):
                await session.commit()
            await session.rollback()
        session.add_all([Row("abc"), Row(None)])
        await session.commit()
    rows = await admin.fetch("select code, amount::text from coded order by id")
    assert list(map(tuple, rows)) == [("abc", "1.08"), (None, "1.08")]


@pytest.mark.parametrize("kind", [sa.REAL(), sa.Float(24), sa.Float(53)])
async def test_an_array_of_floats_is_compared_as_its_own_type(engine, kind):
    table = sa.Table("scores", sa.MetaData(), sa.Column("all", pg.ARRAY(kind)))
    async with engine.begin() as connection:
        await connection.run_sync(table.create)
        await connection.execute(table.insert().values(all=[0.5]))
        found = select(table).where(table.c.all.contains([0.5]), table.c.all.in_([[0.5]]))
        assert await connection.scalar(found) == [0.5]


@pytest.mark.parametrize("kind", [sa.REAL(), sa.Float(24)])
async def test_a_float_matches_a_real_only_when_it_is_cast(engine, kind):
    one, many = sa.Column("one", kind), sa.Column("many", pg.ARRAY(kind))
    table = sa.Table("scores", sa.MetaData(), one, many)
    async with engine.begin() as connection:
        await connection.run_sync(table.create)
        await connection.execute(table.insert().values(one=0.1, many=[0.1]))
        for value, expected in [(0.1, (False, False, None)), (sa.cast(0.1, kind), (True, True, 1))]:
            found = select(one == value, one.in_([value, 7]), sa.func.array_position(many, value))
            assert (await connection.execute(found)).one() == expected
