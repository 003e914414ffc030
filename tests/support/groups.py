"""Grouped trajectories to shard, and what came of them."""

import json
import random

from collector import ShardReader, read
from tests.support.trajectories import simple


def member(group, number, size=4, **labels):
    """Member `number` of the group called `group`. Each member number has an actor of its own."""
    trajectory = simple(
        number, actor_id=f"actor-{number}", group_id=group, group_size=size, **labels
    )
    trajectory.id = f"{group}/{number}"
    return trajectory


def groups(names, size=4):
    return [member(str(name), number, size) for name in names for number in range(size)]


def shuffled(items, seed=0):
    return random.Random(seed).sample(list(items), len(items))


def manifest(out):
    path = out / "manifest.json"
    return json.loads(path.read_text()) if path.exists() else {}


def index(out, kind):
    with open(out / manifest(out)[f"{kind}_index_path"]) as file:
        return [json.loads(line) for line in file]


def ids_by_group(trajectories):
    found = {}
    for trajectory in trajectories:
        found.setdefault(trajectory.group_id, []).append(trajectory.id)
    return {group: sorted(ids) for group, ids in found.items()}


def contents(out):
    return ids_by_group(ShardReader(out).iterate_records())


def aside(out):
    return sorted(t.id for t in read(out / "side")) if (out / "side").exists() else []
