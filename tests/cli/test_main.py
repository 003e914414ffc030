import os
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from collector.formats.folder.writer import FolderWriter
from tests.support.processes import run
from tests.support.trajectories import simple


@pytest.mark.parametrize("args", [["--nothing"], ["nothing"], ["serve", "--sink"], ["inspect"]])
def test_bad_usage_gets_one_line_and_status_2(args):
    result = run(*args)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


def test_no_typer_that_lets_a_missing_argument_through_can_be_installed():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (typer,) = (each for each in map(Requirement, project["dependencies"]) if each.name == "typer")
    assert list(typer.specifier.filter(["0.16.0", "0.17.4", "0.18.0"])) == ["0.18.0"]


def test_a_name_neither_disturbs_nor_defeats_a_plain_terminal(tmp_path):
    with FolderWriter(tmp_path) as writer:
        writer.add(simple(actor_id="é\x1b[2J"))
    result = run("inspect", tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0, result.stderr
    assert r"\xe9\x1b[2J" in result.stdout
