"""Another client of PgBouncer, which nothing of the pool's may reach."""

import re

import trio

from .rig import PATIENCE

_QUERY = "select 'clean' from inspect(null), pg_sleep(0.005);\n"
# What psql says when a server is killed, down or starting. Anything else is our doing.
_OUTAGE = re.compile(
    r"(FATAL|ERROR|WARNING): +(57P0[123]|08...):|psql: error: connection to server"
    r"|server closed the connection|connection to server was lost"
)


async def keep_watching(rig, report, stop):
    bouncer = rig.bouncer
    command = [rig.server.bindir / "psql", "-XqAtw", "-vON_ERROR_STOP=1", "-vVERBOSITY=verbose"]
    env = {
        "LC_ALL": "C",
        "PGHOST": bouncer.host,
        "PGPORT": str(bouncer.port),
        "PGDATABASE": "postgres",
        "PGUSER": "app",
        "PGPASSWORD": rig.password,
        "PGAPPNAME": "bystander",
    }
    while not stop.is_set():
        with trio.fail_after(PATIENCE):
            done = await trio.run_process(
                command,
                stdin=(_QUERY * 40).encode(),
                env=env,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
            )
        answers, complaint = done.stdout.decode().splitlines(), done.stderr.decode().strip()
        report.count("bystander", "clean queries", "pgbouncer", answers.count("clean"))
        if set(answers) - {"clean"} or (complaint and not _OUTAGE.search(complaint)):
            detail = complaint.partition("\n")[0] or repr(set(answers))
            report.violation("something of ours reached PgBouncer's other client", detail)
        if complaint:
            await trio.sleep(0.1)
