"""torch datasets over folders, shards and live feeds, and a collate function for their items.

dataset = collector.torch.EpisodeDataset("data/arrow", shuffle=True)
loader = DataLoader(dataset, batch_size=16, collate_fn=collector.torch.collate)
for epoch in range(10):
    dataset.set_epoch(epoch)
    for batch in loader:
        batch["obs"], batch.mask, batch.lengths
"""

from collector.errors import needs_extra

with needs_extra("torch"):
    import torch  # noqa: F401

from collector.torch.batch import Batch, collate
from collector.torch.datasets import EpisodeDataset, GroupDataset, TransitionDataset, WindowDataset
from collector.torch.live import LiveDataset
from collector.torch.live_groups import LiveGroupDataset
from collector.torch.steps import StepDataset

__all__ = [
    "Batch",
    "EpisodeDataset",
    "GroupDataset",
    "LiveDataset",
    "LiveGroupDataset",
    "StepDataset",
    "TransitionDataset",
    "WindowDataset",
    "collate",
]
