"""Values as plain JSON, in which a release's `expected.json` says what its fixtures hold.

The writers describe what they hand to the product, and the tests describe what comes back. Old
releases have written these descriptions, so never change how a value is described.
"""

from hashlib import sha256

import numpy as np

PICTURE_SHAPE = (16, 32, 3)
_MOST_LISTED = 16  # elements of an array; a larger one is described by its digest
_LABELS = (
    *("id", "actor_id", "task_id", "group_id", "group_size", "policy_version"),
    *("last_policy_version", "interrupted", "metadata", "annotations"),
)


def picture(number):
    """Its left half has one of eight colours, which survive lossy coding, and its right is blue."""
    image = np.empty(PICTURE_SHAPE, np.uint8)
    image[:, :16] = [224 if number >> channel & 1 else 32 for channel in range(3)]
    image[:, 16:] = (32, 32, 224)
    return image


def _describe_picture(image):
    left, right = (sum(int(image[8, x, c] > 127) << c for c in range(3)) for x in (8, 24))
    return f"picture in colours {left} and {right}"


def _describe_array(array):
    if array.shape == PICTURE_SHAPE:
        return _describe_picture(array)
    shown = array.tolist() if array.size <= _MOST_LISTED else sha256(array.tobytes()).hexdigest()
    return f"{array.dtype.name}{list(array.shape)} {shown}"


def _describe_nested(value, describe_leaf):
    if isinstance(value, dict):
        return {repr(key): _describe_nested(item, describe_leaf) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [_describe_nested(item, describe_leaf) for item in value]
        return {"tuple": items, "names": list(getattr(value, "_fields", ()))}
    return describe_leaf(value)


def _describe_item(value):
    if isinstance(value, np.ndarray | np.generic):
        return _describe_array(np.asarray(value))
    if isinstance(value, list):
        return list(map(describe, value))
    return repr(value)


def describe(value):
    return _describe_nested(value, _describe_item)


def describe_steps(steps):
    """Each column is anything that gives a value for each step, such as a list."""
    return _describe_nested(steps, lambda column: [describe(column[t]) for t in range(len(column))])


def describe_episode(episode):
    labels = {name: getattr(episode, name) for name in _LABELS}
    return labels | {"steps": describe_steps(episode.steps), "final": describe(episode.final)}


def name_of(episode):
    """Ids are random, so an episode goes by its task, and by its place in a vector."""
    place = episode.metadata.get("env_index")
    return episode.task_id if place is None else f"{episode.task_id}-{place}"


def assert_described(episodes, expected):
    """They are the expected ones, each once. An expected `id` of None stands for any."""
    episodes = list(episodes)
    assert sorted(map(name_of, episodes)) == sorted(expected)
    for episode in episodes:
        want = expected[name_of(episode)]
        assert describe_episode(episode) == want | {"id": want["id"] or episode.id}
