"""A vector environment that is recorded all at once gives the episodes of one by one."""

import warnings
from functools import partial

import ale_py
import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import collector
from collector.gym import RecordVector
from tests.support.environments import Dice, every_space
from tests.support.processes import wait_for
from tests.support.trajectories import assert_same

MISFITS = {
    "none": None,
    "a value that stops": {},
    "text": {"value": ["a", "b", "c"]},
    "a wider dtype": {"value": np.zeros(3)},
}


def play(receiver, made, seed, steps, *, all_at_once, misfit=None, masks=True):
    """Random actions, labels and resets. Returns the episodes, by environment and then in order."""
    rng, count = np.random.default_rng(seed), made.num_envs
    receiver.parts.clear()
    envs = RecordVector(made, receiver.client, metadata={"run": 1})
    assert envs._arrays._is_in_use
    envs._arrays._is_in_use = all_at_once
    envs.action_space.seed(seed)
    envs.reset(seed=seed)
    for t in range(steps):
        envs.policy_version = t // 3
        envs.task_id = [f"{t}-{index}" for index in range(count)] if t % 5 else None
        envs.group_size = np.arange(count) + 1
        attached = {"value": rng.random(count, np.float32), "pair": (np.ones((count, 2)), {})}
        if misfit is not None and t == steps // 2:
            attached = {"note" if type(v) is list else k: v for k, v in misfit.items()}
        envs.attach(**attached)
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        mask = (terminated | truncated) & (envs._mode is AutoresetMode.DISABLED)
        if masks and rng.random() < 0.15:
            mask |= rng.random(count) < 0.6
            if mask.any():
                envs.reset(seed=t, options={"reset_mask": mask, "level": t})
        elif mask.any():
            envs.reset(options={"reset_mask": mask})
        if rng.random() < 0.1:
            receiver.client.flush(60)
    assert envs._arrays._is_in_use == (all_at_once and misfit is None)
    envs.close()
    return sorted(receiver.episodes(), key=lambda episode: episode.metadata["env_index"])


def assert_same_episodes(got, wanted):
    assert len(got) == len(wanted) > 0
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.metadata == theirs.metadata
        assert ours.last_policy_version == theirs.last_policy_version
        ours.id, ours.metadata = theirs.id, theirs.metadata
        assert_same(ours, theirs)


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("misfit", MISFITS)
def test_with_labels_attached_values_and_masked_resets(receiver, mode, misfit):
    def record(seed, all_at_once):
        make = partial(Dice, every_space(text=False), every_space(text=False))
        made = SyncVectorEnv([make] * 3, copy=False, autoreset_mode=mode)
        return play(receiver, made, seed, 30, all_at_once=all_at_once, misfit=MISFITS[misfit])

    for seed in range(3):
        assert_same_episodes(record(seed, True), record(seed, False))


def test_gymnasiums_native_vector(receiver):
    def record(all_at_once):
        made = gymnasium.make_vec("CartPole-v1", 64)
        return play(receiver, made, 0, 80, all_at_once=all_at_once, masks=False)

    assert_same_episodes(record(True), record(False))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ales_native_vector(receiver, mode):
    def record(all_at_once):
        options = {"autoreset_mode": mode, "max_num_frames_per_episode": 60, "num_threads": 1}
        made = ale_py.AtariVectorEnv("breakout", 3, **options)
        return play(receiver, made, 0, 40, all_at_once=all_at_once, masks=False)

    got = record(True)
    assert_same_episodes(got, record(False))
    assert sum(not episode.interrupted for episode in got) >= 3


def test_after_a_bad_label_recording_resumes_at_the_next_reset(receiver):
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2), receiver.client)
    envs.reset(seed=0)
    envs.group_id = ["a"]
    with pytest.raises(collector.InvalidValue, match="group_id is one value, or one for each of 2"):
        envs.step(np.zeros(2, int))
    envs.group_id = "a"
    with pytest.warns(UserWarning, match="outside an episode"):
        envs.step(np.zeros(2, int))
    envs.reset()
    envs.step(np.zeros(2, int))
    envs.close()
    assert [(len(e), e.group_id) for e in receiver.episodes()] == [(1, "a")] * 2


