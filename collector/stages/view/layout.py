"""The default layout: returns and episodes on top, and below a tab of fields for each actor."""

from collections.abc import Callable
from functools import partial

import rerun.blueprint as rrb

from collector.display import printable
from collector.stages.view.fields import Kind

# The rest is in the recording too, one click away in the viewer's list of streams.
MAX_TABS = 8
MAX_PANELS = 16

_BODY = rrb.encodings.TextLogColumn("Body")  # the other columns would crowd it out of a panel
_text_view = partial(rrb.TextLogView, columns=rrb.TextLogColumns(text_log_columns=[_BODY]))
_VIEWS: dict[Kind, Callable[..., rrb.View]] = {
    "lines": rrb.TimeSeriesView,
    "image": rrb.Spatial2DView,
    "tensor": rrb.TensorView,
    "text": _text_view,
}


class ViewLayout:
    def __init__(self) -> None:
        self._tabs: dict[str, dict[str, rrb.View]] = {}
        self._changed = True

    def add(self, actor: str, name: str, path: str, kind: Kind) -> None:
        if actor not in self._tabs and len(self._tabs) == MAX_TABS:
            return
        panels = self._tabs.setdefault(actor, {})
        if path not in panels and len(panels) < MAX_PANELS:
            panels[path] = _VIEWS[kind](origin=path, name=printable(name, 60))
            self._changed = True

    def changed(self) -> rrb.Blueprint | None:
        """The layout, if it has grown since the last call. Sending one undoes the user's own."""
        if not self._changed:
            return None
        self._changed = False
        overview = rrb.Horizontal(
            rrb.TimeSeriesView(origin="/returns", name="returns"),
            _text_view(origin="/episodes", name="episodes"),
        )
        tabs = [
            rrb.Grid(*panels.values(), name=printable(actor, 40))
            for actor, panels in self._tabs.items()
        ]
        return rrb.Blueprint(
            rrb.Vertical(overview, rrb.Tabs(*tabs), row_shares=[1, 3]),
            rrb.TimePanel(timeline="step", state="collapsed"),
            rrb.SelectionPanel(state="collapsed"),
        )
