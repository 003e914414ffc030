"""A `VecEnv` in the terms of a Gymnasium vector that resets in the same step.

| what                   | Gymnasium                | Stable-Baselines3                            |
| ---------------------- | ------------------------ | -------------------------------------------- |
| how an episode ended   | two flags                | `done`, and the info's `TimeLimit.truncated` |
| its last observation   | the info's `final_obs`   | the info's `terminal_observation`            |
| its last info          | the info's `final_info`  | the info                                     |
| the next one's first   | the info                 | `reset_infos` of the innermost `VecEnv`      |
| a reset's seed         | an argument              | set ahead, on the innermost `VecEnv`         |
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from collector.client.blocking import Client
from collector.errors import UsageError
from collector.gym.recorder import AUTORESET, environment_metadata, reset_metadata
from collector.gym.values import copier, copy_array
from collector.gym.vector import RecordVector, env_id_in

_LAST_OBS, _TRUNCATED = "terminal_observation", "TimeLimit.truncated"


class SameStepView(VectorEnv[Any, Any, Any]):
    """Its `step` only waits: the `VecEnv` has had the actions from `step_async`."""

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, venv: VecEnv, *, gives_infos: bool) -> None:
        self._venv, self._innermost, self._gives_infos = venv, venv.unwrapped, gives_infos
        self.num_envs = venv.num_envs
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        self.resets = [AUTORESET] * self.num_envs  # the metadata of the latest `reset`
        self.result: VecEnvStepReturn  # of the latest step, as the `VecEnv` gave it

    def reset(self, **_: Any) -> Any:
        if isinstance(inner := self._innermost, DummyVecEnv | SubprocVecEnv):
            self.resets = list(map(reset_metadata, inner._seeds, inner._options))
        return self._venv.reset(), [self._reset_info(index) for index in range(self.num_envs)]

    def step(self, actions: Any) -> Any:
        obs, rewards, dones, infos = self.result = self._venv.step_wait()
        ended = copy_array(dones).astype(bool)
        truncated, shares = np.zeros_like(ended), list(map(self._own_info, infos))
        for index in np.flatnonzero(ended).tolist():
            if _LAST_OBS not in (info := infos[index]):
                raise UsageError(f"the VecEnv ended an episode, and its info has no {_LAST_OBS!r}")
            truncated[index] = info.get(_TRUNCATED, False)
            final = {"final_obs": _as_row_of(obs, info[_LAST_OBS]), "final_info": shares[index]}
            shares[index] = self._reset_info(index) | final
        return obs, rewards, ended & ~truncated, truncated, shares

    def _reset_info(self, index: int) -> dict[str, Any]:
        infos = getattr(self._innermost, "reset_infos", None)  # a custom `VecEnv` may have none
        return self._own_info(infos[index] if infos else {})

    def _own_info(self, info: Mapping[str, Any]) -> dict[str, Any]:
        if not self._gives_infos:
            return {}
        return {key: value for key, value in info.items() if key not in (_LAST_OBS, _TRUNCATED)}


class SameStepRecorder(RecordVector):
    """`RecordVector` on such a view. Closing it leaves the `VecEnv` open."""

    def __init__(
        self,
        venv: VecEnv,
        client: Client | str | None,
        infos: bool | Collection[str],
        metadata: Mapping[str, Any] | None,
        lossy: Mapping[str, str] | None,
    ) -> None:
        self._view, named = SameStepView(venv, gives_infos=bool(infos)), _id_and_spec(venv)
        if isinstance(metadata, Mapping | None):  # `RecordVector` refuses anything else
            metadata = {**named, **(metadata or {})}
        super().__init__(self._view, client, infos=infos, metadata=metadata, lossy=lossy)
        self._copy_final = copier(venv.observation_space)  # the view has cast it
        self._actions: Any = None

    def step_async(self, actions: Any) -> None:
        """A `VecEnv` takes a list of dicts or tuples, where Gymnasium takes one of arrays."""
        if isinstance(space := self._view.single_action_space, spaces.Dict | spaces.Tuple):
            empty: Any = create_empty_array(space, self.num_envs)
            actions = concatenate(space, actions, empty)
        self._actions = self._copy_actions(actions)

    def step_wait(self) -> VecEnvStepReturn:
        self.step(self._actions)
        return self._view.result

    def _reset_metadata(self, seed: Any, options: dict[str, Any], index: int) -> dict[str, Any]:
        return self._view.resets[index]


def _as_row_of(batch: Any, obs: Any) -> Any:
    """One observation, with the keys, dtypes and shapes that batching gave the others.

    The space cannot say what those are: `VecNormalize` gives float32, whatever its space states.
    """
    if isinstance(batch, Mapping):
        return {key: _as_row_of(item, obs[key]) for key, item in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map(_as_row_of, batch, obs))
    if not isinstance(batch, np.ndarray) or batch.dtype.kind in "OSU":
        return obs
    row = np.empty(batch.shape[1:], batch.dtype)
    row[...] = copy_array(obs)
    return row


def _id_and_spec(venv: VecEnv) -> dict[str, Any]:
    inner = venv.unwrapped
    if isinstance(inner, DummyVecEnv):
        return environment_metadata(inner.envs[0].spec, venv.observation_space, venv.action_space)
    if isinstance(inner, SubprocVecEnv):
        return {"env_id": env_id_in(inner.env_method("__str__", indices=0)[0])}
    return {}
