"""Recording with `lossy`: what arrives, and what is refused."""

import os
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest

import collector
from collector import InvalidValue, UsageError
from collector.trajectory import LossyImages, join
from collector.video.encoding import ImageEncoder
from tests.support.videos import SIZE, lossy_episode, numbered, shown

FRONT = {"obs.front": "h264"}
FIVE_STEPS = 5 * 2 * numbered(0).nbytes + 100


def psnr(got, want):
    return 10 * np.log10(255**2 / max(np.mean((np.asarray(got) - want.astype(float)) ** 2), 1e-9))


def gradient(shape):
    """Five smooth images, whose channels differ."""
    axes = np.indices((5, *shape), sparse=True)
    level = sum(axis / size for axis, size in zip(axes, (5, *shape), strict=True))
    return (255 * level / len(axes)).astype(np.uint8)


@pytest.mark.parametrize("setting", ["h264", "av1", "jpeg", "h264?crf=30&keyint=2&preset=fast"])
def test_only_the_named_field_is_lossy_and_each_part_decodes_by_itself(wire, setting):
    episode = wire.client(lossy={"obs.front": setting}, part_bytes=FIVE_STEPS).episode()
    image = np.empty_like(numbered(0))
    for t in range(13):
        image[:] = numbered(t)
        episode.step(obs={"front": image, "back": image})
    episode.end(obs={"front": image})
    parts = wire.parts()
    fronts = [part.steps["obs"]["front"] for part in parts]
    assert [shown(front) for front in fronts] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11, 12]]
    whole = join(parts)
    assert whole.steps["obs"]["front"].codec == setting.partition("?")[0]
    assert shown(whole.steps["obs"]["front"]) == list(range(13))
    assert whole.steps["obs"]["back"].tobytes() == b"".join(map(numbered, range(13)))
    assert whole.final["obs"]["front"].tobytes() == image.tobytes()


@pytest.mark.parametrize("codec", ["h264", "av1", "jpeg"])
def test_odd_sizes_grey_and_channels_first(wire, codec, capfd):
    shapes = [(75, 101, 3), (3, 75, 101), (85, 85), (64, 33, 1), (1, 40, 64), (1, 1), (2, 700)]
    given = {str(shape): gradient(shape) for shape in shapes}
    given |= {"white": np.full((5, 32, 32), 255, np.uint8), "black": np.zeros((5, 9, 9, 3), "u1")}
    policy = os.sched_getscheduler(0)
    wire.client(lossy=dict.fromkeys(given, codec)).publish(given)
    for name, field in wire.episode().steps.items():
        assert (type(field), field.shape) == (LossyImages, given[name].shape)
        assert field[4].shape == given[name].shape[1:]
        assert psnr(field, given[name]) > (45 if name in ("white", "black") else 30), name
    assert capfd.readouterr().err == ""
    assert os.sched_getscheduler(0) == policy  # SVT-AV1 has been known to change it


def test_frames_that_were_kept_as_their_changes_are_encoded_whole(wire):
    episode = wire.client(lossy={"screen": "h264"}).episode()
    for t in range(20):
        screen = np.zeros((40 * SIZE[0], SIZE[1], 3), np.uint8)
        screen[: SIZE[0]] = numbered(t)
        episode.step(screen=screen)
    assert "StepChanges" in [type(cell).__name__ for (cell,) in episode._rows]
    episode.end()
    assert shown(wire.episode().steps["screen"][:, : SIZE[0]]) == list(range(20))


def test_a_camera_may_skip_steps_and_whole_episodes(wire):
    client = wire.client(lossy=FRONT)
    episode, want = client.episode(), [None, None, 2, None, 4, None]
    for t, number in enumerate(want):
        episode.step(obs={"front": number and numbered(number)})
        if t in (0, 4):
            episode._send_early()
    episode.end()
    assert shown(wire.episode().steps["obs"]["front"]) == want
    client.publish({"obs": [{"front": number and numbered(number)} for number in want]})
    assert shown(wire.episode().steps["obs"]["front"]) == want
    client.publish({"reward": [1.0]})
    assert list(wire.episode().steps) == ["reward"]


