"""The frame cache: for each decision, the frames that came before it.

`from_videos` and `from_episodes` list their samples in a `plan`, store the frames that those
need, and hand both to `build`, which writes the files that `cache` reads. `check` inspects them.

For videos, `table` reads the samples, `cells` says which frames each needs, and `extraction` gets
those from each video, by way of `video_files` and `decoding`. For episodes, `images` resizes them.
"""

from collector.stages.frames.cache import FrameCache

__all__ = ["FrameCache"]
