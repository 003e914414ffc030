"""The recorder for vector environments, in each of the three autoreset modes.

- Next step: the call after an episode's last step is a reset, and its action is ignored.
- Same step: the last step returns the next episode's first observation, and `final_obs` in infos.
- Disabled: the caller resets, with `options={"reset_mask": ...}` for some of the environments.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from collector.client.blocking import Client
from collector.display import quoted
from collector.errors import CollectorError, UsageError
from collector.gym.arrays import ArrayRecorder
from collector.gym.infos import final_obs_of, split_infos, take_final_info
from collector.gym.recorder import (
    AUTORESET,
    Recorder,
    RecordingWrapper,
    check_attached,
    environment_metadata,
    reset_metadata,
)
from collector.gym.values import (
    batch_copier,
    copier,
    copy_array,
    copy_batch,
    has_only_arrays,
    split,
    with_keys_of,
)
from collector.trajectory import Array

_FINAL_KEYS = ("final_obs", "final_info")


class RecordVector(VectorWrapper, RecordingWrapper):
    """Wraps a Gymnasium vector environment, and records the episodes of each environment in it.

    It takes `client`, `infos`, `metadata` and `lossy` as `collector.gym.Record` does, and stores
    the same fields. It works in every autoreset mode. A label, such as `task_id`, is one value for
    all the environments, or a list with one value for each.

    ```python
    envs = collector.gym.RecordVector(gymnasium.make_vec("CartPole-v1", 2))
    envs.task_id = ["left", "right"]
    obs, infos = envs.reset(seed=0)
    obs, rewards, terminations, truncations, infos = envs.step(np.array([0, 1]))
    envs.close()
    ```

    Args:
        envs: The vector environment to record.

    Raises:
        UsageError: `envs` is not a vector environment, returns only some of its environments in a
            step, or has a space that cannot be recorded.
    """

    _RECORDING_STATE = ("_recorder", "_arrays", "_copy_obs", "_copy_actions", "_copy_final")

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        client: Client | str | None = None,
        *,
        infos: bool | Collection[str] = False,
        metadata: Mapping[str, Any] | None = None,
        lossy: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(envs, str):
            raise UsageError(
                "RecordVector takes a vector environment, not an id: "
                f"pass gymnasium.make_vec({quoted(envs)}, num_envs)"
            )
        if not isinstance(envs, VectorEnv):
            raise UsageError(
                f"RecordVector takes a gymnasium.vector.VectorEnv, not {type(envs).__name__}; "
                "a single environment takes Record"
            )
        super().__init__(envs)
        count, base = envs.num_envs, envs.unwrapped
        _check_steps_all(base)
        obs_space, action_space = envs.single_observation_space, envs.single_action_space
        # Some releases share one `metadata` dict among vectors, so the attribute comes first.
        stated = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(base, "autoreset_mode", stated))
        self._has_plain_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        spec = base.envs[0].spec if isinstance(base, SyncVectorEnv) else None
        shared = environment_metadata(spec, obs_space, action_space)
        shared["env_id"] = shared["env_id"] or _env_id(base)
        self._recorder = Recorder(self, client, shared, metadata, infos, count, lossy=lossy)
        fits_arrays = not infos and has_only_arrays(obs_space) and has_only_arrays(action_space)
        self._arrays = ArrayRecorder(self._recorder, is_in_use=fits_arrays)
        self._copy_obs = batch_copier(obs_space, count)
        self._copy_actions = batch_copier(action_space, count)
        self._copy_final = copier(obs_space, cast=True)
        self._attached: dict[str, Any] = {}
        self._resets_next = np.zeros(count, bool)
        # Without shared memory, a worker's pending autoreset outlives an explicit reset.
        self._keeps_pending = isinstance(base, AsyncVectorEnv) and not base.shared_memory
        self._may_reset_next = np.zeros(count, bool)

    def attach(self, **values: Any) -> None:
        """Add fields of your own to the next step, as `Record.attach` does.

        Args:
            **values: For each field, an array or a list with one entry for each environment, or a
                dict of those. Recording is fastest if you attach the same arrays at every step.
        """
        check_attached(values)
        self._attached |= {k: copy_batch(v, k, self.num_envs) for k, v in values.items()}

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environments. Their open episodes are stored as interrupted.

        Args:
            seed: The vector's seed, or a list with one for each environment.
            options: The vector's options. With a `reset_mask` among them, only the environments
                that it marks begin a new episode.
        """
        if self._is_copy:
            return self.env.reset(seed=seed, options=options)
        rest = dict(options or {})  # Gymnasium takes the mask out of the caller's dict
        mask = rest.pop("reset_mask", np.ones(self.num_envs, bool))
        batch, infos = self.env.reset(seed=seed, options=options)
        try:
            obs, indexes = self._copy_obs(batch), np.flatnonzero(mask).tolist()
            resets = {index: self._reset_metadata(seed, rest, index) for index in indexes}
            if not self._arrays.begin(obs, resets):
                observations, shares = split(obs, self.num_envs), self._shares(infos)
                for index, reset in resets.items():
                    observed = self._observed(observations[index], shares[index])
                    self._recorder.env_recorders[index].begin(observed, reset)
        except BaseException:
            self._interrupt_all()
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
        """Step the environments and record their steps, as `Record.step` does.

        If this raises, all open episodes are stored as interrupted, and recording resumes at the
        next reset of each environment.

        Args:
            actions: An action for each environment, batched as the vector expects.
        """
        if self._is_copy:
            return self.env.step(actions)
        attached, self._attached = self._attached, {}
        acted = self._copy_actions(actions)
        try:
            result = self.env.step(actions)  # if one environment raises, others may have stepped
            self._record(acted, attached, *result)
        except BaseException:
            self._interrupt_all()
            raise
        return result

    def _record(self, actions: Any, attached: dict[str, Any], batch: Any, *outcome: Any) -> None:
        rewards, infos, obs = copy_array(outcome[0]), outcome[3], self._copy_obs(batch)
        terminations, truncations = (copy_array(flags).astype(bool) for flags in outcome[1:3])
        ended, was_reset = terminations | truncations, self._resets_next
        if self._may_reset_next.any():
            was_reset = was_reset | self._may_reset_next & ~ended & (rewards == 0)
            self._may_reset_next[:] = False
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resets_next = ended.copy()
        finals = None
        if self._mode is AutoresetMode.SAME_STEP:
            finals = {i: self._final(obs, infos, i) for i in np.flatnonzero(ended).tolist()}
        fields = {
            "action": actions,
            "reward": rewards.astype(np.float64) if rewards.ndim == 1 else rewards,
            "terminated": terminations,
            "truncated": truncations,
        }
        if not self._arrays.step(fields, attached, obs, ended, was_reset, finals):
            self._record_each(fields, attached, obs, infos, was_reset, finals or {})

    def _record_each(
        self,
        fields: dict[str, Any],
        attached: dict[str, Any],
        obs: Any,
        infos: Any,
        was_reset: Array,
        finals: dict[int, dict[str, Any]],
    ) -> None:
        rows = split((obs, attached, *fields.values()), self.num_envs)
        shares = self._shares(infos)
        for index, (own_obs, own, action, reward, terminated, truncated) in enumerate(rows):
            env_recorder = self._recorder.env_recorders[index]
            info, restarted = shares[index], index in finals
            if not was_reset[index]:
                if restarted:
                    led_to = self._observed(finals[index]["obs"], take_final_info(info))
                else:
                    led_to = self._observed(own_obs, info)
                env_recorder.step(action, reward, bool(terminated), bool(truncated), led_to, own)
            if was_reset[index] or restarted:
                env_recorder.begin(self._observed(own_obs, info), AUTORESET)

    def _shares(self, infos: Any) -> list[dict[Any, Any]]:
        return split_infos(infos if self._recorder.infos and infos else {}, self.num_envs)

    def _observed(self, obs: Any, info: dict[Any, Any]) -> dict[str, Any]:
        return self._recorder.observed(obs, {k: v for k, v in info.items() if k not in _FINAL_KEYS})

    def _final(self, batch: Any, infos: Any, index: int) -> dict[str, Any]:
        if (obs := final_obs_of(infos, index)) is None:
            raise UsageError("the environment resets in the same step, and gave no 'final_obs'")
        return {"obs": with_keys_of(batch, self._copy_final(obs))}

    def _interrupt_all(self) -> None:
        with suppress(CollectorError):  # the error that led here says more
            self._arrays.interrupt()
        self._recorder.interrupt_all()

    def close(self, **options: Any) -> None:
        """Store the open episodes as interrupted and close, as `Record.close` does.

        Args:
            **options: Arguments for the vector's own `close`.
        """
        with ExitStack() as stack:
            stack.callback(self.env.close, **options)
            if not self._is_copy:
                stack.callback(self._recorder.close)
                self._arrays.interrupt()


def _check_steps_all(envs: VectorEnv[Any, Any, Any]) -> None:
    """ALE can return only the environments that are ready first, which differ from call to call."""
    size = getattr(envs, "batch_size", None)
    if isinstance(size, int | np.integer) and size < envs.num_envs:
        shape = getattr(getattr(envs, "observation_space", None), "shape", None) or ()
        if shape[:1] == (size,):
            raise UsageError(
                f"RecordVector needs all {envs.num_envs} environments in each step, and this "
                f"vector returns {size} at a time: make it without batch_size"
            )


def _env_id(envs: VectorEnv[Any, Any, Any]) -> str | None:
    if envs.spec is not None:
        return envs.spec.id
    if not isinstance(envs, AsyncVectorEnv):
        return None
    # Asking a worker for its spec would kill it if that holds a lambda, as many wrappers' do.
    return env_id_in(envs.call("__str__")[0])


def env_id_in(text: str) -> str | None:
    """From an environment's `str`, such as `<TimeLimit<CartPoleEnv<CartPole-v1>>>`."""
    named = re.search(r"<\w+<([^<> ]+)>>+$", text)
    return named[1] if named else None
