"""`collector view`: choosing the episodes, and where each goes in the recording.

    /returns/ACTOR           an episode's return, at its last step
    /episodes/ACTOR          its id and labels as text, at its first step
    /steps/ACTOR/FIELD...    every field
    /final/ACTOR/FIELD...    what was passed to `end`, at its last step
    /annotations/ACTOR/KEY   what `annotate` has added, at its last step

Each actor has its own `step` and `episode` counts, so its episodes follow one another, and the
number of entities does not grow with the number of episodes.
"""

import json
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, TypeAlias

import numpy as np
import rerun as rr
import rerun.blueprint as rrb

from collector.dataset.dataset import Dataset, selection_of
from collector.dataset.windows import EpisodeWindows
from collector.display import Progress, format_size, printable
from collector.stages.episode_reader import LateAnnotations, read_episodes
from collector.stages.source import Source
from collector.stages.view import values
from collector.stages.view.recording import Recording
from collector.stages.view.values import entity_path
from collector.trajectory import Array, Column, Ragged, Trajectory, flatten, path_name
from collector.trajectory.large import AnyEpisode, labels_of, parts_of
from collector.trajectory.parts import concatenate, is_column
from collector.trajectory.ragged import as_column, json_as_text
from collector.trajectory.reward import KEY as REWARD
from collector.trajectory.reward import reward_of, stated_reward

_DESCRIBED = ("id", "actor_id", "policy_version", "group_id", "task_id", "metadata", "annotations")

PanelKind: TypeAlias = Literal["lines", "image", "tensor", "text"]

MAX_LINES = 64  # a wider vector is unreadable as a plot
_MIN_FLOAT_IMAGE = 16  # pixels a side; a smaller [n, m, 3] of floats is more likely coordinates
_ROWS = 16_384  # of lines in one chunk, which is the unit that the viewer loads and drops

# The rest is in the recording too, one click away in the viewer's list of streams.
MAX_TABS = 8
MAX_PANELS = 16
_REMEMBERED_PLACES = 100_000  # of the latest episodes, for annotations that come after them

_BODY = rrb.encodings.TextLogColumn("Body")  # the other columns would crowd it out of a panel
_text_view = partial(rrb.TextLogView, columns=rrb.TextLogColumns(text_log_columns=[_BODY]))
_VIEWS: dict[PanelKind, Callable[..., rrb.View]] = {
    "lines": rrb.TimeSeriesView,
    "image": rrb.Spatial2DView,
    "tensor": rrb.TensorView,
    "text": _text_view,
}


@dataclass
class _ActorCounts:
    step: int = 0
    episode: int = 0
    returns: int = 0


@dataclass(slots=True)
class _Drawn:
    """What an episode's later annotations need."""

    actor: str
    last: Mapping[str, int]  # the times of its last step
    total: Any = None  # the return that is shown


class ViewLayout:
    """The default layout: returns and episodes on top, and below a tab of fields for each actor."""

    def __init__(self) -> None:
        self._tabs: dict[str, dict[str, rrb.View]] = {}
        self._changed = True

    def add(self, actor: str, name: str, path: str, kind: PanelKind) -> None:
        if actor not in self._tabs and len(self._tabs) == MAX_TABS:
            return
        panels = self._tabs.setdefault(actor, {})
        if path not in panels and len(panels) < MAX_PANELS:
            panels[path] = _VIEWS[kind](origin=path, name=printable(name, 60))
            self._changed = True

    def changed(self) -> rrb.Blueprint | None:
        """The layout, if it has grown since the last call. Sending one undoes the user's own."""
        if not self._changed:
            return None
        self._changed = False
        overview = rrb.Horizontal(
            rrb.TimeSeriesView(origin="/returns", name="returns"),
            _text_view(origin="/episodes", name="episodes"),
        )
        tabs = [
            rrb.Grid(*panels.values(), name=printable(actor, 40))
            for actor, panels in self._tabs.items()
        ]
        return rrb.Blueprint(
            rrb.Vertical(overview, rrb.Tabs(*tabs), row_shares=[1, 3]),
            rrb.TimePanel(timeline="step", state="collapsed"),
            rrb.SelectionPanel(state="collapsed"),
        )


