"""Tensors that stay on their GPU until their batch leaves, so that a step never waits for it.

The actor only queues a copy on the device. The I/O thread joins a field's copies there, moves them
through pinned memory on a stream of its own, and is the only one to wait.
"""

import sys
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from collector.trajectory import Array
from collector.trajectory.values import as_array, is_tensor

# Any other tensor is read in the call. The code below runs on "cpu" too, which is how it is tested.
DEVICE_TYPES = {"cuda"}


class DeviceCopy(NamedTuple):
    tensor: Any
    stream: Any  # on which the copy was queued


def stays_on_device(value: Any) -> bool:
    return is_tensor(value) and value.device.type in DEVICE_TYPES


def copy_of(value: Any) -> Array | DeviceCopy:
    """A private copy of an array, or of a tensor that stays on its device."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return DeviceCopy(value.detach().clone(), _streams(value.device).current_stream(value.device))


def join_on_host(copies: Sequence[Any]) -> Array:
    """These copies end to end."""
    arrays: list[Array] = []
    for device, run in groupby(copies, lambda c: type(c) is DeviceCopy and c.tensor.device):
        alike = list(run)
        arrays += [_fetch(alike, device)] if device else alike
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _fetch(copies: list[DeviceCopy], device: Any) -> Array:
    torch, streams, ours = sys.modules["torch"], _streams(device), _own_stream(device)
    for stream in {copy.stream for copy in copies}:
        ours.wait_stream(stream)
    with streams.stream(ours):
        joined = torch.cat([copy.tensor for copy in copies])
        host = torch.empty_like(joined, device="cpu", pin_memory=joined.is_cuda)
        host.copy_(joined, non_blocking=True)
        arrived = streams.Event()
        arrived.record(ours)
    arrived.synchronize()
    return as_array((), host, batch_axes=1)


def _streams(device: Any) -> Any:
    """`torch.cuda`, or `torch.cpu`, which has the same calls."""
    return getattr(sys.modules["torch"], device.type)


@cache
def _own_stream(device: Any) -> Any:
    return _streams(device).Stream(device)
