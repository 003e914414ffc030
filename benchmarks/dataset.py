"""`Dataset`: opening many files, fetching by id, and random steps against Minari and `datasets`.

A step has obs float32[17], action float32[6] and a reward. Times are CPU times, with the files in
the page cache. Minari has no way to take steps, so it reads the episodes that a batch's steps are
in, in the faster of its formats. Hugging Face `datasets` has an environment of its own.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.environments import ROOT, python_with
from benchmarks.reading import store
from collector import Dataset, Trajectory, read
from collector.formats.folder.writer import FolderWriter

BATCH = 256
SHORT, LONG = 20, 200  # steps of an episode: for opening and `get`, and for random steps
DATASETS = "datasets==4.4.1"


class Sizes(NamedTuple):
    files: int = 20_000
    episodes: int = 10_000  # and ten times as many
    step_episodes: int = 1_000  # Minari lists all its files again for each one that it writes
    repeats: int = 1_000


def episode(number: int, length: int) -> Trajectory:
    random = np.random.default_rng(number)
    obs = random.standard_normal((length + 1, 17), np.float32)
    steps = {
        "obs": obs[:-1],
        "action": random.standard_normal((length, 6), np.float32),
        "reward": random.standard_normal(length, np.float32),
    }
    return Trajectory(id=f"episode-{number}", actor_id="a", steps=steps, final={"obs": obs[-1]})


def seconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    call()
    return time.process_time() - started


def seconds_each(call: Callable[[Any], object], items: Iterable[Any]) -> float:
    return statistics.mean(seconds(partial(call, item)) for item in items)


def opening(folder: Path, files: int) -> None:
    with FolderWriter(folder) as writer:
        for number in range(files):
            writer.add(episode(number, SHORT))
            writer.commit()
        whole = seconds(lambda: sum(map(len, read(folder))))
        first = seconds(lambda: Dataset(folder).index)
        second = statistics.median(seconds(lambda: Dataset(folder).index) for _ in range(3))
        writer.add(episode(files, SHORT))
    grown = seconds(lambda: Dataset(folder).index)
    assert len(Dataset(folder)) == files + 1
    print(
        f"{files:,} files: read {whole:.2f} s, first opening {first:.2f} s, second {second:.3f} s"
    )
    print(
        f"  with one more file {grown:.3f} s. A second opening is 1/{whole / second:.0f} of a read"
    )


def fetching(root: Path, episodes: int, repeats: int) -> None:
    opened = {}
    for count in (episodes, 10 * episodes):
        store(root / str(count), (episode(number, SHORT) for number in range(count)))
        opened[count] = Dataset(root / str(count))
        assert (
            opened[count].get("episode-7").steps["obs"][0, 0]
            == episode(7, SHORT).steps["obs"][0, 0]
        )
    random = np.random.default_rng(0)
    times: dict[int, list[float]] = {count: [] for count in opened}
    for _ in range(repeats):  # in turns, so that both meet the same machine
        for count, data in opened.items():
            times[count].append(seconds(partial(data.get, f"episode-{random.integers(count)}")))
    few, many = map(statistics.mean, times.values())
    print(
        f"get: {few * 1e3:.2f} ms among {episodes:,} episodes, {many * 1e3:.2f} ms among ten times"
    )
    print(f"  as many. It grows {many / few:.2f} times")


def with_us(folder: Path, batches: list[list[int]], obs: Any, **options: Any) -> float:
    from torch.utils.data import DataLoader

    from collector.torch import StepDataset

    steps = StepDataset(folder, **options)
    assert np.array_equal(steps[batches[0]]["obs"].reshape(BATCH, -1)[:, :17], obs[batches[0]])
    loader = DataLoader(steps, batch_sampler=batches)
    return seconds(lambda: sum(1 for _ in loader)) / len(batches)


def with_minari(folder: Path, episodes: list[Trajectory], batches: Any, obs: Any) -> float:
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    def take(storage: MinariStorage, numbers: Any) -> list[Any]:
        rows, steps = np.divmod(numbers, LONG)
        wanted = np.unique(rows).tolist()
        found = dict(zip(wanted, storage.get_episodes(wanted), strict=True))
        return [
            np.stack([found[row][name][step] for row, step in zip(rows, steps, strict=True)])
            for name in ("observations", "actions", "rewards")
        ]

    spaces = [Box(-np.inf, np.inf, (width,), np.float32) for width in (17, 6)]
    ends, times = np.zeros(LONG, bool), []
    for data_format in ("hdf5", "arrow"):
        storage = MinariStorage.new(folder / data_format, *spaces, data_format=data_format)
        storage.update_episodes(
            EpisodeBuffer(
                observations=np.vstack([each.steps["obs"], each.final["obs"]]),
                actions=each.steps["action"],
                rewards=each.steps["reward"],
                terminations=ends,
                truncations=ends,
            )
            for each in episodes
        )
        assert np.array_equal(take(storage, batches[0])[0], obs[batches[0]])
        times.append(seconds_each(partial(take, storage), batches))
    return min(times)


def with_datasets(folder: Path, rows: dict[str, Any], batches: Any) -> float:
    np.savez(folder / "rows.npz", **rows)
    np.save(folder / "numbers.npy", batches)
    command = [python_with("datasets", DATASETS), "-m", "benchmarks.peers.steps_with_datasets"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "home")}
    return float(subprocess.check_output([*command, folder], cwd=ROOT, env=offline))


def random_steps(root: Path, count: int, repeats: int, *, has_peers: bool) -> None:
    episodes = [episode(number, LONG) for number in range(count)]
    rows = {name: np.concatenate([e.steps[name] for e in episodes]) for name in episodes[0].steps}
    batches = np.random.default_rng(0).integers(count * LONG, size=(repeats, BATCH))
    store(root / "ours", iter(episodes))
    ours = partial(with_us, root / "ours", obs=rows["obs"])
    times = {
        "StepDataset": ours(batches.tolist()),
        "with offsets": ours(batches.tolist(), offsets={"obs": [0, 1], "action": range(8)}),
        "with no temporary file": ours(batches[:5].tolist(), cache_bytes=0),
        "Minari": with_minari(root, episodes, batches[:5], rows["obs"]),
    }
    if has_peers:
        times["Hugging Face datasets"] = with_datasets(root, rows, batches)
    print(f"A random batch of {BATCH} among {count * LONG:,} steps:")
    for name, each in times.items():
        print(f"  {name}: {each * 1e3:.2f} ms, {each / times['StepDataset']:.1f} times our time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    parser.add_argument("--only", choices=["opening", "get", "steps"])
    given = parser.parse_args()
    sizes = Sizes(10, 10, 5, 3) if given.tiny else Sizes()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")
        if given.only in (None, "opening"):
            opening(root / "files", sizes.files)
        if given.only in (None, "get"):
            fetching(root, sizes.episodes, sizes.repeats)
        if given.only in (None, "steps"):
            random_steps(root, sizes.step_episodes, sizes.repeats, has_peers=not given.tiny)


if __name__ == "__main__":
    main()
