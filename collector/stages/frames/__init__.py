"""The frame cache: for each decision, the frames that came before it.

`from_videos` and `from_episodes` list their samples in a `plan`, store the frames that those need
as `pieces`, and hand both to `build`, which writes the files that `cache` reads.
"""

from collector.stages.frames.cache import FrameCache

__all__ = ["FrameCache"]
