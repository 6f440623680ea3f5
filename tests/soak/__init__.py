"""The soak run: ``python -m tests.soak --seconds 600 --seed 1``.

It goes in rounds. In each, tenants move money and read known values while every kind of fault
strikes once, in a shuffled order: also overload, a loud tenant, resizing, migrations, lost COMMITs
and changes of leader, which have every other round to themselves. The tenants connect directly,
through PgBouncer, and through imitations of a pooler that frees the session at each idle moment and
of a proxy, both of which forward cancel requests late.

Then the tenants pause, the pools must heal, and psql compares the database with what callers were
told. Lanes write throughout. The seed fixes the choices but not the timing.

After each round with outages, a second cluster has its replica paused, loses its primary and
promotes its standby, while callers write and read their writes back with tokens.
"""
