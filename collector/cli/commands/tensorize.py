"""`collector tensorize`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from collector.cli.output import JsonFlag, progress, show, warn
from collector.cli.shared_options import takes_source
from collector.display import quoted
from collector.errors import UsageError
from collector.stages.source import Source

app = typer.Typer()


def _sizes(given: list[str]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in given:
        if not (match := re.fullmatch(r"(.+)=\s*([-+]?\d{1,18})\s*", text, re.DOTALL)):
            raise UsageError(f"--size {quoted(text)} is not NAME=N, such as obs.enemies=8")
        if sizes.setdefault(match[1], int(match[2])) != int(match[2]):
            raise UsageError(f"--size gives {quoted(match[1])} two sizes")
    return sizes


@app.command()
@takes_source
def tensorize(
    source: Source,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of tensors.")],
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="Pad or clip an object to N, not to its longest."),
    ] = None,
    objects: Annotated[
        list[str] | None,
        typer.Option("--object", metavar="NAME", help="Stack only these objects; repeatable."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave out an object, a feature, or OBJECT.FEATURE."),
    ] = None,
    accept: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The field, file or column with each event's verdict."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="The dtype of data.npy; float32 by default.")
    ] = None,
    like: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Take the layout of these tensors.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Threads; by default one per core, up to 4.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Pad ragged data into fixed-size tensors, with masks.

    SOURCE may also be Parquet: a file, a folder of parts, or a folder with a table per object.
    """
    from collector.stages.tensorize.build import build, layout_of
    from collector.stages.tensorize.check import inspect
    from collector.stages.tensorize.layout import TensorSettings

    settings = TensorSettings(
        sizes=_sizes(size or []),
        objects=objects or (),
        exclude=exclude or (),
        accept=accept,
        dtype=dtype,
        like=None if like is None else layout_of(like),
    )
    with progress("events") as update:
        built = build(source, out, settings, workers, update)
    report = {"out": str(out), "reused": built.reused, **inspect(out)}
    for message in report["warnings"] if as_json else report.pop("warnings"):
        warn(message)
    show(report, as_json)
