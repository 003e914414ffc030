import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import collector
from collector.errors import CollectorError
from collector.stages.source import Source
from collector.stages.tensorize import check
from collector.stages.tensorize.build import TensorInput, build
from collector.stages.tensorize.layout import TensorSettings
from tests.support.processes import run

FILES = {"jet": {"pt": [[1.0, 2.0], [3.0]], "ok": [1, 0]}, "L1bit": {"v": [False, True]}}


def python(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def test_a_rerun_writes_nothing_whatever_the_workers_or_the_inputs_times(objects, stage, tmp_path):
    assert not stage(objects(**FILES)).reused
    times = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}
    assert stage(objects(**FILES), workers=1).reused
    assert times == {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}


def test_one_changed_value_changes_the_output(objects, stage):
    path = objects(jet={"pt": [[1.0, 2.0, 3.0, 4.0]]}) / "jet.parquet"
    before, status = stage(path.parent), path.stat()
    objects(jet={"pt": [[1.0, 2.5, 3.0, 4.0]]})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stage(path.parent).data.ravel().tolist() == [1, 2.5, 3, 4]
    assert before.data.ravel().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "setting", [{"sizes": {"jet": 1}}, {"dtype": "int8"}, {"accept": "ok"}, {"exclude": ["ok"]}]
)
def test_any_setting_rebuilds(objects, stage, setting):
    source = objects(**FILES)
    first, second = stage(source), stage(source, **setting)
    assert not second.reused
    assert first.data.nbytes != second.data.nbytes


def test_verify_finds_a_flipped_bit_in_each_file_and_a_rerun_mends_it(objects, stage, tmp_path):
    source, out = objects(**FILES), tmp_path / "out"
    stage(source)
    for name in [*check.inspect(out)["files"], "tensors.json"]:
        raw = bytearray((out / name).read_bytes())
        raw[-1] ^= 1
        (out / name).write_bytes(raw)
        assert name in check.verify(out)[0]
        assert not stage(source).reused
        assert check.verify(out) == []


def test_a_killed_build_leaves_nothing_that_looks_valid(objects, stage, tmp_path):
    source, out = objects(**FILES), tmp_path / "out"
    code = """if True:
        import os, pathlib, sys
        from collector.stages.tensorize.build import Source, TensorSettings, build
        out, die = pathlib.Path(sys.argv[2]), lambda done, total: os.kill(os.getpid(), 9)
        build(Source(sys.argv[1]), out, TensorSettings(dtype="int8"), progress=die)
    """
    assert python(code, source, out).returncode == -signal.SIGKILL
    assert "has not finished" in check.verify(out)[0]
    assert not (out / "feature_map.json").exists()
    assert not (out / "data.npy").exists()
    assert stage(source).data[:, :, 1].tolist() == [[1, 2], [3, 0]]

    assert python(code, source, out).returncode == -signal.SIGKILL
    assert check.verify(out) == []
    assert stage(source).reused


def test_input_that_changes_during_the_build_is_not_cached(objects, tmp_path):
    def change(done, total):
        objects(L1bit={"v": [True, True]})

    with pytest.raises(CollectorError, match="changed while it was read"):
        build(Source(objects(**FILES)), tmp_path / "out", TensorSettings(), progress=change)
    assert check.FORMAT.intact(tmp_path / "out") is None


def test_of_several_callers_at_once_one_builds(objects, stage):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(stage, [objects(**FILES)] * 3))
    assert sorted(built.reused for built in results) == [False, True, True]


def test_a_rebuild_by_someone_else_is_not_taken_for_the_cache_that_was_found(objects, stage):
    source, fingerprints = objects(**FILES), TensorInput.fingerprints
    expected = stage(source).data.tolist()

    def rebuild_meanwhile(self, known):
        patch.undo()
        stage(source, dtype="int32")
        return fingerprints(self, known)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TensorInput, "fingerprints", rebuild_meanwhile)
        assert stage(source).data.tolist() == expected


@pytest.mark.parametrize("out", [None, "out"])
def test_one_call_gives_torch_tensors(objects, tmp_path, out):
    source, out = objects(**FILES), out and tmp_path / out
    for _ in range(2):  # the second is unharmed by the first one's write
        with pytest.warns(UserWarning, match="'jet' is clipped to 1 in 1 of 2 events"):
            data, mask, accept, feature_map = collector.tensorize(
                source, out, sizes={"jet": 1}, dtype=torch.bfloat16
            )
        assert (data.dtype, mask.dtype, accept.tolist()) == (torch.bfloat16, torch.bool, [0, 1])
        assert data.flatten(1)[:, feature_map["jet"]["pt"]].tolist() == [[1], [3]]
        data += 1


@pytest.mark.parametrize("dtype", [float, "f8", np.float64, torch.double])
def test_a_dtype_may_be_spelled_as_numpy_or_torch_do(objects, dtype):
    assert collector.tensorize(objects(**FILES), dtype=dtype).data.dtype == torch.float64


def test_the_command_needs_no_torch_and_the_call_names_the_extra(objects, tmp_path):
    hide = "import sys; sys.modules['torch'] = None; "
    arguments = ["tensorize", objects(**FILES), "--out", tmp_path / "out", "--size", "jet=1"]
    done = python(hide + "from collector.cli.main import main; main()", *arguments, "--json")
    report = json.loads(done.stdout)
    assert (report["shape"], report["objects"]["jet"]["clipped_events"]) == ([2, 1, 2], 1)
    assert "warning: 'jet' is clipped" in done.stderr
    done = python(hide + "import collector; collector.tensorize('anywhere')")
    assert "pip install 'rl-collector[torch]'" in done.stderr


def test_a_mistake_is_one_line_and_status_2(objects, tmp_path):
    done = run("tensorize", objects(**FILES), "--out", tmp_path / "out", "--size", "jet")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "NAME=N" in done.stderr
