import copy
import pickle
import warnings
from contextlib import suppress
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo.test import parallel_api_test
from pettingzoo.test.example_envs import (
    generated_agents_parallel_cust_agentid_v0,
    generated_agents_parallel_v0,
)
from pettingzoo.utils import parallel_to_aec
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

import collector
from collector import InvalidValue, UsageError
from collector.gym.spaces import restore
from collector.pettingzoo import Record
from tests.support.environments import assert_recorded
from tests.support.instructions import ctrl_c, run_with_handler


def zombies():
    return pettingzoo.make("parallel", "butterfly/knights_archers_zombies-v11", spawn_delay=2)


class Scripted(pettingzoo.ParallelEnv):
    """A script has a letter for the reset and each step, which says what becomes of that agent.

    `.` absent, `o` plays, `x` terminated, `t` truncated, `v` goes from the list with no flag,
    `X` terminated and still listed. An observation is the match's step, in a reused array.
    """

    metadata = {"name": "scripted"}  # noqa: RUF012
    render_mode = None
    spaces = spaces.Box(0, 99, (1,), np.int64), spaces.Box(-1, 1, (1,))

    def __init__(self, scripts=None, **named):
        self.scripts, self.obs = scripts or named, np.zeros(1, np.int64)
        self.possible_agents, self.info = list(self.scripts), {}

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.obs[:] = -1
        obs, *_, infos = self.step({})
        return obs, infos

    def step(self, actions):
        self.obs += 1
        for action in actions.values():
            action *= 0
        t = int(self.obs[0])
        now = {
            a: script[t] for a, script in self.scripts.items() if script[t:].ljust(1, ".")[0] != "."
        }
        self.agents = [agent for agent in now if now[agent] in "oX"]
        return (
            dict.fromkeys([*now, "common"], self.obs),
            dict.fromkeys(now, t),
            {agent: now[agent] in "xX" for agent in now},
            {agent: now[agent] == "t" for agent in now},
            {agent: {"t": t, **self.info} for agent in now},
        )


def run(env, steps):
    for _ in range(steps):
        env.step({agent: np.ones(1, np.float32) for agent in env.agents})


def record(client, steps=None, **scripts):
    env = Record(Scripted(scripts), client)
    env.reset(seed=3)
    run(env, steps or max(map(len, scripts.values())) - 1)
    env.close()


def outline(episodes):
    """Each one's agent, every observation, and how it ended."""

    def ending(episode):
        flags = [name for name in ("terminated", "truncated") if episode.steps[name][-1]]
        return "+".join(flags + ["interrupted"] * episode.interrupted)

    return sorted(
        (e.metadata["agent"], [*e.steps["obs"][:, 0], *e.final["obs"]], ending(e)) for e in episodes
    )


def play(env, seed):
    """Each agent's rows and final values, and the step at which it joined, from a plain loop."""
    random, rows, finals, joined = np.random.default_rng(seed), {}, {}, {}
    obs, infos = deepcopy(env.reset(seed=seed))
    for step in range(150):
        actions = {a: int(random.integers(env.action_space(a).n)) for a in env.agents}
        if not actions:
            break
        seen = {a: {"obs": obs[a], "info": infos[a], "action": actions[a]} for a in actions}
        obs, rewards, terminations, truncations, infos = deepcopy(env.step(actions))
        for agent, row in seen.items():
            flags = {"terminated": terminations[agent], "truncated": truncations[agent]}
            rows.setdefault(agent, []).append(row | flags | {"reward": float(rewards[agent])})
            finals[agent] = {"obs": obs[agent], "info": infos[agent]}
            joined.setdefault(agent, step)
    return rows, finals, joined


@pytest.mark.parametrize(
    "make",
    [
        zombies,
        generated_agents_parallel_v0.parallel_env,
        generated_agents_parallel_cust_agentid_v0.parallel_env,
    ],
    ids=["agents die", "agents join and leave", "ids are tuples"],
)
def test_a_real_environment_equals_a_plain_replay(receiver, make):
    env = Record(make(), receiver.client, infos=True)
    play(env, seed=1)
    env.close()
    rows, finals, joined = play(make(), seed=1)
    assert len({joined[agent] + len(rows[agent]) for agent in rows}) > 1, "nobody left early"

    episodes = receiver.episodes()
    agents = [e.metadata["agent"] for e in episodes]
    agents = [tuple(agent) if isinstance(agent, list) else agent for agent in agents]
    assert sorted(agents) == sorted(rows)
    assert_recorded(episodes, [(rows[agent], finals[agent]) for agent in agents], infos=True)
    assert [e.metadata["match_step"] for e in episodes] == [joined[agent] for agent in agents]
    assert {(e.metadata["env_id"], e.metadata["seed"]) for e in episodes} == {(str(env), 1)}
    assert [restore(e.metadata["action_space"]) for e in episodes] == [
        env.action_space(agent) for agent in agents
    ]
    assert len({e.group_id for e in episodes}) == 1
    assert {e.group_size for e in episodes} == {None, len(rows)}


