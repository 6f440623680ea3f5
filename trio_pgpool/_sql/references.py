"""What a routine's body calls, and whether it reads a table. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from .._steps import ITEMS_PER_STEP, Steps
from .bodies import as_name
from .lexer import tokens

_OPERATOR = re.compile(r"[-+*/<>=~!@#%^&|`?]+")
_IMPLIED_OPERATORS = {
    **dict.fromkeys(["distinct from", "in (", "natural", "nullif (", "using ("], ("=", "<>")),
    "case": ("=",),
    "case when": (),
    "between": ("<", "<=", ">", ">="),
    "ilike": ("~~*", "!~~*"),
    "like": ("~~", "!~~"),
    "similar": ("~", "!~"),
}
_WORD = re.compile(r"\w+")
_CALL = re.compile(r"\b(\w+)\s*\(")
_TAKE_FROM = frozenset({"extract", "overlay", "substring", "trim"})
_END_FROM = frozenset(
    {";", "except", "group", "having", "intersect", "into", "limit", "loop", "order"}
    | {"returning", "select", "union", "values", "where", "window"}
)
_BEFORE_COMMAND = frozenset({"", ";", "begin", "else", "loop", "then"})


@dataclass(slots=True)
class References:
    # Each name before "(", each operator, "::name" for each type that a value is cast to, and
    # ".name" for each column, since that may be a function of the row.
    calls: set[str] = field(default_factory=set)
    keywords: set[str] = field(default_factory=set)  # all its unquoted words
    reads_table: bool = False  # it has `FROM name`, whether or not that table exists yet
    shows_setting: bool = False  # it runs SHOW


@dataclass(slots=True)
class _Parentheses:
    function: str = ""  # the name in front of them
    defines: str = ""  # the WITH query whose definition they hold
    in_from: bool = False
    last_name: str = ""
    with_queries: set[str] = field(default_factory=set)  # those that are defined directly inside


def _operators(gap: str) -> Iterator[str]:
    """As PostgreSQL splits them: in `1<=>-1`, the minus is an operator of its own."""
    for run in _OPERATOR.findall(gap.replace(":=", " ")):
        first = run.rstrip("+-") if set(run) <= set("+-*/<>=") else run
        if first:
            yield "<>" if first == "!=" else first
        yield from run[len(first) :]


def _implied_operators(keyword: str, following: str) -> tuple[str, ...]:
    return _IMPLIED_OPERATORS.get(f"{keyword} {following}", _IMPLIED_OPERATORS.get(keyword, ()))


def find_references(body: str, *, is_sql: bool) -> Steps[References]:
    if not is_sql:
        return References(set(map(as_name, _CALL.findall(body))), set(_WORD.findall(body.lower())))
    found = References()
    # Each token with the operators, commas and dots in front of it, which the lexer leaves out.
    items: list[tuple[str, str, str]] = []
    gap, done = "", 0
    for count, (kind, start, end) in enumerate(tokens(body), 1):
        gap, done = gap + body[done:start], end
        if kind != "comment":
            if gap := gap.strip():
                found.calls.update(_operators(gap))
            items.append((gap, kind, "" if kind == "string" else body[start:end]))
            gap = ""
        elif start < end:  # an empty one only marks a pause in a long gap
            gap += " "
        if not count % ITEMS_PER_STEP:
            yield
    items.append(("", "mark", ";"))

    levels = [_Parentheses()]
    expects_table, previous, earlier = False, "", ""
    for at, (gap, kind, token) in enumerate(items[:-1]):
        level, (next_gap, _, next_token) = levels[-1], items[at + 1]
        text, next_text = token.lower(), next_token.lower()
        expects_table |= level.in_from and "," in gap
        keyword = "" if gap.endswith(".") else text  # `t.order` is a column
        if expects_table and text in ("loop", "rows") and next_text != "from":
            keyword = "name"  # these are not reserved, so a table may be called that
        if kind == "word":
            found.keywords.add(keyword)
            found.calls.update(_implied_operators(keyword, next_text))
            found.shows_setting |= text == "show" and previous in _BEFORE_COMMAND

        if text == "(":
            defines = level.last_name if previous in ("as", "materialized") else ""
            levels.append(_Parentheses("" if gap else previous, defines, in_from=expects_table))
            if "recursive" in found.keywords:
                level.with_queries.add(defines)
        elif text == ")":
            expects_table = False
            if len(levels) > 1:
                levels.pop()
                levels[-1].with_queries.add(level.defines)
        elif keyword in _END_FROM or (keyword == "with" and expects_table):
            level.in_from = expects_table = False
            if text == ";":
                level.with_queries.clear()
        elif keyword == "from":
            is_comparison = previous == "distinct" and earlier in ("is", "not")
            if not (is_comparison or level.function in _TAKE_FROM):
                level.in_from = expects_table = True
        elif keyword in ("join", "table"):
            expects_table = True
        elif kind in ("word", "name") and keyword not in ("as", "lateral", "only", "rows"):
            name, is_call = as_name(token), (next_gap, next_text) == ("", "(")
            if is_call:
                found.calls.add(name)
            if gap.endswith(("::", ".")) or previous == "as":
                found.calls.add(as_name(f"::{name}"))
            if gap.endswith("."):
                found.calls.add(as_name(f".{name}"))
            if keyword not in ("materialized", "not"):
                level.last_name = name
            if expects_table and next_gap != ".":
                is_defined = keyword and any(name in outer.with_queries for outer in levels)
                found.reads_table |= not (is_call or is_defined)
                expects_table = False
        previous, earlier = text, previous
        if not (at + 1) % ITEMS_PER_STEP:
            yield
    return found
