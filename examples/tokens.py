"""Grouped token rollouts, to shards, to a loader that computes advantages within each group."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import collector
from collector.torch import GroupDataset, collate
from examples.folders import new_folder

VOCABULARY = 50


def sample(prompts: int, group_size: int) -> None:
    """Stands in for a language model, whose reward is the share of its tokens that are even.

    A group's members arrive far apart, as they do from many samplers.
    """
    rng = np.random.default_rng(0)
    with collector.Client() as client:
        for prompt in rng.permutation(np.repeat(np.arange(prompts), group_size)):
            tokens = rng.integers(VOCABULARY, size=rng.integers(5, 40), dtype=np.int32)
            log_probs = np.full(len(tokens), -np.log(VOCABULARY), np.float32)
            episode = client.episode(group_id=f"prompt-{prompt}", group_size=group_size)
            episode.step(tokens=tokens, log_probs=log_probs, reward=np.mean(tokens % 2 == 0))
            episode.end()


def group_advantages(rewards: torch.Tensor, group_index: torch.Tensor) -> torch.Tensor:
    """Each reward, less its group's mean, over its group's standard deviation."""

    def group_mean(values: torch.Tensor) -> torch.Tensor:
        return (group_index.bincount(values) / group_index.bincount())[group_index]

    centred = rewards - group_mean(rewards)
    return centred / (group_mean(centred.square()).sqrt() + 1e-6)


def train(shards: Path) -> torch.Tensor:
    """One pass of policy gradient. Returns the new probability of each token."""
    logits = torch.zeros(VOCABULARY, requires_grad=True)
    optimizer = torch.optim.SGD([logits], lr=20)
    for batch in DataLoader(GroupDataset(shards, shuffle=True), batch_size=4, collate_fn=collate):
        advantages = group_advantages(batch["reward"].sum(1), batch.group_index)
        # Each is [rollouts, 1 step, tokens], padded to the longest.
        tokens, real = batch["tokens"].long(), batch.masks["tokens"]
        ratio = (logits.log_softmax(0)[tokens] - batch["log_probs"]).exp()
        optimizer.zero_grad()
        (-ratio * advantages[:, None, None])[real].mean().backward()
        optimizer.step()
    return logits.detach().softmax(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=new_folder, help="a new folder")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--group-size", type=int, default=8)
    args = parser.parse_args()
    with collector.serve(args.out):
        sample(args.prompts, args.group_size)
    collector.shard(args.out, args.out / "shards", shard_size=128)
    reader = collector.ShardReader(args.out / "shards")
    print(f"{reader.num_records} rollouts in {reader.num_groups} groups")
    print(
        f"the chance of an even token went from 0.50 to {train(args.out / 'shards')[::2].sum():.2f}"
    )


if __name__ == "__main__":
    main()