def open_source(
    source: Source, ids: Collection[str] = ()
) -> Iterator[AnyEpisode | LateAnnotations]:
    """The episodes, or at least those with these ids.

    A source that cannot be read, or a stored one that lacks an id, fails here, before any file is
    made or emptied.
    """
    if ids and not source.waits:
        chosen = Dataset(source.location)[: source.max_episodes].select(dict.fromkeys(ids))
        return EpisodeWindows(selection_of(chosen)).episodes()
    url = str(source.location)
    if url.startswith("nats://") and source.name == "default":
        # Keep no place in the stream: it would move a learner's, and stop `?reclaim` once we exit.
        source = replace(source, location=f"{url}{'&' if '?' in url else '?'}observe")
    episodes = read_episodes(source)
    return episodes if source.waits else chain(list(islice(episodes, 1)), episodes)


def view(
    episodes: Iterable[AnyEpisode | LateAnnotations],
    recording: Recording,
    *,
    actors: Collection[str] = (),
    ids: Collection[str] = (),
    reward: str | None = None,
    paced: bool = False,
    progress: Progress = lambda done, total: None,
) -> dict[str, int]:
    """Draw the episodes with these actors and ids, or all. `paced` waits for the viewer.

    A return is the sum of the field `reward`, or with None the same number as in the index.
    """
    by_actor: defaultdict[str, _ActorCounts] = defaultdict(_ActorCounts)
    layout = ViewLayout()
    seen = 0
    places: OrderedDict[str, _Drawn] = OrderedDict()
    for given in episodes:
        if isinstance(given, LateAnnotations):
            item: Trajectory | LateAnnotations = given
        else:
            item = labels_of(given)
            progress(seen := seen + 1, None)
            if (actors and item.actor_id not in actors) or (ids and item.id not in ids):
                continue
            places[item.id] = _draw(
                recording, layout, given, by_actor[item.actor_id], reward, paced
            )
            if len(places) > _REMEMBERED_PLACES:
                places.popitem(last=False)
        if drawn := places.get(item.id):
            _draw_annotations(recording, layout, item.annotations, drawn.actor, drawn.last)
            if reward is None and (late := stated_reward(item.annotations, None)) != drawn.total:
                _draw_return(recording, drawn, late, by_actor[drawn.actor])
            if blueprint := layout.changed():
                recording.stream.send_blueprint(blueprint)
            if paced:
                recording.wait_for_viewer()
    shown = sum(counts.episode for counts in by_actor.values())
    return {
        "episodes": shown,
        "steps": sum(counts.step for counts in by_actor.values()),
        "actors": len(by_actor),
        "returns": sum(counts.returns for counts in by_actor.values()),
        "filtered_out": seen - shown,
    }


def _draw(
    recording: Recording,
    layout: ViewLayout,
    given: AnyEpisode,
    counts: _ActorCounts,
    reward: str | None,
    paced: bool,
) -> _Drawn:
    episode = labels_of(given)
    actor = episode.actor_id
    first = {"step": counts.step, "episode": counts.episode}
    last = first | {"step": counts.step + max(len(episode) - 1, 0)}
    _draw_value(recording, entity_path(["episodes", actor]), _describe(episode), first)
    rewards, summed = [], REWARD if reward is None else reward
    for part in parts_of(given):
        rewards.append(_draw_part(recording, layout, part, counts, summed))
        counts.step += len(part)
        if not part.last:  # or Rerun would hold all that its outputs have not taken yet
            recording.flush()
            if paced:
                recording.wait_for_viewer()
    steps = concatenate(rewards).steps
    total = (
        reward_of(replace(episode, steps=steps)) if reward is None else _total(steps.get(reward))
    )
    _draw_return(recording, drawn := _Drawn(actor, last), total, counts)
    for field, value in flatten(episode.final).items():
        if is_column(column := as_column(value, field)):
            path = entity_path(["final", actor, *field])
            _draw_value(recording, path, json_as_text(column)[0], last)
    counts.episode += 1
    return drawn


def _draw_return(recording: Recording, drawn: _Drawn, total: Any, counts: _ActorCounts) -> None:
    if total is not None:
        _draw_value(recording, entity_path(["returns", drawn.actor]), np.array(total), drawn.last)
        counts.returns += drawn.total is None
        drawn.total = total


def _draw_part(
    recording: Recording, layout: ViewLayout, part: Trajectory, counts: _ActorCounts, reward: str
) -> Trajectory:
    """Returns the part with no field but a copy of its rewards."""
    rewards = {}
    for field, column in flatten(part.steps).items():
        if not is_column(column):
            continue
        path = entity_path(["steps", part.actor_id, *field])
        if kind := _draw_column(recording, path, json_as_text(column), counts.step, counts.episode):
            layout.add(part.actor_id, path_name(field), path, kind)
        if path_name(field) == reward:
            rewards[reward] = deepcopy(column)
    return replace(part, steps=rewards)


