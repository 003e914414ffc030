"""Records a vector environment's episodes all at once, for as long as its values are arrays."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from collector.client.values import check_version
from collector.client.vector.handover import hand_over, prepare_hand_over
from collector.client.vector.labels import check_metadata_size, checked_label
from collector.client.vector.recorder import Vector
from collector.errors import InvalidValue
from collector.gym.recorder import AUTORESET, ONE_FOR_EACH, OUTSIDE_AN_EPISODE, Recorder
from collector.gym.values import split
from collector.trajectory import Array, FieldPath, flatten, nest
from collector.trajectory.labels import LABEL_NAMES
from collector.wire.metadata import pack_metadata


class _Moment(NamedTuple):
    """The environments between two calls."""

    vector: Vector
    rows: int  # that the vector has recorded by then
    observed: dict[str, Any]  # what the next actions act on
    is_live: Array  # it has been reset since its last episode ended
    is_fresh: Array  # and has taken no step since
    resets: dict[int, dict[str, Any]]  # the metadata of a fresh one, unless that is `AUTORESET`


class ArrayRecorder:
    """The fast path: one `Vector` does the work of all the `EnvRecorder`s of `recorder`.

    At the first value that does not fit a vector, it hands the open episodes over to them, for
    good. From then on `begin` and `step` return False, and the caller uses the `EnvRecorder`s.
    """

    def __init__(self, recorder: Recorder, *, is_in_use: bool) -> None:
        self._recorder, self._count = recorder, len(recorder.env_recorders)
        self._metadata = pack_metadata({**AUTORESET, **recorder.metadata})
        self._is_in_use = is_in_use
        # Before and after the latest step. An interruption may have come before it was recorded.
        self._moments: tuple[_Moment, _Moment] | None = None
        self._each_version: tuple[list[Any], Array | None] = [], None  # as given, and checked

    def begin(self, obs: Any, resets: dict[int, dict[str, Any]]) -> bool:
        """Note a reset of the environments that `resets` has the metadata for."""
        mask = np.zeros(self._count, bool)
        mask[list(resets)] = True
        if mask.all():
            self.interrupt()
        if not self._is_in_use:
            return False
        observed, resets = {"obs": obs}, {i: r for i, r in resets.items() if r != AUTORESET}
        if (now := self._now()) is None:
            vector = self._recorder.client.vector(self._count)
            prepare_hand_over(vector)
            now = _Moment(vector, 0, observed, mask, mask, {})
        try:
            observed = _merged(mask, observed, now.observed)
            self._interrupt(now, mask)
        except InvalidValue:
            return self._hand_over(now)
        resets |= {index: reset for index, reset in now.resets.items() if not mask[index]}
        new = _Moment(
            now.vector, now.rows, observed, now.is_live | mask, now.is_fresh | mask, resets
        )
        self._moments = new, new
        return True

    def step(
        self,
        fields: dict[str, Any],
        attached: dict[str, Any],
        obs: Any,
        ended: Array,
        was_reset: Array,
        finals: dict[int, dict[str, Any]] | None,
    ) -> bool:
        """Record a step of every environment that is in an episode.

        `was_reset` marks the environments for which this call was an autoreset, and no step.
        `finals` is None unless the vector resets in the same step. Then it has the last observation
        of each environment that has `ended`.
        """
        if not self._is_in_use:
            return False
        now = self._now()
        if not (was_reset if now is None else was_reset | now.is_live).all():
            warnings.warn(OUTSIDE_AN_EPISODE, stacklevel=3)
        restarted = was_reset if finals is None else was_reset | ended
        if now is None:
            return self.begin(obs, dict.fromkeys(np.flatnonzero(restarted).tolist(), AUTORESET))
        if attached and list in map(type, flatten(attached).values()):
            return self._hand_over(now)  # a vector would give all the entries one dtype
        active, observed = now.is_live & ~was_reset, {"obs": obs}
        after = _Moment(
            now.vector, now.rows + 1, observed, active & ~ended | restarted, restarted, {}
        )
        try:
            final = observed if finals is None else _scattered(finals, self._count)
            labels = self._labels(now, active & now.is_fresh)
            self._moments = now, after
            now.vector._record(
                now.observed | fields | attached, ended, final, active, (self._count,), None, labels
            )
        except InvalidValue:
            return self._hand_over(now)
        return True

    def interrupt(self) -> None:
        """This may come in the middle of `step`, from a signal handler or after Ctrl-C."""
        if now := self._now():
            try:
                self._interrupt(now, now.is_live)
            except InvalidValue:
                self._hand_over(now)
            finally:
                now.vector.close()
                self._moments = None

    def _now(self) -> _Moment | None:
        """The moment after the latest step that the vector has really recorded."""
        if (moments := self._moments) is None:
            return None
        before, after = moments
        return after if after.vector._batch.rollout_rows == after.rows else before

    def _interrupt(self, now: _Moment, mask: Array) -> None:
        is_open = mask & now.is_live & ~now.is_fresh
        if is_open.any() and not now.vector._batch.closed:
            now.vector._interrupt(is_open, now.observed)

    def _labels(self, now: _Moment, begins: Array) -> dict[str, Any]:
        """The version of this step's policy, and the labels of the episodes that it begins."""
        labels: dict[str, Any] = {"metadata": self._metadata}
        if (version := self._version()) is not None:
            labels["policy_version"] = version
        if not begins.any():
            return labels
        recorder = self._recorder
        for name in LABEL_NAMES:
            if name == "policy_version" or (label := recorder.label(name)) is None:
                continue
            if isinstance(label, ONE_FOR_EACH):
                labels[name] = np.empty(self._count, object)
                for index in np.flatnonzero(begins).tolist():
                    labels[name][index] = checked_label(name, label[index])
            else:
                labels[name] = checked_label(name, label)
        if now.resets:
            labels["own_metadata"] = own = np.empty(self._count, object)
            for index, reset in now.resets.items():
                own[index] = pack_metadata(
                    {k: reset[k] for k in reset if k not in recorder.metadata}
                )
                check_metadata_size(len(self._metadata) + len(own[index]))
        check_metadata_size(len(self._metadata))
        return labels

    def _version(self) -> int | Array | None:
        """This runs at every step, so a list is checked only when it has changed."""
        label = self._recorder.label("policy_version")
        if not isinstance(label, ONE_FOR_EACH):
            return check_version(label)
        if (given := np.asarray(label, object).tolist()) != self._each_version[0]:
            self._each_version = given, np.array(list(map(check_version, given)), object)
        return self._each_version[1]

    def _hand_over(self, now: _Moment) -> bool:
        episodes = hand_over(now.vector)
        observed = split(now.observed, self._count)
        for index in np.flatnonzero(now.is_live).tolist():
            reset = now.resets.get(index, AUTORESET)
            self._recorder.env_recorders[index].begin(observed[index], reset, episodes.get(index))
        self._is_in_use, self._moments = False, None
        return False


