"""A rank of the GRPO example, watched. Its arguments are FOLDER LIFE FAULTS, then the example's.

It notes the groups of each update in a journal, and those that the feed skips in the checkpoint. It
stands still just before or after saving for as long as a file tells it to. FAULTS are the mistakes
to plant in it, with commas between them.
"""

import itertools
import logging
import os
import sys
import time
from pathlib import Path

from collector.torch import LiveGroupDataset
from examples.grpo import trainer
from tests.chaos.roles import write_journal
from tests.chaos.training_audit import batch_digests


def main():
    folder, life, faults, *arguments = sys.argv[1:]
    folder, faults = Path(folder), faults.split(",")
    journal = folder / f"rank-{os.environ['RANK']}"
    update, save = trainer.update, trainer.save
    saved = trainer.load(Path(arguments[1]))
    versions = itertools.count(saved.get("version", 0))
    skipped = saved.get("skipped_groups", "").split()

    def note_skip(record):
        if record.levelno == logging.DEBUG:
            skipped.append(record.args[1])
        return record.levelno > logging.DEBUG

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
    skips = logging.getLogger("collector.feed.skips")
    skips.setLevel(logging.DEBUG)
    skips.addFilter(note_skip)
    sys.argv[1:] = arguments
    trainer.main()
