"""`collector ls` and `collector show`: which episodes are stored, and what is in one."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.cli.choosing import EpisodeChoice, Paths, warn_of_unfinished
from collector.cli.output import JsonFlag
from collector.cli.shared_options import takes_options
from collector.display import counted, printable, quoted
from collector.errors import UsageError

if TYPE_CHECKING:
    from collector.dataset.dataset import Dataset

app = typer.Typer()

_NAMES = {"id": "ID", "actor_id": "ACTOR", "task_id": "TASK", "group_id": "GROUP"}


@app.command()
@takes_options
def ls(
    choice: EpisodeChoice,
    paths: Paths,
    as_json: JsonFlag = False,
) -> None:
    """List stored episodes.

    This prints a line for each episode. You can sort and filter by the columns id, actor_id,
    task_id, group_id, policy_version, length, reward, interrupted and created_ns, or by the
    headings of the table. With --json it prints all these columns, and whole ids.

    Example, for the ten best episodes:
      collector ls runs/a --sort reward --limit 10
    """
    from collector.dataset.dataset import Dataset

    chosen = choice.of(data := Dataset(paths))
    _print(_json_list(chosen) if as_json else _listing(chosen, len(data)))
    warn_of_unfinished(data)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(line)
    print(end="", flush=True)  # now, while a closed pipe can still be handled


def _json_list(data: "Dataset") -> Iterator[str]:
    rows = (row for batch in data.index.to_batches(4096) for row in batch.to_pylist())
    yield "["
    for count, row in enumerate(rows, 1):
        yield f"  {json.dumps(row)}{',' * (count < len(data))}"
    yield "]"


def _listing(data: "Dataset", total: int) -> Iterator[str]:
    if len(data):
        yield from _table(data)
    episodes = counted(total, "episode")
    episodes = episodes if len(data) == total else f"{len(data):,} of {episodes}"
    interrupted = data.index["interrupted"].to_numpy().sum()
    marked = f"; {interrupted:,} interrupted (*)" if interrupted else ""
    yield f"{episodes}, {counted(data.num_steps, 'step')}{marked}"


def _table(data: "Dataset") -> Iterator[str]:
    from collector.cli.table import number, room_for, screen_width, table

    index, width = data.index, screen_width()

    def cells(heading: str, column: str, text: Callable[[Any], str]) -> list[list[str]]:
        """The column, unless no episode has a value for it."""
        if index[column].null_count == len(index):
            return []
        return [[heading, *("-" if v is None else text(v) for v in index[column].to_pylist())]]

    names = [each for name, heading in _NAMES.items() for each in cells(heading, name, str)]
    pairs = zip(index["length"].to_pylist(), index["interrupted"].to_pylist(), strict=True)
    steps = ["STEPS", *(f"{'*' * flag}{length}" for length, flag in pairs)]
    numbers = [*cells("POLICY", "policy_version", str), steps, *cells("REWARD", "reward", number)]
    if room_for(names + numbers + (created := cells("CREATED", "created_ns", _minute))) <= width:
        numbers += created
    while len(names) > 1 and room_for(names + numbers, range(len(names))) > width:
        names.pop()
    return table(names + numbers, range(len(names)), width)


def _minute(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns / 1e9):%m-%d %H:%M}"


@app.command()
def show(
    *,
    path: Annotated[  # optional, or a missing ID would be reported as a missing PATH
        list[str] | None,
        typer.Argument(metavar="PATH", help="Folders of episodes, s3:// URLs, or shards."),
    ] = None,
    id: Annotated[
        str,
        typer.Argument(help="The episode's whole id, or its start and end with ... between them."),
    ],
    steps: Annotated[
        str | None,
        typer.Option(
            metavar="A:B",
            help="Show these steps, written as in Python: '5', '10:20', '-5:', or ':' for all.",
        ),
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option(
            "--field",
            metavar="NAME",
            help="Show only this field, and print its arrays. You can repeat it.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show one episode, step by step.

    This prints the episode's labels, metadata, annotations, fields, steps and final values. Steps
    of numbers are a table, and steps with text are a transcript. Of a long episode it prints the
    first and the last steps, unless you give --steps or --json.

    Example:
      collector show runs/a ID --steps 10:20 --field obs
    """
    from collector.cli.episode_json import json_lines
    from collector.cli.episode_text import text_lines
    from collector.cli.shown_episode import ShownEpisode
    from collector.dataset.dataset import Dataset

    if not path:
        raise UsageError("show needs a folder and then an episode's id, which `collector ls` lists")
    chosen = None if steps is None else _slice(steps)
    data = Dataset(path)
    episode = ShownEpisode(data.select(_whole_id(data, path, id)), chosen, fields or ())
    _print(json_lines(episode) if as_json else text_lines(episode))


def _slice(text: str) -> slice:
    if not (match := re.fullmatch(r"(?=.)(-?\d{1,18})?(:(-?\d{1,18})?)?", text.replace(" ", ""))):
        raise UsageError(f"--steps {quoted(text)} is not a step or a range, such as 5 or 10:20")
    start, stop = (None if each is None else int(each) for each in (match[1], match[3]))
    return slice(start, stop if match[2] or start is None else start + 1 or None)


def _whole_id(data: "Dataset", paths: list[str], given: str) -> str:
    """The id that `ls` printed as `given`."""
    if given in data:
        return given
    head, cut, tail = given.partition("…" if "…" in given else "...")
    head, tail = head.rstrip(), tail.lstrip()  # a wide character that was cut leaves a space
    found: list[str] = [
        id
        for id in data.index["id"].to_pylist()
        if (shown := printable(id)) == given
        or (cut and shown.startswith(head) and shown.endswith(tail))
    ]
    if len(found) > 1:
        raise UsageError(
            f"{quoted(given)} fits {len(found):,} episodes, such as {quoted(found[0])} and "
            f"{quoted(found[1])}: `collector ls --json` gives whole ids"
        )
    if not found:
        hint = "" if cut else ": give a whole id, or its start and end with ... between them"
        where = f"{printable(' and '.join(paths), 200)} {'has' if len(paths) == 1 else 'have'}"
        raise UsageError(f"{where} no episode {quoted(given)}{hint}")
    return found[0]
