"""Going on with a vector's episodes one by one, for steps that do not fit a vector."""

from dataclasses import replace

import numpy as np

from collector.client.cells import extremes_of_range
from collector.client.episode import Episode, OpenPart
from collector.client.layout import RowLayout
from collector.client.lockfree import apply_at_once
from collector.client.shortcut import NO_PATTERN, Pattern
from collector.client.vector.parts import OpenEpisodes
from collector.client.vector.recorder import Vector
from collector.client.vector.steps import Forms
from collector.trajectory import FieldPath, nest
from collector.wire.metadata import pack_metadata, unpack_metadata


def prepare_hand_over(vector: Vector) -> None:
    """Call this before the first step of a vector that may be handed over. It ends no rollouts."""
    vector._encoder.makes_rollouts = False
    vector._encoder.integer_ranges = {}


def hand_over(vector: Vector) -> dict[int, Episode]:
    """Close `vector`, and return its open episodes by environment, with their ids and labels.

    Only the thread that records may call this. It waits for the I/O thread, not for the collector.
    """
    session, encoder = vector._session, vector._encoder
    vector._send_early()
    batch = vector._open_batch()
    session.courier.wake()
    session.budget.when(lambda: encoder.batches >= batch.number).block()
    known, episodes = encoder.episodes, {}
    pattern = Pattern(_layout(batch.forms or {}, encoder.integer_ranges or {}))
    calls = list(vector._replacing(batch, replace(batch, closed="has handed its episodes over")))
    for env in np.flatnonzero((known.steps > 0) | known.broken).tolist():
        episodes[env] = episode = Episode(session, _labels(known, env))
        if known.broken[env]:
            part = OpenPart(NO_PATTERN, dropped=True)
        else:
            part = OpenPart(pattern, int(known.parts[env]), int(known.steps[env]), uniform=False)
            episode.id = known.ids[env]
        # Without its condition: only the client's close could change an episode that is so new.
        calls += episode._replacing(episode._part, part)[1:]
    if not apply_at_once(((getattr, session, "closing"), *calls)):
        session.refuse_closed()
    return episodes


def _layout(forms: Forms, ranges: dict[FieldPath, tuple[int, int]]) -> RowLayout:
    """That of the steps that have left, so that an episode refuses what could not join them."""
    step = {p: np.zeros(form.shape, form.dtype)[()] if form else form for p, form in forms.items()}
    layout, _, _ = RowLayout().admit(nest(step), [])
    noted = {p: layout.fields[p]._replace(extremes=extremes_of_range(*ranges[p])) for p in ranges}
    return replace(layout, fields=layout.fields | noted)


def _labels(known: OpenEpisodes, env: int) -> dict[str, object]:
    given = known.labels | {"policy_version": known.latest_versions}
    labels = {key: values[env] for key, values in given.items() if values[env] is not None}
    metadata: dict[str, object] = {}
    for key in ("metadata", "own_metadata"):
        if key in labels:
            metadata |= unpack_metadata(labels.pop(key))
    return labels | {"metadata": pack_metadata(metadata | {"env_index": env})}
