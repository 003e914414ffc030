import json
import shutil
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import collector
from collector.errors import DamagedData, UsageError
from collector.lerobot.columns import field_of
from collector.lerobot.importing import LeRobotSource
from collector.stages.importing.episodes import ToFolder, import_episodes
from collector.trajectory import LossyImages
from tests.support.lerobot import CAMERA, FPS, LENGTHS, STARTS, TASKS, edit_info, write_dataset
from tests.support.processes import run
from tests.support.trajectories import assert_same
from tests.support.videos import shown, write_video

BOTH = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def imported(root):
    """The episodes, the problems and the warnings."""
    warnings, out = [], root.with_name("out")
    source = LeRobotSource(root, warnings.append)
    with closing(ToFolder(out)) as folder:
        report = import_episodes(source, folder)
    episodes = list(collector.read(out)) if report.episodes + report.already_imported else []
    return episodes, report.problems, warnings


def assert_whole(episodes, numbers=(0, 1, 2)):
    assert len(episodes) == len(numbers)
    for episode, n in zip(episodes, numbers, strict=True):
        rows = list(range(STARTS[n], STARTS[n] + LENGTHS[n]))
        assert shown(episode.steps[CAMERA]) == rows
        assert_same(episode.steps["action"], np.float32(rows))
        assert_same(episode.steps["observation.state"], np.float32(np.outer(rows, [1, -0.5])))
        labels = episode.task_id, episode.actor_id, episode.interrupted
        assert labels == (TASKS[n % 2], "arm", False)


def edit_rows(root, change):
    for path in root.glob("data/*/*.parquet"):
        pq.write_table(change(pq.read_table(path)), path)


def with_column(table, name, values):
    return table.drop_columns([name] * (name in table.column_names)).append_column(name, [values])


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_version_gives_its_rows_and_frames_and_video_stays_video(tmp_path, version):
    episodes, problems, warnings = imported(write_dataset(tmp_path / "in", version))
    assert_whole(episodes)
    assert (problems, warnings) == ([], [])
    assert all(isinstance(episode.steps[CAMERA], LossyImages) for episode in episodes)


def test_it_is_published_to_a_collector_once(tmp_path, serve, private_folders):
    root, served = write_dataset(tmp_path / "in", "v3.0"), serve(f"arrow:{tmp_path / 'out'}")
    reports = [run("import", "lerobot", root, "--to", served.url, "--json") for _ in range(2)]
    assert [json.loads(done.stdout)["episodes"] for done in reports] == [3, 0]
    assert served.stop() == 0
    assert_whole(list(collector.read(tmp_path / "out")))


def test_a_moved_dataset_adds_nothing_and_one_with_other_tasks_is_new(tmp_path):
    imported(root := write_dataset(tmp_path / "in", "v2.1"))
    assert_whole(imported(root := root.rename(tmp_path / "moved"))[0])
    (root / "meta/tasks.jsonl").write_text('{"task_index": 1, "task": "Wave."}')
    assert [episode.task_id for episode in imported(root)[0][3:]] == ["Wave."]


@BOTH
@pytest.mark.parametrize(
    "template",
    [None, "", "nowhere/{episode_index}{file_index}{video_key}", "{", "{0.__class__}", "../decoy"],
)
def test_files_are_found_by_number_whatever_the_totals_and_templates_say(
    tmp_path, version, template
):
    root = write_dataset(tmp_path / "in", version)
    (tmp_path / "decoy").write_text("outside the dataset")
    wrong = {"total_episodes": 1, "total_frames": "many", "chunks_size": 0}
    edit_info(root, lambda info: info.update(wrong, data_path=template, video_path=template))
    episodes, problems, warnings = imported(root)
    assert_whole(episodes)
    assert (problems, warnings) == ([], [])


def test_a_template_finds_files_of_any_name_but_none_outside_the_dataset(tmp_path):
    root = write_dataset(tmp_path / "in", "v2.1")
    for n, path in enumerate(sorted(root.glob("data/*/*"))):
        shutil.copy(path.rename(root / f"take{n}.pq"), tmp_path)
    edit_info(root, lambda info: info.update(data_path="take{episode_index}.pq"))
    assert_whole(imported(root)[0])
    edit_info(root, lambda info: info.update(data_path="../take{episode_index}.pq"))
    with pytest.raises(UsageError, match="has no episodes"):
        imported(root)


