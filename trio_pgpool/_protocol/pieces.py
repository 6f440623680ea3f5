"""Bytes that are too many to copy."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

PIECE_SIZE = 1 << 20


class Pieces:
    """Stands for its pieces joined, and can be added to bytes.

    A Bind is built from the inside out. Each layer would copy a large argument, and hold up the
    event loop while it did.
    """

    __slots__ = ("pieces",)

    def __init__(self, parts: Iterable[bytes | memoryview | Pieces]) -> None:
        """No part may change afterwards."""
        self.pieces: list[bytes | memoryview] = []
        for part in parts:
            if isinstance(part, Pieces):
                self.pieces += part.pieces
            elif self.pieces and len(self.pieces[-1]) + len(part) <= PIECE_SIZE // 16:
                self.pieces[-1] = b"".join([self.pieces[-1], part])
            else:
                view = memoryview(part)
                self.pieces += (
                    view[at : at + PIECE_SIZE] for at in range(0, len(view), PIECE_SIZE)
                )

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)

    def __add__(self, other: Data) -> Pieces:
        return Pieces([self, other])

    def __radd__(self, other: bytes) -> Pieces:
        return Pieces([other, self])


Data: TypeAlias = bytes | Pieces
