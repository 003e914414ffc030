"""The recorder for one environment."""

from collections.abc import Collection, Mapping
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.envs.registration import EnvSpec

from collector.client.blocking import Client
from collector.errors import UsageError
from collector.gym.recorder import (
    AUTORESET,
    Recorder,
    RecordingWrapper,
    check_attached,
    environment_metadata,
    reset_metadata,
)
from collector.gym.values import copier, copy_value


class Record(gymnasium.Wrapper[Any, Any, Any, Any], RecordingWrapper):
    """Records each episode of `env`.

        env = collector.gym.Record(gymnasium.make("CartPole-v1"), client)
        env.policy_version = 7
        obs, info = env.reset(seed=0)
        env.attach(log_prob=-0.7)
        obs, reward, terminated, truncated, info = env.step(0)

    Given a URL or nothing in place of a client, it makes its own, and closes that one in `close`.
    `infos` is true to record every info, or the keys to record. `metadata` goes on each episode.
    `lossy` is for the client that it makes, as in `{"obs.front": "h264"}`.
    """

    _RECORDING_STATE = ("_recorder", "_env_recorder", "_copy_obs", "_copy_action")

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        client: Client | str | None = None,
        *,
        infos: bool | Collection[str] = False,
        metadata: Mapping[str, Any] | None = None,
        lossy: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise UsageError(
                f"Record takes a gymnasium.Env, not {type(env).__name__}; "
                "a vector environment takes RecordVector"
            )
        super().__init__(env)
        shared = environment_metadata(env.spec, env.observation_space, env.action_space)
        self._recorder = Recorder(self, client, shared, metadata, infos, lossy=lossy)
        self._env_recorder = self._recorder.env_recorders[0]
        self._copy_obs, self._copy_action = copier(env.observation_space), copier(env.action_space)
        self._attached: dict[str, Any] = {}
        self._autoresets = _autoresets(env)
        self._resets_next = False

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """That of the environment within: no spec can hold a client, so `make` would fail."""
        return self.env.spec

    def attach(self, **values: Any) -> None:
        """Add fields of your own, such as a log-probability, to the next step."""
        check_attached(values)
        self._attached |= {name: copy_value(value, name) for name, value in values.items()}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if self._is_copy:
            return self.env.reset(seed=seed, options=options)
        self._env_recorder.interrupt()
        self._attached, self._resets_next = {}, False
        reset = reset_metadata(seed, options)
        obs, info = self.env.reset(seed=seed, options=options)
        self._env_recorder.begin(self._recorder.observed(self._copy_obs(obs), info), reset)
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._is_copy:
            return self.env.step(action)
        attached, self._attached = self._attached, {}
        acted = self._copy_action(action)
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        was_reset = self._resets_next
        self._resets_next = self._autoresets and (terminated or truncated)
        try:
            observed = self._recorder.observed(self._copy_obs(obs), info)
            if was_reset:
                self._env_recorder.begin(observed, AUTORESET)
            else:
                self._env_recorder.step(
                    acted, reward, bool(terminated), bool(truncated), observed, attached
                )
        except BaseException:
            self._recorder.interrupt_all()
            raise
        return result

    def close(self) -> None:
        try:
            if not self._is_copy:
                self._recorder.close()
        finally:
            self.env.close()


def _autoresets(env: gymnasium.Env[Any, Any]) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.Autoreset):
            return True
        env = env.env
    return False
