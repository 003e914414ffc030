import csv
import io

import numpy as np
import pytest

from collector import CollectorError, Trajectory
from collector.relayrl.importing import find_files, read_file, read_files
from tests.support.relayrl import ACTOR, DTYPES, episode, row, write_arrow, write_csv
from tests.support.trajectories import assert_same

pytestmark = pytest.mark.usefixtures("private_folders")

OBS = np.array([1, 2], np.float32)


@pytest.fixture(params=["csv", "arrow"])
def write(request, tmp_path):
    writer = write_csv if request.param == "csv" else write_arrow
    return lambda rows: writer(tmp_path / f"t.{request.param}", rows)


@pytest.fixture(params=["made-up", "real"])
def sample(request, tmp_path):
    """A file of one step that RelayRL wrote, and one with the same values that we write."""
    if request.param == "made-up":
        step = row(OBS, OBS, actor="00000075-955b-8766-8975-2f4ef0a9b40f", aux_data={})
        return write_csv(tmp_path / "sample.csv", [step])
    (path,) = (request.getfixturevalue("real_data") / "trajectories").glob("*_traj_1_actions.csv")
    return path


def test_a_sample_of_one_step(sample):
    (got,) = read_file(sample)
    assert_same(
        got.steps,
        {
            "obs": OBS[None],
            "act": OBS[None],
            "reward": np.array([1.25], np.float32),
            "done": np.array([False]),
            "timestamp": np.array([1775457584], np.uint64),
        },
    )
    assert (got.actor_id, got.interrupted) == ("00000075-955b-8766-8975-2f4ef0a9b40f", True)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_comes_out_exactly(write, name):
    values = (np.random.default_rng(0).random((3, 2, 2)) * 100 // 0.7 % 100).astype(DTYPES[name])
    (got,) = read_file(write([row(step, step[0, 0], step[:0]) for step in values]))
    assert_same(got.steps["obs"], values)
    assert_same(got.steps["act"], values[:, 0, 0])
    assert_same(got.steps["mask"], values[:, :0])


def test_done_ends_an_episode_and_actors_are_kept_apart(write):
    rows = [*episode(2), row(OBS), row(OBS, actor="other"), row(OBS), row(actor=None, done=True)]
    got = list(read_file(write(rows)))
    assert [(e.actor_id, len(e), e.interrupted) for e in got] == [
        (ACTOR, 2, False),
        (ACTOR, 3, False),
        ("other", 1, True),
    ]
    assert_same(got[1].steps["obs"], [OBS, OBS, None])
    assert got[0].created_ns == 1775457584 * 10**9
    assert got[0].metadata == {"backend": "NdArray"}


def test_an_id_follows_the_values_and_not_the_format_or_folder(tmp_path):
    (tmp_path / "moved").mkdir()
    (first,) = read_file(write_csv(tmp_path / "a.csv", episode()))
    (same,) = read_file(write_arrow(tmp_path / "moved" / "a.arrow", episode()))
    (changed,) = read_file(write_csv(tmp_path / "a.csv", episode(start=1)))
    (twin,) = read_file(write_csv(tmp_path / "b.csv", episode()))
    assert first.id == same.id == "a-0-11433ea32c1fca2f"  # stored folders hold such ids
    (other,) = read_file(write_csv(tmp_path / "a.csv", [r | {"actor": "x"} for r in episode()]))
    assert len({first.id, changed.id, twin.id, other.id}) == 4


def test_aux_data_is_typed_by_its_tags(tmp_path):
    tensor = {"shape": [1], "dtype": {"Tch": "I16"}, "data": [1, 1], "supported_backend": "Tch"}
    aux = {"v": {"F32": 0.5}, "n": {"U8": 3}, "s": {"String": "é"}, "t": {"Tensor": tensor}}
    rows = [row(OBS, aux_data=aux | {"other": [1, {"a": 2}]}), row(OBS, aux_data={})]
    (got,) = read_file(write_csv(tmp_path / "t.csv", rows))
    wanted = {"v": np.float32(0.5), "n": np.uint8(3), "s": "é", "t": np.array([257], np.int16)}
    wanted["other"] = '[1, {"a": 2}]'
    assert_same(got.steps["aux_data"], {key: [value, None] for key, value in wanted.items()})


def test_null_in_a_list_of_floats_is_nan(tmp_path):
    (got,) = read_file(write_csv(tmp_path / "t.csv", [row(OBS, obs_f32=[None, 2], reward="-inf")]))
    assert str(got.steps["obs"].tolist()) == "[[nan, 2.0]]"
    assert got.steps["reward"][0] == -np.inf


def test_a_csv_that_a_spreadsheet_saved_again_gives_the_same(tmp_path):
    path = write_csv(tmp_path / "t.csv", episode())
    (original,) = read_file(path)
    saved = io.StringIO()
    spelling = {"1.25": "1,25", "true": "TRUE", "false": "FALSE"}
    for cells in csv.reader(path.read_text().splitlines()):
        csv.writer(saved, delimiter=";").writerows([[spelling.get(c, c) for c in cells], [""] * 21])
    path.write_text(saved.getvalue() + "\r\n", "utf-8-sig", newline="")
    assert_same(*read_file(path), original)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_csv_in_a_windows_encoding_keeps_its_text(tmp_path, encoding):
    path = write_csv(tmp_path / "t.csv", [row(OBS, actor="café €5")])
    path.write_text(path.read_text(), encoding, newline="\r\n")
    (got,) = read_file(path)
    assert (got.actor_id, got.steps["obs"].tolist()) == ("café €5", [[1, 2]])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"obs_dtype": "Tch(C64)"}, "obs_dtype 'Tch(C64)' is unknown"),
        ({"obs_dtype": None}, "obs_dtype '' is unknown"),
        ({"obs_shape": [3]}, "obs_f32 has 2 values, which do not make float32 of shape [3]"),
        ({"obs_shape": [2**62, 0], "obs_f32": []}, "is not a shape"),
        ({"obs_f32": None}, "obs_f32 is empty"),
        ({"act_binary": b"\0"}, "act_binary has 1 bytes"),
        ({"act_dtype": "Tch(Bool)", "act_binary": b"\2"}, "neither false nor true"),
        ({"reward": None}, "reward is empty"),
        ({"done": None}, "done is empty"),
    ],
)
def test_a_bad_row_is_named_and_what_came_before_is_counted(write, cells, message):
    path = write([*episode(2), row(OBS), row(OBS, np.array([1]), **cells)])
    whole, error = read_files([path])
    assert len(whole) == 2
    assert str(error).startswith(f"{path}, row {5 if path.suffix == '.csv' else 4}: ")
    assert message in str(error)
    assert "episodes taken from this file: 1" in str(error)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"timestamp": "1.78E+09"}, "rounded by a spreadsheet"),
        ({"timestamp": "9" * 5000}, "outside the range of uint64"),
        ({"done": "maybe"}, "not true or false"),
        ({"reward": "high"}, "'high', which is not a number"),
        ({"obs_f32": "[1,"}, "obs_f32 is not a JSON array"),
        ({"obs_f32": "[" * 100_000}, "obs_f32 is not a JSON array"),
        ({"obs_f32": [1, "2"]}, "'2', which is not a number"),
        ({"obs_f32": [1, 1e300]}, "outside the range of float32"),
        ({"obs_dtype": "Tch(U8)", "obs_binary": [1, 256]}, "outside the range of uint8"),
        ({"aux_data": [1]}, "aux_data is not a JSON object"),
        ({"aux_data": '{"\\ud800": 1}'}, "a key is not text"),
    ],
)
def test_a_bad_cell_of_a_csv_is_named(tmp_path, cells, message):
    with pytest.raises(CollectorError, match=r"t\.csv, row 2: ") as raised:
        list(read_file(write_csv(tmp_path / "t.csv", [row(OBS, **cells)])))
    assert message in str(raised.value)


