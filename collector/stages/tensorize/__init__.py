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
    """What `tensorize` returns. It unpacks as a tuple.

    Attributes:
        data: The values, of shape `[events, constituents, features]`. Padding is 0.
        mask: Booleans of the same shape, true where `data` holds a real value.
        accept: A boolean for each event: its verdict.
        feature_map: `feature_map[object][feature]` lists where that feature's values are in
            `data[i].flatten()`.
    """

    data: "torch.Tensor"
    mask: "torch.Tensor"
    accept: "torch.Tensor"
    feature_map: dict[str, dict[str, list[int]]]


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
    """Pad data of varying length into fixed-size torch tensors, as `collector tensorize` does.

    ```python
    data, mask, accept, feature_map = collector.tensorize(
        "data/arrow", "tensors", sizes={"obs.enemies": 8}
    )
    ```

    An *event* is a step, or a row of Parquet. An *object*, such as `obs.enemies`, is a list of
    *constituents*, which all have the same *features*. This call needs the `torch` extra. Values
    that are clipped or overflow are reported by `warnings.warn`.

    Args:
        source: Whatever `Dataset` takes, a feed's URL, or a Parquet file or folder.
        out: The folder for the tensors, which is reused while the input and the settings stay the
            same. The tensors are mapped from it, and writing to them does not change its files.
            Without `out` they are built in memory. A feed needs one.
        sizes: For each object's name, the number of constituents to pad or clip it to. An object
            that is left out gets the length of its longest event.
        objects: The objects to stack. By default they are chosen from the data.
        exclude: What to leave out: objects, features, or `OBJECT.FEATURE`.
        accept: The field, table or column that says whether each event is accepted.
        dtype: The dtype of `data`, as numpy or torch spell it: any integer type, `float16`,
            `bfloat16`, `float64`, or `float32`, which is the default.
        like: The folder of earlier tensors, whose objects, features, sizes and dtype these take.
        workers: The number of threads. The default is one for each core, up to 4.

    Returns:
        The named tuple `(data, mask, accept, feature_map)`.

    Raises:
        UsageError: A name is unknown, a feature is not numeric, or `dtype` cannot hold an integer.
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
