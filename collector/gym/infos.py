"""Which environment of a vector, and which of its episodes, each info belongs to."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from collector.gym.values import entries_of

# What Gymnasium's `RecordEpisodeStatistics` reports, under a key of the user's choice.
_STATISTICS = {"r", "l", "t"}


def split_infos(infos: Any, count: int) -> list[dict[Any, Any]]:
    """Each environment's share of a vector's infos, where `_key` says which of them have `key`."""
    if isinstance(infos, list):  # from `DictInfoToList`
        return [dict(info) for info in infos]
    masks = {name: infos[name] for key in infos if _is_mask(infos.get(name := f"_{key}"), count)}
    shares: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key, batch in infos.items():
        mask = masks.get(f"_{key}")
        if mask is None and key in masks:
            continue
        is_nested = isinstance(batch, Mapping)
        entries = split_infos(batch, count) if is_nested else entries_of(batch, count)
        for index in range(count):
            if mask is None or mask[index]:
                shares[index][key] = entries[index]
    return shares


def _is_mask(value: Any, count: int) -> bool:
    if isinstance(value, list | tuple):
        return len(value) == count and all(isinstance(flag, int | np.bool_) for flag in value)
    return getattr(value, "shape", None) == (count,)


def take_final_info(info: dict[Any, Any]) -> dict[Any, Any]:
    """Take out of `info` what describes the episode that ended in a same-step reset.

    The rest came with the reset. A wrapper around the vector cannot reach `final_info`, so it puts
    the ended episode's statistics beside that.
    """
    info.pop("final_obs", None)
    final = info.pop("final_info", None)
    statistics = [k for k, v in info.items() if isinstance(v, dict) and v.keys() == _STATISTICS]
    return {**(final if isinstance(final, Mapping) else {}), **{k: info.pop(k) for k in statistics}}


def final_obs_of(infos: Any, index: int) -> Any:
    """One environment's last observation before a same-step reset, or None."""
    if isinstance(infos, list):
        return infos[index].get("final_obs")
    return _entry(infos["final_obs"], index) if "final_obs" in infos else None


def _entry(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _entry(item, index) for key, item in batch.items()}
    return batch[index]
