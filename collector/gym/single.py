"""The recorder for one environment."""

from collections.abc import Collection, Mapping
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.envs.registration import EnvSpec

from collector.client.blocking import Client
from collector.display import quoted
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
    """Wraps a Gymnasium environment, and records each of its episodes.

    A step has the fields `obs`, `action`, `reward`, `terminated` and `truncated`, and the last
    observation is `final["obs"]`. The wrapper returns the same objects as the environment.

    ```python
    with collector.gym.Record(gymnasium.make("CartPole-v1")) as env:
        env.policy_version = 7
        obs, info = env.reset(seed=0)
        env.attach(log_prob=-0.7)
        obs, reward, terminated, truncated, info = env.step(0)
    ```

    Args:
        env: The environment to record.
        client: The `collector.Client` to record with, which the wrapper never closes. Given a
            collector's URL, the wrapper makes a client of its own, and closes it in `close`.
            Given nothing, it does the same with the URL that `collector.Client()` would use.
        infos: `True` records every info, in the field `info`. A list records only those keys.
        metadata: JSON-like values to add to the metadata of every episode.
        lossy: The image fields to store as video, each with its codec, as in
            `{"obs.front": "h264"}`. If you pass a client, give this to that client instead.

    Raises:
        UsageError: `env` is not a single Gymnasium environment, or one of its spaces cannot be
            recorded.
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
        if isinstance(env, str):
            raise UsageError(
                f"Record takes an environment, not its id: pass gymnasium.make({quoted(env)})"
            )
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
        """The spec of the wrapped environment. An environment made from it records nothing."""
        # No spec can hold a client, so `make` would fail on one that listed this wrapper.
        return self.env.spec

    def attach(self, **values: Any) -> None:
        """Add fields of your own, such as a log-probability, to the next step.

        Args:
            **values: A value for each field, which is copied at once. On steps for which you
                attach nothing, the field reads back as `None`.

        Raises:
            InvalidValue: A value cannot be recorded, or its name is one that the wrapper fills
                itself: `obs`, `action`, `reward`, `terminated`, `truncated` or `info`.
        """
        check_attached(values)
        self._attached |= {name: copy_value(value, name) for name, value in values.items()}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environment. An episode that is still open is stored as interrupted.

        Args:
            seed: The environment's seed, which also goes into the new episode's metadata.
            options: The environment's options. They go into the metadata if they are JSON-like.
        """
        if self._is_copy:
            return self.env.reset(seed=seed, options=options)
        self._env_recorder.interrupt()
        self._attached, self._resets_next = {}, False
        reset = reset_metadata(seed, options)
        obs, info = self.env.reset(seed=seed, options=options)
        self._env_recorder.begin(self._recorder.observed(self._copy_obs(obs), info), reset)
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Step the environment, record the step, and return what the environment returned.

        Args:
            action: The action, which is copied before the environment can change it.

        Raises:
            InvalidValue: The observation, the action or an attached value cannot be recorded. The
                episode is stored as interrupted, and recording resumes at the next reset.
        """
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
        """Store an open episode as interrupted, and close the environment.

        If the wrapper made its own client, this also waits for the collector to acknowledge every
        step, as `Client.close` does.
        """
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
