import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch

import collector
from collector import AsyncClient, BudgetFull, Client, InvalidValue, Refused, UsageError
from collector.client.courier import Courier
from collector.client.vector import blocks, device, marks
from collector.limits import KIB, MAX_BLOCK_PARTS, MAX_METADATA_BYTES
from collector.wire.record import parse
from tests.support.processes import free_url, wait_for
from tests.support.trajectories import assert_same

NO, YES = np.zeros(2, bool), np.ones(2, bool)
NOISE = np.random.default_rng(0).integers(0, 256, (2, 5 * KIB), np.uint8)


def row(t):
    return {"t": np.full(2, t)}


def summary(episodes):
    return sorted((e.metadata["env_index"], e.steps["t"].tolist(), e.interrupted) for e in episodes)


def stored(served):
    assert served.stop() == 0
    return list(collector.read(served.folder / "out"))


@pytest.fixture
def records(monkeypatch):
    """What the clients have encoded, parsed."""
    seen, hold = [], Courier._hold
    monkeypatch.setattr(Courier, "call_later", lambda *_: None)  # batches end where a test says
    monkeypatch.setattr(
        Courier, "_hold", lambda self, r: (seen.append(parse(r.data)), hold(self, r))
    )
    return seen


# ---- values ----


@pytest.mark.parametrize(
    ("fields", "rest", "message"),
    [
        ({"t": np.zeros(3, int)}, {}, r"'t' has shape \[3\]; it must begin with \[2\]"),
        ({"t": 1}, {}, r"'t' has shape \[\]"),
        ({"t": np.zeros((2, 1), int)}, {}, r"'t' is int64\[1\] here, but was int64\[\]"),
        ({"t": np.zeros(2)}, {}, r"'t' is float64\[\] here, but was int64\[\]"),
        ({}, {}, "'t' is absent here"),
        (row(9) | {"new": {"x": NO}}, {}, r"'new.x' is bool\[\] here, but was absent"),
        ({"t": ["a", "b"]}, {}, "'t' is of type list"),
        ({"t": None}, {}, "'t' is of type NoneType"),
        ({"t": torch.zeros(2, device="meta")}, {}, "'t' is a tensor on the meta device"),
        ({"t": torch.zeros(2).to_sparse()}, {}, "'t' is a sparse or nested tensor; make it"),
        ({"t": torch.empty(2, dtype=torch.uint4)}, {}, "'t' has dtype torch.uint4"),
        ([1], {}, "fields must be a dict"),
        (row(9), {"done": True}, r"done has shape \[\]; it must have \[2\]"),
        (row(9), {"done": np.ones((2, 1))}, r"done has shape \[2, 1\]"),
        (row(9), {"done": np.array([0, 0.5])}, "done holds 0.5"),
        (row(9), {"done": np.array([np.nan, 1])}, "done holds nan"),
        (row(9), {"done": None}, "done must be an array of bools, not None"),
        (row(9), {"active": np.ones(3)}, r"active has shape \[3\]"),
        (row(9), {"final": {"t": np.ones(1)}}, r"'final.t' has shape \[1\]"),
        (row(9), {"final": {"t": np.ones(2)}}, r"'final.t' is float64\[\] here"),
        (row(9), {"final": NO}, "final must be a dict"),
    ],
)
def test_a_bad_call_is_refused_by_name_and_leaves_no_trace(receiver, fields, rest, message):
    with receiver.client.vector(2) as envs:
        envs.step(row(0), done=NO, final=row(0))
        with pytest.raises(InvalidValue, match=message):
            envs.step(fields, **{"done": YES} | rest)
        envs.step(row(1), done=[True, False])
    assert summary(receiver.episodes()) == [(0, [0, 1], False), (1, [0, 1], True)]


