"""Imitates a pooler that prepares each text once on a session, even for unnamed statements."""

import itertools
import re
from collections import deque
from typing import NamedTuple

from ._framing import message, unnamed_parse

_FORGETS_ALL = re.compile(rb"\s*(DEALLOCATE(\s+PREPARE)?|DISCARD)\s+ALL\b", re.IGNORECASE)


class _Parse(NamedTuple):
    """A Parse that the server has not yet answered."""

    definition: bytes | None  # what it prepares, if anything
    is_clients: bool  # otherwise the client must not see the answer


class StatementCache:
    """The statements of one server session. No I/O.

    A statement's *definition* is its Parse message after the name: the text and parameter types.
    """

    def __init__(self) -> None:
        self._names: dict[bytes, bytes] = {}  # on the server, by definition
        self._numbers = itertools.count()
        self._unanswered: deque[_Parse] = deque()

    def rewrite(self, request: bytes, definitions: dict[bytes, bytes]) -> list[bytes]:
        """What the server gets for one message. `definitions` has the client's, by its names."""
        kind, body = request[:1], request[5:]
        if kind == b"P":
            name, _, parsed = body.partition(b"\0")
            definitions[name] = parsed
            if parse := self._prepare(parsed, is_clients=True):
                return parse
            # An empty statement makes the server answer at the right place among its replies.
            self._unanswered.append(_Parse(None, is_clients=True))
            return [unnamed_parse(b"")]
        if kind == b"B":
            portal, name, rest = body.split(b"\0", 2)
            if definition := definitions.get(name):
                parse = self._prepare(definition, is_clients=False)
                bind = message(b"B", b"\0".join([portal, self._names[definition], rest]))
                self._notice(definition)
                return [*parse, bind]
        elif kind == b"D" and body.startswith(b"S"):
            if definition := definitions.get(body[1:-1]):
                parse = self._prepare(definition, is_clients=False)
                return [*parse, message(b"D", b"S" + self._names[definition] + b"\0")]
        elif kind == b"C" and body.startswith(b"S"):
            definitions.pop(body[1:-1], None)
        elif kind == b"Q":
            self._notice(body)
        return [request]

    def passes(self, reply: bytes) -> bool:
        """Take note of a message from the server, and say whether the client is to get it."""
        if reply.startswith(b"1"):
            return self._unanswered.popleft().is_clients
        if reply.startswith(b"Z"):
            while self._unanswered:  # it failed, or was skipped after an error
                self._names.pop(self._unanswered.pop().definition or b"", None)
        return True

    def _prepare(self, definition: bytes, *, is_clients: bool) -> list[bytes]:
        """The Parse message, unless the session is believed to have the statement."""
        if definition in self._names:
            return []
        self._names[definition] = name = b"imitation_%d" % next(self._numbers)
        self._unanswered.append(_Parse(definition, is_clients))
        return [message(b"P", name + b"\0" + definition)]

    def _notice(self, sql: bytes) -> None:
        """Only a statement's first words are read, so one inside a DO block goes unseen."""
        if _FORGETS_ALL.match(sql):
            self._names.clear()
