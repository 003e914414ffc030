"""A match: the steps from a reset until no agent is left, with an episode for each agent.

- An episode begins when `env.agents` first lists its agent. It ends at the agent's termination or
  truncation, and is interrupted if the agent goes from the list with neither.
- An agent that has ended and is still listed has come back, unless the next step ends it again.
  Some environments never shorten the list, and repeat the flags instead.
- Agents may join at any step, so the number of episodes is known only when the match is over. Those
  that end then state it as their `group_size`. Readers need it from only one member of a group.
"""

import uuid
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from collector.gym.recorder import Recorder
from collector.gym.values import copy_array
from collector.pettingzoo.agent import AgentRecorder, AgentSpaces, id_in_metadata, share_of

ByAgent: TypeAlias = Mapping[Hashable, Any]


class StepOutcome(NamedTuple):
    """What a step or a reset returned, and the agents that the environment listed after it."""

    agents: Mapping[Hashable, None]  # a set that keeps its order
    obs: ByAgent
    rewards: ByAgent
    terminations: ByAgent
    truncations: ByAgent
    infos: ByAgent

    def flags(self, agent: Hashable) -> tuple[bool, bool]:
        return bool(self.terminations.get(agent)), bool(self.truncations.get(agent))

    def goes_on(self, agent: Hashable) -> bool:
        return agent in self.agents and not any(self.flags(agent))


class Match:
    """Records one match, by the rules at the top of this module.

    A signal handler may call `interrupt` at any point, so loops go over a copy of the players.
    """

    def __init__(
        self,
        recorder: Recorder,
        spaces_of: Callable[[Hashable], AgentSpaces],
        reset: Mapping[str, Any],
    ) -> None:
        self._recorder, self._spaces_of = recorder, spaces_of
        self._id = uuid.uuid4().hex
        self._metadata = {**reset, "match_id": self._id}
        self._players: dict[Hashable, AgentRecorder] = {}
        self._just_ended: set[Hashable] = set()  # players that may not really have come back
        self._group: dict[str, Any] = {}  # the labels that every episode gets
        self._counts_episodes = False
        self._steps = 0
        self._is_in_step = False
        self.episodes = 0  # that have a step
        self.is_over = False

    def admit(self, outcome: StepOutcome) -> None:
        """Begin an episode for each listed agent that has none."""
        for agent in outcome.agents:
            if agent in self._players:
                continue
            spaces = self._spaces_of(agent)
            metadata = {**self._metadata, **spaces.metadata}
            metadata |= {"agent": id_in_metadata(agent), "match_step": self._steps}
            if not outcome.goes_on(agent):
                self._just_ended.add(agent)
            elif agent in outcome.rewards and np.any(reward := copy_array(outcome.rewards[agent])):
                metadata["join_reward"] = reward.astype(np.float64).tolist()  # no step can hold it
            player = AgentRecorder(self._recorder, agent, spaces, self._group)
            player.begin(self._observed(player, agent, outcome), metadata)
            self._players[agent] = player

    def copy_actions(self, actions: ByAgent) -> ByAgent:
        return {
            agent: player.spaces.copy_action(action)
            for agent, player in self._players.copy().items()
            if (action := actions.get(agent)) is not None
        }

    def step(self, actions: ByAgent, attached: Mapping[str, Any], outcome: StepOutcome) -> None:
        self._is_in_step = True
        while self._just_ended:
            agent = self._just_ended.pop()
            if not outcome.goes_on(agent):
                self._players.pop(agent, None)
        if self._players and not self._group:
            self._take_group_labels()
        self._steps += 1
        self.episodes += sum(not player.has_steps for player in self._players.copy().values())
        if self.episodes and not any(map(outcome.goes_on, outcome.agents)):
            self.is_over = True
            self._state_size()
        for agent, player in self._players.copy().items():
            observed, flags = self._observed(player, agent, outcome), outcome.flags(agent)
            own = {name: share_of(value, agent) for name, value in attached.items()}
            own = {name: value for name, value in own.items() if value is not None}
            player.step(actions.get(agent), outcome.rewards.get(agent, 0.0), *flags, observed, own)
            if not outcome.goes_on(agent):
                player.interrupt()  # which does nothing to an episode that has ended
                self._players.pop(agent, None)
        if not self.is_over:
            self.admit(outcome)
        self._is_in_step = False

    def interrupt(self) -> None:
        if not self._is_in_step:  # or the count may include an episode that got no step
            self._state_size()
        with ExitStack() as stack:
            while self._players:
                stack.callback(self._players.popitem()[1].interrupt)

    def _take_group_labels(self) -> None:
        group_id, size = self._recorder.labels.group_id, self._recorder.labels.group_size
        # A group that the user has named may take in other matches too.
        self._counts_episodes = group_id is None and size is None
        self._group |= {"group_id": self._id if group_id is None else group_id, "group_size": size}

    def _state_size(self) -> None:
        if self._counts_episodes:
            self._group["group_size"] = self.episodes
            for player in self._players.copy().values():
                player.state_group_size(self.episodes)

    def _observed(
        self, player: AgentRecorder, agent: Hashable, outcome: StepOutcome
    ) -> dict[str, Any]:
        if (obs := outcome.obs.get(agent)) is not None:
            obs = player.spaces.copy_obs(obs)
        return self._recorder.observed(obs, outcome.infos.get(agent, {}))
