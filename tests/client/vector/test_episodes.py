"""A vector's episodes are those that one `episode` for each environment would give."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import collector
from collector.client.vector import device
from collector.trajectory import join
from tests.support.trajectories import assert_same

STEP_BYTES = 11
LABELS = {
    "policy_version": [None, 0, 7],
    "group_id": [None, "a", "b" * 200],
    "group_size": [None, 4],
    "task_id": [None, "é"],
    "metadata": [None, {"k": 0}, {"env_index": "theirs", "long": "x" * 300}],
}


class OneEpisodeEach:
    """What a vector promises, in the plainest way."""

    def __init__(self, client, num_envs):
        self.client, self.open = client, [None] * num_envs
        self.versions = defaultdict(list)  # of each step, by id
        for name in LABELS:
            setattr(self, name, None)

    def step(self, fields, *, done, final=None, active=None):
        for env in range(len(self.open)):
            if active is not None and not active[env]:
                continue
            if not self.open[env]:
                labels = {name: getattr(self, name) for name in LABELS}
                labels["metadata"] = {**(self.metadata or {}), "env_index": env}
                self.open[env] = self.client.episode(**labels)
            self.open[env].step(**at(fields, env))
            self.versions[self.open[env].id].append(self.policy_version)
            if done[env]:
                self.open[env].end(**at(final or {}, env))
                self.open[env] = None

    def close(self):
        for episode in filter(None, self.open):
            episode.interrupt()


def at(tree, index):
    """That entry of each array."""
    if isinstance(tree, dict):
        return {key: at(value, index) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(at(value, index) for value in tree)
    return None if tree is None else tree[index]


def random_call(rng, axes):
    fields = {
        "obs": {"image": rng.integers(0, 9, (*axes, 2, 3), np.uint8), "none": {}},
        "pair": (rng.random(axes, np.float32), np.zeros((*axes, 0))),
        "flag": rng.random(axes) < 0.5,
    }
    done = rng.random(axes) < rng.choice([0, 0.3, 1])
    return fields, {
        "done": done.astype(rng.choice(["bool", "float32", "int64"])),
        "final": {"obs": rng.random((*axes, 2)), "t": ()} if rng.random() < 0.7 else None,
        "active": rng.random(axes) < 0.7 if rng.random() < 0.5 else None,
    }


def as_given(tree, convert):
    """Copies for a vector, each as `convert` chooses. They are overwritten after the call."""
    return jax.tree.map(lambda array: convert(array.copy()), tree)


def overwrite(tree):
    for array in jax.tree.leaves(tree):
        array[...] = 1


def by_env(parts):
    """For each environment, its episodes in order, each as a list of parts."""
    episodes = defaultdict(dict)
    for part in parts:
        episodes[part.metadata["env_index"]].setdefault(part.id, []).append(part)
    return {env: list(own.values()) for env, own in episodes.items()}


@pytest.mark.parametrize("tensors", [0, 0.5, 1], ids=["numpy", "mixed", "on a device"])
@settings(max_examples=150)
@given(
    num_envs=st.integers(1, 5),
    part_bytes=st.sampled_from([1, 40, 5000, 1 << 24]),
    calls=st.lists(
        st.sampled_from([*"ssssee", "flush", "due", "due", "rollout", *LABELS]), max_size=30
    ),
    seed=st.integers(0, 1 << 32),
)
def test_episodes_equal_those_of_one_episode_for_each_environment(
    receiver, monkeypatch, tensors, num_envs, part_bytes, calls, seed
):
    def record(method, fields, rest):
        given = as_given((fields, rest), lambda a: torch.tensor(a) if rng.random() < tensors else a)
        method(given[0], **given[1])
        overwrite(given)

    monkeypatch.setattr(device, "DEVICE_TYPES", {"cpu"})
    receiver.parts.clear()
    rng = np.random.default_rng(seed)
    with collector.Client(receiver.url, "vector", part_bytes=part_bytes) as client:
        vector, plain = client.vector(num_envs), OneEpisodeEach(receiver.client, num_envs)
        for call in calls:
            if call == "s":
                fields, rest = random_call(rng, (num_envs,))
                record(vector.step, fields, rest)
                plain.step(fields, **rest)
            elif call == "e":
                fields, rest = random_call(rng, (steps := rng.integers(6), num_envs))
                record(vector.extend, fields, rest)
                for t in range(steps):
                    plain.step(at(fields, t), **at(rest, t))
            elif call == "flush":
                client.flush(60)
            elif call == "due":  # as the timer does
                vector._send_if_due(vector._batch.number)
            elif call == "rollout":
                vector.end_rollout(obs=np.zeros(num_envs))
            else:
                value = LABELS[call][rng.integers(len(LABELS[call]))]
                setattr(vector, call, value)
                setattr(plain, call, value)
    plain.close()
    receiver.client.flush(60)
    assert (client.stats.held_bytes, client.stats.acknowledged) == (0, client.stats.sent)
    got = by_env(part for part in receiver.parts if part.actor_id == "vector")
    wanted = by_env(part for part in receiver.parts if part.actor_id != "vector")
    assert got.keys() == wanted.keys()
    for env in wanted:
        for parts, (whole,) in zip(got[env], wanted[env], strict=True):
            assert [part.part for part in parts] == list(range(len(parts)))
            assert max(map(len, parts)) <= max(1, part_bytes // STEP_BYTES)
            versions = [part.policy_version for part in parts for _ in range(len(part))]
            assert versions == plain.versions[whole.id]
            episode = join(parts)
            episode.id, episode.actor_id = whole.id, whole.actor_id
            episode.policy_version = parts[0].policy_version
            assert_same(episode, whole)


def test_a_jax_scan_goes_through_a_collector_into_files(serve):
    def walk(carry, key):
        """Random walks that end beyond 2, and reset in the same step. `done` is a float."""
        action = jax.random.normal(key, carry.shape)
        after = carry + action
        done = (jnp.abs(after) > 2).astype(jnp.float32)
        fields = {"obs": carry, "action": action.astype(jnp.bfloat16)}
        return after * (1 - done), (fields, {"done": done, "final": {"obs": after}})

    served, obs = serve("arrow:out"), jnp.zeros(8)
    with collector.Client(served.url, "vector") as ours, collector.Client(served.url) as theirs:
        vector, plain = ours.vector(8), OneEpisodeEach(theirs, 8)
        for key in jax.random.split(jax.random.key(0), 3):
            obs, (fields, rest) = jax.lax.scan(walk, obs, jax.random.split(key, 20))
            vector.extend(fields, **rest)
            vector.end_rollout(obs=obs)
            for t in range(20):
                plain.step(at(fields, t), **at(rest, t))
    assert served.stop() == 0
    stored = {True: [], False: []}
    for episode in collector.read(served.folder / "out"):
        stored[episode.actor_id == "vector"].append(episode)
    for episodes in stored.values():
        episodes.sort(key=lambda e: (e.metadata["env_index"], int(e.id.rpartition("-")[2])))
    assert len(stored[True]) > 30
    for got, wanted in zip(stored[True], stored[False], strict=True):
        got.id, got.actor_id = wanted.id, wanted.actor_id
        assert_same(got, wanted)
