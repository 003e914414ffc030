"""The audit as people read it: a line for each video and label, so that the totals stay in view."""

from collections.abc import Mapping
from typing import Any

from collector.display import printable

_SHOWN_VALUES = 12


def for_people(audit: Mapping[str, Any]) -> dict[str, Any]:
    shown = dict(audit)
    if "videos" in audit:
        shown["videos"] = {name: _video(facts) for name, facts in audit["videos"].items()}
    shown["labels"] = {name: _label(counts) for name, counts in audit["labels"].items()}
    for key in ("frame_range", "cell_range"):
        if audit.get(key):
            shown[key] = "{} to {}".format(*audit[key])
    return shown


def _video(facts: Mapping[str, Any]) -> str:
    parts = ["kept {kept} of {requested}"]
    if "frames" in facts:
        parts.append("{frames} frames, {width} wide, {height} high, {rate:g} fps, {seconds:g} s")
    if facts.get("rotation"):
        parts.append("turned {rotation:g}°")
    if "problem" in facts:
        parts.append("{problem}")
    return "; ".join(parts).format_map(facts)


def _label(counts: Mapping[str, int] | str) -> str:
    """The commonest values, which the audit has first."""
    if isinstance(counts, str):
        return counts
    listed = [f"{printable(value, 40)} ({count})" for value, count in counts.items()]
    if len(listed) > _SHOWN_VALUES:
        listed[_SHOWN_VALUES:] = [f"and {len(listed) - _SHOWN_VALUES} more, which --json lists"]
    return ", ".join(listed)
