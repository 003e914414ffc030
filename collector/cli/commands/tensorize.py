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
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write the tensors to.")],
    size: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=N",
            help="Pad or clip an object to N constituents, and not to its longest event. Give it "
            "once for each object.",
        ),
    ] = None,
    objects: Annotated[
        list[str] | None,
        typer.Option(
            "--object",
            metavar="NAME",
            help="Stack only this object. You can give it several times.",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Leave out an object, a feature, or OBJECT.FEATURE. You can give it several "
            "times.",
        ),
    ] = None,
    accept: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The field, table or column that says whether each event is accepted.  "
            "[default: the table L1bit.parquet, if there is one]",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="The dtype of data.npy: float16, bfloat16, float32, float64, or any integer "
            "type.  [default: float32]",
        ),
    ] = None,
    like: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Take the objects, features, sizes and dtype of the tensors in this folder.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The number of threads.  [default: one for each core, up to 4]"
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Pad ragged data into fixed-size tensors, with masks.

    Each step is an event. An object, such as obs.enemies, is a list of constituents, which all have
    the same features. The command writes data.npy and mask.npy, of shape (events, constituents,
    features), and reuses them while nothing changes.

    SOURCE may also be Parquet, in which each row is an event: a file, a folder of part files, or a
    folder with a table for each object.

    Example:
      collector tensorize data/arrow --out tensors --size obs.enemies=8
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
