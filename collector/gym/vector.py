"""The recorder for vector environments, in each of the three autoreset modes.

- Next step: the call after an episode's last step is a reset, and its action is ignored.
- Same step: the last step returns the next episode's first observation, and `final_obs` in infos.
- Disabled: the caller resets, with `options={"reset_mask": ...}` for some of the environments.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from collector.client.blocking import Client
from collector.errors import UsageError
from collector.gym.recorder import (
    EpisodeLabels,
    Recorder,
    check_attached,
    environment_metadata,
    reset_metadata,
)
from collector.gym.values import copier, copy_array, info_of, split_value, splitter

_AUTORESET = reset_metadata(None, None)
_FINAL_KEYS = ("final_obs", "final_info")


class RecordVector(VectorWrapper, EpisodeLabels):
    """Records each episode of each environment in `envs`. The arguments are those of `Record`.

    A label, such as `group_id`, is one value for all the environments, or a list of one for each.
    """

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        client: Client | str | None = None,
        *,
        infos: bool | Collection[str] = False,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise UsageError(
                f"RecordVector takes a gymnasium.vector.VectorEnv, not {type(envs).__name__}; "
                "a single environment takes Record"
            )
        super().__init__(envs)
        count, base = envs.num_envs, envs.unwrapped
        obs_space, action_space = envs.single_observation_space, envs.single_action_space
        # Some releases share one `metadata` dict among vectors, so the attribute comes first.
        stated = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(base, "autoreset_mode", stated))
        self._has_plain_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        spec = base.envs[0].spec if isinstance(base, SyncVectorEnv) else None
        shared = environment_metadata(spec, obs_space, action_space)
        shared["env_id"] = shared["env_id"] or _env_id(base)
        self._recorder = Recorder(self, client, shared, metadata, infos, count)
        self._split_obs, self._split_actions = (
            splitter(obs_space, count),
            splitter(action_space, count),
        )
        self._copy_final = copier(obs_space, cast=True)
        self._attached: dict[str, list[Any]] = {}
        self._resets_next = np.zeros(count, bool)
        # Without shared memory, a worker's pending autoreset outlives an explicit reset.
        self._keeps_pending = isinstance(base, AsyncVectorEnv) and not base.shared_memory
        self._may_reset_next = np.zeros(count, bool)

    def attach(self, **values: Any) -> None:
        """Add fields of your own to the next step. Each has one entry for each environment."""
        check_attached(values)
        self._attached |= {k: split_value(v, k, self.num_envs) for k, v in values.items()}

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        rest = dict(options or {})  # Gymnasium takes the mask out of the caller's dict
        mask = rest.pop("reset_mask", np.ones(self.num_envs, bool))
        batch, infos = self.env.reset(seed=seed, options=options)
        try:
            observations = self._split_obs(batch)
            for index in np.flatnonzero(mask).tolist():
                observed = self._observed(observations[index], infos, index)
                self._recorder.env_recorders[index].begin(
                    observed, self._reset_metadata(seed, rest, index)
                )
        except BaseException:
            self._recorder.interrupt_all()
            raise
        finally:
            self._may_reset_next |= self._resets_next & mask & self._keeps_pending
            self._resets_next[mask] = False
        return batch, infos

    def _reset_metadata(self, seed: Any, options: dict[str, Any], index: int) -> dict[str, Any]:
        if seed is None:
            return reset_metadata(None, options)
        if self._has_plain_envs:
            return reset_metadata(seed[index] if np.ndim(seed) else seed + index, options)
        # A natively vectorised environment shares out its seed in a way of its own.
        return {**reset_metadata(None, options), "vector_seed": np.asarray(seed).tolist()}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        attached, self._attached = self._attached, {}
        acted = self._split_actions(actions)
        result = self.env.step(actions)
        try:
            self._record(acted, attached, *result)
        except BaseException:
            self._recorder.interrupt_all()
            raise
        return result

    def _record(
        self, actions: list[Any], attached: dict[str, list[Any]], batch: Any, *outcome: Any
    ) -> None:
        rewards, terminations, truncations = (copy_array(array) for array in outcome[:3])
        infos, ended = outcome[3], np.logical_or(terminations, truncations)
        was_reset = self._resets_next
        if self._may_reset_next.any():
            was_reset = was_reset | self._may_reset_next & ~ended & (rewards == 0)
            self._may_reset_next[:] = False
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resets_next = ended
        for index, obs in enumerate(self._split_obs(batch)):
            env_recorder = self._recorder.env_recorders[index]
            observed = self._observed(obs, infos, index)
            if was_reset[index]:
                env_recorder.begin(observed, _AUTORESET)
                continue
            restarted = self._mode is AutoresetMode.SAME_STEP and ended[index]
            env_recorder.step(
                actions[index],
                rewards[index],
                bool(terminations[index]),
                bool(truncations[index]),
                self._final(infos, index) if restarted else observed,
                {name: entries[index] for name, entries in attached.items()},
            )
            if restarted:
                env_recorder.begin(observed, _AUTORESET)

    def _observed(self, obs: Any, infos: Any, index: int) -> dict[str, Any]:
        info = info_of(infos, index) if self._recorder.infos else {}
        return self._recorder.observed(obs, {k: v for k, v in info.items() if k not in _FINAL_KEYS})

    def _final(self, infos: Any, index: int) -> dict[str, Any]:
        info = info_of(infos, index)
        if "final_obs" not in info:
            raise UsageError("the environment resets in the same step, and gave no 'final_obs'")
        return self._recorder.observed(
            self._copy_final(info["final_obs"]), info.get("final_info", {})
        )

    def close(self, **options: Any) -> None:
        try:
            self._recorder.close()
        finally:
            self.env.close(**options)


def _env_id(envs: VectorEnv[Any, Any, Any]) -> str | None:
    if envs.spec is not None:
        return envs.spec.id
    if not isinstance(envs, AsyncVectorEnv):
        return None
    # Asking a worker for its spec would kill it if that holds a lambda, as many wrappers' do.
    named = re.search(r"<\w+<([^<> ]+)>>+$", envs.call("__str__")[0])
    return named[1] if named else None
