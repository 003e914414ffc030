"""Proximal policy optimisation on rollouts of T steps in N environments."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from collector.feed.rollout import Rollout
from examples.cartpole.weights import Weights

DISCOUNT = 0.99
TRACE_DECAY = 0.95
REWARD_SCALE = 0.05  # keeps values near 1, which a fresh critic reaches quickly
CLIP = 0.2
EPOCHS = 8
MINIBATCH = 256

Floats = NDArray[np.float32]


def network(outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def advantages(rollout: Rollout, value_of: Callable[[Floats], Floats]) -> Floats:
    """Generalised advantage estimates, [T, N].

    A time limit is no failure, so only a terminated episode's last observation is worth nothing.
    """
    steps, done = rollout.steps, rollout.done
    next_obs = np.concatenate([steps["obs"][1:], rollout.next["obs"][None]])
    next_obs[done] = rollout.final["obs"]
    following = value_of(next_obs) * ~steps["terminated"]
    result = REWARD_SCALE * steps["reward"] + DISCOUNT * following - value_of(steps["obs"])
    for t in reversed(range(len(done) - 1)):
        result[t] += DISCOUNT * TRACE_DECAY * result[t + 1] * ~done[t]
    return np.asarray(result, np.float32)


class Learner:
    def __init__(self, seed: int) -> None:
        torch.set_num_threads(1)  # more only contend with the actors
        torch.manual_seed(seed)
        self.policy, self.critic = network(2), network(1)
        self._parameters = [*self.policy.parameters(), *self.critic.parameters()]
        self._optimizer = torch.optim.Adam(self._parameters, lr=1e-3)

    @property
    def weights(self) -> Weights:
        return [parameter.detach().numpy() for parameter in self.policy.parameters()]

    def update(self, rollouts: Sequence[Rollout]) -> None:
        columns = zip(*map(self._prepare, rollouts), strict=True)
        obs, action, log_prob, advantage, target = (torch.cat(column) for column in columns)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(obs)).chunk(max(1, len(obs) // MINIBATCH)):
                log_probs = self.policy(obs[rows]).log_softmax(1)
                ratio = (log_probs.gather(1, action[rows, None])[:, 0] - log_prob[rows]).exp()
                clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
                gain = torch.minimum(ratio * advantage[rows], clipped * advantage[rows])
                error = self.critic(obs[rows])[:, 0] - target[rows]
                self._optimizer.zero_grad()
                (0.5 * error.square() - gain).mean().backward()
                nn.utils.clip_grad_norm_(self._parameters, 0.5)
                self._optimizer.step()

    @torch.no_grad()
    def _value_of(self, obs: Floats) -> Floats:
        return self.critic(torch.from_numpy(obs))[..., 0].numpy()  # type: ignore[no-any-return]

    def _prepare(self, rollout: Rollout) -> list[torch.Tensor]:
        steps, advantage = rollout.steps, advantages(rollout, self._value_of)
        target = advantage + self._value_of(steps["obs"])
        arrays = (steps["obs"], steps["action"], steps["log_prob"], advantage, target)
        return [torch.from_numpy(array[rollout.active]) for array in arrays]
