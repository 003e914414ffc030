"""Plays a fixed number of steps with each version of the weights. It needs no torch."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
from numpy.typing import NDArray

from collector.gym import Record
from examples.cartpole.weights import Weights, wait_for_newer

STEPS_PER_VERSION = 1000  # and the rest of the last episode


def log_probabilities(weights: Weights, obs: NDArray[np.float32]) -> NDArray[np.float32]:
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        obs = np.tanh(matrix @ obs + bias)
    logits = weights[-2] @ obs + weights[-1]
    return logits - np.logaddexp(*logits)  # type: ignore[no-any-return]


def play(env: Record, weights: Weights, rng: np.random.Generator) -> int:
    """One episode. Returns its length."""
    obs, _ = env.reset(seed=int(rng.integers(1 << 31)))
    steps, done = 0, False
    while not done:
        log_probs = log_probabilities(weights, obs)
        action = int(rng.random() < np.exp(log_probs[1]))
        env.attach(log_prob=log_probs[action])
        obs, _, terminated, truncated, _ = env.step(action)
        steps, done = steps + 1, terminated or truncated
    return steps


def main(url: str, weights_file: Path, seed: int, number: int) -> None:
    rng = np.random.default_rng([seed, number])
    with Record(gymnasium.make("CartPole-v1"), url, metadata={"actor": number}) as env:
        version = -1
        while True:
            version, weights = wait_for_newer(weights_file, version)
            env.policy_version = version
            steps = 0
            while steps < STEPS_PER_VERSION:
                steps += play(env, weights, rng)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
