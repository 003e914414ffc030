"""Ids for episodes that come from other tools."""

import numpy as np
import xxhash

from collector.trajectory import Ragged, Trajectory, flatten
from collector.wire.codec import as_column

_NAME_CHARS = 200


def content_id(name: str, episode: Trajectory) -> str:
    """`name` and a digest of the actor and values: the same wherever the source was moved.

    A name alone would take a rebuilt dataset for one that is already imported. Stored ids are
    compared with this one, so what goes into the digest must never change.
    """
    digest = xxhash.xxh3_64(f"{name}\0{episode.actor_id}\0".encode(errors="replace"))
    final = {path: as_column(value) for path, value in flatten(episode.final).items()}
    for leaves in (flatten(episode.steps), final):
        for path in sorted(leaves, key=repr):
            leaf = leaves[path]
            arrays = (
                [leaf.present, leaf.shapes, leaf.values] if isinstance(leaf, Ragged) else [leaf]
            )
            digest.update(repr(path).encode())
            for array in arrays:
                if isinstance(array, np.ndarray):
                    digest.update(f"{array.dtype.name}{array.shape}".encode())
                    digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return f"{name[:_NAME_CHARS].encode(errors='replace').decode()}-{digest.hexdigest()}"
