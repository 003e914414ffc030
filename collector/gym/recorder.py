"""What all recording wrappers share: the client, the labels, each environment's open episode."""

import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec

from collector.client.blocking import Client
from collector.client.episode import Episode
from collector.display import quoted
from collector.errors import CollectorError, InvalidValue, UsageError
from collector.gym.optional import LeftOut
from collector.gym.spaces import describe
from collector.gym.values import copy_reward, copy_tree
from collector.trajectory import FieldPath
from collector.trajectory.labels import LABEL_NAMES
from collector.wire.metadata import pack_metadata, parse_metadata

_MAX_SPEC_CHARS = 16_384  # every episode carries it
OUTSIDE_AN_EPISODE = "a step outside an episode is not recorded: call reset"
ONE_FOR_EACH = (list, tuple, np.ndarray)  # a label of these types has an entry for each environment
_OWN_FIELDS = frozenset(("obs", "action", "reward", "terminated", "truncated", "info"))


class EpisodeLabels:
    """The labels that a user assigns to a wrapper, which checks them when a step uses them."""

    policy_version: Any = None
    """An integer that says which policy is acting. A new value applies from the next step."""
    group_id: Any = None
    """The group that an episode belongs to. An episode takes the value at its first step."""
    group_size: Any = None
    """The number of episodes in that group. An episode takes the value at its first step."""
    task_id: Any = None
    """The name of an episode's task. An episode takes the value at its first step."""


class RecordingWrapper(EpisodeLabels):
    """A deep copy or a pickle of such a wrapper leaves the recording behind.

    Planners copy an environment to look ahead, and those steps belong to no episode.
    """

    _RECORDING_STATE: ClassVar[tuple[str, ...]]  # the attributes that a copy lacks
    _is_copy = False
    _recorder: "Recorder"

    @property
    def left_out(self) -> dict[str, int]:
        """How many values could not be recorded, by field, as in `{"info.handle": 500}`.

        Only infos, and keys that a Dict space does not declare, are ever left out. After 1,000
        different fields, the rest count under `"others"`.
        """
        return {} if self._is_copy else dict(self._recorder.left_out.counts)

    def __getstate__(self) -> dict[str, Any]:
        kept = {k: v for k, v in vars(self).items() if k not in self._RECORDING_STATE}
        return kept | {"_is_copy": True}

    def __copy__(self) -> Self:
        """A shallow copy steps the same environment, so it must go on with the same episodes."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def environment_metadata(
    spec: EnvSpec | None, observation_space: Space[Any], action_space: Space[Any]
) -> dict[str, Any]:
    """The metadata that all of an environment's episodes share."""
    metadata = {
        "env_id": spec.id if spec else None,
        "observation_space": describe(observation_space, "obs"),
        "action_space": describe(action_space, "action"),
    }
    if spec:
        with suppress(TypeError, ValueError):  # it holds a class or a function
            if len(text := spec.to_json()) <= _MAX_SPEC_CHARS:
                metadata["env_spec"] = text
    return metadata