@pytest.mark.filterwarnings("ignore:.*possible_agents:UserWarning")
@pytest.mark.parametrize("make", [zombies, generated_agents_parallel_v0.parallel_env])
def test_it_passes_the_api_test_of_pettingzoo(receiver, make):
    parallel_api_test(Record(make(), receiver.client, infos=True), num_cycles=200)
    assert len({episode.group_id for episode in receiver.episodes()}) == 2


def test_it_returns_the_objects_that_the_environment_returned(receiver):
    plain = Scripted(a="oox")
    env = Record(plain, receiver.client)
    assert env.reset()[0]["a"] is plain.obs
    assert env.step({})[0]["a"] is plain.obs
    assert (env.unwrapped, env.agents, env.possible_agents) == (plain, ["a"], ["a"])


def test_agents_join_late_leave_early_and_come_back(receiver):
    record(receiver.client, stays="ooooot", back="ox.oox", late="..ox", gone="oov")
    episodes = receiver.episodes()
    assert outline(episodes) == [
        ("back", [0, 1], "terminated"),
        ("back", [3, 4, 5], "terminated"),
        ("gone", [0, 1, 2], "interrupted"),
        ("late", [2, 3], "terminated"),
        ("stays", [0, 1, 2, 3, 4, 5], "truncated"),
    ]
    for episode in episodes:
        joined, metadata = episode.steps["obs"][0, 0], episode.metadata
        assert (metadata["match_step"], metadata.get("join_reward")) == (joined, joined or None)
        assert episode.steps["reward"].tolist() == list(
            range(joined + 1, joined + 1 + len(episode))
        )
        assert episode.steps["action"].all(), "the environment has since zeroed it"
        assert episode.group_id == metadata["match_id"] == episodes[0].group_id
        assert episode.group_size == (5 if episode.final["obs"] == 5 else None)


def test_an_agent_that_has_left_is_sent_while_the_others_play(receiver):
    env = Record(Scripted(a="ox", b="ooox"), receiver.client)
    env.reset()
    run(env, 1)
    assert outline(receiver.episodes()) == [("a", [0, 1], "terminated")]


def test_an_agent_that_ends_and_stays_listed_has_come_back_only_if_it_goes_on(receiver):
    record(receiver.client, dead="oXXXX", reborn="oXooX", slow="oXv")
    episodes = receiver.episodes()
    assert outline(episodes) == [
        ("dead", [0, 1], "terminated"),
        ("reborn", [0, 1], "terminated"),
        ("reborn", [1, 2, 3, 4], "terminated"),
        ("slow", [0, 1], "terminated"),
    ]


def test_agents_that_turn_up_after_the_end_make_a_new_group(receiver):
    record(receiver.client, a=".ox", b="....oox", c=".....ox")
    a, b, c = sorted(receiver.episodes(), key=lambda episode: episode.metadata["agent"])
    assert a.group_id != b.group_id == c.group_id
    assert [(e.group_size, e.metadata["seed"]) for e in (a, b, c)] == [(1, 3), (2, None), (2, None)]


@pytest.mark.parametrize("stop", [Record.reset, Record.close])
def test_a_match_that_is_cut_short_counts_only_the_episodes_that_have_a_step(receiver, stop):
    env = Record(Scripted(left="ox", plays="oooo", idle="..oo"), receiver.client)
    env.reset()
    run(env, 2)
    stop(env)
    episodes = receiver.episodes()
    assert outline(episodes) == [
        ("left", [0, 1], "terminated"),
        ("plays", [0, 1, 2], "interrupted"),
    ]
    assert [episode.group_size for episode in episodes] == [None, 2]


@pytest.mark.parametrize("kind", ["arrow", "csv"])
def test_readers_of_groups_get_each_match_whole(serve, tmp_path, kind):
    service = serve(f"{kind}:{tmp_path / 'stored'}")
    with collector.Client(service.url) as client:
        env = Record(Scripted(a="ooooox", b="ox.ox", c="....ox"), client)
        for _ in range(2):
            env.reset()
            run(env, 3)
            client.flush()  # so the first part of "a" leaves before the size is known
            run(env, 2)
    assert service.stop() == 0
    collector.shard(tmp_path / "stored", tmp_path / "shards")
    for path in (tmp_path / "stored", tmp_path / "shards"):
        groups = list(collector.torch.GroupDataset(path))
        assert [sorted(e.metadata["agent"] for e in group) for group in groups] == [
            list("abbc")
        ] * 2
        for group in groups:
            assert {e.metadata["agent"]: e.group_size for e in group} == {"a": 4, "b": None, "c": 4}


