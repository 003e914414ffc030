"""Every command and function that takes a path either reads `s3://`, or says that it cannot."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest

import collector
from collector import UsageError
from collector.stages.source import Source
from tests.support.buckets import URL, objects_of, put, upload
from tests.support.commands import call, output, refusal
from tests.support.folders import annotate, annotations_in, write
from tests.support.processes import wait_for
from tests.support.trajectories import assert_same, simple


def episode(number):
    steps = {"image": np.full((5, 8, 8, 3), number, np.uint8), "reward": np.ones(5, np.float32)}
    return replace(simple(number), steps=steps, final={})


def add(folder, *numbers):
    for each in map(episode, numbers):
        annotate(write(folder, [each]), {each.id: {"reward": 7.0}})
    return folder


def report(*args):
    return json.loads(output(*args, "--json"))


def test_commands_print_the_same_of_a_bucket_as_of_a_folder(minio, tmp_path):
    upload(folder := add(tmp_path / "0", 0, 1, 2))
    for command, *rest in (["ls"], ["show", episode(1).id], ["inspect"]):
        assert report(command, URL, *rest) == report(command, folder, *rest)
    assert report("verify", URL) == report("verify", folder) | {"path": URL}
    assert "needs a frame cache" in refusal("inspect", URL, "--contact-sheet", tmp_path / "a.png")

    output("import", "folder", URL, "--out", copy := tmp_path / "copy")
    assert_same(list(collector.read(copy)), list(collector.read(folder)))
    assert annotations_in(copy) == annotations_in(folder)
    assert report("export", "parquet", URL, "--out", tmp_path / "parquet")["episodes"] == 3
    assert report("view", URL, "--save", tmp_path / "a.rrd")["episodes"] == 3


def test_verify_names_damaged_and_missing_objects_but_not_old_ones(minio, tmp_path):
    objects = objects_of(add(tmp_path / "0", *range(5)))
    notes, episodes = list(objects)[:5], list(objects)[5:]
    del objects[episodes[0]], objects[episodes[2]]
    for name in (episodes[4], notes[1]):
        objects[name] = b"?" + objects[name][1:]
    result = call("verify", put(objects))
    missing, *damaged = result.stdout.splitlines()
    assert result.returncode == 1
    assert missing.endswith(f"missing the files between {episodes[1][17:]} and {episodes[3][17:]}")
    assert [line.partition(" is damaged")[0] for line in damaged] == [
        f"{URL}/{name}" for name in (episodes[4], notes[1])
    ]


@pytest.mark.parametrize(
    ("stage", "counted"),
    [
        (["frames", "--field", "image", "--size", "8x8", "--offsets", "-1"], "requested"),
        (["tensorize", "--object", "reward", "--max-episodes", "9"], "events"),
    ],
)
def test_a_cache_is_reused_until_the_prefix_changes(minio, tmp_path, stage, counted):
    def build():
        built = report(*stage, URL, "--out", tmp_path / "out")
        return built["reused"], built[counted]

    upload(add(tmp_path / "0", 0, 1))
    assert [build(), build()] == [(False, 10), (True, 10)]
    upload(add(tmp_path / "1", 2), 1)
    assert build() == (False, 15)


def test_a_stage_follows_a_prefix_that_is_not_there_yet(minio, tmp_path):
    def collect():
        wait_for(lambda: f"waiting for {URL} to appear" in notes)
        for number in range(3):
            upload(add(tmp_path / str(number % 2), number), number % 2)
            wait_for(lambda number=number: max(taken) > number)

    notes, taken, out = [], [0], tmp_path / "out"
    assert "no collector has written" in refusal("shard", URL, "--out", out)
    assert not out.exists()
    source = Source(URL, follow=True, max_episodes=3, idle_timeout=30, notify=notes.append)
    (collectors := threading.Thread(target=collect)).start()
    collector.shard(source, out, progress=lambda done, total: taken.append(done))
    collectors.join()
    assert annotations_in(out) == annotations_in(URL) != {}


_LOCAL_ONLY = [
    "compact URL",
    "shard IN --out URL",
    "frames IN --field image --out URL",
    "frames --samples URL --videos IN --out out",
    "frames --samples IN --videos URL --out out",
    "tensorize IN --out URL",
    "tensorize IN --out out --like URL",
    "view IN --save URL",
    "inspect IN --contact-sheet URL",
    "import folder IN --out URL",
    "import minari URL --out out",
    "import relayrl IN URL --out out",
    "import lerobot URL --out out",
    "export parquet IN --out URL",
    "export lerobot IN --fps 30 --out URL",
    "dead-letters list URL",
    "keygen URL",
    "demo --out URL",
    "serve --config URL",
    "status --config URL",
]
_READERS = ["ls URL", "show URL id", "inspect URL", "verify URL", "export minari URL a/b-v0"]
_READERS += [f"{stage} URL --out out" for stage in ("shard", "tensorize", "import folder")]


@pytest.fixture
def here(tmp_path, monkeypatch):
    """The current folder, which must stay empty."""
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    yield here
    assert not list(here.iterdir())


@pytest.mark.parametrize("url", ["s3://me:hunter2@runs/a", "https://me:hunter2@runs/a"])
def test_a_command_refuses_a_url_that_it_cannot_use_and_never_shows_it(here, tmp_path, url):
    given = {"URL": url, "IN": add(tmp_path / "0", 0)}
    for command in _LOCAL_ONLY + _READERS:
        line = refusal(*(given.get(word, word) for word in command.split()))
        assert "hunter2" not in line
        assert ("a local" if command in _LOCAL_ONLY else "://") in line, command


def test_a_learners_address_is_never_taken_for_an_output_folder(here, tmp_path):
    folder = add(tmp_path / "0", 0)
    for stage in ("shard", "export parquet"):
        line = refusal(*stage.split(), folder, "--out", "tcp://127.0.0.1:1")
        assert "needs a local path, and not a URL (tcp://)" in line


def test_a_function_that_needs_a_local_path_says_so(here, tmp_path):
    folder = add(tmp_path / "0", 0)
    for use in (
        collector.ShardReader,
        collector.ShardWriter,
        collector.FrameCache,
        lambda url: collector.shard(folder, url),
        lambda url: collector.tensorize(folder, url),
        lambda url: collector.tensorize(folder, like=url),
        lambda url: collector.RerunLogger(save=url),
    ):
        with pytest.raises(UsageError, match=r"needs a local path, and not a URL \(s3://\)"):
            use(URL)
