"""A tiny stand-in for a language model, and the file that holds the trainer's checkpoint."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from examples.grpo.task import REPLIES, VOCABULARY


class Policy(nn.Module):
    """From the tokens of the last message, [..., L], to the log-probability of each reply."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(VOCABULARY), 64, padding_idx=0)
        self.head = nn.Linear(64, len(REPLIES))
        nn.init.zeros_(self.head.weight)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.embedding(tokens).sum(-2).tanh())
        return logits.log_softmax(-1)


def save(path: Path, checkpoint: dict[str, Any]) -> None:
    """A crash leaves the old file or the new one. The new one is on disk when this returns."""
    partial = path.with_name(f".{path.name}")
    with open(partial, "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def load(path: Path) -> dict[str, Any]:
    """Empty if nothing was saved yet."""
    return dict(torch.load(path)) if path.exists() else {}
