"""What commands print: reports as text or JSON, and progress on a terminal."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from collector.display import printable

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def _without_nan(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _lines(report: Mapping[str, Any], indent: str) -> Iterator[str]:
    for key, value in report.items():
        label = f"{indent}{printable(key)}:"
        if isinstance(value, Mapping) and value:
            yield label
            yield from _lines(value, indent + "  ")
        elif isinstance(value, list | tuple) and any(isinstance(v, Mapping) for v in value):
            yield label
            yield from _lines(dict(enumerate(value, 1)), indent + "  ")  # type: ignore[arg-type]
        elif isinstance(value, Mapping | list | tuple):
            yield f"{label} {printable(', '.join(map(str, value))) or 'none'}"
        else:
            yield f"{label} {printable('none' if value is None else value)}"


def show(report: Mapping[str, Any], as_json: bool) -> None:
    """Print a report of JSON-like values: strict JSON, or indented lines that are safe to show."""
    if as_json:
        print(json.dumps(_without_nan(report), indent=2, default=str), flush=True)
    else:
        print("\n".join(_lines(report, "")), flush=True)


def warn(message: object) -> None:
    print(f"collector: warning: {printable(message)}", file=sys.stderr)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yields `update(done, total)`, which draws a bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
