"""An episode for `collector show`. Steps with text are a transcript, and others a table."""

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import islice
from typing import Any

import numpy as np

from collector.cli.episode_json import as_json
from collector.cli.shown_episode import ShownEpisode
from collector.cli.table import GAP, fit, screen_width, table, width_of, wrapped
from collector.cli.transcript import LISTED_NUMBERS, array_text, array_type, field_lines, short
from collector.display import counted, printable
from collector.trajectory import Column, FieldPath, LossyImages, Ragged, flatten, path_name
from collector.trajectory.mixed import has_values
from collector.trajectory.tree import NAMES

_TABLE_ENDS, _TRANSCRIPT_ENDS = 10, 50  # the steps that are shown at each end of a long episode
_PAGE_ROWS = 1000
_TABLE_NUMBERS = 4  # an array that `--field` names gets lines of its own if it has more

Step = tuple[int, dict[FieldPath, Any]]


def text_lines(episode: ShownEpisode) -> Iterator[str]:
    width, ending = screen_width(), episode.ending
    yield from _labels(episode.labels, width)
    yield from _section("metadata", _shortened(ending.metadata, width), width)
    yield from _section("annotations", ending.annotations, width)
    yield from _steps(episode, width)
    final = {path_name(p): value for p, value in flatten(ending.final).items() if p[-1] != NAMES}
    yield from _section("final", final, width)


def _labels(labels: Mapping[str, Any], width: int) -> Iterator[str]:
    created = datetime.fromtimestamp(labels["created_ns"] / 1e9).astimezone()
    shown = dict(labels) | {"created_ns": None, "created": f"{created:%Y-%m-%d %H:%M:%S %Z}"}
    if shown["last_policy_version"] == shown["policy_version"]:
        del shown["last_policy_version"]
    for name, value in shown.items():
        if value is not None and value is not False:
            yield from field_lines(name, value, "", width)


def _shortened(metadata: Mapping[str, Any], width: int) -> dict[str, Any]:
    """A recorder's spaces may take pages, so JSON gets a line. Other text may be a prompt."""
    shown = dict(metadata)
    for key, value in metadata.items():
        text = json.dumps(as_json(value), ensure_ascii=False) if isinstance(value, dict) else value
        if isinstance(text, str) and text.startswith('{"'):
            shown[key] = printable(text, max(20, width - len(key) - 4))
    return shown


def _section(title: str, values: Mapping[str, Any], width: int) -> Iterator[str]:
    if values:
        yield from ("", title)
    for name, value in values.items():
        yield from field_lines(name, value, "  ", width)


def _ends(steps: range, count: int) -> list[range]:
    return [steps] if len(steps) <= 3 * count else [steps[:count], steps[-count:]]


def _steps(episode: ShownEpisode, width: int) -> Iterator[str]:
    types, is_transcript = _field_types(episode)
    yield from _section("fields", types, width)
    count = _TRANSCRIPT_ENDS if is_transcript else _TABLE_ENDS
    ranges = [episode.steps] if episode.has_chosen_steps else _ends(episode.steps, count)
    steps = (step for each in ranges for step in _values(episode, each))
    if is_transcript:
        yield from _transcript(steps, width, with_arrays=episode.has_chosen_fields)
    else:
        yield from _tables(steps, width)
    if len(ranges) > 1:
        first, stop = ranges[0].stop, ranges[1].start
        yield f"{counted(stop - first, 'step')} are left out: --steps {first}:{stop} shows them"


def _field_types(episode: ShownEpisode) -> tuple[dict[str, str], bool]:
    """From the steps at the two ends. And whether one of the fields does not fit a table."""
    types: dict[str, dict[str, None]] = {}
    is_transcript = False
    for steps in _ends(episode.steps, _TRANSCRIPT_ENDS):
        for window in episode.windows(steps):
            for path, leaf in episode.leaves(window).items():
                if has_values(leaf):
                    types.setdefault(path_name(path), {})[_type_of(leaf)] = None
                    is_transcript |= _has_text(leaf) or (
                        episode.has_chosen_fields and not _is_small(leaf, _TABLE_NUMBERS)
                    )
    return {name: " or ".join(each) for name, each in types.items()}, is_transcript


def _has_text(column: Column) -> bool:
    return isinstance(column, Ragged) and column.kind in ("text", "json")


def _is_small(column: Column, numbers: int) -> bool:
    """Whether every step has a number, or a vector of at most that many."""
    if isinstance(column, Ragged):
        return column.shapes.shape[1] <= 1 and bool((column.shapes <= numbers).all())
    return column.ndim == 1 or (column.ndim == 2 and column.shape[1] <= numbers)


def _type_of(column: Column) -> str:
    if isinstance(column, Ragged):
        is_array = column.kind == "array"
        return (
            array_type(column.dtype, ("?",) * column.shapes.shape[1]) if is_array else column.kind
        )
    codec = f", stored as {column.codec}" if isinstance(column, LossyImages) else ""
    return array_type(column.dtype, column.shape[1:]) + codec


def _values(episode: ShownEpisode, steps: range) -> Iterator[Step]:
    """Unless they are named, without the arrays that are large on every step, such as images."""
    for window in episode.windows(steps):
        columns = {
            path: iter(leaf)
            for path, leaf in episode.leaves(window).items()
            if has_values(leaf)
            and (
                episode.has_chosen_fields
                or isinstance(leaf, Ragged)
                or _is_small(leaf, LISTED_NUMBERS)
            )
        }
        for row in range(len(window)):
            values = ((path, next(column)) for path, column in columns.items())
            yield window.first_step + row, {p: value for p, value in values if value is not None}


def _transcript(steps: Iterable[Step], width: int, *, with_arrays: bool) -> Iterator[str]:
    before: dict[FieldPath, Any] = {}
    following = None
    for step, values in steps:
        if following not in (None, step):
            yield from ("", "…")
            before = {}
        yield from ("", f"step {step}")
        for path, value in values.items():
            if with_arrays and isinstance(value, np.ndarray):
                value = array_text(value, width)
            yield from field_lines(path_name(path), value, "  ", width, before.get(path))
        before, following = values, step + 1


def _tables(steps: Iterator[Step], width: int) -> Iterator[str]:
    left_out: dict[str, None] = {}
    while page := list(islice(steps, _PAGE_ROWS)):
        rows: list[tuple[str, dict[FieldPath, Any] | None]] = []
        for place, (step, values) in enumerate(page):
            rows += [("…", None)] * (place > 0 and step != page[place - 1][0] + 1)
            rows.append((str(step), values))
        columns = {
            path: [fit(path_name(path), width // 3), *(_cell(values, path) for _, values in rows)]
            for path in dict.fromkeys(path for _, values in page for path in values)
        }
        numbers = ["step", *(step for step, _ in rows)]
        room = width - width_of(numbers)
        # The narrowest first, so that one long array does not crowd out the action and the reward.
        for path in sorted(columns, key=lambda path: width_of(columns[path])):
            if (room := room - width_of(columns[path]) - len(GAP)) < 0:
                del columns[path]
                left_out[path_name(path)] = None
        yield ""
        yield from table([numbers, *columns.values()], (), width)
    if left_out:
        names = printable(", ".join(left_out), 3 * width)
        yield from wrapped(f"no room for {names}: use --field, or --json", "", width)


def _cell(values: dict[FieldPath, Any] | None, path: FieldPath) -> str:
    if values is None:
        return ""
    return short(value := values.get(path)) or printable(value, 24)
