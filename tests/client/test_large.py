"""Large arrays, of which the client may keep only the words that changed."""

import tracemalloc
from contextlib import suppress
from random import Random

import numpy as np
import pytest

from collector import BudgetFull, Client, FlushTimeout, InvalidValue
from collector.client import courier
from collector.limits import KIB, MIB
from collector.trajectory.dtypes import BY_NAME
from collector.wire.record import parse
from tests.support.processes import free_url, wait_for
from tests.support.screens import forms, noise, screens
from tests.support.trajectories import assert_same

STEP_BYTES = screens(1).nbytes


@pytest.fixture
def sent(monkeypatch):
    """The form of the first piece of each part that a client sends."""
    seen, pack_parts = [], courier.pack_parts

    def watch(*arguments):
        record = parse(data := pack_parts(*arguments))
        seen.extend(forms(record, place)[0] for place in range(record.count))
        return data

    monkeypatch.setattr(courier, "pack_parts", watch)
    return seen


def by_step(client, steps):
    """As an actor that has one buffer, and overwrites it."""
    buffer = np.empty_like(steps[0])
    with client.episode() as episode:
        for step in steps:
            buffer[...] = step
            episode.step(obs=buffer)
        buffer[...] = 0


def as_given(client, steps):
    with client.episode() as episode:
        for step in steps:
            episode.step(obs=step)


def whole(client, steps):
    client.publish({"obs": (buffer := steps.copy("K"))})
    buffer[...] = 0


def published_as_given(client, steps):
    client.publish({"obs": steps})


def assert_same_bits(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("record", [by_step, whole])
def test_every_dtype_and_size_comes_back_bit_for_bit(wire, sent, record):
    client = wire.client()
    for extra, dtype in enumerate(BY_NAME.values()):
        shape = (40 * KIB // dtype.itemsize + extra,)
        steps = screens(30, shape, bool if dtype == np.bool_ else dtype)  # with many kinds of NaN
        record(client, steps)
        assert_same_bits(wire.episode().steps["obs"], steps)
    assert sent == ["changes"] * len(BY_NAME)


@pytest.mark.parametrize("record", [as_given, published_as_given])
def test_the_layout_in_memory_does_not_matter(wire, sent, record):
    client, steps = wire.client(), screens(128, (2, 97, 65, 3))
    unaligned = np.ndarray((128, 4700), np.float64, steps, offset=1, strides=(steps.strides[0], 8))
    views = [steps[:, 1], steps[::-1], steps.transpose(0, 4, 1, 2, 3), steps[:, :, ::-2]]
    views += [np.asfortranarray(steps), np.broadcast_to(steps[0], steps.shape), unaligned]
    for view in views:
        record(client, view)
        assert_same_bits(wire.episode().steps["obs"], view)
    assert sent == ["changes"] * len(views)


@pytest.mark.parametrize("record", [by_step, whole])
def test_each_part_stands_alone_in_the_form_that_pays_for_it(wire, sent, record):
    fading = np.arange(64, dtype=np.uint8).repeat(STEP_BYTES).reshape(64, 96, 64, 3)
    new_scene = np.concatenate([screens(20), screens(44, seed=1)])
    turning = np.concatenate([screens(20), noise(44)])
    steps = np.concatenate([screens(64), noise(64), fading, new_scene, turning, screens(64)])
    record(wire.client(part_bytes=64 * STEP_BYTES), steps)
    for n, part in enumerate(wire.parts()):
        assert_same_bits(part.steps["obs"], steps[64 * n : 64 * (n + 1)])
    assert sent == ["changes", "plain", "zstd", "changes", "plain", "changes"]


@pytest.mark.parametrize("record", [by_step, whole])
def test_no_compression_means_no_changed_words(wire, sent, record):
    record(wire.client(compression="none"), steps := screens(64))
    assert_same_bits(wire.episode().steps["obs"], steps)
    assert sent == ["plain"]


def test_a_nested_array_is_sent_as_changed_words_too(wire, sent):
    with wire.client().episode() as episode:
        for step in (steps := screens(8)):
            episode.step(obs={"image": step})
    assert_same_bits(wire.episode().steps["obs"]["image"], steps)
    assert sent == ["changes"]


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_steps_gives_what_it_gives_without_compression(receiver, seed):
    def record(client):
        random, episode = Random(seed), client.episode()
        oddities = [
            lambda obs: {"obs": obs, "t": 0, "extra": 1.5},
            lambda obs: {"obs": obs, "t": None},
            lambda obs: {"obs": obs, "t": [0]},  # refused
            lambda obs: {"obs": obs[1:], "t": 0},
            lambda obs: {"obs": obs.astype(np.int8), "t": 0},
            lambda obs: {"obs": obs.astype(np.complex64), "t": 0},
            lambda obs: {"obs": ~obs, "t": 0},
            lambda obs: {"t": 0},
        ]
        oddities = random.sample(oddities, 2)
        for t, obs in enumerate(screens(60, (4100,)).astype(np.int64 if seed % 2 else np.int32)):
            odd = random.random() < 0.08
            with suppress(InvalidValue):
                episode.step(**random.choice(oddities)(obs) if odd else {"obs": obs, "t": t})
            if random.random() < 0.04:
                client.flush(60)
        episode.end()
        client.close(60)
        return [part.steps for part in receiver.parts if part.id == episode.id]

    got, want = (record(Client(receiver.url, compression=name)) for name in ("zstd", "none"))
    assert got
    for ours, theirs in zip(got, want, strict=True):
        assert_same(ours, theirs)


def test_a_step_that_does_not_fit_the_budget_leaves_no_trace(wire):
    client, steps = wire.client(budget_bytes=MIB, on_full="raise"), screens(40)
    client.publish({"ballast": noise(1, (800 * KIB,))})  # held until the feed has acknowledged it
    episode = client.episode()
    with suppress(BudgetFull):
        for step in steps:
            episode.step(obs=step)
    kept = len(episode)
    assert 3 < kept < 20
    wire.part()
    wait_for(lambda: client.stats.acknowledged)
    for step in steps[kept : kept + 2]:
        episode.step(obs=step)
    episode.end()
    assert_same_bits(wire.part().steps["obs"], steps[: kept + 2])


@pytest.mark.parametrize("on_full", ["drop", "raise"])
def test_the_budget_bounds_the_memory_of_many_open_episodes(on_full):
    client = Client(free_url(), budget_bytes=4 * MIB, on_full=on_full)
    episodes, steps = [client.episode() for _ in range(40)], screens(150)
    tracemalloc.start()
    for step in steps:
        for episode in episodes:
            with suppress(BudgetFull):
                episode.step(obs=step)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 5 * MIB
    with pytest.raises(FlushTimeout):
        client.close(0)


def test_an_open_episode_holds_the_changes_and_not_the_steps(wire):
    episode, steps = wire.client().episode(), screens(400)
    tracemalloc.start()
    for step in steps:
        episode.step(obs=step)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < steps.nbytes / 10
