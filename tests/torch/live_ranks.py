"""Three gloo ranks: `live_ranks.py FOLDER STORY URL` notes what each one saw in that story."""

import json
import os
import signal
import sys
import time
from multiprocessing import get_context
from pathlib import Path

from torch import distributed

from collector.torch import LiveDataset, LiveGroupDataset, collate
from tests.support.processes import free_url

RANKS = 3


def outcome(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "returned"


def resume(rank, url, folder):
    """Of 20 groups, 6 are committed and 4 more are in a saved state. The other 10 come again."""
    options = {"require": "reward", "checkpointed": True}
    with LiveGroupDataset(url, groups_per_rank=2, **options) as live:
        batches = iter(live)
        live.ack(committed := next(batches))
        assert live.commit(live.state_dict(), timeout=60)
        acked = next(batches)
        live.ack([] if rank == 1 else acked)
        state = live.state_dict()
        live.ack(next(batches))  # after the save, and so to no effect
    distributed.barrier()
    with LiveGroupDataset(url, resume=state, timeout=0.3, collate_fn=list, **options) as live:
        again, passes = [], 0
        while len(again) < 3:
            again += live
            passes += 1
        again += live
    return {
        "committed": committed.group_ids,
        "rewards": [each["reward"] for each in committed.annotations],
        "acked": acked.group_ids,
        "again": [[episode.group_id for episode in group] for (group,) in again],
        "state": state,
        "passes": passes,
    }


def mistakes(rank, url, folder):
    def collate_badly(groups):
        return collate(groups) if rank != 2 else 1 / 0

    early = {"version": 1, "reader": "ZMQ", "commit": 1, "sources": {}}
    seen = {"bad option": outcome(lambda: LiveGroupDataset(url, groups_per_rank=0))}
    with LiveGroupDataset(url, checkpointed=True, collate_fn=collate_badly) as live:
        seen["collate"] = outcome(lambda: next(iter(live)))
        seen["ack"] = outcome(lambda: live.ack(7 if rank == 1 else []))
        seen["calls differ"] = outcome(live.state_dict if rank == 0 else lambda: next(iter(live)))
        seen["still usable"] = outcome(lambda: live.commit(live.state_dict(), timeout=60))
    with LiveGroupDataset(url, checkpointed=True, resume=early) as live:
        seen["old state"] = outcome(lambda: list(live))
    with LiveGroupDataset(free_url()) as live:
        if live.feed:
            live.feed.close()
        seen["feed closed"] = outcome(lambda: list(live))
    LiveDataset(f"ipc://{folder}/{rank}").close()
    for name, leaver in [("rank 0 left", 0), ("rank 2 left", 2)]:
        live = LiveGroupDataset(free_url())
        seen[name] = outcome(live.close if rank == leaver else lambda live=live: list(live))
        distributed.barrier()  # so nobody has been freed by another's exit, or close
        live.close()
    with LiveGroupDataset(free_url()) as live:
        if rank == 2:
            (folder / "2.json").write_text(json.dumps(seen))
            os.kill(os.getpid(), signal.SIGKILL)
        seen["killed"] = outcome(lambda: list(live))
    return seen


def run(rank, folder, story, url):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=RANKS)
    (folder / f"{rank}.json").write_text(json.dumps(story(rank, url, folder)))


def main(folder, story, url):
    """Forked, so that torch is imported once."""
    arguments = Path(folder), {"resume": resume, "mistakes": mistakes}[story], url
    ranks = [get_context("fork").Process(target=run, args=(n, *arguments)) for n in range(RANKS)]
    deadline = time.monotonic() + 120
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(deadline - time.monotonic())
        rank.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
