"""A Stable-Baselines3 wrapper that records every episode of a `VecEnv`."""

from collector.errors import needs_extra

with needs_extra("sb3"):
    from collector.sb3.vec_env import RecordVecEnv

__all__ = ["RecordVecEnv"]
