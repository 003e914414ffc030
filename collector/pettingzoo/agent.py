"""One agent's episode, from the step at which it joins a match until it leaves."""

from collections.abc import Hashable, Mapping
from typing import Any

from gymnasium import Space

from collector.errors import InvalidValue
from collector.gym.recorder import EnvRecorder, Recorder, environment_metadata
from collector.gym.values import copier
from collector.wire.metadata import pack_metadata


class AgentSpaces:
    """How to copy an agent's values, and what its episodes' metadata says of their spaces."""

    def __init__(self, obs_space: Space[Any], action_space: Space[Any]) -> None:
        self.spaces = obs_space, action_space
        self.metadata = environment_metadata(None, obs_space, action_space)
        self.copy_obs, self.copy_action = copier(obs_space), copier(action_space)


class AgentRecorder(EnvRecorder):
    """Records one episode. An agent that comes back gets a new recorder."""

    def __init__(
        self, recorder: Recorder, agent: Hashable, spaces: AgentSpaces, group: Mapping[str, Any]
    ) -> None:
        """The match fills `group` with its labels, before the episode's first step."""
        super().__init__(recorder, None)
        self.spaces, self._agent, self._group = spaces, agent, group

    @property
    def has_steps(self) -> bool:
        return bool((episode := self._episode) and len(episode))

    def state_group_size(self, size: int) -> None:
        """A whole episode has the `group_size` of its last part, which has yet to leave."""
        if episode := self._episode:
            episode._labels = {**episode._labels, "group_size": size}

    def _label(self, name: str) -> Any:
        if name in self._group:
            return self._group[name]
        return share_of(super()._label(name), self._agent)


def share_of(value: Any, agent: Hashable) -> Any:
    """An agent's share of one value for all the agents, or of a dict by agent."""
    return value.get(agent) if isinstance(value, Mapping) else value


def id_in_metadata(agent: Hashable) -> Any:
    """The id itself if metadata can hold it, and otherwise its text; a tuple's item by item."""
    if isinstance(agent, tuple):
        return list(map(id_in_metadata, agent))
    try:
        pack_metadata({"agent": agent})
    except InvalidValue:
        return str(agent)
    return agent