def test_rows_whose_types_cannot_share_a_column_are_named(write):
    with pytest.raises(CollectorError, match=r"rows \d to \d: .* field 'obs'"):
        list(read_file(write([row(OBS), row(OBS[None])])))


def test_no_cut_or_flipped_byte_gives_anything_but_episodes_and_errors_of_ours(write):
    path = write(episode())
    data = path.read_bytes()
    errors = 0
    for place in range(0, len(data), 1 + len(data) // 300):
        for damaged in (
            data[:place],
            data[:place] + bytes([data[place] ^ 0x90]) + data[place + 1 :],
        ):
            path.unlink()  # ext4 syncs a file that is overwritten
            path.write_bytes(damaged)
            for item in read_files([path]):
                errors += not isinstance(item, Trajectory)
                assert isinstance(item, Trajectory) or str(path) in str(item)
    assert errors > 200


def test_foreign_files_are_named_and_the_others_still_read(tmp_path):
    (tmp_path / "a_1.csv").write_text("name,age\nx,3\n")
    (tmp_path / "a_2.arrow").write_bytes(b"\x80\x04not arrow")
    (tmp_path / "notes.txt").write_text("not looked at")
    write_csv(tmp_path / "a_10.csv", episode())
    foreign, junk, good = read_files(find_files([tmp_path]))
    assert "a_1.csv has no column" in str(foreign)
    assert "a_2.arrow: not a sound Arrow IPC file" in str(junk)
    assert len(good) == 3
