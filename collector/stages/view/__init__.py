"""Episodes from any SOURCE, shown in Rerun."""

from collector.errors import needs_extra

with needs_extra("rerun"):
    from collector.stages.view.episodes import open_source, view

__all__ = ["open_source", "view"]
