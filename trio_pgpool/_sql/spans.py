"""Compares stretches of one sequence of tokens, without reading each of them again.

In `a + $1 + $2 + ...` each parameter has a stretch that reaches back to the start.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate

_PRIME = 2**127 - 1  # so large that two different stretches never share a fingerprint by chance
_BASE = 0x5BD1E9955BD1E9959E3779B97F4A7C15


class Fingerprints:
    def __init__(self, keys: Sequence[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        digits = (numbers.setdefault(key, len(numbers) + 1) for key in keys)
        self._prefixes = [0, *accumulate(digits, lambda high, low: (high * _BASE + low) % _PRIME)]
        self._powers = [*accumulate(keys, lambda power, _: power * _BASE % _PRIME, initial=1)]

    def of(self, start: int, end: int) -> int:
        """The same for stretches with equal keys."""
        return (self._prefixes[end] - self._prefixes[start] * self._powers[end - start]) % _PRIME


class Qualifiers:
    """The table in front of each token, or None."""

    def __init__(self, tables: Sequence[Hashable]) -> None:
        self.fingerprints = Fingerprints(tables)
        self._given_before = [0, *accumulate(table is not None for table in tables)]
        # Each token has a field of bits in two integers: its table's number, and a mask for that.
        numbers = {table: number for number, table in enumerate(dict.fromkeys([None, *tables]))}
        self._width = width = len(numbers).bit_length()
        fields = {table: f"{number:0{width}b}" for table, number in numbers.items()}
        masks = {table: ("1" if number else "0") * width for table, number in numbers.items()}
        self._tables, self._given = (
            int("0" + "".join(map(bits.__getitem__, reversed(tables))), 2)
            for bits in (fields, masks)
        )

    def agree(self, one: int, other: int, length: int) -> bool:
        """Whether the stretches from these starts name the same table wherever both name one."""
        given, of = self._given_before, self.fingerprints.of
        if given[one] == given[one + length] or given[other] == given[other + length]:
            return True
        if of(one, one + length) == of(other, other + length):
            return True
        one, other = one * self._width, other * self._width
        differing = self._tables >> one ^ self._tables >> other
        in_both = self._given >> one & self._given >> other
        return not differing & in_both & (1 << length * self._width) - 1
