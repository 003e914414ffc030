"""LeRobot's name for a field, from `--map` or from the names that people usually give."""

import re
from collections.abc import Iterable, Mapping

from collector.display import quoted
from collector.errors import UsageError
from collector.lerobot.names import PLACE_FEATURES, TASK
from collector.trajectory import FieldPath, path_name

STATE = "observation.state"
_NAME_BYTES = 200  # a camera's name is that of a folder
_NOT_IN_NAME = re.compile(r"[/\\\x00-\x1f\ud800-\udfff]|^\.")
_OBSERVATION = re.compile(r"^(?:obs|observations?)(?:\.|$)")
_IMAGES = re.compile(r"(?:images?|pixels|rgb|cameras?)(?:\.|$)")
_STATES = ("", "state", "agent_pos", "qpos", "joint_pos", "proprio", "observation")  # best first
_USUAL = {
    "actions": "action",
    "act": "action",
    "reward": "next.reward",
    "rewards": "next.reward",
    "terminated": "next.done",
    "done": "next.done",
    "truncated": "next.truncated",
    "success": "next.success",
    "is_success": "next.success",
}


def parse_map(pairs: Iterable[str]) -> dict[str, str]:
    """From the texts after `--map`. An empty feature leaves its field out."""
    given: dict[str, str] = {}
    for pair in pairs:
        field, _, feature = map(str.strip, pair.rpartition("="))
        if not field:
            raise UsageError(f"--map takes FIELD=FEATURE, such as obs={STATE}, not {quoted(pair)}")
        if feature in PLACE_FEATURES:
            raise UsageError(f"--map {quoted(pair)}: LeRobot keeps the name {feature} for itself")
        if feature != _usable(feature):
            raise UsageError(
                f"--map {quoted(pair)}: a feature's name has at most {_NAME_BYTES} bytes, "
                "no slash or control character, and no dot at its start"
            )
        if given.setdefault(field, feature) != feature:
            raise UsageError(f"--map names the field {quoted(field)} twice")
    return given


def guess_names(
    shapes: Mapping[FieldPath, tuple[int, ...] | None],
    cameras: set[FieldPath],
    imported: set[FieldPath],
    taken: Iterable[str],
) -> dict[FieldPath, str]:
    """A different name for each field, and none that is `taken`. Text has None for its shape."""
    used = {*taken, *PLACE_FEATURES}
    names: dict[FieldPath, str] = {}

    def give(path: FieldPath, *choices: str) -> None:
        free = (name for name in map(_usable, choices) if name and name not in used)
        fitting = (name for name in free if name != TASK or shapes[path] is None)
        if path not in names and (name := next(fitting, None)):
            used.add(names.setdefault(path, name))

    for path in shapes:
        name = path_name(path)
        is_theirs = name.startswith(("observation.", "next.")) or name == "action"
        if is_theirs or path in imported:
            give(path, name)
    vectors = [path for path, shape in shapes.items() if shape and len(shape) == 1]
    for path in _likely_states(vectors):
        give(path, STATE)
    for path in shapes:
        name = path_name(path)
        give(path, *_usual_names(name, path in cameras), name, f"recorded.{name}")
        if path not in names:
            raise UsageError(f"two fields would both be called {quoted(name)}: rename one by --map")
    return names


def _likely_states(vectors: list[FieldPath]) -> list[FieldPath]:
    """Those with a usual name, and then the observation's only vector."""
    short = {_OBSERVATION.sub("", path_name(path)): path for path in vectors}
    observed = [path for path in vectors if _OBSERVATION.match(path_name(path))]
    return [short[name] for name in _STATES if name in short] + observed * (len(observed) == 1)


def _usual_names(name: str, is_camera: bool) -> list[str]:
    observed = _OBSERVATION.match(name)
    rest = name[observed.end() :] if observed else name
    if is_camera:
        camera = rest[images.end() :] if (images := _IMAGES.match(rest)) else rest
        short = f"observation.images.{camera}" if camera else "observation.image"
        return [short, f"observation.images.{name}"]
    if observed:
        return [f"observation.{rest}" if rest else STATE]
    return [_USUAL.get(name, name)]


def _usable(name: str) -> str:
    return _NOT_IN_NAME.sub("_", name).encode()[:_NAME_BYTES].decode(errors="ignore")
