"""`collector keygen`"""

from pathlib import Path
from typing import Annotated

import typer

from collector.cli.output import JsonFlag, show

app = typer.Typer()


@app.command()
def keygen(
    name: Annotated[Path, typer.Argument(help="Writes NAME.key (secret) and NAME.pub.")] = Path(
        "collector"
    ),
    as_json: JsonFlag = False,
) -> None:
    """Make a key pair for an encrypted, authenticated ZMQ connection."""
    from collector.transport.keys import generate

    secret, public = generate(name.absolute())
    show({"secret": str(secret), "public": str(public)}, as_json)
