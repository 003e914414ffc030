from pathlib import Path
from typing import Annotated

import typer

from collector.cli.formats import find_damage
from collector.cli.output import JsonFlag, show
from collector.text import printable

app = typer.Typer()


@app.command()
def verify(
    path: Annotated[Path, typer.Argument(help="A folder or file that collector wrote.")],
    as_json: JsonFlag = False,
) -> None:
    """Check every stored byte against its checksum. Exits with status 1 on damage."""
    damage = find_damage(path)
    if as_json:
        show({"path": str(path), "ok": not damage, "damage": damage}, as_json)
    else:
        print("\n".join(map(printable, damage or [f"{path} is sound"])))
    if damage:
        raise typer.Exit(1)
