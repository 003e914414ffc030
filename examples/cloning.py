"""Behaviour cloning: learn CartPole from a stored folder of episodes, then play it."""

import argparse
from pathlib import Path

import gymnasium
import torch
from torch import nn
from torch.utils.data import DataLoader

import collector
from collector.gym import Record
from collector.torch import TransitionDataset, collate


def demonstrate(folder: Path, episodes: int) -> None:
    """Records a hand-written controller, which pushes the cart under the pole."""
    with collector.serve(folder), Record(gymnasium.make("CartPole-v1")) as env:
        for seed in range(episodes):
            obs, _ = env.reset(seed=seed)
            done = False
            while not done:
                obs, _, terminated, truncated, _ = env.step(int(obs @ [0.1, 0.3, 3, 1] > 0))
                done = terminated or truncated


def clone(data: Path, epochs: int) -> nn.Module:
    policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.02)
    dataset = TransitionDataset(data, next_fields=(), shuffle=True)
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        agreed = seen = 0
        for batch in DataLoader(dataset, batch_size=128, collate_fn=collate):
            logits = policy(batch["obs"])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, batch["action"]).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            agreed += int((logits.argmax(1) == batch["action"]).sum())
            seen += len(batch)
        print(f"epoch {epoch}: agrees on {agreed / seen:.1%} of {seen} steps")
    return policy


@torch.no_grad()
def evaluate(policy: nn.Module, episodes: int = 5) -> float:
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for seed in range(1000, 1000 + episodes):
        obs, _ = env.reset(seed=seed)
        done = False
        while not done:
            obs, reward, terminated, truncated, _ = env.step(
                int(policy(torch.tensor(obs)).argmax())
            )
            total, done = total + float(reward), terminated or truncated
    return total / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="stored episodes, or a new folder to record in")
    parser.add_argument("--episodes", type=int, default=20, help="how many to record")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if not any(args.data.glob("*")):
        demonstrate(args.data, args.episodes)
    print(f"mean return of the clone: {evaluate(clone(args.data, args.epochs)):.0f}")


if __name__ == "__main__":
    main()
