"""Episodes from any SOURCE, shown in Rerun.

`episodes` draws them. The other modules also serve `collector.RerunLogger`: `values` converts what
is logged, `recording` takes it to files or memory, and `viewer` to a viewer.
"""

from collector.errors import needs_extra

with needs_extra("rerun"):
    from collector.stages.view.episodes import open_source, view

__all__ = ["open_source", "view"]
