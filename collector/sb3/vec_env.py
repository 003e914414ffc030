"""The recorder for a `VecEnv` of Stable-Baselines3."""

import inspect
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from collector.client.blocking import Client
from collector.errors import UsageError
from collector.gym.recorder import ONE_FOR_EACH, RecordingWrapper
from collector.sb3.same_step import SameStepRecorder
from collector.trajectory.labels import LABEL_NAMES


class RecordVecEnv(VecEnvWrapper, RecordingWrapper):
    """Wraps a `VecEnv` of Stable-Baselines3, and records the episodes of each environment in it.

    It takes `client`, `infos`, `metadata` and `lossy` as `collector.gym.Record` does, and stores
    the same fields. A label is one value for all the environments, or a list with one value for
    each. Set labels with `set_attr`, which reaches this wrapper through any others around it.

    ```python
    venv = collector.sb3.RecordVecEnv(make_vec_env("CartPole-v1", 4))
    venv.set_attr("policy_version", 0)
    PPO("MlpPolicy", venv).learn(10_000)
    venv.close()
    ```

    Args:
        venv: The `VecEnv` to record.

    Raises:
        UsageError: `venv` is not a `VecEnv`, or one of its spaces cannot be recorded.
    """

    _RECORDING_STATE = ("_vector", "_recorder", "class_attributes")

    def __init__(
        self,
        venv: VecEnv,
        client: Client | str | None = None,
        *,
        infos: bool | Collection[str] = False,
        metadata: Mapping[str, Any] | None = None,
        lossy: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(venv, VecEnv):
            raise UsageError(
                f"RecordVecEnv takes a VecEnv of Stable-Baselines3, not {type(venv).__name__}; "
                "Gymnasium's environments take collector.gym.Record or RecordVector"
            )
        super().__init__(venv)
        self._vector = SameStepRecorder(venv, client, infos, metadata, lossy)
        self._recorder = self._vector._recorder
        self._recorder.labels = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`VecEnvWrapper` looks up every attribute in a table that cannot be pickled."""
        vars(self).update(state, class_attributes=dict(inspect.getmembers(type(self))))

    def attach(self, **values: Any) -> None:
        """Add fields of your own to the next step, as `collector.gym.RecordVector.attach` does."""
        if not self._is_copy:
            self._vector.attach(**values)

    def reset(self) -> VecEnvObs:
        """Reset the environments. Their open episodes are stored as interrupted."""
        if self._is_copy:
            return self.venv.reset()
        obs: VecEnvObs = self._vector.reset()[0]
        return obs

    def step_async(self, actions: Any) -> None:
        """Start a step, which `step_wait` finishes.

        Args:
            actions: An action for each environment. They are copied for the recording.
        """
        if not self._is_copy:
            self._vector.step_async(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        """Wait for the step, record it, and return what the `VecEnv` returned.

        If this raises, all open episodes are stored as interrupted, and recording resumes at the
        next reset of each environment.
        """
        return self.venv.step_wait() if self._is_copy else self._vector.step_wait()

    def close(self) -> None:
        """Store the open episodes as interrupted and close, as `collector.gym.Record` does."""
        with ExitStack() as stack:
            stack.callback(self.venv.close)
            if not self._is_copy:
                self._vector.close()

    # ---- labels ----

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set a label of the recording, or an attribute of the environments.

        Args:
            attr_name: A label (`policy_version`, `group_id`, `group_size` or `task_id`), or any
                other attribute. Environments with an attribute named like the label get it too.
            value: The new value.
            indices: The environments to set it for, if not all of them.
        """
        if attr_name in LABEL_NAMES:
            labels = self._each_label(attr_name)
            for index in self._get_indices(indices):
                labels[index] = value
            setattr(self, attr_name, value if indices is None else labels)
        if not self._is_only_a_label(attr_name):
            self.venv.set_attr(attr_name, value, indices)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return a label or an attribute, with an entry for each environment.

        Args:
            attr_name: Its name. If the environments have such an attribute, it hides the label.
            indices: The environments to ask, if not all of them.
        """
        if not self._is_only_a_label(attr_name):
            return self.venv.get_attr(attr_name, indices)
        labels = self._each_label(attr_name)
        return [labels[index] for index in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        """Whether `attr_name` is a label, or an attribute of the environments."""
        return attr_name in LABEL_NAMES or self.venv.has_attr(attr_name)

    def _is_only_a_label(self, name: str) -> bool:
        """Environments may have a `task_id` of their own, which must stay within reach."""
        return name in LABEL_NAMES and not self.venv.has_attr(name)

    def _each_label(self, name: str) -> list[Any]:
        label = getattr(self, name)
        return list(label) if isinstance(label, ONE_FOR_EACH) else [label] * self.num_envs