def test_other_mistakes_are_refused_by_name(receiver):
    for count in (0, 2.0, None, 1 << 40):
        with pytest.raises(UsageError, match="num_envs must be from 1 to"):
            receiver.client.vector(count)
    envs = receiver.client.vector(2, task_id="kept")
    with pytest.raises(InvalidValue, match=r"done has shape \[2\]; it must have \[T, 2\]"):
        envs.extend(row(0), done=NO)
    with pytest.raises(InvalidValue, match=r"'t' has shape \[4, 2\]; it must begin with \[3, 2\]"):
        envs.extend({"t": np.zeros((4, 2))}, done=np.zeros((3, 2)))
    with pytest.raises(InvalidValue, match=r"'next.obs' has shape \[3\]"):
        envs.end_rollout(obs=np.zeros(3))
    with pytest.raises(InvalidValue, match=r"'t' is of type .*Tracer, and reading it failed"):
        jax.jit(lambda t: envs.step({"t": t}, done=NO))(NO)
    with pytest.raises(InvalidValue, match="5000 fields; the limit is 4096"):
        envs.step({str(n): NO for n in range(5000)}, done=NO)
    with pytest.raises(InvalidValue, match="task_id must be non-empty text"):
        envs.task_id = 3.5
    with pytest.raises(InvalidValue, match="the limit in a vector is"):
        envs.metadata = {"k": "x" * (MAX_METADATA_BYTES - 20)}
    assert (envs.task_id, envs.metadata) == ("kept", None)
    envs.close()
    envs.close()
    with pytest.raises(UsageError, match="the vector of 2 environments is closed"):
        envs.step(row(0), done=NO)
    assert receiver.episodes() == []


@pytest.mark.parametrize("on_device", [False, True])
def test_tensors_keep_their_dtypes(receiver, monkeypatch, on_device):
    monkeypatch.setattr(device, "DEVICE_TYPES", {"cpu"} if on_device else set())
    weights = torch.tensor([[0.5, 1], [2, 3]], requires_grad=True)
    fields = {"half": weights.bfloat16(), "turned": weights.T}
    with receiver.client.vector(2) as envs:
        envs.step(fields, done=torch.ones(2), final=fields)
    plain = [receiver.client.episode(metadata={"env_index": env}) for env in range(2)]
    for env, episode in enumerate(plain):
        episode.step(**{name: tensor[env] for name, tensor in fields.items()})
        episode.end(**{name: tensor[env] for name, tensor in fields.items()})
    episodes = receiver.episodes()
    for got, wanted in zip(episodes[:2], episodes[2:], strict=True):
        assert_same((got.steps, got.final), (wanted.steps, wanted.final))


def test_a_step_reads_no_value_of_a_tensor_on_a_device(receiver, monkeypatch):
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            used.add(function.__name__)
            return function(*args, **kwargs or {})

    monkeypatch.setattr(device, "DEVICE_TYPES", {"cpu"})
    used, ones = set(), torch.ones(2)
    with Client(receiver.url, part_bytes=1) as client, client.vector(2) as envs, Watch():
        envs.step({"t": ones}, done=ones, final={"t": ones}, active=ones)
        envs.end_rollout(t=ones)
    assert used == {"__get__", "bool", "reshape", "detach", "clone"}
    assert summary(receiver.episodes()) == [(0, [1], False), (1, [1], False)]


# ---- blocks ----


def test_a_block_has_many_steps_of_each_and_its_finals_side_by_side(receiver, records):
    rng = np.random.default_rng(0)
    obs = {"obs": rng.random((50, 100, 48), np.float32)}
    with receiver.client.vector(100, metadata={"spaces": "x" * 5000}) as envs:
        envs.extend(obs, done=rng.random((50, 100)) < 0.01, final=obs)
    receiver.client.flush(60)
    (block,) = [record for record in records if not record.is_mark]
    assert (block.steps, block.data.count(b"x" * 5000)) == (5000, 1)
    assert block.values("final") == sorted(block.values("final"), reverse=True)
    assert block.header["buffers"][0][0] is None  # floats are not compressed


