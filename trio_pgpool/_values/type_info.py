"""What the catalog says of the types for which asyncpg has no codec built in."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

TYPE_BY_NAME = """
    SELECT t.oid, t.typtype, t.typlen = -1 AND t.typelem <> 0,
        (SELECT prosrc FROM pg_catalog.pg_proc WHERE oid = t.typsend)
    FROM pg_catalog.pg_type t JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
    WHERE t.typname = $1 AND n.nspname = $2
"""
_TYPES = """
    SELECT t.oid, n.nspname, t.typname, CASE WHEN t.typlen = -1 AND t.typelem <> 0 THEN 'a'
        ELSE t.typtype END, t.typdelim,
        coalesce(r.rngsubtype, nullif(t.typbasetype, 0), t.typelem), a.attname, a.atttypid,
        (SELECT prosrc FROM pg_catalog.pg_proc WHERE oid = t.typsend)
    FROM pg_catalog.pg_type t JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
    LEFT JOIN pg_catalog.pg_range r ON t.oid IN (r.rngtypid, r.rngmultitypid)
    LEFT JOIN pg_catalog.pg_attribute a
        ON a.attrelid = t.typrelid AND a.attnum > 0 AND NOT a.attisdropped
    WHERE t.oid IN ({}) ORDER BY a.attnum
"""


@dataclass
class TypeInfo:
    oid: int
    schema: str
    name: str
    kind: str  # pg_type.typtype, or "a" for an array
    delimiter: str
    inner: int  # the type of an array's elements, a range's bounds or a domain's base
    fields: dict[str, int] = field(default_factory=dict)  # of a composite, with their types
    sender: str = ""  # the C function that writes its binary form

    @property
    def parts(self) -> list[int]:
        """The types that its codec is made from."""
        return [self.inner] if self.kind in "armd" else list(self.fields.values())

    def for_asyncpg(self) -> dict[str, Any]:
        """As a row of asyncpg's own look-up."""
        return {
            "oid": self.oid,
            "ns": self.schema,
            "name": self.name,
            "kind": self.kind.encode(),
            "elemtype": self.inner if self.kind == "a" else 0,
            "elemdelim": self.delimiter.encode(),
            "basetype": self.inner,
            "range_subtype": self.inner,
            "attrnames": list(self.fields),
            "attrtypoids": list(self.fields.values()),
        }


def types_query(oids: Iterable[int]) -> str:
    return _TYPES.format(", ".join(map(str, oids)))


def read_types(rows: list[list[str]]) -> dict[int, TypeInfo]:
    types: dict[int, TypeInfo] = {}
    for oid, schema, name, kind, delimiter, inner, field_name, field_type, sender in rows:
        info = types.setdefault(
            int(oid), TypeInfo(int(oid), schema, name, kind, delimiter, int(inner), sender=sender)
        )
        if field_type:
            info.fields[field_name] = int(field_type)
    return types
