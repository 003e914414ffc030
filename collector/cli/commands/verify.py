from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from collector.cli.formats import examine
from collector.cli.output import JsonFlag, show
from collector.display import printable, quoted

app = typer.Typer()

_MEANINGS = {
    "repeats": "parts that are stored again; readers give them once",
    "overlaps": "parts that share steps with one cut another way; readers give each step once",
    "gaps": "episodes that lack steps; readers mark them as interrupted",
}


@app.command()
def verify(
    path: Annotated[Path, typer.Argument(help="A folder or file that collector wrote.")],
    as_json: JsonFlag = False,
) -> None:
    """Check every stored byte against its checksum. Exits with status 1 on damage.

    Repeats, overlaps and gaps among a sink's parts are reported too. They are not damage.
    """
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
