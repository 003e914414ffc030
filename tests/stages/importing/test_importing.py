import json
from contextlib import closing

import numpy as np
import pytest

import collector
from collector.formats.folder.writer import FolderWriter
from collector.stages.importing import episodes as importing
from collector.stages.importing import log as ledger
from collector.stages.importing.episodes import ToFolder, import_episodes
from tests.support.folders import write
from tests.support.processes import free_url, run
from tests.support.relayrl import episode, row, write_arrow, write_csv
from tests.support.trajectories import assert_same, every_kind, simple

pytestmark = pytest.mark.usefixtures("private_folders")


def stored(folder, episodes):
    with FolderWriter(folder) as writer:
        for trajectory in episodes:
            writer.add(trajectory)
    return folder


def imported(*args, status=0):
    done = run("import", *args, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_second_import_adds_only_what_is_new(tmp_path):
    out = tmp_path / "out"  # within the input, which must not take it for RelayRL's
    write_csv(tmp_path / "a_traj_1.csv", episode(3))
    write_arrow(tmp_path / "a_traj_2.arrow", episode(2)[:1])
    counts = {
        "episodes": 2,
        "steps": 4,
        "interrupted": 1,
        "already_imported": 0,
        "annotations": 0,
        "problems": [],
    }
    assert imported("relayrl", tmp_path, "--out", out) == counts
    before = files(out)
    assert imported("relayrl", tmp_path, "--out", out)["already_imported"] == 2
    assert files(out) == before
    write_csv(tmp_path / "a_traj_3.csv", episode(5))
    assert imported("relayrl", tmp_path, "--out", out)["episodes"] == 1
    assert [len(trajectory) for trajectory in collector.read(out)] == [3, 1, 5]


def test_a_bad_file_fails_the_command_with_a_report_and_can_be_mended(tmp_path):
    rows = [*episode(2), row(np.zeros(2), obs_dtype="Tch(Q4)")]
    paths = write_csv(tmp_path / "bad.csv", rows), write_csv(tmp_path / "good.csv", episode(3))
    done = run("import", "relayrl", *paths, "--out", tmp_path / "out")
    assert done.returncode == 1
    assert "episodes: 2" in done.stdout
    (line,) = done.stderr.splitlines()
    assert "bad.csv, row 4: obs_dtype 'Tch(Q4)' is unknown" in line
    write_csv(paths[0], [*episode(2), row(np.zeros(2))])
    imported("relayrl", *paths, "--out", tmp_path / "out")
    assert [len(trajectory) for trajectory in collector.read(tmp_path / "out")] == [2, 3, 1]


def test_an_import_that_dies_goes_on_from_its_last_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "FILE_BYTES", 3000)
    episodes = [simple(number, steps=50) for number in range(10)]

    def dying():
        yield from episodes[:7]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), closing(ToFolder(tmp_path / "out")) as folder:
        import_episodes(dying(), folder)
    with closing(ToFolder(tmp_path / "out")) as folder:
        assert 0 < import_episodes(episodes, folder).already_imported <= 7
    assert_same(list(collector.read(tmp_path / "out")), episodes)


def test_a_folder_replays_to_a_learner_once_unless_asked_again(tmp_path, serve):
    episodes = [every_kind(), simple(1, steps=800_000), simple(2, interrupted=True)]
    source = stored(tmp_path / "stored", episodes)
    with collector.subscribe(url := free_url()) as feed:
        service = serve(url, f"arrow:{tmp_path / 'copy'}")
        assert imported("folder", source, "--to", service.url)["episodes"] == 3
        parts = []
        while sum(part.last for part in parts) < 3:
            parts.append(feed.get(timeout=60))
            feed.ack(parts[-1])
        assert {part.id for part in parts} == {trajectory.id for trajectory in episodes}
        again = run("import", "folder", source, "--to", service.url)
        assert "already_imported: 3" in again.stdout
        assert "--again" in again.stderr
        assert service.stop() == 0
    by_id = {trajectory.id: trajectory for trajectory in collector.read(tmp_path / "copy")}
    assert_same([by_id[trajectory.id] for trajectory in episodes], episodes)

    fresh = serve(f"arrow:{tmp_path / 'fresh'}", url=service.url)
    assert imported("folder", source, "--to", fresh.url, "--again")["episodes"] == 3
    assert fresh.stop() == 0
    assert len(list(collector.read(tmp_path / "fresh"))) == 3


def test_what_no_collector_acknowledged_is_not_noted_as_published(tmp_path):
    source, book = stored(tmp_path / "stored", [simple()]), tmp_path / "own.imported"
    done = run("import", "folder", source, "--to", free_url(), "--timeout", 0.2, "--ledger", book)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "has not acknowledged for 0.2 s" in line
    assert ledger.inspect(book)["episodes"] == 0


def test_a_ledger_of_bare_ids_still_counts(tmp_path):
    source, book = stored(tmp_path / "stored", [simple()]), tmp_path / "own.imported"
    with closing(ledger.ImportLog(book)) as old:
        old.add([ledger.key_of(simple().id)])
    report = imported("folder", source, "--to", free_url(), "--ledger", book)
    assert report["already_imported"] == 1


def test_damage_in_a_folder_is_reported(tmp_path):
    source = stored(stored(tmp_path / "stored", [simple(0)]), [simple(1)])
    path = max(source.glob("*.arrow"))
    path.write_bytes(path.read_bytes()[:-100])
    report = imported("folder", source, "--out", tmp_path / "out", status=1)
    assert report["episodes"] == 1
    assert path.name in report["problems"][0]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["relayrl", "."], "give one of --out DIR and --to URL"),
        (["relayrl", "absent.csv", "--out", "out"], "absent.csv does not exist"),
        (["folder", "absent", "--out", "out"], "absent does not exist"),
        (["folder", ".", "--out", "tcp://127.0.0.1:1"], "a URL goes after --to"),
        (["folder", ".", "--out", "arrow:out"], "no sink's prefix"),
        (["folder", ".", "--to", "ipc://absent", "--ledger", "."], ". is a folder"),
    ],
)
def test_a_mistake_gets_one_line_and_makes_nothing(tmp_path, args, message):
    done = run("import", *args, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_an_import_into_a_runs_folder_does_not_hide_what_its_sink_records(tmp_path):
    def played(id, **labels):
        return collector.Trajectory(id=id, actor_id="actor", steps={"x": np.ones(2)}, **labels)

    write(sink := tmp_path / "arrow", [played("killed", last=False)])
    assert run("import", "folder", tmp_path, "--unfinished", "--out", tmp_path).returncode == 0
    write(sink, [played("later")])
    found = {episode.id: episode.interrupted for episode in collector.read(tmp_path)}
    assert found == {"killed": True, "later": False}


def test_a_folder_that_is_being_written_suggests_sending_to_its_collector(tmp_path):
    source = stored(tmp_path / "in", [simple()])
    with FolderWriter(tmp_path / "live"):
        done = run("import", "folder", source, "--out", tmp_path / "live")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "in use by another writer" in done.stderr
    assert "--to URL" in done.stderr
