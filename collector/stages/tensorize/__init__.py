"""The tensorize stage: from ragged events to the fixed-size tensors that a model reads."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from collector.stages.source import Source
from collector.storage.object_store import local_path

if TYPE_CHECKING:
    import torch

    from collector.dataset.dataset import Stored


class Tensors(NamedTuple):
    data: "torch.Tensor"  # [events, constituents, features]
    mask: "torch.Tensor"  # bool, of the same shape: true where `data` holds a real value
    accept: "torch.Tensor"  # bool [events]
    feature_map: dict[str, dict[str, list[int]]]  # object, feature, places in `data[i].flatten()`


def tensorize(
    source: "Source | Stored",
    out: str | os.PathLike[str] | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
    objects: Iterable[str] = (),
    exclude: Iterable[str] = (),
    accept: str | None = None,
    dtype: Any = None,
    like: str | os.PathLike[str] | None = None,
    workers: int | None = None,
) -> Tensors:
    """Build the tensors in the folder `out`, or reuse them if nothing has changed.

        data, mask, accept, feature_map = collector.tensorize(
            "data/arrow", "tensors", sizes={"obs.enemies": 8}
        )

    The options are those of `collector tensorize`. The tensors are mapped from `out`, and writing
    to them does not change its files. With no `out` they are built in memory.
    """
    from collector.dataset.dataset import Dataset
    from collector.stages.tensorize.build import build, layout_of
    from collector.stages.tensorize.layout import TensorSettings
    from collector.trajectory.tensors import to_tensor

    settings = TensorSettings(
        sizes=sizes or {},
        objects=[objects] if isinstance(objects, str) else list(objects),
        exclude=[exclude] if isinstance(exclude, str) else list(exclude),
        accept=accept,
        dtype=None if dtype is None else _dtype_name(dtype),
        like=None if like is None else layout_of(like),
    )
    given = Source.of(source) if isinstance(source, Source | str | os.PathLike) else Dataset(source)
    built = build(given, None if out is None else local_path(out, "out"), settings, workers)
    for message in built.report["warnings"]:
        warnings.warn(message, stacklevel=2)
    data, mask, verdicts = map(to_tensor, (built.data, built.mask, built.accept))
    return Tensors(data, mask, verdicts, built.layout.feature_map())


def _dtype_name(dtype: Any) -> str:
    """Of whatever numpy or torch takes for a dtype."""
    import numpy as np

    try:
        return str(np.dtype(dtype).name)
    except (TypeError, ValueError):
        return str(dtype).removeprefix("torch.")
