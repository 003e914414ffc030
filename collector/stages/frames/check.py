"""What `collector inspect` and `collector verify` do with a frame cache."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from collector.display import printable
from collector.stages import received
from collector.stages.frames.cache import FORMAT

recognises = FORMAT.recognises

_SHOWN_VALUES = 12


def verify(path: Path) -> list[str]:
    return FORMAT.verify(path) + received.verify(path)


def inspect(path: Path) -> dict[str, Any]:
    description = FORMAT.read(path)
    return {
        "format": description["format"],
        "version": description["version"],
        "bytes": sum(file["bytes"] for file in description["files"].values()),
        **description["audit"],
    }


def for_people(audit: Mapping[str, Any]) -> dict[str, Any]:
    """The audit with one line for each video and label, so that the totals stay in view."""
    shown = dict(audit)
    if "videos" in audit:
        shown["videos"] = {name: _video_line(facts) for name, facts in audit["videos"].items()}
    shown["labels"] = {name: _label_line(counts) for name, counts in audit["labels"].items()}
    for key in ("frame_range", "cell_range"):
        if audit.get(key):
            shown[key] = "{} to {}".format(*audit[key])
    return shown


def _video_line(facts: Mapping[str, Any]) -> str:
    parts = ["kept {kept} of {requested}"]
    if "frames" in facts:
        parts.append("{frames} frames, {width} wide, {height} high, {rate:g} fps, {seconds:g} s")
    if facts.get("rotation"):
        parts.append("turned {rotation:g}°")
    if "problem" in facts:
        parts.append("{problem}")
    return "; ".join(parts).format_map(facts)


def _label_line(counts: Mapping[str, int] | str) -> str:
    """The commonest values, which the audit has first."""
    if isinstance(counts, str):
        return counts
    listed = [f"{printable(value, 40)} ({count})" for value, count in counts.items()]
    if len(listed) > _SHOWN_VALUES:
        listed[_SHOWN_VALUES:] = [f"and {len(listed) - _SHOWN_VALUES} more, which --json lists"]
    return ", ".join(listed)
