"""One rank of the GRPO trainer. After any crash, start all ranks again with the same command."""

import argparse
import os
from itertools import islice
from pathlib import Path

import torch
from torch import distributed, nn

from collector.torch import Batch, LiveGroupDataset
from examples.grpo.policy import Policy, load, save
from examples.tokens import group_advantages

SAVE_EVERY, CLIP = 4, 0.2


def update(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    """One clipped policy-gradient step. Returns the mean reward over all ranks."""
    rewards = torch.tensor([annotations["reward"] for annotations in batch.annotations])
    advantages = group_advantages(rewards, batch.group_index)[:, None]
    # Each is [chats, turns], padded to the longest chat.
    log_probs = model(batch["tokens"]).gather(-1, batch["reply"][..., None])[..., 0]
    ratio = (log_probs - batch["log_prob"]).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    optimizer.zero_grad()
    torch.autograd.backward(-gain[batch.mask].mean())
    optimizer.step()
    distributed.all_reduce(mean := rewards.mean())
    return float(mean) / distributed.get_world_size()


def train(args: argparse.Namespace) -> None:
    policy, saved = Policy(), load(args.checkpoint)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    if saved:
        policy.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    model = nn.parallel.DistributedDataParallel(policy)
    version = saved.get("version", 0)

    live = LiveGroupDataset(
        args.feed,
        name="trainer",
        groups_per_rank=args.groups_per_rank,
        require="reward",
        max_lag=args.max_lag,
        timeout=args.timeout,
        checkpointed=True,
        resume=saved.get("feed"),
    )

    def checkpoint() -> None:
        state = live.state_dict()  # every rank calls this, and `commit`
        if live.feed:  # rank 0
            stats = live.feed.stats
            skipped = stats.stale + stats.incomplete + stats.unscored + stats.refused
            contents = {
                "model": policy.state_dict(),
                "optimizer": optimizer.state_dict(),
                "version": version,
                "feed": state,
                "skipped": saved.get("skipped", 0) + skipped,
            }
            save(args.checkpoint, contents)
        live.commit(state)  # only after the save: from here on, the collector lets go of the data

    with live:
        live.policy_version = version
        if not saved:
            checkpoint()  # the first weights, for the rollout workers
        for batch in islice(live, max(0, args.updates - version)):
            reward = update(model, optimizer, batch)
            live.ack(batch)
            live.policy_version = version = version + 1
            if live.feed:
                print(f"version {version:3}: mean reward {reward:.2f}", flush=True)
            if version % SAVE_EVERY == 0:
                checkpoint()
        checkpoint()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feed", help="a ZMQ sink for the trainer alone, or the NATS sink")
    parser.add_argument("checkpoint", type=Path, help="the file to save, and to resume from")
    parser.add_argument("--updates", type=int, default=200, help="the version at which to stop")
    parser.add_argument("--groups-per-rank", type=int, default=2)
    parser.add_argument("--max-lag", type=int, default=3 * SAVE_EVERY)
    parser.add_argument("--timeout", type=float, help="stop after so many seconds with no group")
    parser.add_argument("--init-method", default="env://", help="the default suits torchrun")
    args = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", args.init_method, rank=rank, world_size=ranks)
    train(args)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
