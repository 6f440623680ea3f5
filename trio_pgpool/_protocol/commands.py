"""Commands of the pool's own, each with the reply that it usually gets. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from . import messages

UNKNOWN_REPLY = b"?"  # no reply starts with this, so such a reply is always read message by message


class Commands:
    """Messages to send, their usual reply, and how many of them the server reports as complete.

    A wrong `reply` costs only time.
    """

    __slots__ = ("count", "reply", "request")

    def __init__(self, request: bytes = b"", reply: bytes = b"", count: int = 0) -> None:
        self.request, self.reply, self.count = request, reply, count

    def __add__(self, other: Commands) -> Commands:
        return Commands(
            self.request + other.request, self.reply + other.reply, self.count + other.count
        )


NO_COMMANDS = Commands()
# A Sync, by the status that the server is expected to answer with.
SYNC_IDLE = Commands(messages.SYNC, messages.READY)
SYNC_OPEN = Commands(messages.SYNC, messages.message(b"Z", b"T"))


def join(commands: Iterable[Commands]) -> Commands:
    return sum(commands, NO_COMMANDS)


def command(sql: str, *values: str, name: str = "", portal: str = "") -> Commands:
    """One statement, which usually returns no row. With a `name`, it is prepared already."""
    request = messages.bind(name, *values, portal=portal)
    reply = messages.BIND_COMPLETE + _usual_tag(sql)
    if name:
        return Commands(request, reply, 1)
    return Commands(messages.parse(sql) + request, messages.PARSE_COMPLETE + reply, 1)


def script(statements: Sequence[str]) -> Commands:
    """One Query for statements that leave the session idle. It ends as a Sync does."""
    no_columns = messages.message(b"T", b"\0\0")
    reply = b"".join(
        no_columns + _usual_tag(sql) if sql.startswith("SELECT") else _usual_tag(sql)
        for sql in statements
    )
    return Commands(messages.query("; ".join(statements)), reply + messages.READY, len(statements))


def parse(sql: str, name: str = "") -> Commands:
    return Commands(messages.parse(sql, name), messages.PARSE_COMPLETE)


def close_statement(name: str) -> Commands:
    return Commands(messages.close_statement(name), messages.CLOSE_COMPLETE)


def close_portal(name: str) -> Commands:
    return Commands(messages.close_portal(name), messages.CLOSE_COMPLETE)


def _usual_tag(sql: str) -> bytes:
    first = sql.split(maxsplit=1)[0]
    tags = {"SELECT": "SELECT 0", "CLOSE": "CLOSE CURSOR ALL", "END": "COMMIT"}
    return messages.command_complete(
        sql if first in ("DISCARD", "DEALLOCATE") else tags.get(first, first)
    )


ROLLBACK = command("ROLLBACK")