def test_publish_copies_and_encodes_off_the_actors_thread(wire, monkeypatch):
    client = wire.client(lossy=FRONT, part_bytes=FIVE_STEPS)
    threads, go, encode = set(), threading.Event(), ImageEncoder.encode

    def held_back(*arguments):
        threads.add(threading.current_thread())
        assert go.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(ImageEncoder, "encode", held_back)
    images = np.stack([numbered(t) for t in range(25)])
    client.publish({"obs": {"front": images}}, {"why": "done"})
    images[:] = 0
    go.set()
    episode = wire.episode()
    assert (shown(episode.steps["obs"]["front"]), episode.final) == ([*range(25)], {"why": "done"})
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("lossy", [None, {"obs.front": "jpeg"}])
def test_forward_does_not_encode_again(wire, lossy):
    stored = lossy_episode(range(30))
    wire.client(lossy=lossy, part_bytes=1000).forward(stored)
    assert len(parts := wire.parts()) > 1
    assert join(parts).steps["obs"]["front"].packets() == stored.steps["obs"]["front"].packets()


def test_a_feed_joins_the_parts_of_an_episode_and_decodes_none(wire):
    stored = lossy_episode(range(30))
    wire.client(part_bytes=1000).forward(stored)
    wire.feed.ack(episode := next(wire.feed.episodes(timeout=60)))
    assert episode.steps["obs"]["front"].packets() == stored.steps["obs"]["front"].packets()


def step_vector(envs, t):
    images = np.stack([numbered(100 * env + t) for env in range(3)])
    done = np.arange(3) * 2 + 1 == t
    envs.step({"obs": {"front": images}, "t": np.full(3, t)}, done=done, final={"last": images})


def test_a_vector_gives_each_episode_its_own_video(wire):
    client = wire.client(lossy=FRONT)
    with client.vector(3) as envs:
        for t in range(8):
            step_vector(envs, t)
            if t == 5:
                envs._send_early()
    parts = {}
    while sum(own[-1].last for own in parts.values()) < 6:
        part = wire.part()
        parts.setdefault(part.id, []).append(part)
    episodes = list(map(join, parts.values()))
    assert sum(map(len, episodes)) == 24
    for episode in episodes:
        front, first = episode.steps["obs"]["front"], 100 * episode.metadata["env_index"]
        assert (front.codec, shown(front)) == ("h264", (first + episode.steps["t"]).tolist())


def test_a_rollout_has_the_images_as_an_array(wire):
    with wire.client(lossy=FRONT).vector(3) as envs:
        for t in range(5):
            step_vector(envs, t)
        envs.end_rollout()
        wire.feed.ack(rollout := next(wire.feed.rollouts(timeout=60)))
    assert list(map(shown, rollout.steps["obs"]["front"])) == [
        [t, 100 + t, 200 + t] for t in range(5)
    ]
    assert rollout.steps["t"][:, 0].tolist() == list(range(5))
    assert shown(rollout.final["last"]) == [1, 103]


async def test_the_asynchronous_client_takes_it_too(wire):
    async with collector.AsyncClient(wire.url, lossy=FRONT, close_timeout=60) as client:
        await client.publish({"obs": {"front": [numbered(7)]}})
        assert shown(wire.part().steps["obs"]["front"]) == [7]


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (*SIZE, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, **_):
        self.t = 0
        return numbered(0), {}

    def step(self, action):
        self.t += 1
        return numbered(self.t), 0.0, self.t == 3, False, {}


def gym_single(client, **options):
    return collector.gym.Record(Camera(), client, **options), 0


def gym_vector(client, **options):
    envs = gymnasium.vector.SyncVectorEnv([Camera])
    return collector.gym.RecordVector(envs, client, **options), np.zeros(1, int)


def sb3(client, **options):
    from stable_baselines3.common.vec_env import DummyVecEnv

    return collector.sb3.RecordVecEnv(DummyVecEnv([Camera]), client, **options), np.zeros(1, int)


