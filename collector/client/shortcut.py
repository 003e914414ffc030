"""A `step` function written for one layout, as `dataclasses` writes an `__init__` for one class.

Nearly every step repeats the last one's names, types and shapes. Looping over a dict of keywords to
see that takes several times as long as copying the values, so the checks are spelt out instead:

    def step(episode, /, *, v0=ABSENT, v1=ABSENT, **others):
        if type(v0) is t0 and v0.dtype is d0 and v0.shape == s0 and type(v1) is t1 and ...:
            row = (v0.tobytes(), v1)

No text of the user's reaches the source: the parameters get their real names after compiling.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from collector.client.columns import RowField
from collector.client.large import LARGE_BYTES
from collector.client.layout import RowLayout
from collector.trajectory.dtypes import INT64

_MOST_FIELDS = 64
_ROW_BYTES, _CELL_BYTES = 64, 40  # what a row costs in memory, beyond its values' bytes
_ABSENT = object()
_SAME_ARRAY = "type(v{n}) is t{n} and v{n}.dtype is d{n} and v{n}.shape == s{n}"

# For each form of field: the test of value `v{n}`, and its cell.
_FORMS = {
    "scalar": ("type(v{n}) is t{n}", "v{n}"),
    "integer": ("type(v{n}) is t{n} and v{n}.bit_length() < 64", "v{n}"),
    "array": (_SAME_ARRAY, "v{n}.tobytes()"),
    "large": (_SAME_ARRAY, "v{n}"),  # `_record_large` makes its cell
}
_SOURCE = """
def step(episode, /, *, {parameters}, **others):
    part = episode._part
    if {tests} and not others and part.pattern is pattern:
        row = ({cells},)
        {record}
    else:
        episode._step_slowly(given({values}) | others)
"""
_RECORD = """
        rows = episode._rows
        if len(rows) < part.paid:
            rows.append(row)
            if part.replaced:
                episode._open_part()  # raises if the episode was closed before the row went in
        else:
            episode._record(row, pattern.step_bytes, True)
"""


class Pattern:
    """The fields of a step, with their size and the `step` function compiled for them.

    An actor's episodes mostly begin with the same one.
    """

    __slots__ = ("layout", "overhead", "step", "step_bytes")

    def __init__(self, layout: RowLayout) -> None:
        self.layout = layout
        self.step = _write_step(layout, self)
        self.step_bytes = layout.step_bytes()
        self.overhead = _ROW_BYTES + _CELL_BYTES * layout.width


def _write_step(layout: RowLayout, pattern: object) -> Callable[..., None] | None:
    """The function for the episodes that have this pattern, or None if the layout is not plain."""
    fields = list(layout.fields.values())
    forms = tuple(map(_form, fields))
    if layout.width > len(fields) or not 0 < len(fields) <= _MOST_FIELDS or None in forms:
        return None
    names = [sys.intern(str.__str__(field.path[0])) for field in fields]

    def given(*values: Any) -> dict[str, Any]:
        return {n: value for n, value in zip(names, values, strict=True) if value is not _ABSENT}

    scope: dict[str, Any] = {"ABSENT": _ABSENT, "pattern": pattern, "given": given}
    for n, field in enumerate(fields):
        scope[f"t{n}"] = field.scalar_type or np.ndarray
        scope[f"d{n}"], scope[f"s{n}"] = field.dtype, field.first_shape
    exec(_compile(forms), scope)
    step = scope["step"]
    first, *rest = step.__code__.co_varnames
    step.__code__ = step.__code__.replace(co_varnames=(first, *names, *rest[len(names) :]))
    step.__kwdefaults__ = dict.fromkeys(names, _ABSENT)
    return step  # type: ignore[no-any-return]


def _form(field: RowField) -> str | None:
    if len(field.path) > 1 or field.kind != "array":
        return None
    if field.scalar_type is int:
        return "integer" if field.dtype == INT64 else None
    if field.scalar_type:
        return "scalar"
    if field.first_dtype != field.dtype:
        return None
    return "large" if field.first_bytes >= LARGE_BYTES and field.dtype.isbuiltin == 1 else "array"


@lru_cache(maxsize=64)
def _compile(forms: tuple[str, ...]) -> CodeType:
    large = tuple(n for n, form in enumerate(forms) if form == "large")
    source = _SOURCE.format(
        record=f"episode._record_large(row, {large})" if large else _RECORD,
        parameters=", ".join(f"v{n}=ABSENT" for n in range(len(forms))),
        values=", ".join(f"v{n}" for n in range(len(forms))),
        tests=" and ".join(_FORMS[form][0].format(n=n) for n, form in enumerate(forms)),
        cells=", ".join(_FORMS[form][1].format(n=n) for n, form in enumerate(forms)),
    )
    return compile(source, "<collector step>", "exec")


NO_PATTERN = Pattern(RowLayout())
