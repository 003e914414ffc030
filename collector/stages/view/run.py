"""`collector view`: choosing the episodes, and where each goes in the recording.

    /returns/ACTOR           the sum of the rewards, at an episode's last step
    /episodes/ACTOR          its id and labels as text, at its first step
    /steps/ACTOR/FIELD...    every field
    /final/ACTOR/FIELD...    what was passed to `end`, at its last step

Each actor has its own `step` and `episode` counts, so its episodes follow one another, and the
number of entities does not grow with the number of episodes.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from collector.stages.episode_reader import read_episodes
from collector.stages.source import Source
from collector.stages.view.fields import draw_column, draw_value
from collector.stages.view.layout import ViewLayout
from collector.stages.view.paths import entity_path
from collector.stages.view.recording import Recording
from collector.trajectory import Ragged, Trajectory, flatten, path_name
from collector.trajectory.parts import is_column

_LABELS = ("id", "actor_id", "policy_version", "group_id", "task_id", "metadata")


@dataclass
class _Clock:
    step: int = 0
    episode: int = 0
    returns: int = 0


def open_source(source: Source) -> Iterator[Trajectory]:
    """The episodes. A source that cannot be read fails here, before any file is made or emptied."""
    url = str(source.location)
    if url.startswith("nats://") and source.name == "default":
        # Keep no place in the stream: it would move a learner's, and stop `?reclaim` once we exit.
        source = replace(source, location=f"{url}{'&' if '?' in url else '?'}observe")
    episodes = read_episodes(source)
    return episodes if source.waits else chain(list(islice(episodes, 1)), episodes)


def view(
    episodes: Iterable[Trajectory],
    recording: Recording,
    *,
    actors: Collection[str] = (),
    ids: Collection[str] = (),
    reward: str = "reward",
    paced: bool = False,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
) -> dict[str, int]:
    """Draw the episodes with these actors and ids, or all. `paced` waits for the viewer."""
    clocks: defaultdict[str, _Clock] = defaultdict(_Clock)
    layout = ViewLayout()
    seen = 0
    for seen, episode in enumerate(episodes, 1):
        if (not actors or episode.actor_id in actors) and (not ids or episode.id in ids):
            _draw(recording, layout, episode, clocks[episode.actor_id], reward)
            if blueprint := layout.changed():
                recording.stream.send_blueprint(blueprint)
            if paced:
                recording.keep_pace()
        progress(seen, None)
    shown = sum(clock.episode for clock in clocks.values())
    return {
        "episodes": shown,
        "steps": sum(clock.step for clock in clocks.values()),
        "actors": len(clocks),
        "returns": sum(clock.returns for clock in clocks.values()),
        "filtered_out": seen - shown,
    }


def _draw(
    recording: Recording, layout: ViewLayout, episode: Trajectory, clock: _Clock, reward: str
) -> None:
    actor = episode.actor_id
    first = {"step": clock.step, "episode": clock.episode}
    last = first | {"step": clock.step + max(len(episode) - 1, 0)}
    draw_value(recording, entity_path(["episodes", actor]), _describe(episode), first)
    for field, column in flatten(episode.steps).items():
        if not is_column(column):
            continue
        path = entity_path(["steps", actor, *field])
        if kind := draw_column(recording, path, column, clock.step, clock.episode):
            layout.add(actor, path_name(field), path, kind)
        if path_name(field) == reward and (total := _total(column)) is not None:
            draw_value(recording, entity_path(["returns", actor]), total, last)
            clock.returns += 1
    for field, value in flatten(episode.final).items():
        if not isinstance(value, dict | tuple):
            draw_value(recording, entity_path(["final", actor, *field]), value, last)
    clock.step += len(episode)
    clock.episode += 1


def _total(rewards: Any) -> Any:
    """The sum over the steps: one for each objective or agent, if the rewards are vectors."""
    if isinstance(rewards, Ragged):
        rewards = rewards.values if rewards.kind == "array" and rewards.present.any() else None
    if rewards is None or rewards.dtype.kind == "c":
        return None
    with np.errstate(all="ignore"):  # infinities and NaN are the user's to see
        return rewards.astype(np.float64).sum(axis=0)


def _describe(episode: Trajectory) -> str:
    labels = {name: getattr(episode, name) for name in _LABELS} | {"steps": len(episode)}
    words = [f"{name}={value}" for name, value in labels.items() if value not in (None, {})]
    return " ".join(words + ["interrupted"] * episode.interrupted)