def _draw_annotations(
    recording: Recording,
    layout: ViewLayout,
    annotations: Mapping[str, Any],
    actor: str,
    times: Mapping[str, int],
) -> None:
    """A number is a point of a line, and any other value is text."""
    for key, value in annotations.items():
        if isinstance(value, int | float):
            value = np.float64(value)
        elif not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False)
        path = entity_path(["annotations", actor, key])
        if kind := _draw_value(recording, path, value, times):
            layout.add(actor, f"{key} (annotation)", path, kind)


def _total(rewards: Any) -> Any:
    """The sum over the steps: one for each objective or agent, if the rewards are vectors."""
    if isinstance(rewards, Ragged):
        rewards = rewards.values if rewards.kind == "array" and rewards.present.any() else None
    if not isinstance(rewards, np.ndarray) or rewards.dtype.kind == "c":
        return None
    with np.errstate(all="ignore"):  # infinities and NaN are the user's to see
        return rewards.astype(np.float64).sum(axis=0)


def _describe(episode: Trajectory) -> str:
    labels = {name: getattr(episode, name) for name in _DESCRIBED} | {"steps": len(episode)}
    words = [f"{name}={value}" for name, value in labels.items() if value not in (None, {})]
    return " ".join(words + ["interrupted"] * episode.interrupted)


def _kind(array: Array) -> PanelKind:
    if array.ndim <= 1:
        return "lines" if array.size <= MAX_LINES else "tensor"
    if array.ndim == 3 and array.shape[2] in values.COLOR_MODELS:
        sides = array.shape[:2]
    elif array.ndim == 3 and array.shape[0] in (1, 3):  # 4 in front is a stack of frames
        sides = array.shape[1:]
    else:
        return "image" if array.ndim == 2 and array.dtype == np.uint8 else "tensor"
    return "image" if array.dtype == np.uint8 or min(sides) >= _MIN_FLOAT_IMAGE else "tensor"


def _draw_value(
    recording: Recording,
    path: str,
    value: Any,
    times: Mapping[str, int],
    kind: PanelKind | None = None,
) -> PanelKind | None:
    """Log one step's value. Returns how it is shown, or `None` if there is nothing to show."""
    if isinstance(value, str | bytes):
        text = value if isinstance(value, str) else f"{format_size(len(value))}: {value[:64]!r}"
        recording.log(path, rr.TextLog(text), times, len(text))
        return "text"
    if value is None or not (array := values.as_array(path, value)).size:
        return None
    kind = kind or _kind(array)
    if kind == "lines":
        recording.log(path, rr.Scalars(array.astype(np.float64)), times, array.nbytes)
    else:
        make = values.image if kind == "image" else values.tensor
        recording.log(path, make(path, array), times, array.nbytes)
    return kind


def _draw_column(
    recording: Recording, path: str, column: Column, first_step: int, episode: int
) -> PanelKind | None:
    """Log a field of an episode, from `first_step` on. A step that lacks it gets no row."""
    steps = np.arange(first_step, first_step + len(column))
    kind: PanelKind | None = None
    if isinstance(column, Ragged) and column.kind == "array":
        shapes = column.shapes[column.present]
        if len(shapes) and (shapes == shapes[0]).all():
            steps, column = steps[column.present], column.values.reshape(len(shapes), *shapes[0])
        elif shapes.shape[1] == 1:
            kind = "tensor"  # tokens or entities, whose positions are not time series
    if isinstance(column, np.ndarray):
        if not column.size:
            return None
        if _kind(values.as_array(path, column[0])) == "lines":
            _draw_lines(recording, path, column, steps, episode)
            return "lines"
    shown = None
    for step, value in zip(steps.tolist(), column, strict=True):
        times = {"step": step, "episode": episode}
        shown = _draw_value(recording, path, value, times, kind) or shown
    return shown


def _draw_lines(recording: Recording, path: str, column: Array, steps: Array, episode: int) -> None:
    for start in range(0, len(column), _ROWS):
        cut = slice(start, start + _ROWS)
        with np.errstate(invalid="ignore"):  # a signalling NaN
            rows = (
                values.as_array(path, column[cut]).astype(np.float64).reshape(len(steps[cut]), -1)
            )
        times = [
            rr.TimeColumn("step", sequence=steps[cut]),
            rr.TimeColumn("episode", sequence=np.full(len(rows), episode)),
        ]
        lines = rr.Scalars.columns(scalars=rows.ravel()).partition(
            np.full(len(rows), rows.shape[1])
        )
        recording.stream.send_columns(path, times, lines, strict=True)
        recording.count(rows.nbytes)
