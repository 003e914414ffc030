"""Episodes that are too large to hold in memory, and so are gone through a part at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TypeAlias

from collector.limits import MIB, PART_BYTES
from collector.trajectory import reward
from collector.trajectory.model import Trajectory
from collector.trajectory.parts import concatenate, is_column, split
from collector.trajectory.tree import flatten

LARGE_BYTES = 64 * MIB  # of steps; a smaller episode is held whole


class LargeEpisode:
    """An episode whose steps stay where they are stored, until `parts` reads them.

    `labels` is the episode with its length and its `final`, but no fields in `steps`.
    """

    def __init__(self, labels: Trajectory, pieces: Callable[[], Iterable[Trajectory]]) -> None:
        """Each call of `pieces` gives all the steps in order, cut in any way."""
        self.labels, self._pieces = labels, pieces

    def parts(self) -> Iterator[Trajectory]:
        """The episode as numbered parts, which have its labels and `concatenate` to it."""
        labels, first_step = self.labels, self.labels.first_step
        for number, part in enumerate(even_parts(self._pieces())):
            yield replace(
                labels,
                steps=part.steps,
                final=labels.final if part.last else {},
                part=number,
                first_step=first_step,
                last=part.last,
                length=len(part),
            )
            first_step += len(part)


AnyEpisode: TypeAlias = Trajectory | LargeEpisode


def labels_of(episode: AnyEpisode) -> Trajectory:
    return episode.labels if isinstance(episode, LargeEpisode) else episode


def parts_of(episode: AnyEpisode) -> Iterable[Trajectory]:
    return episode.parts() if isinstance(episode, LargeEpisode) else [episode]


def steps_bytes(part: Trajectory) -> int:
    return sum(leaf.nbytes for leaf in flatten(part.steps).values() if is_column(leaf))


def in_parts_if_large(episode: Trajectory) -> AnyEpisode:
    """Wrap a large episode, so that whatever copies or encodes it does so a part at a time."""
    if steps_bytes(episode) <= LARGE_BYTES:
        return episode
    return LargeEpisode(replace(episode, steps={}), lambda: [episode])


def join_unless_large(
    count: int,
    piece_at: Callable[[int], Trajectory],
    join: Callable[[Sequence[Trajectory]], Trajectory] = concatenate,
    length: int | None = None,
) -> AnyEpisode:
    """The episode that `count` pieces make. Give its `length` if there may be gaps between them."""
    if count == 1:  # it is in memory already
        return join([piece_at(0)])
    pieces, size = [], 0
    for number in range(count):
        pieces.append(piece := piece_at(number))
        if (size := size + steps_bytes(piece)) > LARGE_BYTES:
            break
    else:
        return join(pieces)
    ending = piece_at(count - 1)
    labels = join([replace(piece, steps={}) for piece in (*pieces, ending)])
    labels.length = length or ending.first_step + len(ending) - labels.first_step
    return LargeEpisode(labels, lambda: map(piece_at, range(count)))


def even_parts(pieces: Iterable[Trajectory]) -> Iterator[Trajectory]:
    """An episode's steps, cut anew into parts of up to about `PART_BYTES`. One has `last`."""
    waiting: list[Trajectory] = []
    total = steps = 0
    for piece in pieces:
        is_small = (size := steps_bytes(piece)) <= PART_BYTES
        for part in [piece] if is_small else split(piece, PART_BYTES):
            size = size if is_small else steps_bytes(part)
            if steps and len(part) and total + size > PART_BYTES:
                joined, waiting, total, steps = concatenate(waiting), [], 0, 0
                yield replace(joined, last=False)
            waiting.append(part)
            total, steps = total + size, steps + len(part)
    joined = concatenate(waiting)
    yield joined if joined.last else replace(joined, last=True)


def whole_episodes(parts: Iterable[Trajectory]) -> Iterator[Trajectory]:
    """From parts that come episode by episode and in order, as those of a shard do."""
    waiting = []
    for part in parts:
        waiting.append(part)
        if part.last:
            episode, waiting = concatenate(waiting), []
            yield episode


def first_episodes(parts: Iterable[Trajectory], count: int | None) -> Iterator[Trajectory]:
    """Of such parts, those of the first `count` episodes, or with None all."""
    ended = 0
    for part in parts:
        yield part
        if (ended := ended + part.last) == count:
            return


def outline(part: Trajectory) -> Trajectory:
    """All that an index needs of it: its labels, and no field but the reward."""
    steps, final = (
        {reward.KEY: deepcopy(fields[reward.KEY])} if reward.KEY in fields else {}
        for fields in (part.steps, part.final)
    )  # copies, since a view would keep the other fields in memory
    return replace(part, steps=steps, final=final)