@pytest.mark.parametrize("steps", [1, 4])
def test_frames_are_compressed_however_small_each_piece_is(receiver, records, steps):
    frames = np.zeros((steps, 64, 84, 84), np.uint8)
    frames[:, :, 3] = np.random.default_rng(0).integers(0, 256, (steps, 64, 84))
    done = np.zeros((steps, 64), bool)
    done[-1, :32] = True
    with receiver.client.vector(64) as envs:
        envs.extend({"obs": frames}, done=done, final={"obs": frames})
    episodes = receiver.episodes()
    assert len(records[0].data) < frames.nbytes / 10
    assert_same(np.stack([episode.steps["obs"] for episode in episodes], axis=1), frames)
    assert_same(np.stack([episode.final["obs"] for episode in episodes[:32]]), frames[-1, :32])


@pytest.mark.parametrize("count", [MAX_BLOCK_PARTS + 1, 5000], ids=["many parts", "long labels"])
def test_a_batch_past_the_limits_of_a_block_makes_several(serve, records, count):
    served = serve("null")
    with Client(served.url) as client, client.vector(1) as envs:
        if count > MAX_BLOCK_PARTS:
            envs.extend({"t": np.zeros((count, 1), bool)}, done=np.ones((count, 1)))
        for t in range(count * (count < MAX_BLOCK_PARTS)):
            envs.group_id = envs.task_id = f"{t:1024}"
            envs.step({"t": np.zeros(1, bool)}, done=[True])
    assert len(records) > 1
    assert served.status()["acknowledged"]["steps"] == count


def test_an_episode_leaves_as_one_part_when_it_ends_with_no_flush(wire):
    client = wire.client()
    envs = client.vector(2)
    for t in range(3):
        envs.step(row(t), done=[False, True])
        assert summary([wire.part()]) == [(1, [t], False)]
    wait_for(lambda: client.stats.held_bytes == 3 * 8)
    envs.step(row(3), done=[True, False])
    assert summary([wire.part()]) == [(0, [0, 1, 2, 3], False)]
    envs.close()
    assert summary([wire.part()]) == [(1, [3], True)]


def test_open_episodes_over_a_quarter_of_the_budget_leave_with_each_batch(wire):
    envs = wire.client(budget_bytes=100 * KIB).vector(2)
    done = np.zeros((15, 2))
    done[0, 0] = 1
    envs.extend({"x": np.zeros((15, 2, KIB), np.uint8)}, done=done)
    parts = [wire.part() for _ in range(3)]
    assert [(len(part), part.last) for part in parts] == [(1, True), (14, False), (15, False)]


def test_a_batch_that_cannot_be_encoded_is_reported_and_joins_no_episodes(receiver, monkeypatch):
    envs = receiver.client.vector(2)
    envs.step(row(0), done=NO)
    receiver.client.flush(60)
    with monkeypatch.context() as patch:
        patch.setattr(blocks, "JoinedSteps", lambda *_: bytearray(1 << 62))
        envs.step(row(1), done=YES)
        with pytest.raises(Refused, match=r"refused 1 part: some steps of a vector: .*MemoryError"):
            receiver.client.flush(60)
    for t in (2, 3):
        envs.step(row(t), done=YES)
    assert summary(receiver.episodes()) == [(0, [3], False), (1, [3], False)]


# ---- rollouts ----


def test_a_rollout_past_the_limit_is_refused_and_its_steps_are_kept(receiver, records, monkeypatch):
    monkeypatch.setattr(marks, "_MOST_ROWS", 3)
    with receiver.client.vector(2) as envs:
        for t in range(5):
            envs.step(row(t), done=NO)
            receiver.client.flush(60)
        with pytest.raises(UsageError, match="at most 3 steps, so these 5 were sent as part of"):
            envs.end_rollout()
        envs.step(row(5), done=YES)
        envs.end_rollout()
    assert summary(receiver.episodes()) == [(env, list(range(6)), False) for env in range(2)]
    assert [record.steps for record in records if record.is_mark] == [0, 0, 1]


# ---- the budget ----


