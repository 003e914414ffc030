"""Stages that were stopped with work left. Their `.state/` has the only copy of that work."""

import subprocess
from dataclasses import replace

import numpy as np

import collector
from tests.compatibility.described import picture
from tests.compatibility.write.actors import ACTOR, description
from tests.compatibility.write.running import serving
from tests.support.processes import COMMAND, free_url, wait_for

_COMMANDS = {"shards": ["shard"], "frames": ["frames", "--field", "front", "--size", "4x4"]}


def _steps(numbers):
    return {"front": np.stack(list(map(picture, numbers)))}


def _part(name, numbers, **labels):
    steps = _steps(numbers)
    return collector.Trajectory(id=name, task_id=name, actor_id=ACTOR, steps=steps, **labels)


def _send(url, parts, annotations=()):
    with collector.Client(url, "judge") as client:
        for part in parts:
            client.forward(part)
        for id_, values in annotations:
            client.annotate(id_, **values)


def _run_stages(out, scratch, parts, annotations):
    urls = {name: free_url() for name in _COMMANDS}
    with serving(scratch, *urls.values()) as server:
        _send(server.url, parts, annotations)
        for place, (name, command) in enumerate(_COMMANDS.items()):
            arguments = [*COMMAND, *command, urls[name], "--out", name, "--follow"]
            with subprocess.Popen(arguments, cwd=out, stdout=subprocess.DEVNULL) as stage:
                try:
                    wait_for(lambda place=place: server.status()["sinks"][place]["backlog"] == 0)
                finally:
                    stage.terminate()
            assert stage.returncode == 0


def write(out, scratch):
    """Beside a finished episode, half of another waits, and so do half of a group and a score.

    The folder `rest` has what they wait for, and the finished episode once more.
    """
    group = {"group_id": "pair", "group_size": 2}
    finished, member = _part("finished", [0, 1]), _part("member", [2], **group)
    halves = _part("halves", [3, 4], last=False), _part("halves", [5], part=1, first_step=2)
    _run_stages(out, scratch, [finished, member, halves[0]], [("halves", {"reward": 0.5})])
    with collector.serve(scratch / "run", sinks=[f"arrow:{out / 'rest'}"]) as server:
        _send(server.url, [finished, halves[1], replace(member, id="other", task_id="other")])

    episodes = description("finished", finished.steps, id="finished")
    for name in ("member", "other"):
        episodes |= description(name, member.steps, id=name, **group)
    whole = _steps([3, 4, 5])
    episodes |= description("halves", whole, id="halves", annotations={"reward": 0.5})
    return {"episodes": episodes}