@pytest.mark.parametrize(("group_id", "size"), [("mine", None), ("mine", 4), (None, 2)])
def test_group_labels_of_your_own_are_kept(receiver, group_id, size):
    env = Record(Scripted(a="ox", b="oox"), receiver.client)
    for _ in range(2):
        env.reset()
        env.group_id, env.group_size = group_id, size
        run(env, 1)
        env.group_id, env.group_size = "too late for this match", 9
        run(env, 1)
    episodes = receiver.episodes()
    assert len({e.metadata["match_id"] for e in episodes}) == 2
    assert [(e.group_id, e.group_size) for e in episodes] == [
        (group_id or e.metadata["match_id"], size) for e in episodes
    ]


def test_an_id_is_kept_if_metadata_can_hold_it_and_is_otherwise_text(receiver):
    class Robot:
        def __str__(self):
            return "robot"

    agents = [7, np.int64(8), ("red", Robot()), Robot(), "a.b/c"]
    env = Record(Scripted(dict.fromkeys(agents, "ox")), receiver.client)
    env.reset()
    env.attach(place={agent: place for place, agent in enumerate(agents)})
    run(env, 1)
    assert {e.steps["place"][0]: e.metadata["agent"] for e in receiver.episodes()} == dict(
        enumerate([7, 8, ["red", "robot"], "robot", "a.b/c"])
    )


def test_labels_and_attached_values_are_for_all_or_by_agent(receiver):
    env = Record(Scripted(a="oox", b="oox"), receiver.client, infos=["t"], metadata={"run": 1})
    env.policy_version, env.task_id = {"a": 7}, "hunt"
    env.reset()
    state = np.array([1, 2])
    env.attach(state=state, value={"a": {"mean": 0.5}})
    state[:] = 0
    run(env, 2)
    a, b = receiver.episodes()
    assert [(e.policy_version, e.task_id) for e in (a, b)] == [(7, "hunt"), (None, "hunt")]
    assert list(a.steps["value"]["mean"]) == [0.5, None]
    assert "value" not in b.steps
    for episode in (a, b):
        assert (episode.steps["state"][0].tolist(), episode.steps["state"][1]) == ([1, 2], None)
        assert (episode.steps["info"]["t"].tolist(), episode.final["info"]) == ([0, 1], {"t": 2})
        assert episode.metadata["run"] == 1


def test_attach_refuses_what_would_be_lost(receiver):
    env = Record(Scripted(a="ox"), receiver.client)
    env.reset()
    with pytest.raises(InvalidValue, match="'state' is a dict, and none of its keys is an agent"):
        env.attach(state={"position": 1})
    with pytest.raises(InvalidValue, match="itself fills field 'reward'"):
        env.attach(reward=1)


def test_a_loop_that_takes_turns_can_go_around_it(receiver):
    env = parallel_to_aec(Record(pettingzoo.make("parallel", "classic/rps-v2"), receiver.client))
    env.reset()
    for agent in env.agent_iter():
        env.step(None if any(env.last()[2:4]) else int(agent[-1]))
    assert [
        (set(e.steps["action"]), set(e.steps["reward"]), e.group_size) for e in receiver.episodes()
    ] == [({0}, {-1}, 2), ({1}, {1}, 2)]


def test_an_agent_that_is_given_no_action_has_none(receiver):
    game = turn_based_aec_to_parallel(pettingzoo.make("aec", "classic/tictactoe-v3"))
    env = Record(game, receiver.client)
    env.reset()
    for turn, square in enumerate([0, 3, 1, 4, 2]):
        env.step({f"player_{turn % 2 + 1}": square})
    assert [(list(e.steps["action"]), e.steps["reward"].sum()) for e in receiver.episodes()] == [
        ([0, None, 1, None, 2], 1),
        ([None, 3, None, 4, None], -1),
    ]


def test_an_agent_may_be_given_no_observation_reward_or_info(receiver):
    class Sparse(Scripted):
        def step(self, actions):
            result = super().step(actions)
            return ({}, {}, *result[2:4], {}) if self.obs % 2 else result

    env = Record(Sparse(a="ooox"), receiver.client, infos=True)
    env.reset()
    run(env, 3)
    (episode,) = receiver.episodes()
    assert [obs is None for obs in episode.steps["obs"]] == [False, True, False]
    assert list(episode.steps["info"]["t"]) == [0, None, 2]
    assert episode.steps["reward"].tolist() == [0, 2, 0]
    assert (episode.final.get("obs"), episode.interrupted) == (None, False)


def test_other_kinds_of_environment_are_refused(receiver):
    with pytest.raises(UsageError, match=r"'rps_v2' is an AEC one: .*aec_to_parallel"):
        Record(pettingzoo.make("aec", "classic/rps-v2"), receiver.client)
    with pytest.raises(UsageError, match="ParallelEnv, not TimeLimit"):
        Record(gymnasium.make("CartPole-v1"), receiver.client)