def test_an_ended_environment_that_is_not_reset_is_not_recorded(receiver):
    make = partial(gymnasium.make, "CartPole-v1", max_episode_steps=2)
    made = SyncVectorEnv([make], autoreset_mode=AutoresetMode.DISABLED)
    envs = RecordVector(made, receiver.client)
    envs.reset(seed=0)
    with warnings.catch_warnings(action="error"):
        envs.step([0])
        envs.step([0])
    made._autoreset_envs[:] = False  # Gymnasium's own vector would refuse the step
    with pytest.warns(UserWarning, match="outside an episode"):
        envs.step([0])
    envs.close()
    assert [len(episode) for episode in receiver.episodes()] == [2]


def test_a_live_learner_gets_each_episode_whole_with_no_flush(receiver):
    envs, ended = RecordVector(gymnasium.make_vec("CartPole-v1", 4), receiver.client), 0
    envs.reset(seed=0)
    for _ in range(30):
        ended += envs.step(np.zeros(4, int))[2].sum()
        wait_for(lambda count=ended: len(receiver.parts) == count)
    assert ended > 4
    assert all(part.last and not part.first_step for part in receiver.parts)


def attach_in_turn(receiver, values, *, all_at_once):
    """Returns the error that stopped it, if any, and the episodes."""
    receiver.parts.clear()
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 2), receiver.client)
    envs._arrays._is_in_use = all_at_once
    envs.reset(seed=0)
    refusal = None
    try:
        for value in values:
            envs.attach(**({} if value is None else {"v": value}))
            envs.step(np.zeros(2, int))
    except collector.InvalidValue as error:
        refusal = str(error)
    envs.close()
    return refusal, sorted(receiver.episodes(), key=lambda episode: episode.metadata["env_index"])


FORMS = {
    "floats": np.ones(2),
    "integers": np.array([-1, 2]),
    "nanoseconds": np.full(2, 2**60 + 1),
    "hashes": np.full(2, 2**63 + 1, np.uint64),
    "single rows": np.ones((2, 1)),
    "rows": np.ones((2, 3)),
    "empty rows": np.ones((2, 0)),
    "text": ["a", "b"],
    "a dict": {"x": np.ones(2)},
    "an empty dict": {},
}


@pytest.mark.parametrize("first", FORMS)
def test_a_value_that_changes_its_form_is_joined_or_refused_as_one_by_one(receiver, first):
    for later in FORMS.values():
        for values in ([FORMS[first], later], [FORMS[first], None, later]):
            refusal, got = attach_in_turn(receiver, values, all_at_once=True)
            wanted_refusal, wanted = attach_in_turn(receiver, values, all_at_once=False)
            assert refusal == wanted_refusal
            assert_same_episodes(got, wanted)


@pytest.mark.parametrize("all_at_once", [True, False])
def test_each_part_has_the_versions_of_its_first_and_last_steps(receiver, all_at_once):
    envs = RecordVector(gymnasium.make_vec("Pendulum-v1", 2, "sync"), receiver.client)
    envs._arrays._is_in_use = all_at_once
    envs.reset(seed=0)
    envs.policy_version = [0, 100]
    for t in range(8):
        envs.policy_version[0] = t // 2
        if t == 6:
            envs.attach(note=["from here", "one by one"])
        envs.step(envs.action_space.sample())
        if t in (1, 4):
            receiver.client.flush(60)
    envs.close()
    episodes = sorted(receiver.episodes(), key=lambda episode: episode.metadata["env_index"])
    assert [(e.policy_version, e.last_policy_version) for e in episodes] == [(0, 3), (100, 100)]
    for part in receiver.parts:
        steps = part.first_step, part.first_step + len(part) - 1
        wanted = [100, 100] if part.metadata["env_index"] else [step // 2 for step in steps]
        assert [part.policy_version, part.last_policy_version] == wanted


def test_a_new_version_does_not_cut_an_episode_into_parts(receiver):
    envs, ended = RecordVector(gymnasium.make_vec("CartPole-v1", 4), receiver.client), 0
    envs.reset(seed=0)
    for t in range(30):
        envs.policy_version = t
        ended += envs.step(np.zeros(4, int))[2].sum()
        wait_for(lambda count=ended: len(receiver.parts) == count)
    assert ended > 4
    for part in receiver.parts:
        assert (part.first_step, part.last) == (0, True)
        assert part.last_policy_version - part.policy_version == len(part) - 1