def reset_metadata(seed: Any, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """What it takes to repeat a reset. Options that are not JSON-like are left out."""
    if seed is not None:  # whether it is a legal seed is for the environment to say
        fits = isinstance(seed, int | np.integer) and -(1 << 63) <= int(seed) < 1 << 64
        seed = int(seed) if fits else str(seed)
    if options:
        with suppress(InvalidValue):
            return {"seed": seed, "options": parse_metadata(pack_metadata(options))}
    return {"seed": seed}


AUTORESET = reset_metadata(None, None)


def check_attached(names: Collection[str]) -> None:
    if taken := _OWN_FIELDS.intersection(names):
        raise InvalidValue(f"the recorder itself fills field {quoted(min(taken))}")


class Recorder:
    """One wrapper's settings and client, and an `EnvRecorder` for each of its environments."""

    def __init__(
        self,
        labels: EpisodeLabels,
        client: Client | str | None,
        environment: dict[str, Any],
        metadata: Mapping[str, Any] | None,
        infos: bool | Collection[str],
        count: int | None = None,
        *,
        lossy: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(client, Client | str | None):
            raise UsageError(f"client is a collector.Client or a URL, not {type(client).__name__}")
        if not isinstance(infos, bool | Collection | None):
            raise UsageError(f"infos is True, False or a list of keys, not {quoted(infos)}")
        if not isinstance(metadata, Mapping | None):
            raise UsageError(f"metadata is a dict, not {type(metadata).__name__}")
        if lossy and isinstance(client, Client):
            raise UsageError("this wrapper was given a client, so give lossy to that Client(...)")
        self.labels = labels
        self.metadata = {**environment, **(metadata or {})}
        pack_metadata(self.metadata)  # refuse it now, and not in the middle of a run
        self.infos = [infos] if isinstance(infos, str) else infos
        self._unseen_keys: list[str] | None = None  # of those in `infos`; None until an info comes
        self.left_out = LeftOut()
        self._owns_client = not isinstance(client, Client)
        self.client = client if isinstance(client, Client) else Client(client, lossy=lossy)
        self.env_recorders = [EnvRecorder(self, i) for i in (range(count) if count else [None])]

    def observed(self, obs: Any, info: Mapping[str, Any]) -> dict[str, Any]:
        """The fields for an observation, already copied, and the info that came with it."""
        if not self.infos:
            return {"obs": obs}
        if self.infos is not True:
            given = info if isinstance(info, Mapping) else {}
            info = {key: given[key] for key in self.infos if key in given}
            if self._unseen_keys != []:
                self._unseen_keys = [k for k in self._unseen_keys or self.infos if k not in info]
        try:
            return {"obs": obs, "info": copy_tree(("info",), info, self.left_out.note)}
        except InvalidValue as error:  # it is no dict
            self.left_out.note(("info",), error)
            return {"obs": obs}

    def label(self, name: str) -> Any:
        """A vector's label, which is one value or has an entry for each environment."""
        label, count = getattr(self.labels, name), len(self.env_recorders)
        if isinstance(label, np.ndarray) and not label.ndim:
            return label.item()
        if isinstance(label, ONE_FOR_EACH) and len(label) != count:
            raise InvalidValue(f"{name} is one value, or one for each of {count} environments")
        return label

    def interrupt_all(self) -> None:
        """A step went unrecorded, so no open episode may go on as if it were whole."""
        for env_recorder in self.env_recorders:
            with suppress(CollectorError):  # the error that led here says more
                env_recorder.interrupt()

    def close(self) -> None:
        try:
            for env_recorder in self.env_recorders:
                env_recorder.interrupt()
        finally:
            if self._owns_client:
                self.client.close()
        if unseen := self._unseen_keys:
            self._unseen_keys = []
            warnings.warn(
                f"infos lists {', '.join(map(quoted, unseen))}, which no info had: check the "
                "spelling, or pass infos=True to record every key",
                stacklevel=3,
            )


class EnvRecorder:
    """One environment's episodes. One opens at its first step, so a bare reset stores nothing."""

    def __init__(self, recorder: Recorder, index: int | None) -> None:
        self._recorder = recorder
        self._index = index
        self._episode: Episode | None = None
        # What the next action acts on. None until a reset.
        self._observed: dict[str, Any] | None = None
        self._reset: Mapping[str, Any] = {}
        self._steps = 0  # in the episode, when `_observed` was set
        self._next: dict[str, Any] | None = None  # what the step that is being recorded led to
        self._info_fields: set[FieldPath] = set()  # that the episode's steps have had
        self._version: Any = None  # the `policy_version` that the episode was last given

    def begin(
        self, observed: dict[str, Any], reset: Mapping[str, Any], episode: Episode | None = None
    ) -> None:
        """Note a reset, or go on with `episode`, whose latest step led to `observed`."""
        self.interrupt()
        self._steps, self._version = (
            (len(episode), episode.policy_version) if episode else (0, None)
        )
        self._observed, self._reset, self._episode = observed, reset, episode

    def step(
        self,
        action: Any,
        reward: Any,
        terminated: bool,
        truncated: bool,
        observed: dict[str, Any],
        attached: Mapping[str, Any],
    ) -> None:
        episode, acted_on = self._episode, self._observed  # a signal handler may clear them
        if acted_on is None:
            warnings.warn(OUTSIDE_AN_EPISODE, stacklevel=3)
            return
        version = self._label("policy_version")
        if episode is None:
            self._steps, self._info_fields = 0, set()
            episode = self._episode = self._open()
        elif version is not self._version:
            episode.policy_version = version
        self._version = version
        if type(reward) is not float:
            reward = copy_reward(reward)
        self._next = observed
        fields = {
            "obs": acted_on["obs"],
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
        }
        if attached:
            fields |= attached
        if "info" in acted_on:
            fields = acted_on | fields
            self._recorder.left_out.limit_infos(fields, self._info_fields)
        try:
            episode.step(**fields)
        except InvalidValue:
            self._record(episode.step, fields)
        self._observed = observed
        self._steps += 1
        if terminated or truncated:
            self._record(episode.end, observed)
            self._episode = self._observed = None

    def _record(self, call: Callable[..., object], fields: dict[str, Any]) -> None:
        """Make the call with these fields, less any optional values that it refuses."""
        while True:
            try:
                call(**fields)
                return
            except InvalidValue as error:
                metadata = {**self._reset, **self._recorder.metadata}
                if not self._recorder.left_out.remove_refused(fields, error, metadata):
                    raise

    def interrupt(self) -> None:
        """This may come in the middle of `step`, from a signal handler or after Ctrl-C."""
        episode, observed = self._episode, self._observed
        try:
            if episode is not None:
                if steps := len(episode):
                    with suppress(InvalidValue):
                        final = self._next if steps > self._steps else observed
                        self._record(episode.interrupt, final or {})
                episode.interrupt()  # if it has no step, or that observation was refused
        finally:
            self._episode = self._observed = None

    def _open(self) -> Episode:
        recorder = self._recorder
        metadata = {**self._reset, **recorder.metadata}
        if self._index is not None:
            metadata["env_index"] = self._index
        labels = {name: self._label(name) for name in LABEL_NAMES}
        return recorder.client.episode(metadata=metadata, **labels)

    def _label(self, name: str) -> Any:
        """This environment's share of the label, as it stands now."""
        if self._index is None:
            return getattr(self._recorder.labels, name)
        label = self._recorder.label(name)
        return label[self._index] if isinstance(label, ONE_FOR_EACH) else label
