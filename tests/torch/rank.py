"""One of two gloo ranks: `rank.py FOLDER RANK START_METHOD` notes the groups that each one sees."""

import json
import os
import sys
from pathlib import Path

from torch import distributed
from torch.utils.data import DataLoader

from collector.torch import GroupDataset, collate


def main(folder, rank, start):
    dataset = GroupDataset(folder / "shards", shuffle=True)  # before it can know its rank
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    options = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": True}
    loader = DataLoader(dataset, batch_size=2, collate_fn=collate, **options)
    epochs = [[None, None], [None, None]]
    for epoch, seen in enumerate(epochs):
        dataset.set_epoch(epoch)
        distributed.all_gather_object(seen, [name for batch in loader for name in batch.group_ids])
    if rank == 0:
        (folder / "seen.json").write_text(json.dumps(epochs))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
