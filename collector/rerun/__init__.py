"""Logging to Rerun. The collector's own process never loads this package."""

from collector.errors import needs_extra

with needs_extra("rerun"):
    from collector.rerun.logger import RerunLogger, VideoStream

__all__ = ["RerunLogger", "VideoStream"]
