"""Whether an episode's lossy field can go into an MP4 file as it is. It needs no codec."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collector.limits import MIB
from collector.trajectory import LossyImages
from collector.trajectory.lossy import join_lossy
from collector.video.form import ImageForm
from collector.video.order import clean_cuts, decoding_delay, shown_order

_HELD_BYTES = 16 * MIB


class CopyPlan(NamedTuple):
    """Fields that have the same plan can share a file."""

    form: ImageForm
    delay: int  # by how many frames decoding runs ahead of showing


class KeyframeCutter:
    """Takes the windows of one lossy field, and gives pieces that end where a keyframe follows.

    A window may begin between keyframes, and then repeats packets of the one before. Pieces repeat
    none, so they can be written end to end.
    """

    def __init__(self) -> None:
        self._held: list[LossyImages] = []
        self._added_bytes = 0

    def add(self, window: LossyImages) -> Iterator[LossyImages]:
        self._held.append(window)
        self._added_bytes += window.nbytes
        if self._added_bytes >= _HELD_BYTES:
            (joined,) = self.rest()
            step = np.flatnonzero(clean_cuts(joined.table)).max(initial=0)
            self._held = [joined[step:]]
            if step:
                yield joined[:step]

    def rest(self) -> Iterator[LossyImages]:
        held, self._held, self._added_bytes = self._held, [], 0
        if held:
            yield join_lossy(held[0].form, held)


class CopyCheck:
    """Goes through one episode's field as the writer will, and writes nothing."""

    def __init__(self, form: ImageForm) -> None:
        self._plan: CopyPlan | None = CopyPlan(form, 0)
        self._cutter = KeyframeCutter()
        self._is_first = True
        self.has_lead = False  # frames come before its first step, back to a keyframe

    def add(self, window: object) -> None:
        if self._plan and isinstance(window, LossyImages) and window.form == self._plan.form:
            self._check(self._cutter.add(window))
        else:
            self._plan = None

    def plan(self) -> CopyPlan | None:
        """None if it cannot be copied."""
        self._check(self._cutter.rest())
        return self._plan

    def _check(self, pieces: Iterator[LossyImages]) -> None:
        for piece in pieces:
            shown = shown_order(piece.table, len(piece.sizes))
            has_lead = len(piece.sizes) > len(piece)
            if self._plan is None or shown is None or (has_lead and not self._is_first):
                self._plan = None
            else:
                self._plan = self._plan._replace(delay=max(self._plan.delay, decoding_delay(shown)))
            self.has_lead |= has_lead
            self._is_first = False
