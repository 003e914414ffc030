"""What `collector status` shows in its picture: six actors and a learner, until they are killed."""

import sys
import threading
import time

import gymnasium

import collector
from collector.gym import RecordVector


def act(number: int) -> None:
    with collector.Client(actor_id=f"actor-{number}") as client:
        envs = RecordVector(gymnasium.make_vec("CartPole-v1", 16 * number), client)
        envs.reset(seed=number)
        while True:
            envs.step(envs.action_space.sample())
            time.sleep(0.02)


def main(learner_url: str) -> None:
    for number in range(1, 7):
        threading.Thread(target=act, args=[number], daemon=True).start()
    with collector.subscribe(learner_url) as feed:
        for trajectory in feed:
            feed.ack(trajectory)


if __name__ == "__main__":
    main(sys.argv[1])
