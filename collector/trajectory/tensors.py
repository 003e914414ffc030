"""numpy arrays as torch tensors."""

from collector.errors import needs_extra
from collector.trajectory import Array

with needs_extra("torch"):
    import torch


def to_tensor(array: Array) -> torch.Tensor:
    """Of the same dtype, sharing the array's memory."""
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    # bfloat16 and the 8-bit floats, which torch and ml_dtypes name alike.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
