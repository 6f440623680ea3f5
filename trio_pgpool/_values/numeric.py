"""Numbers, stored as the server would store their literals."""

import math
import operator
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from .converter import Converter, expected, taking
from .plain import is_numpy_bool, to_str

_NUMERIC_DIGITS = 131072  # before the point
_REAL_ZERO = 2.0**-150  # a `real` rounds this, and all below it, to zero


def _number(value: Any) -> Any:
    """A plain int or float, a Decimal, or another real number such as a Fraction."""
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, Decimal):
        return Decimal(value)
    if isinstance(value, bool) or is_numpy_bool(value):
        raise expected("a number", value)
    if isinstance(value, Integral) or hasattr(value, "__index__"):
        return operator.index(value)
    if isinstance(value, Fraction):
        return Fraction(*Fraction.as_integer_ratio(value))
    if isinstance(value, Real):
        return value
    raise expected("a number", value)


def to_integer(value: Any) -> int:
    number = _number(value)
    # Before `int`, which takes minutes for 1E+9999999. Only NaN differs from itself.
    if number != number or not -(2**64) < number < 2**64:
        raise OverflowError("value out of range for an integer")
    whole = int(number)
    # A large float prints as another whole number than the one it holds.
    if whole != number or (type(number) is float and whole != Decimal(repr(number))):
        raise ValueError(
            "the server takes an integer here, and this is not exactly one. Round it, or cast the "
            "parameter, as in $1::numeric"
        )
    return whole


def to_double(value: Any) -> float:
    number = _number(value)
    double = float(number)
    if (double == 0 or math.isinf(double)) and double != number:
        raise OverflowError("value out of range for double precision")
    return double


def _to_real(value: Any) -> float:
    double = value if type(value) is float else to_double(value)
    # Half-way between two reals, the digits that were given decide, and not the tie rule.
    halves = math.frexp(double)[0] * 2**25
    if halves % 2 == 1 or (halves % 2 == 0 and 0 < abs(double) < 2.0**-126):
        number = _number(value)
        given = Decimal(repr(number)) if type(number) is float else number
        if given != (held := Decimal.from_float(double) if isinstance(given, Decimal) else double):
            double = math.nextafter(double, math.inf if given > held else -math.inf)
    if 0 < abs(double) <= _REAL_ZERO:
        raise OverflowError("value out of range for real")
    return double


def _to_numeric(value: Any) -> Decimal:
    number = value if type(value) is Decimal else _to_decimal(value)
    if number.adjusted() >= _NUMERIC_DIGITS:
        raise OverflowError("value out of range for numeric")
    return Decimal("NaN") if number.is_nan() else number


def _usual_numerics(values: list[Decimal]) -> list[Decimal]:
    if any(map(Decimal.is_nan, values)) or max(map(Decimal.adjusted, values)) >= _NUMERIC_DIGITS:
        raise ValueError
    return values


def _to_decimal(value: Any) -> Decimal:
    if isinstance(value, str):
        text = to_str(value)
        try:
            parsed = Decimal(text)
            # Python also reads "NaN12", "-NaN" and "sNaN", which the server refuses.
            is_odd_nan = parsed.is_nan() and text.strip().lower() != "nan"
            if text.isascii() and "_" not in text and not is_odd_nan:
                return parsed
        except InvalidOperation:
            pass
        raise ValueError("this text is not a number")
    number = _number(value)
    if isinstance(number, float):
        return Decimal(repr(number))  # 0.1, and not the 55 decimals of the nearest float
    if isinstance(number, int) and number.bit_length() > _NUMERIC_DIGITS * math.log2(10) + 1:
        raise OverflowError("value out of range for numeric")
    if isinstance(number, int | Decimal):
        return Decimal(number)
    raise expected("a Decimal, an int or a float", value)


INTEGER = taking((int,), to_integer)
DOUBLE = taking((float,), to_double)
REAL = Converter(_to_real, str, ())  # no class fits exactly, since a float has more digits
NUMERIC = Converter(_to_numeric, str, (Decimal,), convert_many=_usual_numerics)
