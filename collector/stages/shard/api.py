"""The two ways to make a dataset: from records in any order, and group by group."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self, Unpack

from collector.errors import InvalidValue, UsageError
from collector.files.shards.dataset import group_key
from collector.sources import shards
from collector.sources.places import files_of
from collector.stages.assembly import Episodes, is_remainder
from collector.stages.intake import Intake
from collector.stages.shard.ledger import Payload
from collector.stages.shard.output import Output, open_output
from collector.stages.shard.settings import Options
from collector.stages.source import Source
from collector.stages.suppliers import FeedSupplier
from collector.text import quoted
from collector.trajectory import Trajectory

GROUP_TIMEOUT = 300.0
# A new version rewrites the indexes and the growing shard, so a large dataset gets them less often.
_PUBLISH_SECONDS = 1.0
_PUBLISH_SHARE = 0.1  # of the time


def shard(
    source: Source | str | PathLike[str] | Iterable[Trajectory],
    out: str | PathLike[str],
    *,
    keep_short: bool = False,
    overwrite: bool = False,
    group_timeout: float = GROUP_TIMEOUT,
    progress: Callable[[int, int | None], None] = lambda done, total: None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Pack trajectories, in any order, into shards of whole groups. Returns a report.

        report = collector.shard(collector.read("data/arrow"), "shards", shard_size=512)

    `source` is any iterable of trajectories, a folder or a URL. A dataset that is already in `out`
    gains the trajectories whose ids it does not have. The keywords are the flags of the command.
    """
    if not group_timeout > 0:
        raise UsageError(f"--group-timeout must be above 0, not {group_timeout}")
    if isinstance(source, Source | str | PathLike):
        source = Source.of(source)
        _check_source(source, Path(out), overwrite)
    elif not isinstance(source, Iterable):
        kind = type(source).__name__
        raise UsageError(
            f"the source is a folder, a URL or an iterable of trajectories, not {kind}"
        )
    draft = not isinstance(
        source, Source
    )  # an iterable may be reading the dataset that it replaces
    with open_output(
        Path(out), options, keep_short=keep_short, overwrite=overwrite, draft=draft
    ) as output:
        if isinstance(source, Source):
            return _from_source(source, output, group_timeout, progress)
        return _from_iterable(source, output, progress)


def _check_source(source: Source, out: Path, overwrite: bool) -> None:
    """Before `--overwrite` removes anything."""
    if source.is_live:
        if overwrite and not source.is_broker:
            FeedSupplier(source).close()  # the address may be in use
        return
    path = Path(source.location)
    if out.resolve() in (path.resolve(), *path.resolve().parents) and (
        path.resolve() == out.resolve() or shards.is_dataset(path)
    ):
        raise UsageError(f"SOURCE {path} is part of --out {out}: choose another folder")
    if path.exists() or not source.follow:
        (shards.open_shards if shards.is_dataset(path) else files_of)(path)


def _add(output: Output, episode: Trajectory) -> None:
    output.groups.add(episode, Payload(episode), time.monotonic(), late=is_remainder(episode))


def _from_source(
    source: Source,
    output: Output,
    group_timeout: float,
    progress: Callable[[int, int | None], None],
) -> dict[str, Any]:
    due = 0.0
    with Intake(source, output.ledger.db) as intake:
        while not intake.ended:
            if source.waits and (started := time.monotonic()) >= due:
                output.publish()
                due = started + max(_PUBLISH_SECONDS, (time.monotonic() - started) / _PUBLISH_SHARE)
            for episode in intake.batch():
                _add(output, episode)
            if intake.caught_up:
                output.groups.close_idle(time.monotonic() - group_timeout)
            intake.commit()
            progress(intake.count, None)
        report = output.finish(end_of_input=intake.exhausted)
        return report | {"unfinished_episodes": intake.episodes.unfinished}


def _from_iterable(
    parts: Iterable[Trajectory], output: Output, progress: Callable[[int, int | None], None]
) -> dict[str, Any]:
    episodes = Episodes(output.ledger.db, 0)
    for count, part in enumerate(parts, 1):
        if episode := episodes.add(_checked(part), 0):
            _add(output, episode)
        progress(count, None)
    for episode in episodes.with_gaps():
        _add(output, episode)
    return output.finish(end_of_input=True) | {"unfinished_episodes": episodes.unfinished}


def _checked(record: object) -> Trajectory:
    if not isinstance(record, Trajectory):
        raise InvalidValue(f"a record is a Trajectory, not a {type(record).__name__}")
    return record


class ShardWriter:
    """Writes records that come group by group. It takes the keywords of `shard`.

        with collector.ShardWriter("shards", shard_size=512) as writer:
            for trajectory in trajectories:
                writer.write(trajectory)

    A group closes when a record of another one comes. Readers see nothing before `flush` or
    `close`, and leaving the block by an exception discards what came after the last `flush`.
    """

    def __init__(
        self,
        out: str | PathLike[str],
        *,
        keep_short: bool = False,
        overwrite: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._stack = ExitStack()
        opening = open_output(Path(out), options, keep_short=keep_short, overwrite=overwrite)
        self._output: Output | None = self._stack.enter_context(opening)
        self._episodes = Episodes(self._output.ledger.db, 0)
        self._group: str | None = None
        self.report: dict[str, Any] = {}  # filled by `close`

    def _opened(self) -> Output:
        if self._output is None:
            raise UsageError("this ShardWriter is closed")
        return self._output

    def write(self, record: Trajectory) -> None:
        """Add a whole episode. A call that raises `UsageError` has no effect."""
        groups, name = self._opened().groups, group_key(_checked(record))
        payload = Payload(record)
        if record.part or not record.last:
            raise UsageError(f"trajectory {quoted(record.id)} is only a part of its episode")
        if name != self._group and groups.status(name) not in (None, "open"):
            raise UsageError(
                f"group {quoted(name)} is closed and comes again: write each group's records "
                "together, or use collector.shard, which takes any order"
            )
        if self._episodes.is_taken(record.id):
            raise UsageError(f"trajectory {quoted(record.id)} is already in the dataset")
        try:
            if self._group not in (None, name):
                groups.close(self._group)
            self._episodes.add_whole(record)
            groups.add(record, payload, time.monotonic())
        except BaseException as error:  # half of a change must never be committed
            self.__exit__(type(error), error, None)
            raise
        self._group = name

    def flush(self) -> None:
        """Make all that was written durable, and show readers every closed group."""
        self._opened().publish()

    def close(self) -> dict[str, Any]:
        """Finish the dataset, and return the report that `shard` would."""
        output, self._output = self._output, None
        with self._stack:
            if output is not None:
                self.report = output.finish(end_of_input=True)
        return self.report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            self.close()
        else:
            self._output = None
            self._stack.__exit__(kind, error, traceback)
