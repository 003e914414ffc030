"""A rank of the GRPO example, watched. Its arguments are FOLDER LIFE FAULTS, then the example's.

It notes the groups of each update in a journal, and those that the feed skips in the checkpoint. It
stands still just before or after saving for as long as a file tells it to. FAULTS are the mistakes
to plant in it, with commas between them.
"""

import itertools
import os
import sys
import time
from pathlib import Path

from collector.feed.unit_inbox import UnitInbox
from collector.torch import LiveGroupDataset
from examples.grpo import trainer
from tests.chaos.roles import write_journal
from tests.chaos.training_audit import batch_digests


def main():
    folder, life, faults, *arguments = sys.argv[1:]
    folder, faults = Path(folder), faults.split(",")
    journal = folder / f"rank-{os.environ['RANK']}"
    update, save, judge = trainer.update, trainer.save, UnitInbox._judge
    saved = trainer.load(Path(arguments[1]))
    versions = itertools.count(saved.get("version", 0))
    skipped = saved.get("skipped_groups", "").split()

    def noted_judge(inbox, unit, *rest):  # a feed counts its skips, and names only the first
        if (group := judge(inbox, unit, *rest)) is None:
            skipped.append(unit.id)
        return group

    def noted_update(model, optimizer, batch):
        groups = " ".join(map(":".join, batch_digests(batch).items()))
        write_journal(journal, f"update {life} {next(versions)} {groups}")
        return update(model, optimizer, batch)

    def hold(moment):
        if (folder / moment).exists():
            (folder / "holding").touch()
        while (folder / moment).exists():
            time.sleep(0.001)

    def held_save(path, checkpoint):
        hold("before-save")
        save(path, checkpoint | {"skipped_groups": " ".join(skipped)})
        hold("after-save")

    class PlantedDataset(LiveGroupDataset):
        def __init__(self, *url, resume, **options):
            super().__init__(*url, resume=None if "no-resume" in faults else resume, **options)

        def state_dict(self):
            state = super().state_dict()
            if "commit-first" in faults:
                self.commit(state)
            return state

    trainer.update, trainer.save, trainer.LiveGroupDataset = noted_update, held_save, PlantedDataset
    UnitInbox._judge = noted_judge
    sys.argv[1:] = arguments
    trainer.main()
