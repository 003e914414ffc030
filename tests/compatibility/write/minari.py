"""A Minari export, which keeps what Minari has no place for in a record of ours."""

import os
from unittest import mock

import numpy as np

import collector
from tests.compatibility.write.actors import ACTOR, description
from tests.compatibility.write.running import run_in


def write(out, scratch):
    steps = {"obs": np.eye(2), "action": np.array([1, 0]), "reward": np.array([0.5, 1])}
    steps["messages"] = [[{"role": "user"}], [{"role": "tool"}]]
    final, labels = {"obs": np.ones(2)}, {"policy_version": 7, "metadata": {"tags": ["x"]}}
    with collector.serve(scratch) as server, collector.Client(server.url, ACTOR) as client:
        id_ = client.publish(steps, final, task_id="exported", **labels)
    with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=str(out)):
        run_in(scratch, "export minari arrow exported-v0")
    return {"episodes": description("exported", steps, final, id=id_, **labels)}
