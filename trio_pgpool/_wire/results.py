"""Cuts a reply that was walked into the results of its executions. No I/O."""

from collections.abc import Container

from .._protocol import messages
from .codec import AsyncpgCodec


class RawResult:
    __slots__ = ("described", "pieces", "tag")

    def __init__(self) -> None:
        self.described: list[bytes] = []
        self.pieces: list[bytes] = []  # rows and notices
        self.tag: str | None = None  # None if the execution failed, or never began

    def note_notices(self, codec: AsyncpgCodec) -> None:
        """For an execution that failed, whose rows nobody reads."""
        for piece in self.pieces:
            if piece.startswith(b"N"):
                codec.feed(piece)


def split_results(
    kept: list[bytes], preamble: bytes, count: int = 1, after_command: Container[int] = ()
) -> list[RawResult]:
    """One for each of `count` executions that finished, and a last one for what came after.

    `after_command` has the positions of those that have a command of ours in front.
    """
    skipped = preamble.count(messages.EXECUTE) + int(0 in after_command)
    results = [result := RawResult()]
    for whole in kept:
        if (kind := whole[0]) in b"DN":
            result.pieces.append(whole)
        elif kind in b"tTn":
            result.described.append(whole)
        elif skipped:
            skipped -= 1
        else:
            result.tag = messages.read_tag(whole)
            skipped = int(len(results) in after_command)
            results.append(result := RawResult())
            if len(results) > count:
                break
    return results
