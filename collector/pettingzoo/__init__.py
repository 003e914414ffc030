"""A PettingZoo wrapper that records an episode for each agent of a parallel environment."""

from collector.errors import needs_extra

with needs_extra("pettingzoo"):
    from collector.pettingzoo.parallel import RecordParallel as Record

__all__ = ["Record"]
