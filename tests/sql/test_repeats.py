"""Which uses of one variable become one parameter, in an expression of thousands of terms."""

import pytest

from trio_pgpool._sql.repeats import first_uses

TERMS = 2000


@pytest.mark.parametrize(("table", "joined"), [("h.", TERMS), ("", TERMS), ("v.", TERMS // 2)])
def test_a_long_chain_is_joined_as_far_as_it_reads_the_same(table, joined):
    selected = ["h.a + $1"] * TERMS
    grouped = ["a + $1"] * (TERMS // 2) + [f"{table}a + $1"] * (TERMS // 2)
    sql = f"select {' + '.join(selected)} from h, v group by {' + '.join(grouped)}"
    expected = [*range(TERMS), *range(joined), *range(TERMS + joined, 2 * TERMS)]
    assert first_uses(sql, [0] * 2 * TERMS) == expected


@pytest.mark.parametrize("alias", ["from", "limit", "case"])
def test_an_alias_may_be_a_keyword(alias):
    sql = f"select min(at) as {alias}, id / $1 from hit group by id / $1"
    assert first_uses(sql, [0, 0]) == [0, 0]
