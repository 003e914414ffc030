"""`collector keygen`"""

from pathlib import Path
from typing import Annotated

import typer

from collector.cli.output import JsonFlag, show

app = typer.Typer()


@app.command()
def keygen(
    name: Annotated[
        Path, typer.Argument(help="The path of the two files, without their suffix.")
    ] = Path("collector"),
    as_json: JsonFlag = False,
) -> None:
    """Make a key pair for encrypted ZMQ connections.

    It writes the secret key to NAME.key and the public key to NAME.pub. Keep the first with its
    owner, and give the second to the other end of the connection.

    Example:
      collector keygen keys/actor
    """
    from collector.transport.keys import generate

    secret, public = generate(name.absolute())
    show({"secret": str(secret), "public": str(public)}, as_json)
