"""The command line: arguments in, an exit status out, and no traceback for an expected error."""

import argparse
import logging
import signal
import sys
from typing import NoReturn

import asyncpg
import trio

from .._config import parse_dsn
from .._errors import PoolError
from ..testing import ServerError
from .check import check
from .claims import DemoError
from .demo import demo
from .role import NoSuchRole

_FAILED = 1
_BAD_USAGE = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse's message quotes the arguments, and so any password among them.
        super().error("follow the usage above, with a connection string in quotes as one argument")


def _parser() -> _Parser:
    parser = _Parser(prog="python -m trio_pgpool", description="A PostgreSQL pool for Trio.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "demo",
        help="watch the pool isolate tenants, cancel a query and heal",
        description="Watch the pool at work. Exits with 1 if anything it claims is not so.",
    ).add_argument("--dsn", help="use scratch objects in this database, not a throwaway server")
    checking = commands.add_parser(
        "check",
        help="say why a database is or is not usable",
        description="Log in at each host, and write nothing. "
        "Exits with 0 if open_pool would succeed, 1 if not, and 2 for a bad connection string.",
    )
    checking.add_argument(
        "dsn", metavar="DSN", nargs="?", default="", help="by default, PG* variables"
    )
    checking.add_argument(
        "--role", metavar="NAME", help="list the tables where row-level security does not bind it"
    )
    return parser


def main() -> int:
    arguments = _parser().parse_args()
    # The commands report in their own words what the pool would log.
    logging.getLogger("trio_pgpool").addHandler(logging.NullHandler())
    if arguments.dsn is not None:
        try:
            parse_dsn(arguments.dsn)
        except ValueError as error:
            _complain(error)
            return _BAD_USAGE

    status = 0
    try:
        if arguments.command == "demo":
            demo(arguments.dsn)
        elif not trio.run(check, arguments.dsn, arguments.role):
            status = _FAILED
    except* (DemoError, NoSuchRole, ServerError, PoolError, asyncpg.PostgresError) as errors:
        _complain(errors)
        status = _FAILED
    except* KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        status = 128 + signal.SIGINT
    return status


def _complain(error: BaseException) -> None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]  # concurrent tasks fail alike
    print(f"error: {error}", file=sys.stderr)
