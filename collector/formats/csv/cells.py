"""Values as CSV cells, and back. Numbers go a column at a time."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from collector.formats.arrow import elements
from collector.trajectory import Array
from collector.trajectory.dtypes import DType

TEXT = pa.large_string()

_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?"
)
# What a spreadsheet turns into a number, an amount, a date or a time.
_NUMERIC = re.compile(rf"(?is)(?=.*\d)(?:{_MONTHS}|\d(?: ?[ap]m?\b|[etz])?|\W)++")
_MAX_NUMERIC_CHARS = 1024
# What it, or pandas, turns into a truth value or a missing one.
_WORDS = frozenset(("true", "false", "nan", "na", "n/a", "<na>", "null", "none", "inf", "infinity"))
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')  # some locales split on semicolons


def quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def guard(text: str) -> str:
    """A cell that opens as text: an apostrophe leads whatever would run, or be converted."""
    first = unicodedata.normalize("NFKC", text[:1])[:1]
    risky = (
        first in "=+-@#' "  # and so is empty text, as an empty cell means absent
        or not first.isprintable()
        or (len(text) < 16 and text.strip().lower() in _WORDS)
        or _NUMERIC.fullmatch(text[:_MAX_NUMERIC_CHARS])
    )
    return quote("'" + text if risky else text)


def unguard(cell: str) -> str | None:
    return cell.removeprefix("'") if cell else None


def literal(text: str) -> pa.Scalar:
    return pa.scalar(text, TEXT)


def join(*columns: pa.Array | pa.Scalar, separator: str = "") -> pa.Array:
    """Row by row. A null stands for empty text."""
    return pc.binary_join_element_wise(*columns, literal(separator), null_handling="replace")


def reals(values: Array) -> Array:
    """A flat array, with each complex number as its two halves."""
    return values.view(values.real.dtype) if values.dtype.kind == "c" else values


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"


def format_numbers(values: Array, *, as_json: bool = False) -> pa.Array:
    """The shortest text that gives each real number back."""
    texts = elements.to_arrow(values).cast(TEXT)
    if not is_float(values.dtype):
        return texts
    whole = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    if whole.true_count:  # or readers would take a column of 1.0 for integers
        texts = pc.if_else(whole, join(texts, literal(".0")), texts)
    with np.errstate(invalid="ignore"):
        if as_json and not np.isfinite(values).all():
            texts = pc.replace_substring(texts, "nan", "NaN")
            texts = pc.replace_substring(texts, "inf", "Infinity")
    return texts


def parse_numbers(texts: pa.Array, dtype: DType) -> Array:
    """The inverse of `reals` and `format_numbers`, but for the bits of NaNs."""
    real = reals(np.zeros(0, dtype)).dtype
    parsed = texts.cast(elements.to_arrow(np.zeros(0, real)).type)
    values: Array = parsed.to_numpy(zero_copy_only=False)
    return values.astype(real).view(dtype)


def _nans(values: Array) -> tuple[Array, Array]:
    real = reals(values)
    with np.errstate(invalid="ignore"):
        return real.view(f"u{real.itemsize}"), np.isnan(real)


def unusual_nans(values: Array) -> list[int]:
    """The bits of a flat array's NaNs, unless `nan` says it all. One number if they agree."""
    bits, where = _nans(values)
    if not where.any():
        return []
    found, usual = bits[where], np.array([np.nan], reals(values).dtype).view(bits.dtype)
    if (found == usual).all():
        return []
    return [int(number) for number in (found[:1] if (found == found[0]).all() else found)]


def restore_nans(values: Array, found: list[int]) -> None:
    bits, where = _nans(values)
    bits[where] = np.array(found, bits.dtype)