def test_linked_files_in_other_folders_are_found_without_a_list_of_episodes(tmp_path):
    root = write_dataset(tmp_path / "in", "v2.1")
    (root / "meta/episodes.jsonl").unlink()
    (root / "videos/chunk-000" / CAMERA).rename(tmp_path / "elsewhere")
    (root / "videos/top").symlink_to(tmp_path / "elsewhere")
    (root / "videos/loop").symlink_to(root)
    (root / "data/chunk-000/._episode_000007.parquet").write_text("as macOS leaves them")
    episodes, problems, _ = imported(root)
    assert_whole(episodes)
    assert problems == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_meta_files_that_were_saved_on_windows_give_the_same(tmp_path, encoding):
    root = write_dataset(tmp_path / "in", "v2.1")
    for path in root.glob("meta/*"):
        path.write_text(path.read_text("utf-8") + "\n\n", encoding, newline="\r\n")
    assert_whole(imported(root)[0])


@BOTH
def test_a_camera_with_no_files_is_left_out_with_a_warning_and_status_0(tmp_path, version):
    root = write_dataset(tmp_path / "in", version)
    edit_info(root, lambda info: info["features"].update(wrist={"dtype": "video"}))
    done = run("import", "lerobot", root, "--out", tmp_path / "out", "--json")
    assert done.returncode == 0
    assert done.stderr == "collector: warning: camera 'wrist' is left out: it has no files\n"
    assert json.loads(done.stdout)["steps"] == sum(LENGTHS)
    assert_whole(list(collector.read(tmp_path / "out")))


