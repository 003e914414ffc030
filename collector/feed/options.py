"""Checks of what a learner passes to a feed."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from collector.display import quoted
from collector.errors import InvalidValue


def check_lag(max_lag: object) -> None:
    if max_lag is not None and not (isinstance(max_lag, Real) and float(max_lag) >= 0):
        raise InvalidValue(f"max_lag must be 0 or more, not {quoted(max_lag)}")


def check_seconds(name: str, seconds: object, *, above_zero: bool = False) -> None:
    if seconds is None:
        return
    if not isinstance(seconds, Real) or math.isnan(seconds) or (above_zero and float(seconds) <= 0):
        least = " above 0" if above_zero else ""
        raise InvalidValue(f"{name} must be None or seconds{least}, not {quoted(seconds)}")


def required_keys(require: object) -> frozenset[str]:
    if require is None:
        return frozenset()
    is_many = isinstance(require, Iterable) and not isinstance(require, str)
    keys: list[Any] = list(require) if is_many else [require]  # type: ignore[call-overload]
    if not all(isinstance(key, str) and key for key in keys):
        raise InvalidValue(f"require names an annotation, or several; not {quoted(require)}")
    return frozenset(keys)
