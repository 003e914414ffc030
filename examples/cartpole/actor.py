"""Plays one rollout with each version of the weights. It needs no torch."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
from numpy.typing import NDArray

import collector
from examples.cartpole.weights import Weights, wait_for_newer

ENVS, STEPS = 8, 128


def log_probabilities(weights: Weights, obs: NDArray[np.float32]) -> NDArray[np.float32]:
    for matrix, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        obs = np.tanh(obs @ matrix.T + bias)
    logits = obs @ weights[-2].T + weights[-1]
    return logits - np.logaddexp(logits[:, :1], logits[:, 1:])


def main(url: str, weights_file: Path, seed: int, number: int) -> None:
    rng = np.random.default_rng([seed, number])
    simulator = gymnasium.make_vec("CartPole-v1", ENVS)
    obs, _ = simulator.reset(seed=int(rng.integers(1 << 31)))
    version, score, active = -1, np.zeros(ENVS), np.ones(ENVS, bool)
    with collector.Client(url, f"actor-{number}") as client, client.vector(ENVS) as envs:
        while True:
            version, weights = wait_for_newer(weights_file, version)
            envs.policy_version = version
            for _ in range(STEPS):
                log_probs = log_probabilities(weights, obs)
                action = (rng.random(ENVS) < np.exp(log_probs[:, 1])).astype(np.int64)
                step = {"obs": obs, "action": action, "log_prob": log_probs[range(ENVS), action]}
                obs, reward, terminated, truncated, _ = simulator.step(action)
                step |= {"reward": reward, "terminated": terminated, "truncated": truncated}
                done, score = terminated | truncated, score * active + reward
                envs.step(step, done=done, final={"obs": obs, "score": score}, active=active)
                active = ~done  # after an ending, the simulator's next step is only a reset
            envs.end_rollout(obs=obs)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
