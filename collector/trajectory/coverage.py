"""The rule by which parts join: by their steps, whatever their numbers and however they were cut.

- A step is known by its episode's id and its place in that episode, and is taken once.
- The ending, which carries `final`, is taken once too. It may be a part with no steps.
- Of two copies of a step, an interrupted one gives way. It may be a fragment whose gaps a reader
  closed, and then its steps are not where it says.
- A later part that states no `first_step` starts where the part with the number before it stops.

Only each part's `PartSpan` is looked at here. `parts.py` cuts and joins the arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple, Protocol

from collector.trajectory.ranges import Ranges


class Part(Protocol):
    """A trajectory, or what a file says of a stored one."""

    @property
    def part(self) -> int: ...
    @property
    def first_step(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def last(self) -> bool: ...
    @property
    def interrupted(self) -> bool: ...


class PartSpan(NamedTuple):
    """Which steps of its episode a part holds."""

    part: int
    first_step: int
    length: int
    last: bool
    interrupted: bool

    @classmethod
    def of(cls, part: Part) -> "PartSpan":
        return cls(part.part, part.first_step, part.length, part.last, part.interrupted)


class Piece(NamedTuple):
    """The steps from `start` up to `stop` of an episode, and the part that gives them."""

    start: int
    stop: int
    last: bool  # it brings the ending
    interrupted: bool
    source: int  # the part's index among those that were offered
    skip: int  # the part's steps before `start`


class JoinPlan(NamedTuple):
    """The pieces that make one episode, in the order of their steps."""

    pieces: Sequence[Piece]
    late: bool = False  # other steps of this episode were taken before

    @property
    def length(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)

    @property
    def last(self) -> bool:
        return self.late or any(piece.last for piece in self.pieces)

    @property
    def interrupted(self) -> bool:
        return (
            self.late
            or self.pieces[0].start > 0
            or any(piece.interrupted for piece in self.pieces)
            or any(a.stop != b.start or a.last for a, b in pairwise(self.pieces))
        )

    def stretches(self) -> list["JoinPlan"]:
        """The same pieces, divided at each gap."""
        groups: list[list[Piece]] = []
        for piece in self.pieces:
            if not groups or groups[-1][-1].stop != piece.start:
                groups.append([])
            groups[-1].append(piece)
        return [JoinPlan(group) for group in groups]


def is_episode(part: Part) -> bool:
    """Whether it stands alone: a whole episode, or all that some reader found of one."""
    return part.last and not part.part and (not part.first_step or part.interrupted)


def follows_on(part: Part, stop: int) -> bool:
    """Whether it plainly continues the steps from 0 up to `stop`, and does not end them.

    If no other part has any of their steps, such parts join just as one part with them all would.
    """
    plain = part.length > 0 and not part.last and not part.interrupted
    return plain and part.first_step == stop and (stop > 0 or not part.part)


def _is_unplaced(part: Part) -> bool:
    return part.part > 0 and not part.first_step


@dataclass(slots=True)
class Coverage:
    """What a reader has taken of one episode. `add` applies the rules at the top of this module."""

    steps: Ranges = field(default_factory=Ranges)  # numbered from 1, as `Ranges` requires
    end: int | None = None  # where the ending stands
    interrupted: bool = False  # the ending says so
    unplaced: set[int] = field(default_factory=set)  # numbers of parts with no `first_step`
    known: bool = False  # anything at all has been taken

    @property
    def complete(self) -> bool:
        end = self.end
        return self.steps.through == end and self.steps.run_count == bool(end)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The start and the stop of each run of steps that has been taken."""
        return [(first - 1, last) for first, last in self.steps.runs()]

    def gaps(self) -> list[tuple[int, int]]:
        """The runs of steps that are missing before a later step, or before the ending."""
        edges = [(0, 0), *self.runs, (self.end or 0, 0)]
        return [(stop, start) for (_, stop), (start, _) in pairwise(edges) if stop < start]

    def add(self, parts: Sequence[Part]) -> JoinPlan:
        """Take what these parts have that is new. The plan has no pieces if there is nothing."""
        late, self.known = self.known, True
        if not late and len(parts) == 1 and is_episode(only := parts[0]):  # nearly always
            start, self.end = only.first_step, only.first_step + only.length
            self.interrupted = only.interrupted
            if only.length:
                self.steps.add(start + 1, self.end)
            return JoinPlan((Piece(start, self.end, True, only.interrupted, 0, 0),))
        if self.interrupted and any(map(self._is_replaced_by, parts)):
            self.steps = Ranges()
        starts = self.starts(parts)
        offered = [n for n, p in enumerate(parts) if not self._has_number(p)]
        offered.sort(key=lambda n: (parts[n].interrupted, -parts[n].length))
        self.unplaced.update(part.part for part in parts if _is_unplaced(part))

        def piece(n: int, start: int, stop: int, last: bool = False) -> Piece:
            return Piece(start, stop, last, parts[n].interrupted, n, start - starts[n])

        pieces = [
            piece(n, *run)
            for n in offered
            for run in self.add_steps(starts[n], starts[n] + parts[n].length)
        ]
        endings = [(starts[n] + parts[n].length, n) for n in offered if parts[n].last]
        end, n = max(endings, key=itemgetter(0), default=(0, None))
        if n is not None and self._add_ending(end, parts[n].interrupted):
            own = next((p for p in pieces if (p.source, p.stop) == (n, end)), None)
            pieces = [p for p in pieces if p is not own]
            pieces.append(piece(n, own.start if own else end, end, last=True))
        if not pieces and not late:  # an open episode with no steps so far
            pieces = [piece(0, starts[0], starts[0])]
        return JoinPlan(sorted(pieces), late)

    def add_steps(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Take a run of steps, and return the runs among them that are new."""
        if start == stop:
            return []
        return [(new.start - 1, new.stop - 1) for new in self.steps.add(start + 1, stop)]

    def starts(self, parts: Sequence[Part]) -> list[int]:
        """Where each part starts in the episode."""
        starts = [part.first_step for part in parts]
        if not any(map(_is_unplaced, parts)):
            return starts
        runs = self.runs
        top = runs[-1][1] if runs else 0
        by_number = {max(self.unplaced, default=0) + 1: top} if runs else {}
        for n, part in sorted(enumerate(parts), key=lambda pair: pair[1].part):
            if _is_unplaced(part):  # after a missing number, one step stands for the gap
                starts[n] = by_number.setdefault(part.part, top + 1)
            if not part.last:
                by_number.setdefault(part.part + 1, starts[n] + part.length)
            top = max(top, starts[n] + part.length)
        return starts

    def _has_number(self, part: Part) -> bool:
        return _is_unplaced(part) and part.part in self.unplaced

    def _is_replaced_by(self, part: Part) -> bool:
        """An interrupted fragment is no evidence against any step of the whole episode."""
        return is_episode(part) and not part.interrupted and part.length >= (self.end or 0)

    def _add_ending(self, end: int, interrupted: bool) -> bool:
        if self.end is not None and (end, not interrupted) <= (self.end, not self.interrupted):
            return False
        self.end, self.interrupted = end, interrupted
        return True
