"""Which fields become which features, and what is left out so that all episodes fit them.

Where episodes disagree on a field, one of the two must go. A policy needs its observations and
actions, so for those the episodes that differ from most are left out. Any other field is left out
itself.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from collector.display import quoted
from collector.errors import UsageError
from collector.lerobot.guessing import guess_names
from collector.lerobot.names import TASK
from collector.lerobot.survey import (
    LACKING,
    LEAST_CAMERA_SIDE,
    VARIES,
    FieldSurvey,
    HeldForm,
    SurveyedEpisode,
)
from collector.trajectory import FieldPath, path_name
from collector.trajectory.dtypes import UINT8, DType
from collector.trajectory.name_choice import nearest_hint
from collector.video.form import LEAST_SIDE, ImageForm, is_image_shape

LEFT_OUT_BY_MAP = "--map leaves it out"
_FOR_A_POLICY = ("observation", "action")


class FeaturePlan(NamedTuple):
    """A feature of the dataset, and the fields that it is made of, side by side."""

    name: str
    paths: tuple[FieldPath, ...]
    dtype: str  # LeRobot's: that of numpy, or "string", "image" or "video"
    shape: tuple[int, ...]
    is_png_for_its_size: bool = False  # a camera that would otherwise be video

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("image", "video")


@dataclass
class FeatureMap:
    """What an export writes, and what it leaves out."""

    features: list[FeaturePlan]
    task: FieldPath | None  # the field that has each step's task
    left_out: dict[str, str]  # fields, with the reason
    skipped: dict[SurveyedEpisode, str]  # episodes, with the reason


def map_features(survey: FieldSurvey, given: Mapping[str, str], lossless: bool) -> FeatureMap:
    """`given` is what `--map` says: a feature's name for a field, or "" to leave it out."""
    episodes = Counter(survey.episodes.values())
    counts: dict[FieldPath, Counter[HeldForm]] = defaultdict(Counter)
    for episode, count in episodes.items():
        for path, form in episode.forms:
            counts[path][form] += count
    chosen = _chosen_names(list(counts), given)
    forms: dict[FieldPath, HeldForm] = {}
    left_out: dict[FieldPath, str] = {}
    for path, each in counts.items():
        form, reason = _usual_form(each, episodes.total())
        if reason and chosen.get(path):
            raise UsageError(f"--map: LeRobot cannot hold {quoted(path_name(path))}: {reason}")
        if reason or chosen.get(path) == "":
            left_out[path] = reason if path not in chosen else LEFT_OUT_BY_MAP
        else:
            forms[path] = form
    unnamed = {p: None if f.is_text else f.shape for p, f in forms.items() if p not in chosen}
    cameras = {path for path in unnamed if _is_camera(survey, path, forms[path], path_name(path))}
    names = chosen | guess_names(unnamed, cameras, survey.imported, chosen.values())

    needed = {p for p in forms if p in chosen or names[p].partition(".")[0] in _FOR_A_POLICY}
    skipped = {e: why for e in episodes if (why := _misfit(e, forms, needed))}
    kept = [episode for episode in episodes if episode not in skipped]
    for episode in kept:
        own = dict(episode.forms)
        for path in forms.keys() - left_out.keys():
            if (form := own.get(path, LACKING)) != forms[path]:
                left_out[path] = form.problem or VARIES.problem
    paths_of: dict[str, list[FieldPath]] = defaultdict(list)
    for path, name in names.items():
        if path not in left_out:
            paths_of[name].append(path)
    features = [_feature(survey, name, tuple(paths), forms) for name, paths in paths_of.items()]
    features = [_as_camera(survey, each, forms, kept if lossless else []) for each in features]
    task = next((each for each in features if each.name == TASK), None)
    if task and task.dtype != "string":
        raise UsageError(f"--map: {TASK} takes text, and {quoted(path_name(task.paths[0]))} is not")
    return FeatureMap(
        [each for each in features if each is not task],
        task.paths[0] if task else None,
        {path_name(path): reason for path, reason in left_out.items()},
        skipped,
    )