def _merged(mask: Array, new: dict[str, Any], old: dict[str, Any]) -> dict[str, Any]:
    """Rows of `new` where `mask` is true, and else of `old`. It changes the arrays of `new`."""
    if new is not old:
        ours, theirs = flatten(new), flatten(old)
        _check_alike([ours, theirs])
        for path, array in ours.items():
            if isinstance(array, np.ndarray):
                array[~mask] = theirs[path][~mask]
    return new


def _check_alike(observations: list[dict[FieldPath, Any]]) -> None:
    """Keys outside the space may come and go, and hold anything."""
    first = observations[0]
    if any(other.keys() != first.keys() for other in observations):
        raise InvalidValue("the observations differ in their keys")
    for path, leaf in first.items():
        if isinstance(leaf, np.ndarray):
            form = leaf.dtype, leaf.shape
            others = (other[path] for other in observations)
            if not all(type(o) is np.ndarray and (o.dtype, o.shape) == form for o in others):
                raise InvalidValue("the observations differ in their dtypes or shapes")
        elif not isinstance(leaf, dict | tuple):
            raise InvalidValue("the observations are not all arrays")


def _scattered(rows: dict[int, dict[str, Any]], count: int) -> dict[str, Any] | None:
    """Arrays for all environments, of which only these rows are filled."""
    if not rows:
        return None
    flat = list(map(flatten, rows.values()))
    _check_alike(flat)
    arrays = flat[0].copy()
    for path, first in flat[0].items():
        if isinstance(first, np.ndarray):
            arrays[path] = np.empty((count, *first.shape), first.dtype)
            arrays[path][list(rows)] = [row[path] for row in flat]
    return nest(arrays)
