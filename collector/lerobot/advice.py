"""Warnings about an export that LeRobot will open, but that its user is unlikely to want."""

import re
import shlex
from collections.abc import Iterator

from collector.display import printable, quoted
from collector.lerobot.guessing import STATE
from collector.lerobot.mapping import FeaturePlan
from collector.trajectory import path_name
from collector.video.form import LEAST_SIDE

# The features that policies read, and the names of the features that may be pieces of each.
_PIECES = {
    STATE: re.compile(r"^observation\."),
    "action": re.compile(r"(?:^|[._])(?:actions?|act)(?:[._]|$)"),
}


def advice_on(features: list[FeaturePlan]) -> Iterator[str]:
    for feature in features:
        if feature.is_png_for_its_size:
            height, width, _ = feature.shape
            yield (
                f"{quoted(feature.name)} is written as PNG, which is many times larger than video, "
                f"because its images are {height} x {width}: crop them to even sides of at least "
                f"{LEAST_SIDE} pixels when you record"
            )
    names = {feature.name for feature in features}
    vectors = [each for each in features if len(each.shape) == 1 and each.dtype != "string"]
    for name, piece in _PIECES.items():
        if name not in names:
            fields = [path_name(p) for f in vectors if piece.search(f.name) for p in f.paths]
            flags = (f"--map {shlex.quote(f'{field}={name}')}" for field in fields or ["FIELD"])
            yield (
                f"the dataset has no feature {name}, which policies need: "
                f"make it with flags such as {printable(' '.join(flags))}"
            )
