"""The frame cache: for each decision, the frames that came before it.

`from_videos` and `from_episodes` list their samples in a `plan`, store the frames that those
need, and hand both to `build`, which writes the files that `cache` reads. `check` inspects them,
and `contact_sheet` draws them.

For videos, `table` reads the rows, with `csv_labels` and `vector_labels` for their types.
`video_rows` finds each row's videos, time and episode, and `video_plan` keeps those. `cells` says
which frames a sample needs, and `extraction` gets them from each video, by way of
`collector.video`. For episodes, `images` resizes the frames.
"""

from collector.stages.frames.cache import FrameCache

__all__ = ["FrameCache"]