def test_a_full_budget_blocks_until_the_collector_comes(serve):
    def act():
        with client.vector(2) as envs:
            for t in range(50):
                envs.step(row(t) | {"x": NOISE}, done=NO)
                assert client.stats.held_bytes < 75 * KIB

    url = free_url()
    with Client(url, budget_bytes=50 * KIB) as client, ThreadPoolExecutor() as pool:
        acting = pool.submit(act)
        wait_for(lambda: client.stats.held_bytes > 50 * KIB)
        assert not acting.done()
        served = serve("arrow:out", url=url)
        acting.result(60)
    assert client.stats.held_bytes == 0
    assert summary(stored(served)) == [(env, list(range(50)), True) for env in range(2)]


def test_raise_keeps_nothing_of_the_call_that_raised(serve):
    url, t = free_url(), 0
    with Client(url, budget_bytes=50 * KIB, on_full="raise") as client, client.vector(2) as envs:
        with pytest.raises(BudgetFull):  # noqa: PT012
            for t in range(50):
                envs.step(row(t) | {"x": NOISE}, done=NO)
        with pytest.raises(BudgetFull):
            envs.end_rollout(x=NOISE)
        served = serve("arrow:out", url=url)
        client.flush(60)
        envs.step(row(t) | {"x": NOISE}, done=YES)
    assert summary(stored(served)) == [(env, list(range(t + 1)), False) for env in range(2)]


def test_drop_loses_the_rest_of_each_episode_and_counts_it(serve):
    def step(t, done, **rest):
        envs.step(row(t) | {"x": NOISE}, done=done, **rest)

    url = free_url()
    with Client(url, budget_bytes=50 * KIB, on_full="drop") as client, client.vector(2) as envs:
        for t in range(6):  # four fit
            step(t, NO)
        step(6, [True, False])
        step(7, [True, False], active=[True, False])  # a whole episode
        envs.end_rollout(x=NOISE)
        served = serve("arrow:out", url=url)
        client.flush(60)
        step(8, [False, True], final=row(8))  # the second environment's is still the broken one
        step(9, YES, final=row(9))
    episodes, stats = stored(served), client.stats
    assert summary(episodes) == [
        (0, [0, 1, 2, 3], True),
        (0, [8, 9], False),
        (1, [0, 1, 2, 3], True),
        (1, [9], False),
    ]
    assert [e.final for e in episodes if not e.interrupted] == [{"t": 9}] * 2
    assert (stats.dropped, stats.dropped_steps, stats.skipped, stats.held_bytes) == (3, 8, 1, 0)


async def test_the_async_vector_waits_for_room_without_blocking(receiver):
    async with (
        AsyncClient(receiver.url, budget_bytes=20 * KIB) as client,
        client.vector(2, task_id="t") as envs,
    ):
        envs.policy_version = 3
        for t in range(9):
            await envs.step(row(t) | {"x": NOISE}, done=NO)
            assert client.stats.held_bytes < 40 * KIB
        await envs.end_rollout(t=NO)
        await envs.extend({"t": np.full((1, 2), 9), "x": NOISE[None]}, done=[[True, False]])
    episodes = receiver.episodes()
    assert summary(episodes) == [(0, list(range(10)), False), (1, list(range(10)), True)]
    assert {(e.task_id, e.policy_version) for e in episodes} == {("t", 3)}


# ---- processes ----


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("os.kill(os.getpid(), 15); input()", -signal.SIGTERM)]
)
def test_exit_and_sigterm_store_the_open_episodes(receiver, ending, status):
    code = f"""
import os, numpy as np, collector
envs = collector.Client({receiver.url!r}).vector(2)
envs.step({{"t": np.zeros(2, int)}}, done=[True, False])
{ending}"""
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as actor:
        assert actor.wait(100) == status
    assert summary(receiver.episodes()) == [(0, [0], False), (1, [0], True)]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_a_vector_stays_the_parents(receiver):
    def child():
        with pytest.raises(UsageError, match="before the fork"):
            envs.step(row(9), done=YES)
        envs.close()
        receiver.client.vector(2).step(row(5), done=YES)

    envs = receiver.client.vector(2)
    envs.step(row(0), done=NO)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(100)
    envs.step(row(1), done=YES)
    assert process.exitcode == 0
    wanted = [(env, steps, False) for env in range(2) for steps in ([0, 1], [5])]
    assert summary(receiver.episodes()) == wanted
