"""Replies reach the right flight and step, however the bytes are split."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_pgpool._protocol import Flight, Listener, ReplyReader, Step, Unexpected, commands
from trio_pgpool._protocol.messages import BIND_COMPLETE, command_complete, message

BEGIN = commands.command("BEGIN")
SAVEPOINT = commands.command("SAVEPOINT a")
END = commands.command("COMMIT") + commands.SYNC_IDLE
TAG = command_complete("SELECT 1")
NOTICE = message(b"N", b"SNOTICE\0Mhello\0\0")
ERROR = message(b"E", b"SERROR\0C22012\0Mnot SFATAL\0\0")
FATAL = message(b"E", b"SFATAL\0C57P01\0Mbye\0\0")

lookalikes = st.lists(st.sampled_from([b"Z", b"\0\0\0\5", TAG, END.reply, b"x"]), max_size=3)
rows = st.lists(lookalikes.map(lambda parts: message(b"D", b"".join(parts))), max_size=3)
# Its rows, whether a command of ours comes first, and whether a notice comes in the middle.
steps = st.lists(st.tuples(rows, st.booleans(), st.booleans()), max_size=3)
flights = st.lists(st.tuples(steps, st.booleans()), min_size=1, max_size=3)  # with whether it fails


class Counter(Listener):
    notices = 0

    def wants_notices(self):
        return True

    def on_notice(self, notice):
        self.notices += 1


def check(script, split):
    reader, stream, expected = ReplyReader(listener := Counter()), b"", []
    for parts, fails in script:
        known, stream = [], stream + BEGIN.reply
        for data, has_own, has_notice in parts:
            known.append(
                Step(SAVEPOINT.reply + BIND_COMPLETE, 1) if has_own else Step(BIND_COMPLETE)
            )
            stream += known[-1].reply + b"".join(data[:1]) + (NOTICE if has_notice else b"")
            stream += b"".join(data[1:]) + TAG
        stream += ERROR + message(b"Z", b"E") if fails else END.reply
        reader.owed.append(Flight(b"", BEGIN, known, END.reply))
        results = [(b"".join(data), TAG) for data, _, _ in parts]
        expected.append((results, ord("E"), ERROR) if fails else (results, ord("I"), b""))
    sent = list(reader.owed)
    for piece in split(stream):
        reader.feed(piece)
    assert [
        ([(b"".join(pieces), tag) for pieces, tag in one.results], one.status, one.error)
        for one in sent
    ] == expected
    assert listener.notices == sum(notice for parts, _ in script for _, _, notice in parts)
    return len(stream)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(flights)
def test_a_split_at_any_byte_changes_nothing(script):
    length = check(script, lambda stream: [stream[at : at + 1] for at in range(len(stream))])
    for cut in range(length):
        check(script, lambda stream, cut=cut: [stream[:cut], stream[cut:]])


@pytest.mark.parametrize(("owed", "data"), [(1, FATAL), (0, ERROR), (0, message(b"D"))])
def test_a_fatal_or_an_answer_to_nothing_ends_the_session(owed, data):
    reader = ReplyReader(Listener())
    reader.owed.extend([Flight(b"")] * owed)
    with pytest.raises(Unexpected):
        reader.feed(data)
