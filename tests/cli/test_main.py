import os
import tomllib
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement

from collector.cli.help import every_command, with_whole_help
from collector.cli.main import build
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


def test_every_command_and_flag_has_help():
    for path, command in every_command(with_whole_help(build())):
        assert command.short_help.endswith("."), path
        assert [each.name for each in command.params if not each.help] == [], path


@pytest.mark.parametrize("group", ["", "import", "export", "dead-letters"])
def test_a_narrow_terminal_cuts_no_description_short(group):
    result = run(*group.split(), "--help", env=os.environ | {"COLUMNS": "50"})
    listed = " ".join(result.stdout.partition("Commands:")[2].split())
    commands = dict(every_command(with_whole_help(build())))[f"collector {group}".strip()].commands
    assert len(commands) > 1
    for name, command in commands.items():
        summary = " ".join(command.help.split("\n\n")[0].split())
        assert f"{name} {summary}".replace("- ", "-") in listed.replace("- ", "-")


def test_an_example_in_a_description_keeps_its_lines(capsys):
    app = typer.Typer(rich_markup_mode=None)

    @app.command()
    def example():
        """Do something.

        For example:

            collector one
            collector two
        """

    with_whole_help(app)(["--help"], standalone_mode=False)
    assert "      collector one\n      collector two\n" in capsys.readouterr().out
