"""The elements of every kind of space are recorded, and can be made again from what is stored."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import collector
from collector.gym import Record, RecordVector
from tests.support.environments import Dice, assert_recorded, at, drive, of, play
from tests.support.trajectories import assert_same

# The workers fork beside the threads of the client, which they never use.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

BOX, FEW, WORD = spaces.Box(-1, 1, (2,)), spaces.Discrete(3), spaces.Text(4, min_length=0)
UNIT = spaces.Dict(place=BOX, kind=FEW, name=WORD)


class Orders(spaces.Space):
    """A custom space, whose elements are chat messages."""

    def sample(self, mask=None, probability=None):
        return [{"role": "user", "turn": n} for n in range(self.np_random.integers(1, 3))]

    def __eq__(self, other):
        return isinstance(other, Orders)


class MaybeEmpty(spaces.Sequence):
    def sample(self, mask=None, probability=None):
        return tuple(self.feature_space.sample() for _ in range(self.np_random.integers(3)))


class SmallGraph(spaces.Graph):
    """Often with no edge."""

    def sample(self, mask=None, probability=None):
        return super().sample(num_nodes=int(self.np_random.integers(1, 4)))


SPACES = {
    "text": WORD,
    "graph": SmallGraph(BOX, FEW),
    "graph with no edges": SmallGraph(FEW, None),
    "graph of dicts": SmallGraph(UNIT, spaces.Dict(weight=BOX)),
    "sequence of numbers": MaybeEmpty(FEW),
    "sequence of arrays": MaybeEmpty(BOX),
    "sequence of texts": MaybeEmpty(WORD),
    "sequence of dicts": MaybeEmpty(UNIT),
    "sequence of sequences": MaybeEmpty(MaybeEmpty(FEW)),
    "sequence of sequences of arrays": MaybeEmpty(MaybeEmpty(BOX)),
    "sequence of choices": MaybeEmpty(spaces.OneOf([FEW, BOX, WORD])),
    "stacked arrays": spaces.Sequence(BOX, stack=True),
    "stacked dicts": spaces.Sequence(UNIT, stack=True),
    "one of": spaces.OneOf([FEW, BOX, WORD, UNIT, spaces.Tuple([FEW, MaybeEmpty(FEW)])]),
    "integer keys": spaces.Dict({7: BOX, -1: spaces.Dict({0: FEW})}),
    "custom": Orders(),
}
SPACES["all nested"] = spaces.Tuple([spaces.Dict(SPACES), FEW])


def assert_element(space, got, want):
    """`got` is `want` in the form that docs/gymnasium.md states for `space`."""
    match space:
        case spaces.Dict():
            assert set(got) == set(map(str, space))
            for key, item in space.items():
                assert_element(item, got[str(key)], want[key])
        case spaces.Tuple():
            for parts in zip(space, got, want, strict=True):
                assert_element(*parts)
        case spaces.OneOf():
            index, choices = got
            assert index == want[0]
            assert_element(space[index], choices[index], want[1])
            assert all(is_absent(c) for i, c in enumerate(choices) if i != index)
        case spaces.Graph():
            for name in ("nodes", "edges", "edge_links"):
                ours, theirs = getattr(got, name), getattr(want, name)
                assert is_absent(ours) if theirs is None else numbers(ours) == numbers(theirs)
            if isinstance(want.nodes, np.ndarray):
                assert_same(got.nodes, want.nodes)
        case spaces.Sequence(stack=False, feature_space=spaces.Box() | spaces.Discrete() as each):
            assert_same(got, np.array(want, each.dtype).reshape(-1, *each.shape))
        case spaces.Sequence(stack=True, feature_space=spaces.Box()):
            assert_same(got, want)
        case spaces.Sequence() | Orders():
            assert numbers(got) == numbers(want)
        case _:
            assert_same(got, want)


def is_absent(value):
    inner = value.values() if isinstance(value, dict) else value
    return all(map(is_absent, inner)) if isinstance(value, dict | tuple) else value is None


def numbers(value):
    """With lists in place of tuples and arrays."""
    if isinstance(value, dict):
        return {key: numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(numbers, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def assert_played(space, episodes, played):
    assert [len(episode) for episode in episodes] == [len(rows) for rows, _ in played]
    for episode, (rows, final) in zip(episodes, played, strict=True):
        for step, row in enumerate(rows):
            assert_element(space, at(episode.steps["obs"], step), row["obs"])
            assert_element(space, at(episode.steps["action"], step), row["action"])
        assert_element(space, episode.final["obs"], final["obs"])


@pytest.mark.parametrize("name", SPACES)
def test_one_environment(receiver, name):
    space = SPACES[name]
    space.seed(0)
    actions = [space.sample() for _ in range(60)]
    with Record(Dice(space, space), receiver.client) as env:
        play(env, 1, actions)
    assert_played(space, receiver.episodes(), play(Dice(space, space), 1, actions))


@pytest.mark.parametrize("kind", ["arrow", "csv"])
def test_they_come_back_from_files_with_each_step_in_a_part_of_its_own(serve, tmp_path, kind):
    service, space = serve(f"{kind}:{tmp_path / kind}"), SPACES["all nested"]
    space.seed(0)
    actions = [space.sample() for _ in range(12)]
    with collector.Client(service.url, part_bytes=1) as client:
        env = Record(Dice(space, space), client)
        play(env, 1, actions)
        env.close()
    assert service.stop() == 0
    episodes = sorted(collector.read(tmp_path / kind), key=lambda episode: episode.created_ns)
    assert_played(space, episodes, play(Dice(space, space), 1, actions))


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize(
    ("vector", "name"),
    [
        (SyncVectorEnv, "all nested"),
        (SyncVectorEnv, "integer keys"),  # which is recorded all at once
        (SyncVectorEnv, "graph"),
        (SyncVectorEnv, "one of"),
        (partial(AsyncVectorEnv, shared_memory=False), "sequence of dicts"),
    ],
)
def test_a_vector(receiver, vector, name, mode):
    space = SPACES[name]
    made = vector([partial(Dice, space, space)] * 2, autoreset_mode=mode)
    taken = drive(RecordVector(made, receiver.client), mode, 5, 20)
    for index in range(2):
        played = play(Dice(space, space), 5 + index, taken[index])
        assert_played(space, of(receiver.episodes(), index), played)


def test_a_custom_space_whose_values_cannot_be_recorded_is_named(receiver):
    class Handles(Orders):
        def sample(self, mask=None, probability=None):
            return object()

    env = Record(Dice(spaces.Dict(handle=Handles())), receiver.client)
    env.reset()
    with pytest.raises(collector.InvalidValue, match=r"'obs\.handle' is of type object"):
        env.step(0)


# ---- MiniGrid ----

LEVELS = ["minigrid:MiniGrid-Fetch-5x5-N2-v0", "minigrid:BabyAI-GoToLocal-v0"]


@pytest.mark.parametrize("level", LEVELS)
def test_minigrid_equals_a_plain_replay(serve, tmp_path, level):
    service = serve(f"arrow:{tmp_path / 'arrow'}")
    actions = np.random.default_rng(0).integers(4, size=200)
    with Record(gymnasium.make(level, max_steps=30), service.url, infos=True) as env:
        play(env, 3, actions)
    assert service.stop() == 0
    episodes = list(collector.read(tmp_path / "arrow"))
    assert_recorded(episodes, play(gymnasium.make(level, max_steps=30), 3, actions), infos=True)
    assert len({episode.final["obs"]["mission"] for episode in episodes}) > 3
    assert episodes[0].metadata["observation_space"]["spaces"]["mission"]["type"] == "Custom"
    assert env.left_out == {}


@pytest.mark.parametrize("mode", AutoresetMode, ids=lambda mode: mode.value)
def test_a_vector_of_minigrid_equals_plain_replays(receiver, mode):
    make = partial(gymnasium.make, LEVELS[0], max_steps=10)
    envs = RecordVector(SyncVectorEnv([make] * 2, autoreset_mode=mode), receiver.client, infos=True)
    taken = drive(envs, mode, 0, 40)
    for index in range(2):
        played = play(make(), index, taken[index])
        assert_recorded(of(receiver.episodes(), index), played, infos=True)


# ---- keys outside the space ----


class SaysMore(gymnasium.ObservationWrapper):
    """Adds to each observation what `more` gives for its number, and leaves the space as it is."""

    def __init__(self, more):
        super().__init__(Dice(spaces.Tuple([spaces.Dict(a=FEW, b=FEW)]), spaces.Dict(a=FEW)))
        self.more, self.count = more, -1

    def observation(self, obs):
        self.count += 1
        return ({"a": obs[0]["a"], **self.more(self.count)},)

    def step(self, action):
        self.unwrapped.left = 9
        return super().step(action)


def test_a_key_outside_the_space_is_recorded_and_a_missing_one_is_absent(receiver):
    buffer = np.zeros(1)

    def more(count):
        buffer[:] = count
        return {"extra": buffer, 5: ["x"]} | ({"b": 1} if count % 2 else {})

    with Record(SaysMore(more), receiver.client) as env:
        play(env, 0, [{"a": 0, "why": "because"}] * 3)
    (episode,) = receiver.episodes()
    (obs,) = episode.steps["obs"]
    assert obs["extra"].tolist() == [[0], [1], [2]]
    assert (list(obs["b"]), list(obs["5"])) == ([None, 1, None], [["x"]] * 3)
    assert episode.final["obs"][0]["extra"].tolist() == [3]
    assert list(episode.steps["action"]["why"]) == ["because"] * 3


def test_such_a_key_never_stops_the_loop(receiver):
    held = {"handle": object(), "fine": 1}
    env = Record(SaysMore(lambda n: {"held": held, "odd": np.zeros((2,) * (n + 1))}), receiver.url)
    with pytest.warns(UserWarning, match="'obs.0.held' is left out") as warned, env:
        play(env, 0, [{"a": 0}] * 3)
    assert (len(warned), env.left_out) == (1, {"obs.0.held": 4, "obs.0.odd": 2})
    assert list(held) == ["handle", "fine"]
    assert [(len(e), list(e.final["obs"][0])) for e in receiver.episodes()] == [(3, ["a", "odd"])]


class VectorSaysMore(VectorWrapper):
    def __init__(self, envs, more):
        super().__init__(envs)
        self.more = more

    def reset(self, **options):
        obs, infos = self.env.reset(**options)
        return obs | self.more(obs), infos

    def step(self, actions):
        obs, *outcome = self.env.step(actions)
        return obs | self.more(obs), *outcome


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize(
    ("more", "wanted"),
    [
        (lambda obs: obs["a"] + 10, lambda a: a + 10),
        (lambda obs: tuple(map(str, obs["a"])), str),
        (lambda obs: "for all", lambda a: "for all"),
    ],
    ids=["an array", "texts", "one for all"],
)
def test_a_vectors_key_outside_the_space_is_recorded(receiver, mode, more, wanted):
    made = SyncVectorEnv([partial(Dice, spaces.Dict(a=FEW))] * 3, autoreset_mode=mode)
    envs = RecordVector(VectorSaysMore(made, lambda obs: {"more": more(obs)}), receiver.client)
    envs.reset(seed=0)
    envs.reset(options={"reset_mask": np.array([True, False, False])})
    taken = drive(envs, mode, 0, 12)
    assert sum(map(len, receiver.episodes())) == sum(map(len, taken))
    for episode in receiver.episodes():
        obs, final = episode.steps["obs"], episode.final["obs"]
        assert [*obs["more"], final["more"]] == list(map(wanted, [*obs["a"], final["a"]]))


def test_a_key_that_batching_drops_is_not_in_the_final_observation_either(receiver):
    def make():
        env = Dice(spaces.Dict(a=FEW))
        return gymnasium.wrappers.TransformObservation(env, lambda obs: obs | {"more": 1}, None)

    made = SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    drive(RecordVector(made, receiver.client), AutoresetMode.SAME_STEP, 0, 9)
    assert {(*e.steps["obs"], *e.final["obs"]) for e in receiver.episodes()} == {("a", "a")}
