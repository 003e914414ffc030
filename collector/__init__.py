"""Carries reinforcement-learning trajectories from actors to learners and to disk.

The names below are the public interface, with the modules `gym`, `pettingzoo`, `sb3` and `torch`.
They load on first use, so an actor pays for none of the libraries that only readers need.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from collector.app.embedded import serve as serve
    from collector.client.asynchronous import AsyncClient as AsyncClient
    from collector.client.blocking import Client as Client
    from collector.dataset.dataset import Dataset as Dataset
    from collector.dataset.read import read as read
    from collector.dataset.shards import ShardReader as ShardReader
    from collector.errors import BudgetFull as BudgetFull
    from collector.errors import CollectorError as CollectorError
    from collector.errors import DamagedData as DamagedData
    from collector.errors import FlushTimeout as FlushTimeout
    from collector.errors import InvalidValue as InvalidValue
    from collector.errors import Refused as Refused
    from collector.errors import UsageError as UsageError
    from collector.feed.feed import subscribe as subscribe
    from collector.rerun import RerunLogger as RerunLogger
    from collector.stages.frames import FrameCache as FrameCache
    from collector.stages.shard import ShardWriter as ShardWriter
    from collector.stages.shard import shard as shard
    from collector.stages.tensorize import tensorize as tensorize
    from collector.trajectory import Ragged as Ragged
    from collector.trajectory import Trajectory as Trajectory

_HOMES = {
    "AsyncClient": "client.asynchronous",
    "BudgetFull": "errors",
    "Client": "client.blocking",
    "CollectorError": "errors",
    "DamagedData": "errors",
    "Dataset": "dataset.dataset",
    "FlushTimeout": "errors",
    "FrameCache": "stages.frames",
    "InvalidValue": "errors",
    "Ragged": "trajectory",
    "Refused": "errors",
    "RerunLogger": "rerun",
    "ShardReader": "dataset.shards",
    "ShardWriter": "stages.shard",
    "Trajectory": "trajectory",
    "UsageError": "errors",
    "read": "dataset.read",
    "serve": "app.embedded",
    "shard": "stages.shard",
    "subscribe": "feed.feed",
    "tensorize": "stages.tensorize",
}
_MODULES = ("gym", "pettingzoo", "sb3", "torch")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", *_MODULES]
