"""`collector inspect` and `collector verify`, for any folder or file that collector writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from collector.cli.formats import check_for, examine
from collector.cli.output import JsonFlag, show
from collector.display import format_size, printable, quoted
from collector.errors import UsageError

app = typer.Typer()

StoredPath = Annotated[Path, typer.Argument(help="A folder or file that collector wrote.")]

_SHOWN_ACTORS = 20
_MEANINGS = {
    "repeats": "parts that are stored again; readers give them once",
    "overlaps": "parts that share steps with one cut another way; readers give each step once",
    "gaps": "episodes that lack steps; readers mark them as interrupted",
}


@app.command()
def inspect(
    path: StoredPath,
    contact_sheet: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", help="Also draw some of a frame cache's samples."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Summarise stored data: episodes, steps, actors, fields and sizes."""
    check, path = check_for(path)
    report = check.inspect(path)
    if contact_sheet is not None:
        _draw_contact_sheet(path, contact_sheet)
        report["contact_sheet"] = str(contact_sheet)
    if not as_json:  # a format may shorten its own report first
        report = _for_people(getattr(check, "for_people", dict)(report))
    show(report, as_json)


def _draw_contact_sheet(path: Path, picture: Path) -> None:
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


@app.command()
def verify(
    path: StoredPath,
    as_json: JsonFlag = False,
) -> None:
    """Check every stored byte against its checksum. Exits with status 1 on damage.

    Repeats, overlaps and gaps among a sink's parts are reported too. They are not damage.
    """
    _, path = check_for(path)
    damage, findings = examine(path)
    if as_json:
        show({"path": str(path), "ok": not damage, "damage": damage, **findings}, as_json)
    else:
        lines = [*(damage or [f"{path} is sound"]), *_describe(findings)]
        print("\n".join(map(printable, lines)))
    if damage:
        raise typer.Exit(1)


def _describe(findings: dict[str, Any]) -> Iterator[str]:
    for kind, found in findings.items():
        if found["count"]:
            yield f"{kind}: {found['count']} ({_MEANINGS[kind]})"
        for example in found["examples"]:
            first, length = example["first_step"], example["length"]
            steps = f"steps {first} to {first + length - 1}" if length else "a part with no steps"
            where = f", in {example['file']}" if "file" in example else ""
            yield f"  episode {quoted(example['id'])}: {steps}{where}"
