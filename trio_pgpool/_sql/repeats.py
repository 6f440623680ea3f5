"""Finds the parameters of a template that must be one, for the server to see equal expressions.

GROUP BY and DISTINCT compare expressions, and `$1` is never `$2`. But a parameter has one type,
and a variable may serve for two. So two uses of a variable are joined only if they are in the same
SELECT, and the smallest expression around each, from which it gets its type, reads the same.
"""

import functools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from .lexer import tokens
from .spans import Fingerprints, Qualifiers

_OPERATOR = re.compile(r"::|:=|[,.:\[\]]|[^\s,.:\[\]]+?(?=[+-]*(?:[\s,.:\[\]]|$))")
_PHRASES = [
    phrase.split()
    for phrase in (
        *("is not distinct from", "is distinct from", "is not", "not between", "not in"),
        *("not like", "not ilike", "not similar to", "similar to", "at time zone"),
        *("group by", "order by", "partition by", "distinct on", "on conflict", "within group"),
        *("with time zone", "without time zone"),
    )
]
_FOLLOW_AS = frozenset({"materialized", "not", "select", "table", "values", "with"})
_STARTS_OF_PHRASES = {phrase[0] for phrase in _PHRASES}

# How tightly each token binds. A separator ends an expression, and an operand is no operator.
_SEPARATOR, _BETWEEN, _OTHER_OPERATOR, _OPERAND = 0, 6, 7, 14
_COMPARED_CLAUSES = {"select", "group by", "having", "window", "order by"}
_OTHER_CLAUSES = {"from", "where", "limit", "offset", "fetch", "for", "into", "on conflict"}
_OTHER_CLAUSES |= {"returning", "union", "intersect", "except", ";"}
_PRECEDENCE: dict[Hashable, int] = {
    key: precedence
    for precedence, keys in enumerate(
        [
            _COMPARED_CLAUSES
            | _OTHER_CLAUSES
            | {",", ":", ":=", "=>", "as", "asc", "desc", "distinct", "distinct on"}
            | {"partition by", "when", "then", "else"},
            {"or"},
            {"and"},
            {"not"},
            {"is", "is not", "is distinct from", "is not distinct from", "isnull", "notnull"},
            {"=", "<", ">", "<=", ">=", "<>"},
            {"between", "in", "like", "ilike", "similar to", "escape"}
            | {"not between", "not in", "not like", "not ilike", "not similar to"},
            set(),  # any other operator
            {"+", "-"},
            {"*", "/", "%"},
            {"^"},
            {"at time zone"},
            {"collate"},
            {"::", "."},
        ]
    )
    for key in keys
}
# Any other word after an operand is an alias, or starts something new.
_CONTINUATIONS = {"filter", "over", "within group", "precision", "varying"}
_CONTINUATIONS |= {"with time zone", "without time zone"}
_CLOSERS = {"(": ")", "[": "]", "case": "end"}
_COMPARING = {"group by", "distinct", "distinct on"}


class _Token(NamedTuple):
    kind: str
    key: Hashable  # the same for two spellings of a name, and for two uses of a variable
    table: Hashable = None  # the name in front of its dot


class _Use(NamedTuple):
    """The position of a parameter, and the tokens that decide its type."""

    at: int
    start: int
    end: int


@dataclass
class _Part:
    """A token, or all from a bracket or CASE to its end."""

    key: Hashable
    start: int
    end: int
    precedence: int = _OPERAND
    untyped: list[int] = field(default_factory=list)  # parameters whose type comes from outside
    uses: list[_Use] = field(default_factory=list)


def first_uses(sql: str, variables: Sequence[int]) -> list[int]:
    """For each parameter, the index of the first that it must be one with, which may be its own.

    Parameters have the same number in `variables` if they come from the same variable.
    """
    found = _read(sql, variables)
    positions = [at for at, token in enumerate(found) if token.kind == "parameter"]
    finder = _Finder(found)
    finder.parse()
    index = {at: number for number, at in enumerate(positions)}
    return [index[finder.first(at)] for at in positions]


def _spelled(sql: str) -> Iterator[_Token]:
    done = 0
    for kind, start, end in [*tokens(sql), ("comment", len(sql), len(sql))]:
        for operator in _OPERATOR.findall(sql, done, start):
            yield _Token("operator", "<>" if operator == "!=" else operator)
        done = end
        if kind != "comment":
            yield _Token(kind, sql[start:end].lower() if kind == "word" else sql[start:end])


