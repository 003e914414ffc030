"""The tensorize stage against Awkward's `pad_none` and `fill_none`, and at ten times the input.

The workload is one object of three float32 features with 0 to 15 constituents, padded or clipped
to 10, in Parquet as pyarrow writes it by default. Both sides run in this process, in turn.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector.stages.source import Source
from collector.stages.tensorize.build import BuiltTensors, build
from collector.stages.tensorize.layout import TensorSettings
from collector.trajectory import Array

FEATURES, SIZE = ("eta", "phi", "pt"), 10


def make_input(folder: Path, events: int) -> Path:
    random = np.random.default_rng(0)
    offsets = np.concatenate([[0], np.cumsum(random.integers(0, 16, events))]).astype(np.int32)
    columns = {
        name: pa.ListArray.from_arrays(offsets, random.standard_normal(offsets[-1], np.float32))
        for name in FEATURES
    }
    folder.mkdir()
    pq.write_table(pa.table(columns), folder / "jet.parquet")
    return folder


def ours(source: Path, out: Path | None, workers: int | None = None) -> BuiltTensors:
    return build(Source(source), out, TensorSettings(sizes={"jet": SIZE}), workers)


def awkward(source: Path, out: Path | None) -> tuple[Array, Array]:
    ak = import_module("awkward")  # not at the top, as the memory probe must not load it

    jets = ak.from_parquet(source / "jet.parquet")
    data = np.empty((len(jets), SIZE, len(FEATURES)), np.float32)
    mask = np.empty(data.shape, bool)
    for column, name in enumerate(FEATURES):
        padded = ak.pad_none(jets[name], SIZE, clip=True)
        data[..., column] = ak.to_numpy(ak.fill_none(padded, np.float32(0)))
        mask[..., column] = ~ak.to_numpy(ak.is_none(padded, axis=1))
    if out is not None:
        out.mkdir()
        for name, array in {"data": data, "mask": mask, "accept": np.ones(len(data), bool)}.items():
            np.save(out / f"{name}.npy", array)
        places = {name: list(range(i, SIZE * 3, 3)) for i, name in enumerate(FEATURES)}
        (out / "feature_map.json").write_text(json.dumps({"jet": places}))
    return data, mask


def check(source: Path, scratch: Path) -> None:
    data, mask = awkward(source, scratch / "theirs")
    for built in (ours(source, None), ours(source, scratch / "ours")):
        if not (np.array_equal(built.data, data) and np.array_equal(built.mask, mask)):
            raise SystemExit("the tensors differ from Awkward's")
    maps = [json.loads((scratch / s / "feature_map.json").read_text()) for s in ("ours", "theirs")]
    if maps[0] != maps[1]:
        raise SystemExit("the feature maps differ")


def in_turn(runs: dict[str, Callable[[], object]], out: Path, repeats: int) -> dict[str, float]:
    """Median seconds. `out` is removed before each run, so that none finds a cache."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats):
        for name, run in runs.items():
            shutil.rmtree(out, ignore_errors=True)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def probe(source: Path, out: Path) -> None:
    """Print the peak of this process's anonymous memory, in MiB, over one build."""
    work = threading.Thread(target=ours, args=(source, out))
    work.start()
    peak = 0
    while work.is_alive():
        status = Path("/proc/self/status").read_text()
        peak = max(peak, int(status.partition("RssAnon:")[2].split()[0]))
        time.sleep(0.002)
    if not ours(source, out).reused:
        raise SystemExit("the probed build did not finish")
    print(peak / 1024)


def peak_memory(source: Path, out: Path) -> float:
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "benchmarks.tensorize", "--probe", str(source), str(out)]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure(scratch: Path, events: int, repeats: int) -> None:
    small, large = make_input(scratch / "small", events), make_input(scratch / "large", 10 * events)
    out = scratch / "out"
    check(small, scratch)
    runs: dict[str, Callable[[], object]] = {
        "awkward, arrays": lambda: awkward(small, None),
        "arrays": lambda: ours(small, None),
        "arrays, 1 worker": lambda: ours(small, None, 1),
        "awkward, files": lambda: awkward(small, out),
        "files": lambda: ours(small, out),
        "rerun": lambda: ours(small, scratch / "ours"),
        "large": lambda: ours(large, out),
    }
    seconds = in_turn(runs, out, repeats)
    print(f"{f'{events:,} events':28}{'Awkward':>10}{'collector':>11}{'ratio':>8}")
    for name in ("arrays", "arrays, 1 worker", "files"):
        theirs, own = seconds[f"awkward, {name.split(',')[0]}"], seconds[name]
        print(f"{f'Parquet to {name}':28}{theirs:8.3f} s{own:9.3f} s{theirs / own:8.1f}")
    print(f"{'rerun, nothing changed':38}{seconds['rerun']:9.3f} s\n")
    print(f"{'':28}{'1x':>10}{'10x':>11}{'growth':>8}")
    for name, one, ten in (
        ("seconds to files", seconds["files"], seconds["large"]),
        ("peak anonymous memory, MiB", peak_memory(small, out), peak_memory(large, out)),
    ):
        print(f"{name:28}{one:10.2f}{ten:11.2f}{ten / one:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="check that it runs, in a moment")
    parser.add_argument("--probe", nargs=2, type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.probe:
        probe(*options.probe)
        return
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), *((500, 1) if options.tiny else (500_000, 5)))


if __name__ == "__main__":
    main()