def test_a_step_after_the_end_warns(receiver):
    env = Record(Scripted(a="oXX"), receiver.client)
    env.reset()
    with warnings.catch_warnings(action="error"):
        run(env, 1)
    with pytest.warns(UserWarning, match="outside an episode"):
        run(env, 1)
    env.close()
    assert outline(receiver.episodes()) == [("a", [0, 1], "terminated")]


def test_a_refused_step_interrupts_the_match_until_the_next_reset(receiver):
    env = Record(Scripted(a="oooox", b=".ooox"), receiver.client)
    env.policy_version = {"b": "latest"}
    env.reset()
    with pytest.raises(InvalidValue, match="policy_version"):
        run(env, 2)
    with pytest.warns(UserWarning, match="outside an episode"):
        run(env, 1)
    env.policy_version = None
    env.reset()
    run(env, 4)
    episodes = receiver.episodes()
    assert outline(episodes[:1]) == [("a", [0, 1, 2], "interrupted")]
    assert [episode.group_size for episode in episodes] == [None, 2, 2]


@pytest.mark.filterwarnings("ignore:a step outside an episode")
@pytest.mark.parametrize("handler", [ctrl_c, Record.close])
def test_a_signal_at_any_point_of_a_step_leaves_true_episodes_and_sizes(receiver, handler):
    env = Record(Scripted(a="oox", b=".ooo"), receiver.client)
    reached, rounds = True, 0
    while reached:
        env.reset()
        run(env, 1)
        with suppress(KeyboardInterrupt, UsageError):
            step = partial(run, env, 1)
            reached = run_with_handler(step, rounds, partial(handler, env), skip_local=True)
        env.close()
        rounds += 1
    groups = {}
    for episode in receiver.episodes():
        groups.setdefault(episode.group_id, []).append(episode)
    assert len(groups) == rounds
    for group in groups.values():
        assert {episode.group_size for episode in group} <= {None, len(group)}
        for _, seen, _ in outline(group):
            assert seen == list(range(seen[0], seen[-1] + 1))


def test_it_closes_only_a_client_of_its_own(receiver):
    record(receiver.url, steps=1, a="oox")
    record(receiver.client, b="ox")
    assert outline(receiver.episodes()) == [
        ("a", [0, 1], "interrupted"),
        ("b", [0, 1], "terminated"),
    ]


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))],
    ids=["deepcopy", "pickle"],
)
def test_a_copy_steps_and_records_nothing(receiver, duplicate):
    env = Record(Scripted(a="oox"), receiver.url)  # with a client of its own
    env.reset()
    run(env, 1)
    ahead = duplicate(duplicate(env))
    ahead.attach(guess=1.0)
    assert ahead.step({})[2] == {"a": True}
    ahead.reset()
    run(ahead, 2)
    ahead.close()
    run(env, 1)
    env.close()
    assert outline(receiver.episodes()) == [("a", [0, 1, 2], "terminated")]


def test_an_info_that_cannot_be_recorded_is_left_out_with_one_warning_and_counted(receiver):
    plain = Scripted(a="oox", b=".ox")
    plain.info = {"engine": object(), "allies": ["a", "b"]}
    env = Record(plain, receiver.client, infos=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        env.reset()
        run(env, 2)
    assert ["'info.engine'" in str(warning.message) for warning in caught] == [True]
    assert env.left_out == {"info.engine": 5}
    a, b = receiver.episodes()
    assert (len(a), len(b), a.steps["info"].keys()) == (2, 1, {"t", "allies"})
    assert a.final["info"] == b.final["info"] == {"t": 2, "allies": ["a", "b"]}


def test_an_observations_key_outside_its_space_is_kept_if_it_can_be(receiver):
    class Talks(Scripted):
        spaces = spaces.Dict(t=Scripted.spaces[0]), Scripted.spaces[1]

        def step(self, actions):
            obs, *rest = super().step(actions)
            return {"a": {"t": obs["a"], "say": "hello", "engine": object()}}, *rest

    env = Record(Talks(a="oox"), receiver.client)
    env.reset()
    with pytest.warns(UserWarning, match=r"obs\.engine"):
        run(env, 2)
    (episode,) = receiver.episodes()
    assert (episode.steps["obs"].keys(), episode.final["obs"]["say"]) == ({"t", "say"}, "hello")


def test_an_agents_version_may_change_within_its_episode(receiver):
    env = Record(Scripted(a="oox", b="oox"), receiver.client)
    env.policy_version = {"a": 7, "b": 3}
    env.reset()
    run(env, 1)
    env.policy_version["a"] = 8
    run(env, 1)
    versions = [(e.policy_version, e.last_policy_version) for e in receiver.episodes()]
    assert versions == [(7, 8), (3, 3)]
