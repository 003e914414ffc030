"""`/status` as a screen of text: what is wrong first, then the sinks, then the actors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from rich.cells import set_cell_size
from rich.text import Text

from collector.cli.table import fit, wrapped
from collector.display import counted, format_size, printable

Status: TypeAlias = Mapping[str, Any]
_Note: TypeAlias = Callable[[str, str, str], Iterator[Text]]  # given its lead, text and style

_WIDEST = 110  # columns; a wider row is hard to follow
_SINK_COLUMNS = {"STATE": 9, "BACKLOG": 8, "SIZE": 11, "LAG": 8, "UNACKED": 8, "DELIVERED": 10}
_ACTOR_COLUMNS = {
    "STEPS/S": 9,
    "EPISODES": 9,
    "BACKLOG": 8,
    "SIZE": 11,
    "BURDEN": 8,
    "LAST SEEN": 10,
}
_SINK_COUNTS = {"retries": "failure", "skipped": "skipped part", "dead_letters": "dead letter"}
_STATE_STYLES = {"ok": "", "broken": "red"}  # the others are yellow
_HELD_BACK = " (waiting)"
_WATCHED_NOTE_LINES = 3  # where the height is limited
_LEGEND = (
    "BACKLOG: parts not yet delivered. A part is an episode, or some steps of one.",
    "LAG: the age of the oldest. UNACKED: those that are sent, and not confirmed.",
    "BURDEN: how much sinks lately took from an actor. The lowest is served first.",
)


def render(status: Status, width: int, height: int | None = None) -> Text:
    """With a `height`, long notes are cut, and the legend and the actors that do not fit are left
    out: those with the least backlog."""
    width = min(width, _WIDEST)
    note = partial(_note, width=width, most=None if height is None else _WATCHED_NOTE_LINES)
    lines = [*_summary(status, note), Text(), _heading("SINK", _SINK_COLUMNS, width)]
    for sink in status["sinks"]:
        lines += _sink(sink, width, note)
    lines += [Text(), _heading("ACTOR", _ACTOR_COLUMNS, width)]
    # By name among equals, so that rows keep their places from one refresh to the next.
    actors = sorted(
        status["actors"], key=lambda a: (-a["backlog_bytes"], -a["backlog"], a["actor_id"])
    )
    if height is not None and len(lines) + status["actor_count"] > height:
        actors = actors[: max(height - len(lines) - 1, 0)]
    lines += (_actor(actor, width) for actor in actors)
    if more := status["actor_count"] - len(actors):
        lines.append(Text(f"and {more:,} more", "dim"))
    elif not actors:
        lines.append(Text("no actor has sent anything yet", "dim"))
    legend = [Text(), *(line for text in _LEGEND for line in note("", text, "dim"))]
    if height is None or len(lines) + len(legend) <= height:
        lines += legend
    return Text("\n").join(lines)


def _summary(status: Status, note: _Note) -> Iterator[Text]:
    done, spool = status["acknowledged"], status["spool"]
    title = (
        f"collector {fit(status['name'], 24)}: {status['state']}, "
        f"up {_duration(status['uptime'])}, {counted(status['links'], 'client')} connected"
    )
    totals = (
        f"acknowledged: {_count(done['trajectories'])} episodes, {_count(done['steps'])} steps, "
        f"{format_size(done['bytes'])}"
    )
    if duplicates := status["duplicates"]:
        totals += f"; duplicates dropped: {_count(duplicates)}"
    use = (
        f"spool: {format_size(spool['pending_bytes'])} of {format_size(spool['limit'])} in use "
        f"({spool['pending_bytes'] / spool['limit']:.0%}), {format_size(spool['bytes'])} on disk"
    )
    for line, style in ((title, "bold"), (totals, ""), (use, "")):
        yield from note("", line, style)
    of_sinks = {f"{sink['name']}: {sink['problem']}" for sink in status["sinks"]}
    problems = [problem for problem in status["problems"] if problem not in of_sinks]
    if held := status["links_held_back"]:
        problems.append(
            "1 actor is waiting, because its share of the spool is full"
            if held == 1
            else f"{held:,} actors are waiting, because their shares of the spool are full"
        )
    if status["refusals"]:
        problems.append(f"messages refused so far: {', '.join(_counts(status['refusals']))}")
    if error := status["reload"]["last_error"]:
        problems.append(f"the last reload failed: {error}")
    for problem in problems:
        yield from note("! ", problem, "red")


def _sink(sink: Status, width: int, note: _Note) -> Iterator[Text]:
    style = _STATE_STYLES.get(sink["state"], "yellow")
    cells = (
        printable(sink["state"]),
        _count(sink["backlog"]),
        format_size(sink["backlog_bytes"]),
        _duration(sink["oldest_age"]) if sink["backlog"] else "-",
        _count(sink["unacked"]) if "unacked" in sink else "-",  # release 0.1.0 does not say
        _count(sink["delivered"]),
    )
    yield _row(sink["name"], "", cells, _SINK_COLUMNS, width, style)
    if sink["problem"]:
        yield from note("  ", sink["problem"], style)
    elif sink["last_error"]:
        age = sink.get("last_error_age")  # release 0.1.0 does not say
        when = "" if age is None else f", {_duration(age)} ago,"
        yield from note("  ", f"its last error{when} was: {sink['last_error']}", "dim")
    if sink.get("reader") and not sink["problem"]:
        yield from note("  ", _what_waits(sink), "dim")
    for feed in sink.get("feeds", ()):
        age, count = _duration(feed["lag_seconds"]), feed["lag_messages"]
        state = f"is {age} and {_count(count)} messages behind" if count else "has acked everything"
        yield from note("  ", f"feed {fit(feed['name'], 34)} {state}", "")
    if more := sink.get("more_feeds"):
        yield from note("  ", f"and {counted(more, 'more feed')}", "dim")
    counts = [counted(sink[key], noun) for key, noun in _SINK_COUNTS.items() if sink[key]]
    if counts := counts + _counts(sink["events"]):
        lost = sink["skipped"] or sink["dead_letters"]
        yield from note("  ", f"so far: {', '.join(counts)}", "red" if lost else "dim")


def _what_waits(sink: Status) -> str:
    """Of a ZMQ sink whose peer is there."""
    if not sink["backlog"]:
        return "it has acked everything, and the actors have sent nothing new"
    reader = sink["reader"]
    counts = {
        "parts not yet sent": sink["unsent"],
        "parts sent and not acked": sink["unacked"],
        "parts awaiting a commit": reader["uncommitted"],
        "groups that lack members": reader["waiting_for_members"],
        "groups that lack scores": reader["waiting_for_scores"],
    }
    return "; ".join(f"{what}: {_count(count)}" for what, count in counts.items() if count)


def _actor(actor: Status, width: int) -> Text:
    cells = (
        _count(actor["steps_per_second"]),
        _count(actor["trajectories"]),
        _count(actor["backlog"]),
        format_size(actor["backlog_bytes"]),
        _count(actor["burden"]),
        "-" if actor["last_seen"] is None else _duration(actor["last_seen"]),
    )
    mark, style = (_HELD_BACK, "yellow") if actor["held_back"] else ("", "")
    return _row(actor["actor_id"], mark, cells, _ACTOR_COLUMNS, width, style)


def _heading(first: str, columns: Mapping[str, int], width: int) -> Text:
    return _row(first, "", list(columns), columns, width, "bold")


def _row(
    name: str, mark: str, cells: Sequence[str], columns: Mapping[str, int], width: int, style: str
) -> Text:
    room = max(width - sum(columns.values()), len(mark) + 5)
    label = set_cell_size(fit(name, room - len(mark)) + mark, room)
    row = label + "".join(map(str.rjust, cells, columns.values()))
    return Text(set_cell_size(row, width), style)


def _note(lead: str, text: str, style: str, *, width: int, most: int | None) -> Iterator[Text]:
    """Wrapped, with its later lines indented, and cut after `most` lines."""
    room = max(width, 20) - 2
    first, *rest = wrapped(printable(text), "", room)
    if most is not None and len(rest) >= most:
        rest[most - 2 :] = [set_cell_size(rest[most - 2], room - 2).rstrip() + " …"]
    yield Text(lead + first, style)
    yield from (Text("  " + line, style) for line in rest)


def _counts(counts: Mapping[str, int]) -> list[str]:
    return [f"{_count(n)} {key.replace('_', ' ')}" for key, n in counts.items() if n]


def _count(number: float) -> str:
    """In at most seven characters."""
    if number < 999_999.5:
        return f"{number:.1f}" if 0.05 <= number < 10 and number % 1 else f"{number:,.0f}"
    scale, unit = (1e6, "M") if number < 1e9 else (1e9, "G") if number < 1e12 else (1e12, "T")
    return f"{number / scale:.1f}{unit}"


def _duration(seconds: float) -> str:
    for size, unit, part, subunit in (
        (86_400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}{seconds % size // part:02.0f}{subunit}"
    return f"{seconds:.1f}s"