def _read(sql: str, variables: Sequence[int]) -> list[_Token]:
    """A keyword of several words, or a name with its table, is one token."""
    spelled, numbers = list(_spelled(sql)), iter(variables)
    found: list[_Token] = []
    at = 0
    while at < len(spelled):
        kind, key, table = spelled[at]
        length = 1
        if kind == "parameter":
            key = next(numbers)
        elif kind == "name":
            key = str(key)[1:-1]
        if kind in ("word", "name") and len(found) > 1 and found[-1] == _Token("operator", "."):
            kind = "name"
            if found[-2].kind in ("word", "name"):
                table = found[-2].key
                del found[-2:]
        elif kind == "word" and found[-1:] == [_Token("word", "as")] and key not in _FOLLOW_AS:
            kind = "name"  # an alias may be any keyword
        elif kind == "word" and key in _STARTS_OF_PHRASES:
            ahead = [token.key for token in spelled[at : at + 4]]
            words = next((one for one in _PHRASES if one == ahead[: len(one)]), [str(key)])
            key, length = " ".join(words), len(words)
        found.append(_Token(kind, key, table))
        at += length
    return found


class _Finder:
    def __init__(self, found: list[_Token]) -> None:
        self._tokens = found
        self._fingerprints = Fingerprints([token.key for token in found])
        self._qualifiers = Qualifiers([token.table for token in found])
        self._earlier: dict[int, int] = {}  # for a parameter, one that it is joined with

    def first(self, at: int) -> int:
        while at in self._earlier:
            at = self._earlier[at]
        return at

    def parse(self) -> None:
        """Not recursive, since a loop may nest templates deeply."""
        parts: list[_Part] = []
        around: list[tuple[_Part, list[_Part]]] = []
        for at, token in enumerate(self._tokens):
            key = None if token.kind == "name" else token.key  # it is no keyword
            part = _Part(key, at, at + 1, untyped=[at] if token.kind == "parameter" else [])
            if key in _CLOSERS:
                around.append((part, parts))
                parts = []
            elif around and key == _CLOSERS[str(around[-1][0].key)]:
                inside, (part, parts) = parts, around.pop()
                part.end = at + 1
                self._close(part, inside, parts)
            else:
                self._append(parts, part)
        self._join_in_selects(parts)

    def _append(self, parts: list[_Part], part: _Part) -> None:
        kind = self._tokens[part.start].kind
        usual = _OTHER_OPERATOR if kind == "operator" and part.key != "[" else _OPERAND
        part.precedence = _PRECEDENCE.get(part.key, usual)
        follows_operand = bool(parts) and parts[-1].precedence == _OPERAND
        if part.key in ("+", "-", "*") and not follows_operand:  # a sign, or all columns
            part.precedence = _OPERAND
        elif part.key == "and":
            last = next((one for one in reversed(parts) if one.precedence <= _BETWEEN), part)
            if last.key in ("between", "not between"):
                part.precedence = _BETWEEN
        elif follows_operand and part.precedence == _OPERAND:
            goes_on = part.key in _CONTINUATIONS or parts[-1].key in ("over", "+", "-")
            if not (goes_on or kind == "string" or part.key in ("(", "[")):
                parts.append(_Part(",", part.start, part.start, _SEPARATOR))
        parts.append(part)

    def _close(self, group: _Part, inside: list[_Part], parts: list[_Part]) -> None:
        before = parts[-1] if parts and parts[-1].precedence == _OPERAND else None
        is_call = before is not None and before.key not in ("any", "some", "all")
        if any(part.key == "select" for part in inside):
            self._join_in_selects(inside)
            span = range(group.start, group.end)
            whole = [at for at in span if self._tokens[at].kind == "parameter"]
        else:
            uses, whole = _uses_in(inside)
            # The longest list is taken over, since copying it at each depth would be quadratic.
            lists = sorted([uses, *(one.uses for one in inside)], key=len)
            group.uses = lists.pop()
            group.uses += chain.from_iterable(lists)
            takes_cast = group.key == "[" and self._key_at(group.end) == "::"
            if takes_cast or not (is_call or group.key == "case"):
                group.untyped, whole = whole, []
        start = before.start if before and is_call and group.key != "case" else group.start
        group.uses += [_Use(at, start, group.end) for at in whole]
        ends_clause = bool(parts) and parts[-1].key == "distinct on"
        self._append(parts, group)
        if ends_clause:
            parts.append(_Part(",", group.end, group.end, _SEPARATOR))

    def _key_at(self, at: int) -> Hashable:
        return self._tokens[at].key if at < len(self._tokens) else None

    def _join_in_selects(self, parts: list[_Part]) -> None:
        selects: list[list[_Part]] = []
        is_compared = in_select = False
        for part in parts:
            if part.key == "select":
                selects.append([])
                in_select = True
            elif part.key in (";", "returning", "on conflict"):
                in_select = False
            if part.key in _COMPARED_CLAUSES or part.key in _OTHER_CLAUSES:
                is_compared = in_select and part.key in _COMPARED_CLAUSES
            if is_compared:
                selects[-1].append(part)
        for select in selects:
            spans = (self._tokens[part.start : part.end] for part in select)
            if any(token.key in _COMPARING for span in spans for token in span):
                nested = chain.from_iterable(part.uses for part in select)
                self._join([*nested, *_uses_in(select)[0], *_bare_sort_keys(select)])

    def _join(self, uses: list[_Use]) -> None:
        """`h.at` is `at`, but not `v.at`."""
        spans: dict[tuple[int, int], list[int]] = {}
        for at, start, end in sorted(uses):
            spans.setdefault((start, end), []).append(at)
        qualifiers = self._qualifiers
        # For each expression, where each way to qualify its names starts, and its parameters.
        seen: dict[Hashable, list[tuple[dict[int, int], list[int]]]] = {}
        for (start, end), positions in spans.items():
            tables = qualifiers.fingerprints.of(start, end)
            key = self._fingerprints.of(start, end), tuple(at - start for at in positions)
            alike = seen.setdefault(key, [])
            for starts, others in alike:
                if all(qualifiers.agree(start, other, end - start) for other in starts.values()):
                    starts[tables] = start
                    for pair in zip(others, positions, strict=True):
                        low, high = sorted(map(self.first, pair))
                        if low != high:
                            self._earlier[high] = low
                    break
            else:
                alike.append(({tables: start}, positions))


