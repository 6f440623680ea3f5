"""``check --role``: where row-level security does not bind a role."""

from .. import Transaction

_ROLE = """
    select oid, rolsuper, rolbypassrls, session_user::text, pg_has_role(session_user, oid,
        case when current_setting('server_version_num')::int < 160000 then 'member' else 'set' end)
    from pg_roles where rolname::text = $1
"""
# A view reads its tables with its owner's rights, unless it is marked security_invoker. Then it
# reads them with the current user's, even inside another view. `reads` follows views of views, and
# keeps whose rights apply. A materialized view holds the same rows for everyone.
# A restrictive policy narrows only its own command. A view of a table without row-level security
# is listed only if that table is neither listed itself nor one of PostgreSQL's own (below 16384).
_UNBOUND = """
    with recursive reachable as (
        select c.* from pg_class c join pg_namespace n on n.oid = relnamespace
        where relkind in ('r', 'p', 'f', 'v', 'm') and relpersistence <> 't'
            and nspname not in ('pg_catalog', 'information_schema')
            and has_schema_privilege($1::oid, n.oid, 'usage')
            and (has_table_privilege($1::oid, c.oid, 'delete')
                or has_any_column_privilege($1::oid, c.oid, 'select, insert, update'))
    ), reads(top, relation, reader, is_stored) as (
        select oid, oid, $1::oid, false from reachable
        union
        select top, refobjid,
            case when exists (select from pg_options_to_table(v.reloptions)
                where case when option_name = 'security_invoker' then option_value::bool end)
            then $1::oid else v.relowner end,
            is_stored or v.relkind = 'm'
        from reads join pg_class v on v.oid = relation and v.relkind in ('v', 'm')
        join pg_rewrite w on ev_class = v.oid
        join pg_depend on classid = 'pg_rewrite'::regclass and objid = w.oid
            and refclassid = 'pg_class'::regclass and refobjid <> v.oid
    ), judged as (
        select top, relation, rolname, case
            when not relrowsecurity then 'disabled'
            when is_stored then 'stored'
            when rolsuper or rolbypassrls then 'bypasses'
            when not relforcerowsecurity and pg_has_role(reader, relowner, 'usage') then 'owns'
            else (
                select min(gap) from (
                    select gap from pg_policy, lateral (values
                        ('open', '{r,w,d}'::"char"[], polqual),
                        ('writes', '{a,w}', coalesce(polwithcheck, polqual))
                    ) rule(gap, commands, test), unnest(commands) command
                    where polrelid = relation and polcmd in ('*', command) and test is not null
                        and exists (select from unnest(polroles) who where
                            case when who = 0 then true else pg_has_role(reader, who, 'usage') end)
                    group by gap, command
                    having bool_or(polpermissive and pg_get_expr(test, polrelid) = 'true')
                        and bool_and(polpermissive or pg_get_expr(test, polrelid) = 'true')
                ) gaps
            ) end as cause
        from reads join pg_class t on t.oid = relation and relkind in ('r', 'p', 'f')
        join pg_roles r on r.oid = reader
    )
    select distinct top::regclass::text, relation::regclass::text, rolname::text, cause
    from judged where cause <> 'disabled' or (cause = 'disabled' and (top = relation or (
        relation not in (select oid from reachable) and relation >= 16384)))
    order by 1, 2
"""
_CAUSES = {
    "disabled": "row-level security is not enabled",
    "stored": "a materialized view stores the rows for everyone",
    "bypasses": "{reader} bypasses row-level security",
    "owns": "{reader} owns the table; use ALTER TABLE ... FORCE ROW LEVEL SECURITY",
    "open": "a policy with USING (true) applies to {reader}",
    "writes": "a policy WITH CHECK (true) lets {reader} write any row",
}


class NoSuchRole(Exception):
    pass


async def describe_role(tx: Transaction, role: str) -> list[str]:
    if (found := await tx.fetchrow(_ROLE, role)) is None:
        raise NoSuchRole(f"there is no role named {role!r}; names are taken exactly as written")
    oid, is_superuser, bypasses, login, may_switch = found
    unbound = await tx.fetch(_UNBOUND, oid)
    if is_superuser or bypasses:
        lines = [f"BYPASSED: {role} {'is a superuser' if is_superuser else 'has BYPASSRLS'}"]
    elif unbound:
        lines = [f"row-level security does NOT bind {role} on:"]
    else:
        lines = [f"row-level security binds {role} on every table that it may use"]
    for name, table, reader, cause in unbound:
        through = "" if name == table else f", a view of {table}"
        lines.append(f"  {name}{through}: {_CAUSES[cause].format(reader=reader)}")
    if not may_switch:
        lines.append(f"{login} may not switch to it with role=; that takes GRANT {role} TO {login}")
    return lines
