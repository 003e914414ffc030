"""An actor and a learner, in only what release 0.1.0 has. Run as `python roles.py ROLE URL`."""

import sys

import numpy as np

import collector

COUNT = 600


def episode(number):
    """Mostly small ones, which make blocks; and some of frames that hardly change."""
    steps = {"t": np.arange(number % 5 + 1), "reward": np.full(number % 5 + 1, number, np.float32)}
    if number % 100 == 50:
        frames = np.tile(np.random.default_rng(number).integers(0, 4, 60_000, np.uint8), (20, 1))
        frames[np.arange(20), np.arange(20)] = 9
        steps = {"frames": frames}
    return steps


def act(url):
    with collector.Client(url, "actor") as client:
        for number in range(COUNT):
            client.publish(episode(number), {"n": number}, task_id="t", metadata={"n": number})


def learn(url):
    with collector.subscribe(url) as feed:
        got = [feed.get(60) for _ in range(COUNT)]
        for number, part in enumerate(sorted(got, key=lambda part: part.metadata["n"])):
            assert (part.final, part.metadata) == ({"n": number}, {"n": number})
            assert (part.task_id, part.actor_id) == ("t", "actor")
            np.testing.assert_equal(part.steps, episode(number))
            feed.ack(part)


if __name__ == "__main__":
    {"act": act, "learn": learn}[sys.argv[1]](sys.argv[2])
    print(collector.__file__)
