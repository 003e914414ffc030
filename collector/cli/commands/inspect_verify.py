"""`collector inspect` and `collector verify`, for any folder or file that collector writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from collector.cli.formats import check_for, examine
from collector.cli.output import JsonFlag, show
from collector.cli.table import number
from collector.dataset.locations import StoredAt, locate
from collector.display import counted, format_size, printable, quoted
from collector.errors import UsageError

app = typer.Typer()

StoredPath = Annotated[
    str, typer.Argument(help="One folder, file or s3:// URL that collector wrote.")
]

_SHOWN_GROUPS = 20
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
        typer.Option(
            metavar="FILE.png", help="For a frame cache, also draw some samples into this picture."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Summarise stored data.

    For a folder of episodes, this reports the episodes, steps, returns, actors, tasks, policy
    versions, fields and sizes. It also takes a single file, a spool, shards, a frame cache or
    tensors.

    Example:
      collector inspect runs/a
    """
    if isinstance(place := locate(path), Path):
        check, place = check_for(place)
        report, shorten = check.inspect(place), getattr(check, "for_people", dict)
    else:
        from collector.dataset import check as sink_files

        report, shorten = sink_files.inspect(place), dict
    if contact_sheet is not None:
        _draw_contact_sheet(place, contact_sheet)
        report["contact_sheet"] = str(contact_sheet)
    if not as_json:  # a format may shorten its own report first
        report = _for_people(shorten(report))
    show(report, as_json)


def _draw_contact_sheet(path: StoredAt, picture: Path) -> None:
    from collector.stages.frames import check
    from collector.stages.frames.contact_sheet import draw_contact_sheet

    if not isinstance(path, Path) or not check.recognises(path):
        raise UsageError(f"--contact-sheet needs a frame cache, and {path} is not one")
    draw_contact_sheet(path, picture)


def _for_people(report: dict[str, object]) -> dict[str, object]:
    shown = dict(report)
    if too_large := shown.pop("left_out", None):  # fields that a CSV sink does not store
        shown["left_out_of_csv"] = too_large
    if isinstance(size := report.get("bytes"), int):
        shown["bytes"] = f"{size} ({format_size(size)})"
    for key in ("returns", "lengths"):
        if isinstance(spread := report.get(key), dict):
            figures = (f"{k} {number(n)}" for k, n in spread.items() if k != "episodes")
            shown[key] = f"{', '.join(figures)}, of {counted(spread['episodes'], 'episode')}"
    for key in ("actors", "tasks", "policy_versions"):
        if isinstance(groups := report.get(key), dict):
            shown[key] = _some_groups(groups, both_ends=key == "policy_versions")
    return shown


def _some_groups(groups: dict[object, object], *, both_ends: bool) -> dict[object, object]:
    lines = [(name, _counts(counts)) for name, counts in groups.items()]
    if (more := len(lines) - _SHOWN_GROUPS) > 0:
        start = _SHOWN_GROUPS // 2 if both_ends else _SHOWN_GROUPS
        lines[start : start + more] = [("…", f"{more} more, which --json lists")]
    return dict(lines)


def _counts(counts: object) -> object:
    if not isinstance(counts, dict):
        return counts
    return ", ".join(_figure(key, n) for key, n in counts.items() if n is not None)


def _figure(key: str, value: Any) -> str:
    if key in ("episodes", "steps"):
        return counted(value, key.removesuffix("s"))
    return f"mean return {number(value)}" if key == "mean_return" else f"{value} {key}"


@app.command()
def verify(
    path: StoredPath,
    as_json: JsonFlag = False,
) -> None:
    """Check stored data for damage.

    This checks every byte against its checksum, and prints a line for each damaged or missing file.
    It exits with status 1 if there is any. It takes whatever `collector inspect` takes.

    For a sink's files it also reports steps that are stored twice, and episodes that lack steps.
    Those are not damage, and do not change the exit status.

    Example:
      collector verify runs/a
    """
    if isinstance(place := locate(path), Path):
        _, place = check_for(place)
    damage, findings = examine(place)
    if as_json:
        show({"path": str(place), "ok": not damage, "damage": damage, **findings}, as_json)
    else:
        lines = [*(damage or [f"{place} is sound"]), *_describe(findings)]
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
