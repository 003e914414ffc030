"""The check of a count or a position that a user gives to a reader."""

import numpy as np

from collector.display import quoted
from collector.errors import UsageError


def whole_number(name: str, value: object, least: int = 0) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {quoted(value)}")
    return int(value)
