"""Trajectories to test with, and bit-for-bit comparison."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from collector.trajectory import Ragged, Trajectory
from collector.trajectory.dtypes import BY_NAME
from collector.trajectory.labels import LABEL_NAMES

AWKWARD_NAMES = [
    "a.b",
    "../up",
    "=1+1",
    "two words",
    "*.>",
    "\x1b[2J",
    "new\nline",
    '"',
    "é☃",
    "\0",
]
LABELS = ("id", "actor_id", *LABEL_NAMES)
PLACE = ("part", "first_step", "last", "interrupted", "length")


def assert_same(got, want, where=""):
    """Same nesting, dtype, shape and bytes. A Ragged is compared step by step."""
    if isinstance(want, Trajectory):
        for name in LABELS + PLACE:
            assert getattr(got, name) == getattr(want, name), name
        assert repr(got.metadata) == repr(want.metadata)
        assert_same(got.steps, want.steps, "steps")
        assert_same(got.final, want.final, "final")
    elif isinstance(want, dict):
        assert isinstance(got, dict), where
        assert got.keys() == want.keys(), where
        for key in want:
            assert_same(got[key], want[key], f"{where}.{key}")
    elif isinstance(want, tuple | list | Ragged) or isinstance(got, Ragged):
        assert isinstance(got, tuple) == isinstance(want, tuple), where
        assert getattr(got, "_fields", None) == getattr(want, "_fields", None), where
        assert len(got) == len(want), where
        for index in range(len(want)):
            assert_same(got[index], want[index], f"{where}[{index}]")
    elif want is None or isinstance(want, str | bytes) or np.asarray(want).dtype == object:
        assert type(got) is type(want), where
        assert got == want, where
    else:
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        assert got.tobytes() == want.tobytes(), where


def ragged(items):
    """A Ragged from per-step arrays of one dtype and rank, or strings, or bytes; None is absent."""
    given = [item for item in items if item is not None]
    if not given:
        return Ragged.absent(len(items))
    if isinstance(given[0], str):
        return Ragged.of_strings("text", [None if i is None else i.encode() for i in items])
    if isinstance(given[0], bytes):
        return Ragged.of_strings("bytes", items)
    shapes = [(0,) * np.ndim(given[0]) if item is None else np.shape(item) for item in items]
    return Ragged(
        "array",
        np.concatenate([np.ravel(item) for item in given]),
        np.array(shapes, np.int64).reshape(len(items), np.ndim(given[0])),
        np.array([item is not None for item in items]),
    )


def simple(number=0, steps=5, actor_id="actor", **labels):
    rng = np.random.default_rng(number)
    return Trajectory(
        id=f"{actor_id}-{number}",
        actor_id=actor_id,
        steps={
            "obs": rng.standard_normal((steps, 3), np.float32),
            "action": rng.integers(0, 4, steps),
            "reward": rng.random(steps, np.float32),
        },
        final={"obs": rng.standard_normal(3, np.float32)},
        **labels,
    )


def every_kind(id="every-kind"):
    """One trajectory with every kind of value that the data model has."""
    return Trajectory(
        id=id,
        actor_id="walker/é 3",
        steps={
            "obs": {
                "image": np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3),
                "pair": (np.array([1.5, np.nan, -np.inf], np.float32), np.array([1, 0, 1], bool)),
            },
            "big": np.array([2**63 - 1, -(2**63), 2**53 + 1]),
            "half": np.array([0.5, -0.0, 3], ml_dtypes.bfloat16),
            "wave": np.array([1 + 2j, 0, -1j], np.complex64),
            "hollow": np.zeros((3, 0), np.float64),
            "tokens": ragged([np.arange(n, dtype=np.int32) for n in (2, 0, 3)]),
            "boxes": ragged([np.ones((2, 4), np.float16), None, np.ones((1, 2), np.float16)]),
            "bonus": ragged([None, np.float64(0.1), None]),
            "say": ragged(["=SUM(A1)", "", 'é,"\r\n007']),
            "blob": ragged([b"\0\xff", None, b""]),
            "never": Ragged.absent(3),
            "info": {},
            "a.b": (),
        },
        final={"obs": {"image": np.ones((2, 2, 3), np.uint8)}, "why": "done", "score": np.int64(7)},
        metadata={"seed": 3, "tags": ["a", None, 1.5], "deep": {"nan": float("nan"), "ok": True}},
        policy_version=7,
        group_id="p.12 *",
        group_size=8,
        task_id="reach",
        created_ns=1_700_000_000_000_000_000,
    )


def cartpole(real_data):
    """The 57 expert episodes as (steps, final) pairs."""
    with np.load(real_data / "trajectories" / "cartpole_expert.npz") as data:
        cuts = data["indices"]
        observations = np.split(data["obs"], cuts + np.arange(1, len(cuts) + 1))
        actions, rewards = np.split(data["acts"], cuts), np.split(data["rews"], cuts)
    return [
        ({"obs": obs[:-1], "action": action, "reward": reward}, {"obs": obs[-1]})
        for obs, action, reward in zip(observations, actions, rewards, strict=True)
    ]


def made_up_cartpole():
    """Random numbers in the form of `cartpole`: as many episodes and steps, and the same dtypes."""
    rng = np.random.default_rng(0)
    pairs = []
    for length in (448, *range(446, 502)):
        obs = rng.standard_normal((length + 1, 4), np.float32)
        action, reward = rng.integers(0, 2, length), np.ones(length, np.float64)
        pairs.append(({"obs": obs[:-1], "action": action, "reward": reward}, {"obs": obs[-1]}))
    return pairs


names = st.sampled_from(AWKWARD_NAMES) | st.text(min_size=1, max_size=6)
_json = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def _array(draw, dtype, shape):
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
    return (raw & 1 if dtype.kind == "b" else raw.copy()).view(dtype).reshape(shape)


@st.composite
def _column(draw, steps):
    dtype = draw(st.sampled_from(list(BY_NAME.values())))
    rank = draw(st.integers(0, 2))
    shapes = st.tuples(*[st.integers(0, 3)] * rank)
    kind = draw(st.sampled_from(["dense", "dense", "ragged", "text", "bytes"]))
    if kind == "dense":
        return draw(_array(dtype, (steps, *draw(shapes))))
    item = {
        "ragged": shapes.flatmap(lambda shape: _array(dtype, shape)),
        "text": names | st.text(max_size=8),
        "bytes": st.binary(max_size=8),
    }[kind]
    return ragged(draw(st.lists(st.none() | item, min_size=steps, max_size=steps)))


def _fields(leaves):
    trees = st.recursive(
        leaves,
        lambda inner: (
            st.dictionaries(names, inner, max_size=2) | st.lists(inner, max_size=2).map(tuple)
        ),
        max_leaves=3,
    )
    return st.dictionaries(names, trees, max_size=3)


@st.composite
def trajectories(draw):
    """Any whole episode, with arbitrary bit patterns in its arrays."""
    steps = draw(st.integers(0, 4))
    return Trajectory(
        id=draw(names),
        actor_id=draw(names),
        steps=draw(_fields(_column(steps))),
        final=draw(_fields(_column(1).map(lambda column: column[0]))),
        metadata=draw(st.dictionaries(names, _json, max_size=2)),
        policy_version=draw(st.none() | st.integers(-5, 2**63 - 1)),
        group_id=draw(st.none() | names),
        group_size=draw(st.none() | st.integers(1, 9)),
        task_id=draw(st.none() | names),
        interrupted=draw(st.booleans()),
        length=steps,
    )
