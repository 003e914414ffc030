"""A two-jointed arm that reaches for a ball, and records what its camera sees as H.264."""

import argparse
import time

import numpy as np
from numpy.typing import NDArray

import collector

FPS, STEPS, SIDE = 30, 40, 96
LINKS = np.array([0.5, 0.4])
BALLS = {"red": (220, 40, 40), "blue": (40, 80, 220)}
_PIXELS = np.stack(np.meshgrid(np.linspace(-1, 1, SIDE), np.linspace(1, -1, SIDE)), axis=-1)


def joints_at(angles: NDArray[np.float64]) -> NDArray[np.float64]:
    """Where the shoulder, the elbow and the hand are."""
    directions = np.cumsum(angles)
    links = LINKS[:, None] * np.column_stack([np.cos(directions), np.sin(directions)])
    return np.vstack([[0, 0], np.cumsum(links, axis=0)])


def camera(angles: NDArray[np.float64], ball: NDArray[np.float64], color: str) -> NDArray[np.uint8]:
    image = np.full((SIDE, SIDE, 3), 225, np.uint8)
    image[np.linalg.norm(_PIXELS - ball, axis=-1) < 0.1] = BALLS[color]
    joints = joints_at(angles)
    for start, link in zip(joints, np.diff(joints, axis=0), strict=False):
        along = ((_PIXELS - start) @ link / (link @ link)).clip(0, 1)
        image[np.linalg.norm(_PIXELS - start - along[..., None] * link, axis=-1) < 0.04] = 60
    return image


def play(client: collector.Client, number: int, hangs: bool) -> None:
    random = np.random.default_rng(number)
    angles, goal = random.uniform([0, 0.3], [np.pi, 2], (2, 2))
    ball, color = joints_at(goal)[-1], list(BALLS)[number % len(BALLS)]
    episode = client.episode(task_id=f"Touch the {color} ball.")
    for step in range(STEPS):
        obs = {"top": camera(angles, ball, color), "joints": angles.astype(np.float32)}
        action = (0.2 * (goal - angles)).clip(-0.15, 0.15)
        angles = angles + action
        distance = float(np.linalg.norm(joints_at(angles)[-1] - ball))
        episode.step(obs=obs, action=action.astype(np.float32), reward=-distance)
        if hangs and step == STEPS // 2:
            client.flush()
            print("acknowledged", flush=True)
            time.sleep(600)
    episode.end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the number of the first episode")
    parser.add_argument("stop", type=int, help="one more than that of the last")
    parser.add_argument("--hang-in", type=int, help="wait for a kill halfway through this episode")
    args = parser.parse_args()
    with collector.Client(lossy={"obs.top": "h264"}) as client:
        for number in range(args.first, args.stop):
            play(client, number, number == args.hang_in)


if __name__ == "__main__":
    main()
