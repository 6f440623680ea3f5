"""As much of PostgreSQL's wire format as the fault proxy needs. No I/O."""

import enum

LONGEST_PATTERN = 1024
CANCEL_HEAD = 8  # a length and a code, before the key
SSL_REQUEST = (8).to_bytes(4) + (80877103).to_bytes(4)

_HEADER = 5  # a type byte, then a length that counts itself


class Opening(enum.Enum):
    """What the first eight bytes from a client ask for."""

    SESSION = enum.auto()
    CANCEL = enum.auto()
    ENCRYPTION = enum.auto()  # the server answers with one byte; after "N" the client opens anew
    DIRECT_TLS = enum.auto()

    @classmethod
    def of(cls, head: bytes) -> "Opening":
        if head.startswith(b"\x16"):
            return cls.DIRECT_TLS
        codes = {80877102: cls.CANCEL, 80877103: cls.ENCRYPTION, 80877104: cls.ENCRYPTION}
        return codes.get(int.from_bytes(head[4:8]), cls.SESSION)


def login_of(opening: bytes) -> tuple[bytes | None, bytes | None]:
    """The user and the database that a session's first message names."""
    words = opening[8:].split(b"\0")
    parameters = dict(zip(words[::2], words[1::2], strict=False))
    return parameters.get(b"user"), parameters.get(b"database")


class MessageBuffer:
    """Collects reads, and gives them back as whole messages."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def feed(self, data: bytes) -> None:
        self._bytes += data

    def take(self, up_to: bytes) -> list[bytes]:
        """The whole messages, but none beyond the first whose type is in `up_to`."""
        messages = []
        while message := self._take(type_bytes=1):
            messages.append(message)
            if message[0] in up_to:
                break
        return messages

    def take_opening(self) -> bytes:
        """A client's first message, which has no type. Empty until it is whole."""
        return self._take(type_bytes=0)

    def _take(self, type_bytes: int) -> bytes:
        size = type_bytes + max(int.from_bytes(self._bytes[type_bytes : type_bytes + 4]), 4)
        if len(self._bytes) < size:
            return b""
        message = bytes(self._bytes[:size])
        del self._bytes[:size]
        return message


class ReplySplitter:
    """Follows a server's messages across reads, without keeping their bodies."""

    def __init__(self) -> None:
        self._header = b""
        self._body_left = 0

    def split(self, data: bytes) -> list[tuple[bytes, bool]]:
        """Cut a read after each ReadyForQuery. Each piece comes with whether one ends it."""
        pieces = []
        start = position = 0
        while position < len(data):
            if len(self._header) < _HEADER:
                part = data[position : position + _HEADER - len(self._header)]
                self._header += part
                position += len(part)
                if len(self._header) < _HEADER:
                    break
                self._body_left = max(int.from_bytes(self._header[1:]) - 4, 0)
            step = min(self._body_left, len(data) - position)
            position += step
            self._body_left -= step
            if not self._body_left:
                if self._header.startswith(b"Z"):
                    pieces.append((data[start:position], True))
                    start = position
                self._header = b""
        if start < len(data):
            pieces.append((data[start:], False))
        return pieces


class Window:
    """A client's latest read, with enough of what came before to find a pattern split over two."""

    def __init__(self) -> None:
        self._bytes = b""
        self._old = 0

    def feed(self, data: bytes) -> None:
        tail = self._bytes[-LONGEST_PATTERN:]
        self._bytes, self._old = tail + data, len(tail)

    def __contains__(self, pattern: bytes) -> bool:
        """Whether the pattern ends within the latest read."""
        return self._bytes.find(pattern, max(self._old - len(pattern) + 1, 0)) >= 0


def message(kind: bytes, body: bytes) -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


def query(sql: bytes) -> bytes:
    return message(b"Q", sql + b"\0")


def unnamed_parse(sql: bytes) -> bytes:
    """With no parameter types."""
    return message(b"P", b"\0" + sql + b"\0\0\0")


def error(severity: bytes, sqlstate: bytes, text: bytes) -> bytes:
    return message(b"E", b"S%b\0V%b\0C%b\0M%b\0\0" % (severity, severity, sqlstate, text))
