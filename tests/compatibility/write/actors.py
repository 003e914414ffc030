"""An actor and a judge that record every kind of value, and describe what they have recorded."""

from collections import namedtuple
from fractions import Fraction

import av
import ml_dtypes
import numpy as np

import collector
from collector.trajectory.lossy import LossyImages
from collector.video.form import ImageForm
from tests.compatibility.described import PICTURE_SHAPE, describe, describe_steps, picture

ACTOR = "=actor é"
LOSSY = {"front": "h264", "wrist": "av1?crf=1", "top": "jpeg"}
_DTYPES = (
    *(bool, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    *(np.float16, np.float32, np.float64, np.complex64, np.complex128),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
)
Point = namedtuple("Point", "x y")


def description(task_id, steps, final=None, **labels):
    """As `describe_episode` is to give it."""
    unset = dict.fromkeys(("id", "group_id", "group_size", "policy_version"))
    usual = {"actor_id": ACTOR, "interrupted": False, "metadata": {}, "annotations": {}}
    usual["last_policy_version"] = labels.get("policy_version")
    values = {"steps": describe_steps(steps), "final": describe(final or {})}
    return {task_id: {"task_id": task_id} | unset | usual | labels | values}


def publish_small(client, task_id, **annotations):
    steps = {"t": np.arange(2)}
    id_ = client.publish(steps, task_id=task_id)
    if annotations:
        client.annotate(id_, **annotations)
    return description(task_id, steps, id=id_, annotations=annotations)


def _step_of(columns, t):
    if isinstance(columns, dict):
        return {key: _step_of(column, t) for key, column in columns.items()}
    if isinstance(columns, Point):
        return Point(*(column[t] for column in columns))
    return columns[t]


def _record(client, task_id, length, steps, final=None, **labels):
    with client.episode(task_id=task_id, **labels) as episode:
        for t in range(length):
            episode.step(**_step_of(steps, t))
        episode.end(**final or {})
    return description(task_id, steps, final, id=episode.id, **labels)


def _numbers(client):
    steps = {np.dtype(type_).name: np.array([[1, 0], [2, 3]]).astype(type_) for type_ in _DTYPES}
    steps["odd"] = np.array([[np.nan, -0.0], [np.inf, 2.0**-1074]])
    steps["tokens"] = [np.array([101, 7], np.int32), np.array([5], np.int32)]
    return _record(client, "numbers", 2, steps, {"reward": np.float32(-0.5)})


def _chat(client):
    call = {"pair": (1, "a"), "at": Point(1, 2), "raw": b"\0\xff", "limit": float("inf")}
    call |= {"mask": np.array([0, 1], np.uint8), "by_id": {1: "a"}}
    steps = {
        "messages": [[{"role": "user", "content": 'é,"\r\n'}], [{"role": "tool", "call": call}]],
        "say": ["=SUM(A1)", "☃"],
        "blob": [b"\0\xff", b""],
        "obs": {"at": Point(np.array([1, 2]), np.array([0.5, 1.5], np.float32))},
    }
    final = {"why": "done", "tools": ["search", None]}
    labels = {"group_id": "prompt", "group_size": 4, "metadata": {"tags": ["x", None, 1.5]}}
    described = _record(client, "chat-alone", 2, steps, final)
    client.flush()  # that one is a plain record, and those that come all at once share a block
    ids = {
        f"chat-{n}": client.publish(steps, final, task_id=f"chat-{n}", **labels) for n in range(4)
    }
    for name, id_ in ids.items():
        described |= description(name, steps, final, id=id_, **labels)
    return described


def _compressible(client):
    """Steps that hardly change travel as changed words, and a single large one as zstd."""
    screen = np.tile(np.arange(2048) % 7, (4, 1))
    screen[np.arange(4), np.arange(4)] = 9
    described = _record(client, "changed-words", 4, {"screen": screen})
    return described | _record(client, "zstd", 1, {"screen": np.ones((1, 8192), np.int64)})


def _cameras(client):
    steps = {name: [picture(first + t) for t in range(3)] for first, name in enumerate(LOSSY)}
    return _record(client, "cameras", 3, steps | {"t": np.arange(3)})


def _copied_video(client):
    """A client never encodes HEVC, but an import may bring it."""
    images, encoder = [picture(5), picture(6)], av.CodecContext.create("libx265", "w")
    encoder.height, encoder.width, _ = PICTURE_SHAPE
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 30)
    encoder.options = {"x265-params": "bframes=0:qp=1:info=0:log-level=error"}
    frames = [av.VideoFrame.from_ndarray(image) for image in images]
    packets = [bytes(packet) for frame in (*frames, None) for packet in encoder.encode(frame)]
    table = np.array([[0, 0], [0, 1]])
    steps = {"side": LossyImages.of_packets(ImageForm("hevc", PICTURE_SHAPE), packets, table)}
    client.forward(collector.Trajectory(id="hevc", task_id="hevc", actor_id=ACTOR, steps=steps))
    return description("hevc", {"side": images}, id="hevc")


def _two_policies(client):
    """Two parts. The policy changes within the first."""
    with client.episode(task_id="two-policies", policy_version=7) as episode:
        episode.step(t=0)
        episode.policy_version = 8
        episode.step(t=1)
        client.flush()
        episode.step(t=2)
        episode.end()
    labels = {"id": episode.id, "policy_version": 7, "last_policy_version": 8}
    return description("two-policies", {"t": np.arange(3)}, **labels)


def _rollout(client):
    """One environment ends its episode. The other misses a step, and is left open."""
    obs, following = np.array([[1, 2], [3, 0], [5, 6]], np.int16), np.array([7, 8], np.int16)
    done = np.array([[0, 0], [0, 0], [1, 0]], bool)
    active = np.array([[1, 1], [1, 0], [1, 1]], bool)
    with client.vector(2, task_id="vector", policy_version=3) as envs:
        envs.extend({"obs": obs}, done=done, active=active, final={"obs": -obs})
        envs.end_rollout(obs=following)
    episodes = {}
    for env, final in enumerate([{"obs": np.int16(-5)}, None]):
        labels = {"policy_version": 3, "metadata": {"env_index": env}, "interrupted": not final}
        described = description("vector", {"obs": obs[active[:, env], env]}, final, **labels)
        episodes[f"vector-{env}"] = described["vector"]
    rollout = {"steps": {"obs": obs}, "done": done, "active": active, "next": {"obs": following}}
    rollout |= {"final": {"obs": np.array([-5], np.int16)}, "policy_version": 3}
    return episodes, {name: describe(value) for name, value in rollout.items()}


def record_every_kind(url):
    """The description of each episode by its name, and that of the one rollout."""
    with collector.Client(url, ACTOR) as client:
        episodes, rollout = _rollout(client)
        for record in (_numbers, _chat, _compressible, _copied_video, _two_policies):
            episodes |= record(client)
    with collector.Client(url, ACTOR, lossy=LOSSY) as client:
        episodes |= _cameras(client)
    with collector.Client(url, "judge") as judge:
        judge.annotate(
            episodes["chat-0"]["id"], group_id="prompt", reward=0.25, notes={"by": ["é"]}
        )
        judge.annotate(episodes["chat-0"]["id"], group_id="prompt", reward=0.75)
        judge.annotate(episodes["chat-1"]["id"], group_id="prompt", reward=1)
    episodes["chat-0"]["annotations"] = {"reward": 0.75, "notes": {"by": ["é"]}}
    episodes["chat-1"]["annotations"] = {"reward": 1}
    return episodes, rollout
