"""Gymnasium wrappers that record every episode, and change nothing that the environment returns."""

from collector.errors import needs_extra

with needs_extra("gym"):
    from collector.gym.single import Record
    from collector.gym.vector import RecordVector

__all__ = ["Record", "RecordVector"]
