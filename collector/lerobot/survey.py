"""The first pass of an export: what each episode holds.

A LeRobot feature has one shape, on every step of every episode. So nothing can be written before
all of them have been seen.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from collector.lerobot.copying import CopyCheck, CopyPlan
from collector.lerobot.names import LONGEST_VIDEO_SECONDS, ORIGIN, PLACE_FEATURES
from collector.trajectory import Array, FieldPath, LossyImages, Ragged, Trajectory, flatten
from collector.trajectory.dtypes import DType
from collector.trajectory.parts import is_column
from collector.trajectory.ragged import Column
from collector.video.form import ImageForm

_MOST_DIMENSIONS = 5
LEAST_CAMERA_SIDE = 32  # a smaller array is more likely a board, a grid or a pose


class HeldForm(NamedTuple):
    """What a field is on every step of an episode, or else why LeRobot cannot hold it."""

    shape: tuple[int, ...] = ()
    is_text: bool = False
    problem: str = ""


ABSENT = HeldForm(problem="it is absent on some steps")
LACKING = HeldForm(problem="it is absent from a whole episode")
_DROPS_FRAMES = HeldForm(problem="some steps have no image, and --fill-frames would fill them")
VARIES = HeldForm(problem="its shape varies")
Forms: TypeAlias = tuple[tuple[FieldPath, HeldForm], ...]


class SurveyedEpisode(NamedTuple):
    """What one episode holds. Most episodes are alike, and share one of these."""

    forms: Forms
    copies: tuple[tuple[FieldPath, CopyPlan], ...]  # the lossy fields that can be copied
    filled: tuple[tuple[FieldPath, ImageForm], ...]  # those that lack some images. Exact: no codec
    has_final: bool


@dataclass
class _ImageCount:
    """On how many steps of an episode a field has a value, and whether those are images."""

    steps: int = 0
    forms: set[ImageForm | None] = field(default_factory=set)  # None for what is no image
    dtypes: set[DType] = field(default_factory=set)

    def add(self, column: Column) -> None:
        steps = len(column) if isinstance(column, np.ndarray) else int(column.present.sum())
        if steps:
            self.steps += steps
            self.forms.add(column.form if isinstance(column, LossyImages) else _exact_form(column))
            self.dtypes.add(column.dtype)

    def only_form(self) -> ImageForm | None:
        return next(iter(self.forms)) if len(self.forms) == 1 else None


def _exact_form(column: Array | Ragged) -> ImageForm | None:
    """If its values are images of one shape: colour, depth or masks, with any channels."""
    if isinstance(column, Ragged):
        shapes = column.shapes[column.present]
        shape = tuple(shapes[0].tolist()) if (shapes == shapes[0]).all() else ()
    else:
        shape = column.shape[1:]
    is_image = len(shape) in (2, 3) and min(shape) and sorted(shape)[-2] >= LEAST_CAMERA_SIDE
    return ImageForm("", shape) if is_image and column.dtype.kind != "c" else None


@dataclass
class FieldSurvey:
    """What all the episodes hold. Each is given to `add`, with its number."""

    fps: float | None  # if the user gave it
    fill_frames: bool
    episodes: dict[int, SurveyedEpisode] = field(default_factory=dict)
    missing_images: dict[int, Counter[FieldPath]] = field(default_factory=dict)  # by episode
    dtypes: dict[FieldPath, set[DType]] = field(default_factory=lambda: defaultdict(set))
    lossy: set[FieldPath] = field(default_factory=set)
    imported: set[FieldPath] = field(default_factory=set)  # they have LeRobot's names already
    origins: list[dict[str, Any]] = field(default_factory=list)  # of imported episodes, each once
    has_recorded: bool = False  # an episode that was not imported
    _distinct: dict[SurveyedEpisode, SurveyedEpisode] = field(default_factory=dict)

    def add(self, number: int, windows: Iterable[Trajectory]) -> None:
        forms: dict[FieldPath, HeldForm] = {}
        checks: dict[FieldPath, CopyCheck] = {}
        images: dict[FieldPath, _ImageCount] = defaultdict(_ImageCount)
        steps = 0
        for window in windows:
            columns = columns_of(window)
            for path in forms | columns:
                form = self._form_of(path, columns.get(path))
                before = forms.get(path, ABSENT if steps else form)
                forms[path] = form if form == before else _first_problem(before, form)
            for path, column in columns.items():
                images[path].add(column)
                if isinstance(column, LossyImages) and not steps:
                    checks[path] = CopyCheck(column.form)
            for path, check in checks.items():
                check.add(columns.get(path))
            steps += len(window)
        filled: dict[FieldPath, ImageForm] = {}
        for path, seen in images.items():
            if not seen.steps:
                forms[path] = LACKING
            elif seen.steps < steps and (camera := seen.only_form()):
                filled[path] = camera
                forms[path] = HeldForm(camera.shape) if self.fill_frames else _DROPS_FRAMES
                self.missing_images.setdefault(number, Counter())[path] = steps - seen.steps
                self.dtypes[path] |= seen.dtypes
                if camera.codec:
                    self.lossy.add(path)
                checks.pop(path, None)
        origin = origin_of(window)
        self.has_recorded |= origin is None
        if origin is not None:
            self.imported.update(forms)
            if origin not in self.origins:
                self.origins.append(origin)
        # LeRobot finds late frames only in an episode that begins its file.
        is_long = steps > LONGEST_VIDEO_SECONDS * (self.fps or (origin or {}).get("fps", 1))
        plans = {path: (check.plan(), check.has_lead) for path, check in checks.items()}
        copies = {p: plan for p, (plan, lead) in plans.items() if plan and not (lead and is_long)}
        if self.fill_frames and not all(camera.codec for camera in filled.values()):
            # Filling exact images cuts the windows anywhere, and reordered video cannot take that.
            copies = {path: plan for path, plan in copies.items() if not plan.delay}
        found = SurveyedEpisode(
            tuple(forms.items()), tuple(copies.items()), tuple(filled.items()), bool(window.final)
        )
        self.episodes[number] = self._distinct.setdefault(found, found)

    def _form_of(self, path: FieldPath, column: Column | None) -> HeldForm:
        if column is None or (not isinstance(column, np.ndarray) and not column.present.all()):
            return ABSENT
        if isinstance(column, Ragged):
            if column.kind == "array":
                return VARIES
            return HeldForm(is_text=True, problem="" if column.kind == "text" else _kind(column))
        if column.dtype.kind == "c":
            return HeldForm(problem="it holds complex numbers")
        if 0 in column.shape or column.ndim - 1 > _MOST_DIMENSIONS:
            return HeldForm(problem=f"it is empty, or has over {_MOST_DIMENSIONS} dimensions")
        self.dtypes[path].add(column.dtype)
        if isinstance(column, LossyImages):
            self.lossy.add(path)
        return HeldForm(column.shape[1:])


def _kind(column: Ragged) -> str:
    return f"it holds {'JSON' if column.kind == 'json' else column.kind}"


def _first_problem(*forms: HeldForm) -> HeldForm:
    return next((form for form in forms if form.problem), VARIES)


def origin_of(window: Trajectory) -> dict[str, Any] | None:
    """What `import lerobot` noted, if that made the episode."""
    origin: dict[str, Any] | None = window.metadata.get(ORIGIN)
    match origin:
        case {"fps": int(fps) | float(fps), "robot_type": str() | None, "names": dict()} if fps > 0:
            return origin
    return None


def columns_of(window: Trajectory) -> dict[FieldPath, Column]:
    """Without an imported episode's place in its old dataset, which the export gives anew."""
    old_place = PLACE_FEATURES if origin_of(window) else ()
    return {
        path: _regular(leaf)
        for path, leaf in flatten(window.steps).items()
        if is_column(leaf) and path[0] not in old_place
    }


def _regular(column: Column) -> Column:
    """A field that is ragged elsewhere may be a plain array on these steps."""
    if not isinstance(column, Ragged) or column.kind != "array":
        return column
    is_regular = column.present.all() and (column.shapes == column.shapes[0]).all()
    return column.values.reshape(len(column), *column.shapes[0]) if is_regular else column
