"""Asks a session, at next to no cost, whether any routine has changed since we last asked it.

Any change to `pg_proc` makes each session drop its cached lists of function names. So a look-up of
a name that nobody else uses scans the name index again only after such a change, and the session's
own counter of index scans shows whether it did. That needs no privilege.

Each connection has a name of its own. Behind a pooler, connections that shared one would use up
each other's signal. This rests on PostgreSQL's internals, so each login tries it out.
"""

import secrets

_SCANS = "pg_catalog.pg_stat_get_xact_numscans(2691)"  # pg_proc_proname_args_nsp_index


def new_probe() -> str:
    """An expression that is true the first time, and after each change. It cannot be repeated."""
    look_up = f"pg_catalog.to_regproc('pg_catalog.trio_pgpool_{secrets.token_hex(8)}')"
    return (
        f"({_SCANS} <> CASE WHEN {look_up} IS NULL THEN {_SCANS} END"
        " OR pg_catalog.current_setting('track_counts') = 'off')"
    )
