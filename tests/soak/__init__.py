"""The soak run: ``python -m tests.soak --seconds 600 --seed 1``.

It goes in rounds. In each, tenants move money while every kind of fault strikes once, in a
shuffled order. Then the tenants pause, the pools must heal, and psql compares the database with
what callers were told. Lanes write throughout. The seed fixes the choices but not the timing.
"""
