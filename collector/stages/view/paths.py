"""Users' names as Rerun entity paths. Two different lists of names never give the same path."""

from collections.abc import Iterable

import rerun as rr

from collector.display import quoted
from collector.errors import InvalidValue
from collector.limits import MAX_NAME_CHARS


def _part(name: str) -> str:
    # Rerun escapes punctuation reversibly. But it drops an empty part, keeps `__` for itself and
    # cannot take a lone surrogate, so `~` marks those three, and itself.
    try:
        name.encode()
    except UnicodeEncodeError:
        return "~u" + name.encode("unicode_escape").decode()
    return f"~{name}" if not name or name.startswith(("~", "__")) else name


def entity_path(names: Iterable[str | int]) -> str:
    """A path with one level for each name, whatever the names hold."""
    return rr.new_entity_path([_part(str(name)) for name in names])


def checked(name: str) -> str:
    if not isinstance(name, str) or len(name) > MAX_NAME_CHARS:
        raise InvalidValue(
            f"the name {quoted(name)} is not text of {MAX_NAME_CHARS} characters or fewer"
        )
    return name


def named_path(root: str, name: str) -> str:
    """`loss` goes under `root`, `train/loss` is a path of its own, and no name is `root` itself."""
    if "/" not in checked(name):
        return entity_path([root, name] if name else [root])
    return entity_path([] if name == "/" else name.removeprefix("/").split("/"))