def _chosen_names(paths: list[FieldPath], given: Mapping[str, str]) -> dict[FieldPath, str]:
    """In the order of `--map`. A name covers the fields below it, and the longest name wins."""
    named_by: dict[FieldPath, str] = {}
    for field in given:
        covered = [path for path in paths if f"{path_name(path)}.".startswith(f"{field}.")]
        if not covered:
            hint = nearest_hint(field, paths)
            raise UsageError(f"--map: there is no field {quoted(field)}{hint}")
        for path in covered:
            if len(field) > len(named_by.get(path, "")):
                named_by[path] = field
    in_order = sorted(named_by, key=lambda path: list(given).index(named_by[path]))
    return {path: given[named_by[path]] for path in in_order}


def _usual_form(counts: Counter[HeldForm], episodes: int) -> tuple[HeldForm, str]:
    """The form that at least half of the episodes have, or else why there is none."""
    form, count = max(counts.items(), key=lambda item: (not item[0].problem, item[1]))
    if not form.problem and 2 * count >= episodes:
        return form, ""
    if 2 * counts.total() < episodes:
        return form, "most episodes lack it"
    return form, counts.most_common(1)[0][0].problem or VARIES.problem


def _misfit(
    episode: SurveyedEpisode, forms: Mapping[FieldPath, HeldForm], needed: set[FieldPath]
) -> str | None:
    """Why the episode must be left out, if a needed field differs from its usual form."""
    own = dict(episode.forms)
    for path, usual in forms.items():
        if path in needed and (form := own.get(path, LACKING)) != usual:
            return f"{quoted(path_name(path))}: {form.problem or 'it has another shape than most'}"
    return None


def _feature(
    survey: FieldSurvey,
    name: str,
    paths: tuple[FieldPath, ...],
    forms: Mapping[FieldPath, HeldForm],
) -> FeaturePlan:
    own = [forms[path] for path in paths]
    if len(own) > 1 and any(form.is_text or len(form.shape) > 1 for form in own):
        fields = quoted(list(map(path_name, paths)))
        raise UsageError(f"--map: only numbers and vectors join into one feature, and not {fields}")
    if own[0].is_text:
        return FeaturePlan(name, paths, "string", (1,))
    dtype = np.result_type(*(_widened(each) for path in paths for each in survey.dtypes[path]))
    shape = own[0].shape if len(own) == 1 else (sum(math.prod(form.shape) for form in own),)
    return FeaturePlan(name, paths, dtype.name, shape or (1,))


def _widened(dtype: DType) -> DType:
    """Floats of under 32 bits become float32, which holds them exactly."""
    return dtype if dtype.kind in "biu" or dtype.itemsize >= 4 else np.dtype(np.float32)


def _is_camera(survey: FieldSurvey, path: FieldPath, form: HeldForm, name: str) -> bool:
    if not is_image_shape(form.shape) or survey.dtypes[path] != {UINT8}:
        return False
    is_large = min(ImageForm("", form.shape).size) >= LEAST_CAMERA_SIDE
    return is_large or path in survey.lossy or name.startswith("observation.image")


def _as_camera(
    survey: FieldSurvey,
    feature: FeaturePlan,
    forms: Mapping[FieldPath, HeldForm],
    exact: list[SurveyedEpisode],
) -> FeaturePlan:
    """The feature as video or images, if it is a camera. `exact` episodes must lose nothing."""
    path = feature.paths[0]
    if not _is_camera(survey, path, forms[path], feature.name):
        return feature
    form = ImageForm("", feature.shape)
    is_grey = form.pixel_format == "gray"
    may_be_mask = is_grey and path not in survey.lossy  # or depth
    suits_video = not may_be_mask and all(path in dict(episode.copies) for episode in exact)
    needs_padding = any(side < LEAST_SIDE or side % 2 for side in form.size)
    if suits_video and not needs_padding:
        return feature._replace(dtype="video", shape=(*form.size, 3))
    shape = (*form.size, 1 if is_grey else 3)
    return feature._replace(dtype="image", shape=shape, is_png_for_its_size=suits_video)
