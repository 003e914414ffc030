"""This release finishes what another left half done: a stage's run, a `compact`, an upload."""

import shutil

import pytest

import collector
from tests.compatibility.described import assert_described
from tests.compatibility.fixtures import files_in
from tests.support.buckets import URL, put
from tests.support.commands import output
from tests.support.damage import find_damage
from tests.support.folders import read_files
from tests.support.processes import free_url, run


def test_shard_goes_on_with_the_part_the_group_and_the_score_that_waited(stored, expected):
    collector.shard(stored / "stages/rest", shards := stored / "stages/shards")
    assert_described(collector.read(shards), expected["stages"]["episodes"])
    assert find_damage(shards) == []


def test_frames_goes_on_with_what_it_had_received(stored, expected, serve):
    server, cache = serve(url := free_url()), stored / "stages/frames"
    with collector.Client(server.url) as client:
        for part in read_files(sorted(stored.glob("stages/rest/*.arrow"))):
            client.forward(part)
    result = run("frames", url, "--out", cache, "--field", "front", "--max-episodes", 2)
    assert result.returncode == 0, result.stderr
    assert_described(collector.read(cache / "received"), expected["stages"]["episodes"])


def test_readers_follow_the_journal_and_compact_finishes_it(stored, expected):
    """The old files are still there, and have the episode that was dropped."""
    folder, episodes = stored / "compacting/arrow", expected["compacting"]["episodes"]

    def parts_in_all_files():
        return list(read_files(sorted(folder.glob("*.arrow"))))

    assert "dropped" in [part.task_id for part in parts_in_all_files()]
    assert_described(collector.read(folder), episodes)
    assert find_damage(folder) == []
    output("compact", folder)
    assert sorted(part.task_id for part in parts_in_all_files()) == sorted(episodes)
    assert_described(collector.read(folder), episodes)
    assert find_damage(folder) == []


@pytest.fixture
def objects(stored, minio):
    """They are put in the bucket."""
    top = stored / "bucket/objects"
    put(by_name := {p.relative_to(top).as_posix(): p.read_bytes() for p in files_in(top)})
    return by_name


def test_a_bucket_is_read(objects, expected):
    assert_described(collector.read(URL), expected["bucket"]["uploaded"])
    output("verify", URL)


def test_a_collector_puts_the_very_files_that_were_staged(
    objects, stored, expected, minio, serve, tmp_path
):
    shutil.copytree(stored / "bucket/spool", tmp_path / "collector-0/spool")
    staged = [path.read_bytes() for path in stored.glob("bucket/spool/staging/**/*.arrow")]
    assert serve(f"arrow:{URL}").stop() == 0
    new = set(minio.names("a")) - objects.keys()
    assert sorted(minio.get(f"a/{name}") for name in new) == sorted(staged)
    assert {name.rpartition("/")[0] for name in new} <= {n.rpartition("/")[0] for n in objects}
    episodes = expected["bucket"]["uploaded"] | expected["bucket"]["staged"]
    assert_described(collector.read(URL), episodes)
