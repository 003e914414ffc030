"""How `ls` and the exports choose and order episodes, and what they say of those left out."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from collector.cli.output import warn
from collector.display import counted, quoted
from collector.errors import UsageError
from collector.limits import MAX_INTEGER

if TYPE_CHECKING:
    from collector.dataset.dataset import Dataset

Paths = Annotated[
    list[str],
    typer.Argument(metavar="PATH...", help="Folders of episodes, s3:// URLs, or shards."),
]

# What `ls` writes above a column is a name for it too.
_HEADINGS = {
    "actor": "actor_id",
    "task": "task_id",
    "group": "group_id",
    "policy": "policy_version",
    "steps": "length",
    "return": "reward",
    "created": "created_ns",
}
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_CONDITION = re.compile(rf"([^<>=!]+)({'|'.join(_COMPARISONS)})(.*)", re.DOTALL)
_SECOND_CONDITION = re.compile(r"(\band|\bor|[&|,;])\s*\w+\s*(!=|[<>=])", re.IGNORECASE)
_ONE_CONDITION = "Each --where takes one condition: repeat --where for episodes that meet several"


@dataclass
class EpisodeChoice:
    """The options. They are checked when it is made, since a large folder takes a while to open."""

    sort: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Sort the episodes by this column, such as reward or length. Numbers go from high "
            "to low, and text from A to Z. Episodes with no value come last.",
        ),
    ] = None
    reverse: Annotated[
        bool,
        typer.Option("--reverse", help="Reverse the order. With no --sort, the latest is first."),
    ] = False
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Take only the first N episodes.")
    ] = None
    actor: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Take only this actor's episodes. Repeat it for several."),
    ] = None
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Take only this task's episodes. Repeat it for several."),
    ] = None
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION",
            help="Take only the episodes that meet this condition, such as 'reward>400'. It can "
            "use =, !=, <, <=, > or >=. If you repeat this, all the conditions must hold.",
        ),
    ] = None

    def __post_init__(self) -> None:
        import pyarrow.compute as pc

        self._conditions = list(map(_condition, self.where or ()))
        for flag, names in (("actor", self.actor), ("task", self.task)):
            if names:
                values = [_value(f"--{flag}", _HEADINGS[flag], name) for name in names]
                self._conditions.append(pc.field(_HEADINGS[flag]).isin(values))
        self._sort = None if self.sort is None else _column("--sort", self.sort)

    def of(self, data: "Dataset") -> "Dataset":
        import pyarrow as pa
        import pyarrow.compute as pc

        for text in self.where or ():
            _warn_of_second_condition(data, text)
        for condition in self._conditions:
            data = data.filter(condition)
        if self._sort is None:
            return data[:: -1 if self.reverse else 1][: self.limit]
        column = data.index[self._sort]
        ascends = pa.types.is_large_string(column.type) != self.reverse
        # Either way, equal episodes keep their order, and those with no value come last.
        order = pc.array_sort_indices(column, "ascending" if ascends else "descending")
        return data._take(order.to_numpy())[: self.limit]


def warn_of_unfinished(data: "Dataset") -> int:
    """Returns their number. A killed actor leaves such an episode, and no `Dataset` has it."""
    from collector.dataset.dataset import selection_of

    if count := selection_of(data).count_unfinished():
        warn(
            f"left out {counted(count, 'unfinished episode')}, of an actor that was killed or "
            "still runs: `collector import folder PATH --unfinished --out NEW` copies a folder "
            "with such episodes, marked as interrupted"
        )
    return count


def _warn_of_second_condition(data: "Dataset", text: str) -> None:
    """Only a warning, and only if no episode has the value: a task may well have such a name."""
    import pyarrow.compute as pc

    column, _, value = _parse(text)
    if _SECOND_CONDITION.search(value) and not len(data.filter(pc.field(column) == value)):
        warn(f"no episode has the {column} {quoted(value)}. {_ONE_CONDITION}")


def _column(flag: str, name: str) -> str:
    from collector.dataset.tables import INDEX, OTHER_KEYS

    folded = name.strip().lower()
    if (column := _HEADINGS.get(folded, folded)) not in INDEX.names:
        raise UsageError(
            f"{flag}: {quoted(name)} is none of the columns {', '.join(INDEX.names)}, which are "
            f"all that the index has. {OTHER_KEYS}"
        )
    return column


def _parse(text: str) -> tuple[str, Callable[[Any, Any], Any], str]:
    """A condition's column, comparison and value."""
    flag = f"--where {quoted(text)}"
    if not (match := _CONDITION.fullmatch(text)):
        raise UsageError(
            f"{flag} is not a condition such as 'reward>400': a shell needs the quotes"
        )
    column, compare = _column(flag, match[1]), _COMPARISONS[match[2]]
    value = match[3].strip()
    if len(value) > 1 and value[0] == value[-1] in "'\"":
        value = value[1:-1]
    return column, compare, value


def _condition(text: str) -> Any:
    import pyarrow.compute as pc

    column, compare, value = _parse(text)
    passes = compare(pc.field(column), _value(f"--where {quoted(text)}", column, value))
    return passes | pc.field(column).is_null() if compare is operator.ne else passes


def _value(flag: str, column: str, text: str) -> Any:
    import pyarrow as pa

    from collector.dataset.tables import INDEX

    type_, wanted = INDEX.field(column).type, "valid text"
    try:
        if type_ == pa.bool_():
            wanted = "true or false"
            return bool(("false", "true").index(text.lower()))
        if type_ == pa.int64():
            wanted = "a whole number"
            if abs(whole := int(text)) <= MAX_INTEGER:
                return whole
        elif type_ == pa.float64():
            wanted = "a number"
            if not math.isnan(real := float(text)):
                return real
        else:
            return text.encode().decode()
    except ValueError:
        pass
    hint = f". {_ONE_CONDITION}" if _SECOND_CONDITION.search(text) else ""
    raise UsageError(f"{flag}: {column} is {wanted}, and {quoted(text)} is not{hint}")
