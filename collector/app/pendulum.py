"""The demo's actor: `python -m collector.app.pendulum URL ACTOR_ID PAUSE_SECONDS`.

It balances a pendulum, episode after episode, until its standard input closes. After each episode
it prints a line with the episode's id and a digest of what it recorded.
"""

import math
import random
import select
import sys
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from collector.client.blocking import Client

_STEP_SECONDS = 0.05
_MAX_STEPS = 200


def digest(observations: Any) -> str:
    """Of all T + 1 observations."""
    return xxh3_64_hexdigest(np.asarray(observations).tobytes())


def _episode(client: Client, noise: random.Random) -> tuple[str, str]:
    episode = client.episode(task_id="pendulum")
    angle, speed = noise.uniform(-0.2, 0.2), 0.0
    seen = [np.array([angle, speed], np.float32)]
    for step in range(1, _MAX_STEPS + 1):
        torque = -12 * angle - 2 * speed + noise.gauss(0, 4)
        speed += (9.8 * math.sin(angle) + torque) * _STEP_SECONDS
        angle += speed * _STEP_SECONDS
        fell = abs(angle) > 1
        episode.step(
            obs=seen[-1],
            action=torque,
            reward=math.cos(angle),
            terminated=fell,
            truncated=step == _MAX_STEPS,
        )
        seen.append(np.array([angle, speed], np.float32))
        if fell:
            break
    return episode.end(obs=seen[-1]), digest(seen)


def main(url: str, actor_id: str, pause: str) -> None:
    noise = random.Random(actor_id)
    with Client(url, actor_id, close_timeout=120) as client:
        while True:
            print(*_episode(client, noise), flush=True)
            if select.select([sys.stdin], [], [], float(pause))[0]:
                break


if __name__ == "__main__":
    main(*sys.argv[1:])
