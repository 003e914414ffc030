"""Whatever an actor records comes back from every place that a real collector puts it."""

import dataclasses
import datetime
import enum
from collections import namedtuple

import jax.numpy as jnp
import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import collector
from collector.torch import collate
from collector.trajectory import Ragged, join
from collector.trajectory.values import as_numbers
from tests.support.processes import free_url
from tests.support.trajectories import AWKWARD_NAMES, assert_same

Pair = namedtuple("Pair", "left right")
Mood = enum.Enum("Mood", "calm cross")


@dataclasses.dataclass
class Box:
    inside: object


integers = st.integers(-(2**31), 2**31)
numbers = integers | st.floats(allow_nan=False) | st.booleans()
texts = st.text(max_size=5) | st.sampled_from([*AWKWARD_NAMES, "[]", "null", "007"])
keys = st.sampled_from(["a", "b", "$tuple", "a.b", 7])
singles = st.one_of(
    st.none(),
    numbers,
    texts,
    st.binary(max_size=3),
    st.sampled_from(Mood),
    st.datetimes(),
    st.dates(),
    st.lists(integers, max_size=3),
)
plain_values = st.recursive(
    singles,
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.lists(inner, max_size=2).map(tuple),
        st.dictionaries(keys, inner, max_size=2),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
    ),
    max_leaves=4,
)
arrays = st.builds(
    lambda make, items: make(np.array(items, np.int32)),
    st.sampled_from([np.asarray, jnp.asarray, torch.as_tensor, memoryview]),
    st.lists(st.integers(0, 9), max_size=3),
)
steps = st.fixed_dictionaries({"any": plain_values, "tokens": arrays | st.just([])})
episodes = st.tuples(st.lists(steps, min_size=1, max_size=4), plain_values, st.booleans())


def meaning(value):
    """What the docs say that a value stands for, with no difference left that they allow.

    A list and an array are alike, and so are None and what is missing or holds nothing.
    """
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Box):
        value = {"inside": value.inside}
    if isinstance(value, dict):
        return {str(k): m for k, v in value.items() if (m := meaning(v)) is not None} or None
    if isinstance(value, tuple):
        return meaning(dict(enumerate(value)))
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        is_numbers = as_numbers((), value) is not None
        return np.array(value, float).tolist() if is_numbers else list(map(meaning, value))
    return value


def at_step(node, t):
    if isinstance(node, np.ndarray | Ragged):
        return node[t]
    if isinstance(node, dict):
        return {key: at_step(child, t) for key, child in node.items()}
    return tuple(at_step(child, t) for child in node)


def test_drawn_values_come_back_from_files_shards_and_a_feed(serve):
    drawn = []

    @settings(max_examples=150)
    @given(episodes)
    def draw(episode):
        drawn.append(episode)

    draw()
    served = serve("arrow:arrow", "csv:csv", url := free_url())
    recorded, parts = {}, {}
    with collector.subscribe(url) as feed:
        with (
            collector.Client(served.url) as whole,
            collector.Client(served.url, part_bytes=1) as in_parts,
        ):
            for given_steps, final, is_cut in drawn:
                episode = (in_parts if is_cut else whole).episode()
                for step in given_steps:
                    episode.step(**step)
                recorded[episode.end(last=final)] = given_steps, final
        for _ in range(whole.stats.sent + in_parts.stats.sent):
            part = feed.get(60)
            parts.setdefault(part.id, []).append(part)
            feed.ack(part)
        assert served.stop() == 0
    live = {id: join(own) for id, own in parts.items()}
    assert live.keys() == recorded.keys()
    for id, (given_steps, final) in recorded.items():
        got = [meaning(at_step(live[id].steps, t)) for t in range(len(live[id]))]
        assert got == list(map(meaning, given_steps))
        assert meaning(live[id].final["last"]) == meaning(final)
        tokens = Ragged.of(live[id].steps["tokens"])
        assert tokens.dtype == np.int32 or tokens == [[]] * len(given_steps)
    for kind in ("parquet", "jsonl"):
        collector.shard(live.values(), served.folder / kind, format=kind)
    for kind in ("arrow", "csv", "parquet", "jsonl"):
        stored = {episode.id: episode for episode in collector.read(served.folder / kind)}
        assert_same(stored, live, kind)
    for episode in live.values():
        assert len(collate([episode, episode])) == 2