def zoo(client, **options):
    from pettingzoo import ParallelEnv

    class Solo(ParallelEnv):
        metadata, possible_agents, agents, camera = {}, ["a"], ["a"], Camera()

        def observation_space(self, agent):
            return Camera.observation_space

        def action_space(self, agent):
            return Camera.action_space

        def reset(self, **_):
            return tuple({"a": value} for value in self.camera.reset())

        def step(self, actions):
            return tuple({"a": value} for value in self.camera.step(0))

    return collector.pettingzoo.Record(Solo(), client, **options), {"a": 0}


@pytest.mark.parametrize("wrap", [gym_single, gym_vector, sb3, zoo])
def test_a_wrapper_passes_it_to_the_client_that_it_makes(wire, wrap):
    env, action = wrap(wire.url, lossy={"obs": "jpeg"})
    env.reset()
    for _ in range(3):
        env.step(action)
    obs = wire.episode().steps["obs"]
    env.close()
    assert (obs.codec, shown(obs)) == ("jpeg", [0, 1, 2])
    with pytest.raises(UsageError, match="give lossy to that Client"):
        wrap(wire.client(), lossy={"obs": "jpeg"})


def by_step(client, value):
    client.episode().step(obs={"front": value})


def whole(client, value):
    client.publish({"obs": {"front": [value]}})


def by_vector(client, value):
    client.vector(1).step({"obs": {"front": value[None]}}, done=[False])


@pytest.mark.parametrize("record", [by_step, whole, by_vector])
def test_what_is_no_image_is_refused_by_the_call_that_gave_it(wire, record):
    client = wire.client(lossy=FRONT)
    for shape, dtype in [((8, 8), "u2"), ((8, 8, 3), "f4"), ((8, 8, 4), "u1"), ((8,), "u1")]:
        with pytest.raises(InvalidValue, match=r"'obs.front' is .*must be uint8.*depth and float"):
            record(client, np.zeros(shape, dtype))
    with pytest.raises(UsageError, match=r"names the field 'obs.frnot'.*only \['obs.front'\]"):
        record(wire.client(lossy={"obs.frnot": "h264"}), numbered(0))
    assert [each.stats.sent for each in wire.clients] == [0, 0]


def test_a_refused_step_leaves_the_episode_whole(wire):
    client = wire.client(lossy={"front": "h264"})
    episode = client.episode()
    for t in range(2):
        episode.step(front=numbered(t))
        for value in (numbered(9)[:8], numbered(9) / 255, numbered(9) > 0, "text", {"a": 1}, []):
            with pytest.raises(InvalidValue, match="field 'front'"):
                episode.step(front=value)
    episode.end()
    assert shown(wire.episode().steps["front"]) == [0, 1]
    with pytest.raises(InvalidValue, match="cannot change its shape"):
        client.publish({"front": [numbered(0), numbered(1)[:8]]})


@pytest.mark.parametrize(
    ("lossy", "cause"),
    [
        ("h264", "lossy is a dict"),
        ({("obs", "front"): "h264"}, "lossy is a dict"),
        ({"obs": "vp9"}, "'obs' takes 'h264', 'av1' or 'jpeg', not 'vp9'"),
        ({"obs": True}, "takes 'h264'"),
        ({"obs": "h264?cfr=20"}, "unknown option 'cfr'"),
        ({"obs": "h264?crf=99"}, "field 'obs': the option crf is from 1 to 51, and not '99'"),
        ({"obs": "jpeg?crf"}, "unknown option 'crf': it takes q"),
    ],
)
def test_a_bad_setting_is_named(wire, lossy, cause):
    with pytest.raises(UsageError, match=cause):
        wire.client(lossy=lossy)


def test_without_pyav_the_client_names_the_extra():
    script = (
        "import sys, collector; sys.modules['av'] = None; collector.Client(lossy={'a': 'h264'})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stderr.endswith("av is not installed: run pip install 'rl-collector[video]'\n")
