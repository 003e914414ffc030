"""Record an arm, kill it and its collector, record on, export to LeRobot, and train a policy."""

import argparse
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import collector
from examples.arm.actor import FPS
from examples.folders import new_folder

ACTOR = [sys.executable, "-m", "examples.arm.actor"]
CHUNK, BATCH = 4, 32  # the policy gives its next four actions at once


def record_until_killed(out: Path, episodes: int) -> None:
    """Both processes get SIGKILL in the middle of the episode that follows these."""
    server = collector.serve(out)
    command = [*ACTOR, "0", str(episodes + 1), "--hang-in", str(episodes)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as actor:
        assert actor.stdout
        if not actor.stdout.readline():
            raise SystemExit("the actor failed")
        print(f"killing the actor and the collector after {episodes} and a half episodes")
        actor.kill()
        os.kill(server.pid, signal.SIGKILL)
    with suppress(collector.CollectorError):  # which says that it has died
        server.close()


def train(out: Path, updates: int) -> None:
    steps = collector.torch.StepDataset(out, offsets={"action": range(CHUNK)})
    sampler = RandomSampler(steps, replacement=True, num_samples=updates * BATCH)
    eye = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Flatten(), nn.LazyLinear(32))
    head = nn.Sequential(nn.Linear(34, 64), nn.ReLU(), nn.Linear(64, 2 * CHUNK))
    optimizer = torch.optim.Adam([*eye.parameters(), *head.parameters()], lr=1e-3)
    for update, batch in enumerate(DataLoader(steps, BATCH, sampler=sampler), 1):
        seen = eye(batch["obs"]["top"].permute(0, 3, 1, 2) / 255)
        actions = head(torch.cat([seen, batch["obs"]["joints"]], 1)).view(-1, CHUNK, 2)
        # The mask leaves out the actions that would come after an episode's end.
        loss = (actions - batch["action"])[batch.masks["action"]].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update in (1, updates):
            print(f"update {update}: loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=new_folder, help="a new folder")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--updates", type=int, default=100)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    record_until_killed(args.out, args.episodes // 2)
    with collector.serve(args.out):  # it finds all that was acknowledged in its spool
        subprocess.run([*ACTOR, str(args.episodes // 2), str(args.episodes)], check=True)
    print(f"{len(collector.Dataset(args.out))} whole episodes are in {args.out}", flush=True)
    export = ["export", "lerobot", args.out, "--out", args.out / "lerobot", "--fps", str(FPS)]
    subprocess.run([sys.executable, "-m", "collector", *export], check=True)
    train(args.out, args.updates)


if __name__ == "__main__":
    main()
