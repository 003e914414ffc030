from pathlib import Path
from typing import Annotated

import typer

from collector.cli.formats import check_for
from collector.cli.output import JsonFlag, show
from collector.display import format_size

app = typer.Typer()

_SHOWN_ACTORS = 20


@app.command()
def inspect(
    path: Annotated[Path, typer.Argument(help="A folder or file that collector wrote.")],
    contact_sheet: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Also draw some of a frame cache's samples."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Summarise stored data: episodes, steps, actors, fields and sizes."""
    check = check_for(path)
    report = check.inspect(path)
    if contact_sheet is not None:
        _draw(path, contact_sheet)
        report["contact_sheet"] = str(contact_sheet)
    if not as_json:  # a format may shorten its own report first
        report = _for_people(getattr(check, "for_people", dict)(report))
    show(report, as_json)


def _draw(path: Path, picture: Path) -> None:
    from collector.errors import UsageError
    from collector.stages.frames import check

    if not check.recognises(path):
        raise UsageError(f"--contact-sheet needs a frame cache, and {path} is not one")
    check.contact_sheet(path, picture)


def _for_people(report: dict[str, object]) -> dict[str, object]:
    shown = dict(report)
    if isinstance(size := report.get("bytes"), int):
        shown["bytes"] = f"{size} ({format_size(size)})"
    if isinstance(actors := report.get("actors"), dict):
        lines = {name: _counts(counts) for name, counts in list(actors.items())[:_SHOWN_ACTORS]}
        if len(actors) > len(lines):
            lines["…"] = f"{len(actors) - len(lines)} more, which --json lists"
        shown["actors"] = lines
    return shown


def _counts(counts: object) -> object:
    return ", ".join(f"{n} {k}" for k, n in counts.items()) if isinstance(counts, dict) else counts
