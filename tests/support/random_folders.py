"""Folders whose parts are interleaved, repeated, missing, cut anew and of changing types."""

import numpy as np
import pytest

from collector import Ragged, Trajectory
from collector.formats.folder import open_file
from collector.limits import KIB
from collector.trajectory import split
from tests.support.folders import write
from tests.support.trajectories import every_kind


def store(folder, parts, kind="arrow", *, batch_bytes=64 * KIB, commit_parts=200):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(open_file, "BATCH_BYTES", batch_bytes)
        for start in range(0, len(parts), commit_parts):
            write(folder, parts[start : start + commit_parts], kind)
    return folder


def random_steps(rng, form, start, stop):
    t = np.arange(start, stop) + rng.randrange(100)  # so that copies of a step differ
    return [
        {"t": t, "obs": {"a": np.tile(t, (3, 1)).T.astype("f2"), "b": (t % 2 == 0, {})}},
        {"t": t.astype("i2"), "obs": {"a": np.tile(t, (3, 1)).T.astype("f4")}},
        {"t": t, "obs": {"a": np.tile(t, (2, 1)).T.astype("f2"), "b": (t % 2 == 0, {})}},
        {"t": t, "said": Ragged.of_strings("text", [b"x" * (n % 3) or None for n in t])},
        {"t": t * 1j, "none": np.zeros((len(t), 0))},
    ][form]


def random_episode(rng, id, odd):
    """Its parts, each of which is unusual in one way or another with the chance `odd`."""
    parts, start, count = [], 0, rng.randint(1, 8)
    for number in range(count):
        stop = start + (0 if rng.random() < odd else rng.randint(1, 4))
        last = number == count - 1
        part = Trajectory(
            id=id,
            actor_id=f"actor-{rng.random() < odd}",
            steps=random_steps(rng, rng.randrange(5) if rng.random() < odd else 0, start, stop),
            final={"t": np.int64(stop)} if last and rng.random() < 0.5 else {},
            metadata={"n": number},
            policy_version=rng.choice([None, number]),
            task_id=f"task-{number}",
            part=number + (rng.random() < odd / 4),
            first_step=0 if rng.random() < odd / 4 else start,
            last=last,
            interrupted=last and rng.random() < 2 * odd,
            created_ns=number,
        )
        parts += [part] * (rng.choice([0, 2]) if rng.random() < odd / 2 else 1)
        start = stop
    if rng.random() < odd:
        rng.shuffle(parts)
    return parts + (random_episode(rng, id, odd) if rng.random() < odd else [])


def random_parts(rng):
    odd = rng.choice([0, 0.05, 0.3])
    episodes = [random_episode(rng, str(number), odd) for number in range(rng.randint(2, 12))]
    episodes.append(list(split(every_kind(), 1)))
    turns = [iter(parts) for parts in episodes]
    turns = [turn for turn, parts in zip(turns, episodes, strict=True) for _ in parts]
    rng.shuffle(turns)
    return [next(turn) for turn in turns]
