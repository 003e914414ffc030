"""`collector import` and `collector export`: episodes from and to other tools' formats."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from collector.cli.choosing import EpisodeChoice, Paths
from collector.cli.output import JsonFlag, progress, show, warn
from collector.cli.shared_options import takes_options
from collector.display import counted, printable
from collector.errors import CollectorError, UsageError

if TYPE_CHECKING:
    from collector.dataset.dataset import Dataset
    from collector.stages.importing.episodes import ImportItem

app = typer.Typer()
imports = typer.Typer(rich_markup_mode=None)
exports = typer.Typer(rich_markup_mode=None)
app.add_typer(imports, name="import", help="Bring episodes into a folder, or publish them.")
app.add_typer(exports, name="export", help="Write stored episodes in another tool's format.")


@dataclass(frozen=True)
class ImportJob:
    """The options that every `import` subcommand takes, and the import that they ask for."""

    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Add to this Arrow folder."),
    ] = None
    to: Annotated[str | None, typer.Option(metavar="URL", help="Publish to this collector.")] = None
    again: Annotated[
        bool, typer.Option("--again", help="With --to: also publish what was published before.")
    ] = False
    ledger: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="With --to: the list of what was published. By default there is one for each URL, "
            "under $XDG_STATE_HOME/collector.",
        ),
    ] = None
    timeout: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="With --to: how long to wait for the collector."),
    ] = 30.0
    as_json: JsonFlag = False

    def __post_init__(self) -> None:
        if (self.out is None) == (self.to is None):
            raise UsageError("give one of --out DIR and --to URL")
        if self.to is None and (self.again or self.ledger):
            raise UsageError("--again and --ledger go with --to: a folder holds an episode once")
        if str(self.out).startswith(("tcp:/", "ipc:/", "nats:/")):
            raise UsageError("--out takes a folder; a URL goes after --to")
        if str(self.out).startswith(("arrow:", "csv:")):
            raise UsageError("--out takes a folder with no sink's prefix, and writes Arrow there")
        if self.ledger is not None and self.ledger.is_dir():
            raise UsageError(f"--ledger takes a file, and {self.ledger} is a folder")
        if not self.timeout > 0:
            raise UsageError(f"--timeout must be above 0, not {self.timeout}")

    def run(self, items: Iterable["ImportItem"], total: int | None) -> None:
        from collector.stages.importing.episodes import ToCollector, ToFolder, import_episodes

        destination = (
            ToFolder(self.out)
            if self.out is not None
            else ToCollector(
                str(self.to), ledger=self.ledger, again=self.again, timeout=self.timeout
            )
        )
        with closing(destination), progress("importing") as update:
            report = import_episodes(
                items, destination, lambda done: update(done, total and max(done, total))
            )
        counts = asdict(report)
        show(counts if self.as_json else counts | {"problems": len(report.problems)}, self.as_json)
        if self.to and report.already_imported and not (report.episodes or report.annotations):
            warn("all of this was published to that URL before; --again publishes it once more")
        if report.problems:
            for problem in report.problems[:-1]:
                warn(problem)
            raise CollectorError(report.problems[-1])


@imports.command("minari")
@takes_options
def import_minari(
    job: ImportJob,
    dataset: Annotated[str, typer.Argument(help="A local dataset's id, or its folder.")],
) -> None:
    """Import a Minari dataset."""
    from collector.minari.importing import MinariSource

    source = MinariSource(dataset, warn)
    job.run(source, source.total)


@imports.command("relayrl")
@takes_options
def import_relayrl(
    job: ImportJob,
    paths: Annotated[list[Path], typer.Argument(help="CSV or Arrow files, or folders of them.")],
) -> None:
    """Import RelayRL's trajectory files."""
    from collector.relayrl.importing import find_files, read_files

    files = find_files(paths)
    job.run(read_files(files), len(files))


@imports.command("folder")
@takes_options
def import_folder(
    job: ImportJob,
    path: Annotated[str, typer.Argument(help="A sink's folder, an s3:// URL, or shards.")],
    unfinished: Annotated[
        bool,
        typer.Option("--unfinished", help="Also take episodes with no last part, as interrupted."),
    ] = False,
) -> None:
    """Import stored episodes: replay them to a learner, or merge folders."""
    from collector.stages.importing.episodes import read_folder

    job.run(read_folder(path, unfinished), None)


def warn_of_unfinished(data: "Dataset") -> int:
    """Returns their number. A killed actor leaves such an episode, and no export has it."""
    from collector.dataset.dataset import selection_of

    if count := selection_of(data).count_unfinished():
        warn(
            f"left out {counted(count, 'unfinished episode')}, of an actor that was killed or "
            "still runs: `collector import folder --unfinished` closes such episodes as interrupted"
        )
    return count


@exports.command("minari")
def export_to_minari(
    source: Annotated[str, typer.Argument(help="A sink's folder, an s3:// URL, or shards.")],
    dataset_id: Annotated[str, typer.Argument(help="The new dataset, such as cartpole/ppo-v0.")],
    env_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Take only this environment's episodes.")
    ] = None,
    skip_interrupted: Annotated[
        bool,
        typer.Option(
            "--skip-interrupted",
            help="Leave out interrupted episodes, instead of marking them truncated.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a Minari dataset, under $MINARI_DATASETS_PATH or ~/.minari/datasets."""
    from collector.dataset.dataset import Dataset
    from collector.dataset.read import read
    from collector.minari.exporting import export_minari

    warn_of_unfinished(Dataset(source))
    with progress("exporting") as update:
        report = export_minari(
            read(source),
            dataset_id,
            env_id=env_id,
            skip_interrupted=skip_interrupted,
            progress=update,
        )
    show(vars(report), as_json)
    if skipped := report.skipped.total():
        warn(f"{skipped} of {skipped + report.episodes} episodes are not in the dataset")


@exports.command("parquet")
@takes_options
def export_to_parquet(
    choice: EpisodeChoice,
    paths: Paths,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave out a field, such as obs.front; repeatable."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a row for each step, for Hugging Face datasets, pandas and DuckDB.

    Episodes are chosen and ordered as in `collector ls`.
    """
    from collector.dataset.dataset import Dataset
    from collector.stages.parquet.export import export_parquet

    warn_of_unfinished(data := Dataset(paths))
    with progress("exporting") as update:
        report = export_parquet(choice.of(data), out, exclude or (), update)
    show(report._asdict(), as_json)
    if report.mixed:
        names = printable(", ".join(report.mixed), 200)
        warn(f"episodes disagree on the type of {names}: each value is written as JSON text")
