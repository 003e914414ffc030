"""`collector dead-letters list` and `collector dead-letters replay`"""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.cli.output import JsonFlag, show, warn
from collector.errors import DamagedData, UsageError

if TYPE_CHECKING:
    from collector.spool.dead import DeadLetters

app = typer.Typer()
group = typer.Typer(
    help="""List or resend the parts that a sink could not take.

    A part that one sink can never take is kept as a file in the spool, called a dead letter, so
    that the sink can go on.
    """
)
app.add_typer(group, name="dead-letters")

SpoolArgument = Annotated[
    Path, typer.Argument(envvar="COLLECTOR_SPOOL", help="The folder of the collector's spool.")
]
OnlySink = Annotated[
    str | None, typer.Option("--sink", help="Take only the letters of the sink with this name.")
]
_DEFAULT_SPOOL = Path("data/spool")


def _read_letters(spool: Path, sink: str | None) -> "tuple[DeadLetters, list[dict[str, Any]], int]":
    """The store, a row for each readable letter, and the number that are damaged."""
    from collector.spool import check
    from collector.spool.dead import DeadLetters
    from collector.storage.filesystem import LOCAL

    if not check.recognises(spool):
        raise UsageError(f"{spool} is not a spool")
    letters = DeadLetters(LOCAL, spool)
    rows, damaged = [], 0
    for path in letters.paths():
        try:
            letter = letters.read(path)
        except DamagedData as error:
            warn(error)
            damaged += 1
            continue
        except FileNotFoundError:  # replayed meanwhile
            continue
        if sink in (None, letter.sink):
            record = letter.record
            when = datetime.fromtimestamp(letter.time, UTC).isoformat(timespec="seconds")
            rows.append(
                {"id": record.id, "part": record.part, "actor_id": record.actor_id}
                | ({"annotation": True} if record.is_annotation else {})
                | {"sink": letter.sink, "reason": letter.reason, "time": when, "file": str(path)}
            )
    return letters, rows, damaged


@group.command("list")
def list_(
    spool: SpoolArgument = _DEFAULT_SPOOL, sink: OnlySink = None, as_json: JsonFlag = False
) -> None:
    """Show each dead letter, with its sink and the reason.

    It only reads the spool, so the collector may be running. To discard a letter, delete the file
    that is shown for it. The exit status is 1 if a letter is damaged.

    Example:
      collector dead-letters list data/spool
    """
    _, rows, damaged = _read_letters(spool, sink)
    show({"count": len(rows), "damaged": damaged, "dead_letters": rows}, as_json)
    raise typer.Exit(1 if damaged else 0)


@group.command()
def replay(
    spool: SpoolArgument = _DEFAULT_SPOOL,
    url: Annotated[
        str | None,
        typer.Option(
            help="Send to the collector at this address. "
            "[default: COLLECTOR_URL, or tcp://127.0.0.1:7776]"
        ),
    ] = None,
    sink: OnlySink = None,
    to: Annotated[
        str | None, typer.Option(help="Give the letters to the sink with this name instead.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, help="Wait this many seconds for each ack.")
    ] = 30,
    as_json: JsonFlag = False,
) -> None:
    """Send dead letters to their sink again.

    Run it once the cause is gone. Each letter goes through the running collector to the sink that
    could not take it, and to no other. It is deleted when the collector has acknowledged it.

    Example:
      collector dead-letters replay data/spool --url tcp://127.0.0.1:7776
    """
    import asyncio
    from random import SystemRandom

    from collector.client.base import make_channel
    from collector.service.replay import replay as send
    from collector.transport.address import Address, default_url

    address = Address.parse(url or default_url())
    letters, rows, damaged = _read_letters(spool, sink)
    by_sink: dict[str, list[Path]] = {}
    for row in rows:
        by_sink.setdefault(to or row["sink"], []).append(Path(row["file"]))
    for name, paths in by_sink.items():
        channel, random = make_channel(address), SystemRandom()
        asyncio.run(
            send(
                letters,
                paths,
                channel,
                random,
                destination=str(address),
                sink=name,
                timeout=timeout,
            )
        )
    show({"replayed": len(rows), "damaged": damaged}, as_json)
    raise typer.Exit(1 if damaged else 0)
