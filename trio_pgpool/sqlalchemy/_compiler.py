"""SQLAlchemy's SQL for asyncpg, with casts that never round or cut a value.

SQLAlchemy casts a parameter to the type of the column beside it, with that column's length or
scale. An explicit cast rounds or cuts silently, so `price * 1.075` would multiply by 1.08. Here
such a cast names the bare type, and the column's limits apply only when a value is stored.
"""

import re
from typing import Any

from sqlalchemy import Float, Numeric
from sqlalchemy.dialects.postgresql import DOMAIN
from sqlalchemy.dialects.postgresql.asyncpg import PGCompiler_asyncpg
from sqlalchemy.types import NullType

_MODIFIER = r" ?\([-\d, ]+\)"
_INTERVAL_FIELDS = r"(?: (?:year|month|day|hour|minute|second|to))*"

# These match the rendered type, and so also find it in an array, a variant or a user's own class.
_BARE_TYPES = [
    (re.compile(rf"(?:{pattern})(?=$|\[| with| collate)", re.IGNORECASE), bare)
    for pattern, bare in [
        (rf"(numeric|decimal|timestamp|timestamptz|time|timetz){_MODIFIER}", r"\1"),
        (rf"(varchar|character varying|varbit|bit varying){_MODIFIER}", r"\1"),
        (rf"interval{_INTERVAL_FIELDS}(?:{_MODIFIER})?", "INTERVAL"),
        # An array stays as it is, since no comparison takes both a real[] and a float8[].
        (rf"(?:real|float{_MODIFIER})(?!\[)", "FLOAT"),
        # Without a length, CHAR and BIT mean a length of one.
        (rf"(?:n?char|character)(?:{_MODIFIER})?", "BPCHAR"),
        (rf"bit(?:{_MODIFIER})?", '"bit"'),
    ]
]
_JSON = re.compile(r"JSONB?((?:\[\])*)")


class Compiler(PGCompiler_asyncpg):
    def render_bind_cast(self, type_: Any, dbapi_type: Any, sqltext: str) -> str:
        while isinstance(dbapi_type, DOMAIN):  # whose base type may have a length
            dbapi_type = dbapi_type.data_type._unwrapped_dialect_impl(self.dialect)
        name = self._bare_name(dbapi_type)
        if found := _JSON.fullmatch(name):
            # SQLAlchemy has serialized it already, so the pool's `json=` must not do so again.
            return f"{sqltext}::TEXT{found[1]}::{name}"
        return f"{sqltext}::{name}"

    def visit_truediv_binary(self, binary: Any, operator: Any, **options: Any) -> str:
        """The divisor is cast, so that two integers give a fraction."""
        is_float = isinstance(binary.right.type._unwrapped_dialect_impl(self.dialect), Float)
        name = self._bare_name(Float() if is_float else Numeric())
        left, right = self.process(binary.left, **options), self.process(binary.right, **options)
        return f"{left} / CAST({right} AS {name})"

    def visit_bindparam(self, bindparam: Any, *args: Any, **options: Any) -> str:
        """In an ordered insert of many rows, give each parameter its column's type.

        The rows are a VALUES subquery there, in which an untyped parameter is text. Casting that
        text to a domain afterwards would cut it, whereas a parameter of the domain is checked.
        """
        text: str = super().visit_bindparam(bindparam, *args, **options)  # type: ignore[no-untyped-call]
        if not (self.for_executemany and bindparam._is_crud):
            return text
        if not getattr(self.current_executable, "_sort_by_parameter_order", False):
            return text
        kind = bindparam.type._unwrapped_dialect_impl(self.dialect)
        is_wrapped = bindparam.type.dialect_impl(self.dialect)._has_bind_expression
        if kind.render_bind_cast or is_wrapped or isinstance(kind, NullType):
            return text
        return f"{text}::{self._bare_name(kind)}"

    def _bare_name(self, kind: Any) -> str:
        name: str = super().render_bind_cast(kind, kind, "").removeprefix("::")  # type: ignore[no-untyped-call]
        for pattern, bare in _BARE_TYPES:
            if found := pattern.match(name):
                return found.expand(bare) + name[found.end() :]
        return name
