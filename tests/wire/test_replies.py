"""Replies reach the right request however the bytes are split."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_pgpool._protocol.messages import command_complete, message
from trio_pgpool._protocol.replies import PendingReply, ReplyReader, Unexpected, walked_reply
from trio_pgpool._wire.codec.asyncpg_codec import RowsReply

USUAL_COMMIT_REPLY = message(b"2") + command_complete("COMMIT") + message(b"Z", b"I")
NOTICE = message(b"N", b"SNOTICE\0Mhello\0\0")
ERROR = message(b"E", b"SERROR\0C22012\0Mnot SFATAL\0\0")
FATAL = message(b"E", b"SFATAL\0C57P01\0Mbye\0\0")

lookalikes = st.lists(st.sampled_from([b"Z", b"\0\0\0\5", b"I", b"Z\0\0\0\5T", b"x"]), max_size=4)
rows = st.lists(lookalikes.map(lambda parts: message(b"D", b"".join(parts))), max_size=3)
replies = st.lists(
    st.tuples(
        st.sampled_from(["asyncpg", "walked", "usual"]),
        rows,
        st.sampled_from([command_complete("SELECT 1"), ERROR]),
        st.sampled_from([b"I", b"T", b"E"]),
        st.booleans(),  # a notice follows
    ),
    min_size=1,
    max_size=4,
)


class Reader:
    """Reads whole messages from what it is fed, and finishes an operation at ReadyForQuery."""

    def __init__(self):
        self.fed, self.read, self.operations = b"", 0, []

    def __call__(self, data):
        self.fed += data
        while len(rest := self.fed[self.read :]) >= 5 and len(rest) > int.from_bytes(rest[1:5]):
            self.read += 1 + int.from_bytes(rest[1:5])
            if rest.startswith(b"Z"):
                self.operations.pop(0).finished = True


def expecting_a_commit(keep=b""):
    reply = walked_reply(keep)
    reply.usual = USUAL_COMMIT_REPLY
    return reply


def check(script, split):
    reader = Reader()
    framing, stream, for_asyncpg, expected = (
        ReplyReader(reader, on_ready=id),
        b"",
        b"",
        [],
    )
    for kind, data, last, status, notice in script:
        reply = b"".join(data) + last + message(b"Z", status)
        if kind == "asyncpg":
            reader.operations.append(RowsReply())
            framing.owed.append(reader.operations[-1])
            for_asyncpg += reply
            expected.append((status[0], b"", b""))
        elif kind == "walked":
            framing.owed.append(expecting_a_commit(keep=b"D"))
            expected.append((status[0], b"".join(data), ERROR * (last == ERROR)))
        else:
            framing.owed.append(expecting_a_commit())
            reply = USUAL_COMMIT_REPLY
            expected.append((ord("I"), b"", b""))
        stream += reply + NOTICE * notice
        for_asyncpg += NOTICE * notice
    exchanges = list(framing.owed)
    for piece in split(stream):
        framing.feed(piece)
    assert [
        (one.status, b"".join(getattr(one, "kept", [])), one.error) for one in exchanges
    ] == expected
    assert reader.fed == for_asyncpg
    return len(stream)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(replies)
def test_a_split_at_any_byte_changes_nothing(script):
    length = check(script, lambda stream: [stream[at : at + 1] for at in range(len(stream))])
    for cut in range(length):
        check(script, lambda stream, cut=cut: [stream[:cut], stream[cut:]])


@pytest.mark.parametrize(("owed", "data"), [(1, FATAL), (0, ERROR), (0, message(b"D"))])
def test_a_fatal_or_an_answer_to_nothing_ends_the_session(owed, data):
    framing = ReplyReader(Reader(), on_ready=id)
    framing.owed.extend([PendingReply()] * owed)
    with pytest.raises(Unexpected):
        framing.feed(data)