@pytest.mark.parametrize(
    ("name", "damage", "said"),
    [
        ("*.mp4", lambda path: path.unlink(), "episode 1 is not imported: its video of"),
        ("*.mp4", lambda path: path.write_bytes(path.read_bytes()[:-99]), "truncated video"),
        ("*.mp4", lambda path: write_video(path, 6), "has 6 frames, and the episode needs 7"),
        ("*.mp4", lambda path: path.write_text("version git-lfs"), "run git lfs pull"),
        ("*.parquet", lambda path: path.unlink(), "1 episodes whose rows are in no file: [1]"),
        ("*.parquet", lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot be read as"),
        ("*.parquet", lambda path: path.write_text("version git-lfs"), "run git lfs pull"),
    ],
)
def test_a_damaged_episode_is_named_and_comes_once_it_is_mended(tmp_path, name, damage, said):
    root = write_dataset(tmp_path / "in", "v2.1")
    whole = (path := sorted(root.rglob(name))[1]).read_bytes()
    damage(path)
    episodes, (problem,), _ = imported(root)
    assert said in problem
    assert_whole(episodes, (0, 2))
    path.write_bytes(whole)
    assert_whole(imported(root)[0], (0, 2, 1))


def test_rows_that_v3_does_not_list_are_not_given_another_episodes_frames(tmp_path):
    root = write_dataset(tmp_path / "in", "v3.0")
    (path,) = root.glob("meta/episodes/*/*")
    pq.write_table(pq.read_table(path)[:2], path)
    path.with_name("file-001.parquet").write_bytes(b"PAR1 and then a crash")
    episodes, (problem,), (warning,) = imported(root)
    assert_whole(episodes, (0, 1))
    assert problem.startswith("episode 2 is not imported: meta/episodes does not say where")
    assert "file-001.parquet cannot be read as Parquet" in warning


@BOTH
def test_missing_columns_are_done_without(tmp_path, version):
    root = write_dataset(tmp_path / "in", version)
    edit_rows(root, lambda table: table.drop_columns(["timestamp", "task_index", "index"]))
    edit_info(root, lambda info: info["features"].update(effort={"dtype": "float32"}))
    episodes, _, warnings = imported(root)
    assert_whole(episodes)
    assert warnings == ["feature 'effort' is left out where it has no column"]


@BOTH
def test_rows_with_times_of_another_clock_take_their_frames_in_turn(tmp_path, version):
    root = write_dataset(tmp_path / "in", version)
    edit_rows(root, lambda t: with_column(t, "timestamp", 1.7e9 + np.arange(len(t)) / FPS))
    episodes, _, (warning,) = imported(root)
    assert_whole(episodes)
    assert "each row takes the next frame" in warning


def test_rows_that_skip_frames_get_the_frames_at_their_times(tmp_path):
    root = write_dataset(tmp_path / "in", "v3.0")
    edit_rows(root, lambda table: table.take([0, 2, 5, 31, 33]))
    episodes, _, _ = imported(root)
    assert [shown(each.steps[CAMERA]) for each in episodes] == [[0, 2, 5], [31, 33]]


def test_video_that_cannot_be_copied_is_encoded_again(tmp_path):
    episodes, _, (warning,) = imported(write_dataset(tmp_path / "in", "v3.0", codec="mpeg4"))
    assert_whole(episodes)
    assert "mpeg4 video that cannot be copied" in warning


def test_a_task_that_changes_within_an_episode_is_kept_for_each_step(tmp_path):
    root = write_dataset(tmp_path / "in", "v2.1")
    edit_rows(root, lambda t: with_column(t, "task_index", (np.arange(len(t)) > 4).astype(int)))
    episode = imported(root)[0][1]
    assert (episode.task_id, list(episode.steps["task"])) == (
        TASKS[0],
        [TASKS[0]] * 5 + [TASKS[1]] * 2,
    )


@pytest.mark.parametrize(
    ("values", "type_", "wanted"),
    [
        ([True, False], None, np.array([True, False])),
        ([[[1, 2]], [[3, 4]]], pa.list_(pa.list_(pa.int8(), 2)), np.int8([[[1, 2]], [[3, 4]]])),
        ([1.5, None], pa.float32(), [np.float32(1.5), None]),
        ([[1], None, [2, 3]], None, [np.array([1]), None, np.array([2, 3])]),
        (["a", None], pa.dictionary(pa.int8(), pa.string()), ["a", None]),
        ([b"\xff"], None, [b"\xff"]),
        ([[{"role": "user"}], []], None, [[{"role": "user"}], []]),
        ([[1, None]], None, [[1, None]]),
    ],
)
def test_a_column_keeps_its_values(values, type_, wanted):
    column = pa.chunked_array([pa.array(values, type_)])
    assert_same(field_of("x", column), wanted)


@pytest.mark.parametrize(
    ("text", "error", "said"),
    [
        (None, UsageError, "it has no meta/info.json"),
        ("{", DamagedData, "info.json is not JSON"),
        ("[]", UsageError, "codebase_version None"),
        ('{"codebase_version": "v1.6"}', UsageError, "'v1.6', and this release reads v2.0, v2.1"),
        ('{"codebase_version": "v3.0", "fps": 0}', DamagedData, "fps: Input should be greater"),
    ],
)
def test_a_folder_that_is_no_dataset_is_refused_before_anything_is_made(
    tmp_path, text, error, said
):
    (tmp_path / "in/meta").mkdir(parents=True)
    if text:
        (tmp_path / "in/meta/info.json").write_text(text)
    with pytest.raises(error, match=said):
        imported(tmp_path / "in")
    assert not (tmp_path / "out").exists()


def test_the_public_datasets_give_the_same_episodes(tmp_path, real_data):
    copies = []
    for name in ("g1_v21", "g1_v30"):
        (tmp_path / name).mkdir()
        (root := tmp_path / name / "in").symlink_to(real_data / "lerobot" / name)
        episodes, problems, warnings = imported(root)
        assert ([len(each) for each in episodes], problems, warnings) == ([221, 277], [], [])
        copies.append(episodes)
    assert [each.id for each in copies[0]] == [each.id for each in copies[1]]  # so all values are
    steps = copies[0][1].steps
    assert steps["action"][9, :2] == pytest.approx([-0.7696, 0.4361], abs=1e-4)
    assert steps["observation.images.cam_high"][9].mean() == pytest.approx(116.7, abs=0.05)


def test_a_version_that_does_not_fit_the_files_is_named_as_a_cause(tmp_path):
    root = write_dataset(tmp_path / "in", "v2.1")
    edit_info(root, lambda info: info.update(codebase_version="v3.0"))
    with pytest.raises(UsageError, match=r"file-000\.parquet, as its codebase_version says"):
        imported(root)
