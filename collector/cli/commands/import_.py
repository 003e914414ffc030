"""`collector import`: other tools' data, or our own folders, to a folder or a collector."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from collector.cli.output import JsonFlag, progress, show, warn
from collector.errors import CollectorError, UsageError

if TYPE_CHECKING:
    from collector.stages.importing.run import Item

app = typer.Typer()
formats = typer.Typer(rich_markup_mode=None)
app.add_typer(formats, name="import", help="Bring episodes into a folder, or publish them.")

_TIMEOUT = 30.0
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Add to this Arrow folder.")]
To = Annotated[str | None, typer.Option(metavar="URL", help="Publish to this collector.")]
Again = Annotated[
    bool, typer.Option("--again", help="With --to: also publish what was published before.")
]
LedgerFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="With --to: the list of what was published. By default there is one for each URL, "
        "under $XDG_STATE_HOME/collector.",
    ),
]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="With --to: how long to wait for the collector.")
]


@dataclass(frozen=True)
class _Import:
    out: Path | None
    to: str | None
    again: bool
    ledger: Path | None
    timeout: float
    as_json: bool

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

    def run(self, items: Iterable["Item"], total: int | None) -> None:
        from collector.stages.importing.run import ToCollector, ToFolder, import_episodes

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
        if self.to is not None and report.already_imported and not report.episodes:
            warn("all of this was published to that URL before; --again publishes it once more")
        if report.problems:
            for problem in report.problems[:-1]:
                warn(problem)
            raise CollectorError(report.problems[-1])


@formats.command()
def minari(
    dataset: Annotated[str, typer.Argument(help="A local dataset's id, or its folder.")],
    out: Out = None,
    to: To = None,
    again: Again = False,
    ledger: LedgerFile = None,
    timeout: Timeout = _TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Import a Minari dataset."""
    job = _Import(out, to, again, ledger, timeout, as_json)
    from collector.minari.importing import MinariSource

    source = MinariSource(dataset, warn)
    job.run(source, source.total)


@formats.command()
def relayrl(
    paths: Annotated[list[Path], typer.Argument(help="CSV or Arrow files, or folders of them.")],
    out: Out = None,
    to: To = None,
    again: Again = False,
    ledger: LedgerFile = None,
    timeout: Timeout = _TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Import RelayRL's trajectory files."""
    job = _Import(out, to, again, ledger, timeout, as_json)
    from collector.relayrl.importing import find_files, read_files

    files = find_files(paths)
    job.run(read_files(files), len(files))


@formats.command()
def folder(
    path: Annotated[Path, typer.Argument(help="A sink's folder, or shards.")],
    out: Out = None,
    to: To = None,
    again: Again = False,
    ledger: LedgerFile = None,
    timeout: Timeout = _TIMEOUT,
    as_json: JsonFlag = False,
) -> None:
    """Import stored episodes: replay them to a learner, or merge folders."""
    job = _Import(out, to, again, ledger, timeout, as_json)
    from collector.stages.importing.run import read_folder

    job.run(read_folder(path), None)
