"""Pixel episodes, to a frame cache, to training: tell from past frames which way a dot drifts."""

import argparse
import subprocess
import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import collector
from examples.folders import new_folder

SIDE = 32
OFFSETS = (-4, -2, -1)


def record(episodes: int) -> None:
    rng = np.random.default_rng(0)
    with collector.Client() as client:
        for number in range(episodes):
            image = np.zeros((SIDE, SIDE, 3), np.uint8)
            top, left = rng.integers(SIDE - 6, size=2)
            image[top : top + 6, left : left + 6] = 255
            episode, action = client.episode(), number % 2
            for _ in range(24):
                episode.step(obs=image, action=action)
                image = np.roll(image, 1 if action else -1, axis=1)
            episode.end(obs=image)


def train(cache: collector.FrameCache, epochs: int) -> None:
    model = nn.Sequential(
        nn.Conv2d(3 * len(OFFSETS), 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    ).append(nn.Linear(8, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    loader = DataLoader(cache, batch_size=32, shuffle=True)  # type: ignore[arg-type, var-annotated]
    for epoch in range(epochs):
        right = 0
        for batch in loader:
            # uint8 [B, K, 3, H, W]. A frame from before the episode is zeros, and false in "mask".
            logits = model(batch["rgb"].flatten(1, 2) / 255)
            action = batch["labels"]["action"]
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, action).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            right += int((logits.argmax(1) == action).sum())
        print(f"epoch {epoch}: right on {right / len(cache):.0%} of {len(cache)} samples")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=new_folder, help="a new folder")
    parser.add_argument("--episodes", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with collector.serve(args.out):
        record(args.episodes)
    command = [sys.executable, "-m", "collector", "frames", args.out, "--field", "obs"]
    command += ["--out", args.out / "cache", "--size", f"{SIDE}x{SIDE}"]
    command += [f"--offsets={','.join(map(str, OFFSETS))}"]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    train(collector.FrameCache(args.out / "cache"), args.epochs)


if __name__ == "__main__":
    main()
