"""Waits that grow, with jitter so that many clients do not act in step."""

import random
from collections.abc import Iterator

# Not the shared generator: a program that seeds it would put all its processes in step.
_random = random.SystemRandom()


def delays(first: float, longest: float) -> Iterator[float]:
    """Endless delays. Each lies in the upper half of a limit that doubles up to `longest`."""
    limit = first
    while True:
        yield jittered(limit, 0.5)
        limit = min(limit * 2, longest)


def jittered(limit: float, share: float) -> float:
    """`limit`, less a random part of at most `share` of it."""
    return limit * (1 - share * _random.random())