def _bare_sort_keys(select: list[_Part]) -> list[_Use]:
    """Parameters that stand alone in DISTINCT or its ORDER BY. The server makes them text."""
    keys = [part.key for part in select]
    if "order by" not in keys or keys[1] not in ("distinct", "distinct on"):
        return []
    list_end = next(at for at, key in enumerate(keys) if at and key in _COMPARED_CLAUSES)
    distinct = select[: 3 if keys[1] == "distinct on" else list_end]
    _, bare = _uses_in(distinct + select[keys.index("order by") :])
    return [_Use(at, at, at + 1) for at in bare]


def _uses_in(parts: list[_Part]) -> tuple[list[_Use], list[int]]:
    """Apart from those that the parts have. Also gives the parameters next to no operator."""
    uses: list[_Use] = []
    bare = []

    def precedence(index: int) -> int:
        return parts[index].precedence if 0 <= index < len(parts) else _SEPARATOR

    @functools.cache
    def looser_than(least: int) -> list[int]:
        return [index for index in range(-1, len(parts) + 1) if precedence(index) < least]

    def widened(low: int, high: int, least_on_left: int, least_on_right: int) -> tuple[int, int]:
        left, right = looser_than(least_on_left), looser_than(least_on_right)
        return left[bisect_left(left, low) - 1] + 1, right[bisect_right(right, high)] - 1

    for index, part in enumerate(parts):
        if not part.untyped:
            continue
        low, high = widened(index, index, _OPERAND, _OPERAND)
        tightest = max(precedence(low - 1), precedence(high + 1))
        # The bound of a window's frame gets its type from the window's ORDER BY.
        is_bound = any(one.key in ("preceding", "following") for one in parts[high + 2 : high + 3])
        if tightest == _SEPARATOR or is_bound:
            bare += part.untyped
            continue
        if precedence(low - 1) < tightest:
            high += 1  # the operator on its right takes it
        low, high = widened(low, high, tightest, tightest + 1)
        uses += [_Use(at, parts[low].start, parts[high].end) for at in part.untyped]
    return uses, bare
