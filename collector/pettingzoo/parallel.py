"""The recorder for a parallel environment of PettingZoo."""

import warnings
from collections.abc import Collection, Hashable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.wrappers.base_parallel import BaseParallelWrapper

from collector.client.blocking import Client
from collector.display import quoted
from collector.errors import CollectorError, InvalidValue, UsageError
from collector.gym.recorder import (
    AUTORESET,
    OUTSIDE_AN_EPISODE,
    Recorder,
    RecordingWrapper,
    check_attached,
    reset_metadata,
)
from collector.gym.values import copy_value
from collector.pettingzoo.agent import AgentSpaces
from collector.pettingzoo.match import ByAgent, Match, StepOutcome

_MAX_KNOWN_SPACES = 1024  # some environments make new spaces at every reset


class RecordParallel(BaseParallelWrapper[Any, Any, Any], RecordingWrapper):
    """Wraps a parallel environment of PettingZoo, and records an episode for each agent.

    It takes `client`, `infos`, `metadata` and `lossy` as `collector.gym.Record` does, and stores
    the same fields. The episodes of one match, from a reset until no agent is left, form a group.
    `policy_version` and `task_id` are one value for all the agents, or a dict by agent.

    ```python
    env = collector.pettingzoo.Record(parallel_env)
    env.policy_version = {"red": 7, "blue": 3}
    obs, infos = env.reset(seed=0)
    env.attach(log_prob={"red": -0.7, "blue": -0.2})
    obs, rewards, terminations, truncations, infos = env.step({"red": 0, "blue": 1})
    env.close()
    ```

    Args:
        env: The parallel environment to record.

    Raises:
        UsageError: `env` is not a parallel environment. Convert an AEC environment first.
    """

    _RECORDING_STATE = ("_recorder", "_match", "_known_spaces")

    def __init__(
        self,
        env: ParallelEnv[Any, Any, Any],
        client: Client | str | None = None,
        *,
        infos: bool | Collection[str] = False,
        metadata: Mapping[str, Any] | None = None,
        lossy: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(env, AECEnv):
            raise UsageError(
                f"Record takes a parallel environment, and {quoted(str(env))} is an AEC one: "
                "make its parallel form, or convert it with pettingzoo.utils.aec_to_parallel"
            )
        if not isinstance(env, ParallelEnv):
            raise UsageError(f"Record takes a pettingzoo.ParallelEnv, not {type(env).__name__}")
        super().__init__(env)
        shared = {"env_id": getattr(env, "metadata", {}).get("name")}
        self._recorder = Recorder(self, client, shared, metadata, infos, lossy=lossy)
        self._match: Match | None = None  # None until a reset, and after a step went unrecorded
        self._attached: dict[str, Any] = {}
        self._known_spaces: dict[tuple[int, int], AgentSpaces] = {}

    def attach(self, **values: Any) -> None:
        """Add fields of your own to the next step, as `collector.gym.Record.attach` does.

        Args:
            **values: For each field, one value for all the agents, or a dict by agent. An agent
                that the dict lacks gets no value.
        """
        check_attached(values)
        self._attached |= {name: self._copy_attached(v, name) for name, v in values.items()}

    def _copy_attached(self, value: Any, name: str) -> Any:
        if not isinstance(value, Mapping):
            return copy_value(value, name)
        agents = getattr(self.env, "agents", ())
        if value and agents and not any(agent in value for agent in agents):
            raise InvalidValue(f"field {quoted(name)} is a dict, and none of its keys is an agent")
        return {agent: copy_value(item, name) for agent, item in value.items()}

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[Any, Any], dict[Any, dict[str, Any]]]:
        """Begin a new match. The open episodes of the previous one are stored as interrupted.

        Args:
            seed: The environment's seed, which also goes into each new episode's metadata.
            options: The environment's options. They go into the metadata if they are JSON-like.
        """
        if self._is_copy:
            return self.env.reset(seed=seed, options=options)
        self._interrupt()
        self._attached, reset = {}, reset_metadata(seed, options)
        obs, infos = result = self.env.reset(seed=seed, options=options)
        self._begin(reset, StepOutcome(dict.fromkeys(self.env.agents), obs, {}, {}, {}, infos))
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        """Step the environment, record each agent's step, and return what the environment returned.

        Args:
            actions: The action of each agent.

        Raises:
            InvalidValue: An observation, an action or an attached value cannot be recorded. The
                open episodes are stored as interrupted, and recording resumes at the next reset.
        """
        if self._is_copy:
            return self.env.step(actions)
        attached, self._attached = self._attached, {}
        match = self._match
        acted = match.copy_actions(actions) if match else {}
        result = self.env.step(actions)
        try:
            outcome = StepOutcome(dict.fromkeys(self.env.agents), *result)
            if match is not None:
                self._record(match, acted, attached, outcome)
        except BaseException:
            with suppress(CollectorError):  # the error that led here says more
                self._interrupt()
            raise
        if actions and (match is None or not match.episodes):
            warnings.warn(OUTSIDE_AN_EPISODE, stacklevel=2)
        return result

    def _record(
        self, match: Match, actions: ByAgent, attached: dict[str, Any], outcome: StepOutcome
    ) -> None:
        match.step(actions, attached, outcome)
        if match.is_over:  # agents may yet turn up with no reset, and its group is complete
            self._begin(AUTORESET, outcome)

    def _begin(self, reset: Mapping[str, Any], outcome: StepOutcome) -> None:
        match = Match(self._recorder, self._spaces_of, reset)
        match.admit(outcome)
        self._match = match

    def _spaces_of(self, agent: Hashable) -> AgentSpaces:
        """Describing a space reads all its bounds, so that is done once for each."""
        obs_space, action_space = self.env.observation_space(agent), self.env.action_space(agent)
        key = id(obs_space), id(action_space)  # no other object gets these while we hold the spaces
        if key not in self._known_spaces:
            if len(self._known_spaces) >= _MAX_KNOWN_SPACES:
                self._known_spaces.clear()
            self._known_spaces[key] = AgentSpaces(obs_space, action_space)
        return self._known_spaces[key]

    def _interrupt(self) -> None:
        match, self._match = self._match, None
        if match is not None:
            match.interrupt()

    def close(self) -> None:
        """Store the open episodes as interrupted and close, as `collector.gym.Record` does."""
        with ExitStack() as stack:
            stack.callback(self.env.close)
            if not self._is_copy:
                stack.callback(self._recorder.close)
                self._interrupt()
