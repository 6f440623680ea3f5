"""The ``check`` command: logs in at each host as the pool does, and reports what it finds."""

import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

import asyncpg
import trio

from .._config import BeginOptions, Endpoint, Host, Limits, Server, make_endpoint
from .._connect import ServerInfo, encryption, read_server_info
from .._errors import ConnectError, PoolError, describe
from .._session import Session, mislabelled_functions
from .._supervisor import LoginHooks, Supervisor, find_sharing
from .._transaction import Transaction
from . import findings, in_between
from .role import describe_role

# A second try would count against a limit on wrong passwords.
_ONE_TRY = Limits(reconnect_delay=(3600, 3600))
_READ_ONLY = BeginOptions({}, read_only=True)


@dataclass
class _Report:
    logged_in: bool = False
    problem: str | None = None  # why the pool would pass over this host
    lines: dict[str, list[str]] = field(default_factory=lambda: {"login": []})


async def check(dsn: str, role: str | None) -> bool:
    """Would `open_pool` succeed?"""
    endpoint = make_endpoint(dsn, Server(""))
    target = endpoint.target
    print(f"Database {target.database!r} as {target.user!r}", flush=True)
    usable, for_reads = [], []
    for host in target.hosts:
        print(f"\n{host}", flush=True)
        # Any kind of server at first, so that an unsuitable one is described too.
        report = await _visit(endpoint, host, "any", role)
        if report.logged_in and report.problem:
            # The name may have another address, which the pool would go on to.
            other = await _visit(endpoint, host, endpoint.session_attrs, role)
            report = other if other.logged_in else report
        if report.problem is None:
            usable.append(str(host))
        elif report.logged_in and target.session_attrs is None:
            for_reads.append(str(host))
            report.lines["reads only"] = [f"{report.problem}: used only if no host takes writes"]
        else:
            report.lines["unsuitable" if report.logged_in else "login"] = [report.problem]
        for label, lines in report.lines.items():
            print(f"  {label:<14}" + f"\n  {'':<14}".join(lines), flush=True)
    if usable:
        print(f"\nUsable, at {', '.join(usable)}.")
    elif for_reads:
        print(f"\nUsable for reads only, at {', '.join(for_reads)}.")
    else:
        print("\nNot usable: open_pool would raise ConnectError.")
    return bool(usable or for_reads)


async def _visit(endpoint: Endpoint, host: Host, session_attrs: str, role: str | None) -> _Report:
    target = replace(endpoint.target, hosts=(host,), session_attrs=session_attrs)
    report = _Report()
    info: ServerInfo
    logged_in: Session

    async def on_session(session: Session) -> None:
        nonlocal info, logged_in
        logged_in = session
        info = await read_server_info(session)
        report.problem = info.mismatch(endpoint.session_attrs)
        kind = "read-only primary" if info.read_only else "primary"
        report.lines |= {
            "TLS": [await _encryption(session)],
            "server": ["standby" if info.standby else kind],
            "pooler": in_between.describe(info, session.pooled),
        }

    def on_login(_: Endpoint, seconds: float) -> None:
        report.logged_in = True
        report.lines["login"] = [f"ok in {seconds * 1e3:.0f} ms"]

    async def ask(question: Callable[..., Awaitable[list[str]]], *args: object) -> list[str]:
        """A question that goes unanswered does not make the host unusable."""
        with trio.move_on_after(endpoint.connect_timeout):
            try:
                async with Transaction(supervisor, _READ_ONLY) as tx:
                    return await question(tx, *args)
            except (PoolError, asyncpg.PostgresError) as error:
                return [f"unknown: {describe(error)}"]
        return [f"unknown: no answer within {endpoint.connect_timeout:g} s (connect_timeout)"]

    hooks = LoginHooks(on_session, on_login)
    alone = replace(endpoint, target=target)
    supervisor = Supervisor("check", [alone], _ONE_TRY, hooks)
    async with supervisor.running():
        try:
            await supervisor.require_server()
        except ConnectError as error:
            return _Report(problem=f"FAILED: {error}")
        mislabelled = await mislabelled_functions(logged_in)
        report.lines |= {
            "version": await ask(findings.version),
            "connections": await ask(findings.connections, logged_in.pooled),
            "row security": await ask(findings.row_security),
        }
        if role is not None:
            report.lines["role"] = await ask(describe_role, role)
    if mislabelled:
        report.lines["functions"] = [
            "IMMUTABLE, but read a setting, a table, the time or the current user: "
            + ", ".join(mislabelled),
            "a plan would keep one tenant's value, so each reset discards the session's plans",
            "to mend that: ALTER FUNCTION ... STABLE",
        ]
    if logged_in.pooled and not info.standby:
        report.lines["pooler"].append(await _sharing(alone))
    return report


async def _sharing(endpoint: Endpoint) -> str:
    """In a login of its own, since a pooler may have no room for the second one that it takes."""
    sharing = ""

    async def probe(session: Session) -> None:
        nonlocal sharing
        sharing = await find_sharing(session, endpoint, listens=True)

    supervisor = Supervisor("check", [endpoint], _ONE_TRY, LoginHooks(probe))
    async with supervisor.running():
        try:
            await supervisor.require_server()
        except ConnectError as error:
            return f"unknown whether it shares sessions: {error}"
    if sharing == "keeps sessions":
        return "keeps each client on one session: open_listener and open_lock work"
    if sharing == "delays notifications":
        return "keeps sessions, but delays notifications: open_lock works, open_listener is refused"
    return "shares sessions between transactions: open_listener and open_lock are refused"


async def _encryption(session: Session) -> str:
    if (tls := await encryption(session)) is None:
        return "none (Unix socket)" if session.host.is_socket else "none"
    version, context = tls
    if context.verify_mode == ssl.CERT_NONE:
        return f"{version}, certificate NOT verified"
    if not context.check_hostname:
        return f"{version}, certificate verified, host name NOT verified"
    return f"{version}, certificate and host name verified"
