"""The peak memory of each stage, and of shuffling, on one episode of 2 GiB.

A step is a 480x640 RGB image of noise, which does not compress. Each use has a process of its own.
It needs about 10 GiB of disk under TMPDIR.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import collector
from benchmarks.shards import peak_mib
from collector.formats.folder.writer import FolderWriter
from collector.limits import GIB, MIB
from collector.stages.source import Source

SHAPE, STEP_BYTES = (480, 640, 3), 480 * 640 * 3
PART_STEPS = 16 * MIB // STEP_BYTES


def make_parts(count: int) -> Iterator[collector.Trajectory]:
    rng = np.random.default_rng(0)
    for part in range(count):
        image = rng.integers(0, 256, (PART_STEPS, *SHAPE), np.uint8)
        yield collector.Trajectory(
            id="long",
            actor_id="arm",
            steps={"obs": image, "joints": np.ones((PART_STEPS, 7)), "reward": np.ones(PART_STEPS)},
            part=part,
            first_step=part * PART_STEPS,
            last=part + 1 == count,
        )


def shard(source: Source, out: Path, kind: str = "parquet") -> int:
    collector.shard(source, out, format=kind)
    return int(collector.ShardReader(out).record_lengths().sum())


def shard_as_jsonl(source: Source, out: Path) -> int:
    return shard(source, out, "jsonl")


def frames(source: Source, out: Path) -> int:
    from collector.stages.frames.from_episodes import from_episodes
    from collector.stages.frames.settings import EpisodeSettings

    from_episodes(source, out, EpisodeSettings(field="obs", size=(48, 64)))
    return len(collector.FrameCache(out))


def tensorize(source: Source, out: Path) -> int:
    from collector.stages.tensorize.build import build
    from collector.stages.tensorize.layout import TensorSettings

    return len(build(source, out, TensorSettings(objects=["joints"])).data)


def view(source: Source, out: Path) -> int:
    from collector.stages.view import open_source, view
    from collector.stages.view.recording import Recording

    recording = Recording("large", save=out / "large.rrd")
    steps = view(open_source(source), recording)["steps"]
    recording.close()
    return steps


def shuffle(source: Source, out: Path) -> int:
    from collector.torch import TransitionDataset

    return sum(1 for _ in TransitionDataset(source.location, shuffle=True))


def measure(use: Callable[[Source, Path], int], location: str, out: Path) -> tuple[int, float]:
    return use(Source(location, max_episodes=1), out), peak_mib()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only `shard`, on 80 MiB")
    tiny = parser.parse_args().tiny
    parts = 5 if tiny else -(-2 * GIB // (PART_STEPS * STEP_BYTES))
    pool = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as temporary, pool:
        root = Path(temporary)
        folder, shards, out = root / "folder", root / "shards", root / "out"

        def report(name: str, steps: int, peak: float) -> None:
            assert steps == parts * PART_STEPS, steps
            print(f"| {name} | {peak:.0f} MiB |", flush=True)
            shutil.rmtree(out, ignore_errors=True)

        with FolderWriter(folder) as writer:
            for part in make_parts(parts):
                writer.add(part)
        print(f"| {parts * PART_STEPS * STEP_BYTES / MIB:,.0f} MiB | peak resident memory |")
        print("| --- | --- |")
        report("shard, from a folder", *pool.submit(measure, shard, str(folder), shards).result())
        uses = [(use, folder) for use in (shard_as_jsonl, frames, tensorize, view, shuffle)]
        for use, path in [] if tiny else [*uses, (shuffle, shards)]:
            name = f"{use.__name__.replace('_', ' ')}, from the {path.name}"
            report(name, *pool.submit(measure, use, str(path), out).result())
        url = f"ipc://{root}/feed"
        with collector.serve(root / "run", sinks=url) as served:
            with collector.Client(served.url, on_full="block") as client:
                live = pool.submit(measure, shard, url, out)
                for part in make_parts(parts):
                    client.forward(part)
            report("shard, live", *live.result())


if __name__ == "__main__":
    main()
