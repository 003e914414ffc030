"""`make lerobot`: real LeRobot reads our exports, and our imports equal what it reads.

It is not part of `make test`, since LeRobot takes about 7 GB. The public datasets are checked if
`COLLECTOR_TEST_DATA` names their folder.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import collector
from benchmarks.environments import run_with_lerobot
from collector import Trajectory
from collector.client.lossy import encode_images, encoder_for
from collector.trajectory import flatten, path_name, split
from tests.support.folders import write
from tests.support.lerobot import CAMERA, images, write_dataset
from tests.support.processes import run
from tests.support.trajectories import ragged
from tests.support.videos import lossy_column, shown

# The fourth is longer than 1,024 s at 30 fps, past which float32 is too coarse for LeRobot.
LONG_LENGTHS = (14_000, 15_000, 2_000, 33_000, 900)


def command(*args):
    done = run(*args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def long_episodes():
    start = 0
    for number, length in enumerate(LONG_LENGTHS):
        t = np.arange(start, start := start + length)
        steps = {"front": lossy_column(t), "action": np.float32(t)}
        yield from split(Trajectory(id=str(number), actor_id="a", steps=steps), 300_000)


def varied_episodes():
    random = np.random.default_rng(0)
    for number in range(3):
        t = np.arange(20 * number, 20 * number + 20)
        tinted = images(t) // np.uint8([1, 2, 4])
        steps = {
            **{c: encode_images(encoder_for(c, c), tinted) for c in ("h264", "av1", "jpeg")},
            "exact": tinted,
            "odd": random.integers(256, size=(20, 33, 35, 3), dtype=np.uint8),
            "grey": random.integers(256, size=(20, 32, 32, 1), dtype=np.uint8),
            "obs": random.normal(size=(20, 5)).astype(np.float32),
            "grid": random.integers(9, size=(20, 2, 3), dtype=np.int16),
            "cube": random.normal(size=(20, 2, 3, 2)).astype(np.float16),
            "flags": random.random((20, 2)) < 0.5,
            "terminated": t % 20 == 19,
            "words": ragged([f"é {n}" for n in t]),
        }
        yield Trajectory(id=str(number), actor_id="a", steps=steps, task_id=f"tâche {number % 2}")


def assert_equal(theirs, stored, rows=None, mapping=None, encoded=()):
    """What LeRobot gave for these rows, and the same steps of our stored episodes."""
    theirs, episodes = dict(np.load(theirs)), list(collector.Dataset(stored))
    places = [(episode, step) for episode in episodes for step in range(len(episode))]
    assert theirs["rows"] == len(places)
    for n, row in enumerate(rows or range(len(places))):
        episode, step = places[row]
        fields = {path_name(path): leaf for path, leaf in flatten(episode.steps).items()}
        task = fields["task"][step] if "task" in fields else episode.task_id or ""
        assert theirs["task"][n] == task
        assert mapping or fields.keys() | {"rows", "task"} == theirs.keys()
        for field, feature in (mapping or {name: name for name in fields}).items():
            got, wanted = theirs[feature][n], np.asarray(fields[field][step])
            if field in encoded:
                assert shown([got]) == shown([wanted]), (feature, row)
                assert abs(got - wanted.astype(float)).mean() < 3, (feature, row)
            else:  # LeRobot gives float32 for any float
                wanted = wanted.astype(np.float32) if wanted.dtype.kind == "f" else wanted
                assert np.array_equal(got, wanted), (feature, row)
    return f"{len(rows or places)} of {len(places)} rows"


def check(folder):
    example = [sys.executable, "-m", "examples.arm.run", folder / "arm", "--episodes", "2"]
    subprocess.run([*example, "--updates", "1"], check=True, stdout=subprocess.DEVNULL)
    edges = np.cumsum(LONG_LENGTHS)
    late = {*range(0, edges[-1], 211), *(edges - 1).tolist(), *edges[:-1].tolist()}
    varied = write(folder / "varied-source", varied_episodes())
    # For each export: its source, its options, the rows to compare, and the fields that it encodes.
    exports = {
        "recorded": (folder / "arm", ["--fps", 30], None, ()),
        "long": (write(folder / "long-source", long_episodes()), ["--fps", 30], sorted(late), ()),
        "varied": (varied, ["--fps", 29.97], None, ["exact"]),
        "lossless": (varied, ["--fps", 7, "--lossless"], None, ()),
    }
    imports = {"reordered": write_dataset(folder / "reordered-v21", "v2.1")}
    public = Path(os.environ.get("COLLECTOR_TEST_DATA", ""), "lerobot").absolute()
    if has_public := public.is_dir():
        imports |= {name: public / name for name in ("g1_v21", "g1_v30")}
    for name, root in imports.items():
        command("import", "lerobot", root, "--out", stored := folder / f"{name}-source")
        exports[name] = (stored, [], None if name == "reordered" else list(range(0, 498, 7)), ())
    reports = {
        name: command("export", "lerobot", source, "--out", folder / name, *options)
        for name, (source, options, _, _) in exports.items()
    }
    assert reports["reordered"]["mapping"][CAMERA] == CAMERA
    assert [name for name, report in reports.items() if report["videos_encoded"]] == ["varied"]
    assert not any(report["fields_left_out"] for report in reports.values())
    wanted = {name: (str(folder / name), rows) for name, (_, _, rows, _) in exports.items()}
    if has_public:
        wanted["public"] = str(public / "g1_v30"), (some := [*range(0, 498, 5), 221, 497])
    (folder / "wanted.json").write_text(json.dumps(wanted))

    run_with_lerobot(Path(__file__).with_name("in_lerobot.py"), folder)

    for name, (source, _, rows, encoded) in exports.items():
        same = assert_equal(folder / f"{name}.npz", source, rows, reports[name]["mapping"], encoded)
        print(f"export {name}: LeRobot gives the stored values on {same}")
    before, after = json.loads((folder / "losses.json").read_text())
    assert 0 < after < before
    print(f"LeRobot's ACT takes a step on the example's export: loss {before:.2f} to {after:.2f}")
    for name in ("theirs", "resumed"):
        command("import", "lerobot", folder / name, "--out", stored := folder / f"{name}-source")
        print(f"import {name}: equals LeRobot on {assert_equal(folder / f'{name}.npz', stored)}")
    for name in ("g1_v21", "g1_v30") if has_public else ():
        same = assert_equal(folder / "public.npz", folder / f"{name}-source", some)
        print(f"import {name}: equals LeRobot on {same}")
    if not has_public:
        print("The public datasets were not checked: COLLECTOR_TEST_DATA does not name them")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch  # for the datasets' indexes
        check(Path(scratch))
