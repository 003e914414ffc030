"""`collector import`: episodes from other tools, or from our own folders."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from collector.cli.output import JsonFlag, progress, show, warn
from collector.cli.shared_options import takes_options
from collector.errors import CollectorError, UsageError
from collector.storage.object_store import local_path

if TYPE_CHECKING:
    from collector.stages.importing.episodes import ImportItem

app = typer.Typer()
imports = typer.Typer(rich_markup_mode=None)
app.add_typer(
    imports, name="import", help="Bring episodes into a folder, or send them to a collector."
)


@dataclass(frozen=True)
class ImportJob:
    """The options that every `import` subcommand takes, and the import that they ask for."""

    out: Annotated[
        str | None,  # as a `Path`, a collector's URL would be refused with no word of --to
        typer.Option(metavar="DIR", help="Add the episodes to this folder, as Arrow files."),
    ] = None
    to: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Send the episodes to the collector at this URL."),
    ] = None
    again: Annotated[
        bool,
        typer.Option("--again", help="With --to, also send the episodes that were sent before."),
    ] = False
    ledger: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="With --to, keep the list of what was sent in this file. By default, each URL has "
            "a file under $XDG_STATE_HOME/collector, or else under ~/.local/state/collector.",
        ),
    ] = None
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            help="With --to, give up if the collector takes this long to acknowledge 16 MiB.",
        ),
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
        if self.out is not None:
            local_path(self.out, "out")  # before any input is opened
        if self.ledger is not None and self.ledger.is_dir():
            raise UsageError(f"--ledger takes a file, and {self.ledger} is a folder")
        if not self.timeout > 0:
            raise UsageError(f"--timeout must be above 0, not {self.timeout}")

    def run(self, items: Iterable["ImportItem"], total: int | None) -> None:
        from collector.stages.importing.episodes import ToCollector, ToFolder, import_episodes

        destination = (
            ToFolder(local_path(self.out, "out"))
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
            warn("all of this was sent to that URL before; --again sends it once more")
        if report.problems:
            for problem in report.problems[:-1]:
                warn(problem)
            raise CollectorError(report.problems[-1])


@imports.command("minari")
@takes_options
def import_minari(
    job: ImportJob,
    dataset: Annotated[str, typer.Argument(help="The id of a local dataset, or its folder.")],
) -> None:
    """Import a Minari dataset.

    The dataset must be on this machine, and may come from Minari 0.4 or 0.5. Running the command
    again adds only what is missing. It needs the minari extra.

    Example:
      collector import minari cartpole/ppo-v0 --out data/cartpole
    """
    from collector.minari.importing import MinariSource

    source = MinariSource(dataset, warn)
    job.run(source, source.total)


@imports.command("lerobot")
@takes_options
def import_lerobot(
    job: ImportJob,
    folder: Annotated[Path, typer.Argument(help="The folder of a dataset of v2.0, v2.1 or v3.0.")],
) -> None:
    """Import a LeRobot dataset.

    Each feature becomes a field of the same name. Video is copied, and not encoded again. Running
    the command again adds only what is missing. Cameras need the lerobot extra.

    Example:
      collector import lerobot datasets/pusht --out data/pusht
    """
    from collector.lerobot.importing import LeRobotSource

    source = LeRobotSource(folder, warn)
    job.run(source, source.total)


@imports.command("relayrl")
@takes_options
def import_relayrl(
    job: ImportJob,
    paths: Annotated[list[Path], typer.Argument(help="CSV or Arrow files, or folders of them.")],
) -> None:
    """Import RelayRL's trajectory files.

    Each row becomes a step, and a row with `done` ends its actor's episode. Running the command
    again adds only what is missing.

    Example:
      collector import relayrl runs/ --out data/imported
    """
    from collector.relayrl.importing import find_files, read_files

    files = find_files(paths)
    job.run(read_files(files), len(files))


@imports.command("folder")
@takes_options
def import_folder(
    job: ImportJob,
    path: Annotated[
        str, typer.Argument(help="A folder of trajectories or shards, or an s3:// URL.")
    ],
    unfinished: Annotated[
        bool,
        typer.Option(
            "--unfinished",
            help="Also take the episodes whose end is not stored, and mark them as interrupted.",
        ),
    ] = False,
) -> None:
    """Copy stored episodes to another folder or to a collector.

    Use --out to merge folders, and --to to replay episodes to a collector's learners. Episodes keep
    their ids, labels and annotations. Running the command again adds only what is missing.

    Example:
      collector import folder runs/a --to tcp://127.0.0.1:7776
    """
    from collector.stages.importing.episodes import read_folder

    job.run(read_folder(path, unfinished), None)
