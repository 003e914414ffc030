"""The client for an ordinary actor loop."""

from collections.abc import Mapping
from typing import Any, Self

from collector.client.base import BaseClient, flush_blocking, report_loss
from collector.client.budget import Wait
from collector.client.episode import Episode
from collector.client.values import labels
from collector.client.vector.labels import LabelValues
from collector.client.vector.recorder import Vector
from collector.errors import CollectorError
from collector.trajectory import Trajectory


class Client(BaseClient):
    """Records an actor's episodes, and keeps each until the collector has it on disk.

    ```python
    with collector.Client("tcp://127.0.0.1:7776", actor_id="walker-3") as client:
        episode = client.episode(policy_version=7)
        episode.step(obs=obs, action=action, reward=reward)
        episode.end(obs=last_obs)
    ```

    A recording call copies its arguments and returns. A background thread encodes and sends them,
    so the collector may start later, or restart. You may use a client from several threads, and
    after a fork. Leaving the `with` block calls `close`.

    Args:
        url: The collector's address: `tcp://HOST:PORT`, `ipc://PATH` or `nats://HOST:PORT`. If it
            is None, the client uses the variable `COLLECTOR_URL`, which `collector.serve` sets, or
            else `tcp://127.0.0.1:7776`.
        actor_id: The name that is stored with each episode. The collector shares its space and its
            sinks fairly between these names. If it is None, it is the host's name and the process
            id.
        budget_bytes: How many bytes the client may hold, in open episodes and in data that the
            collector has not yet acknowledged. An episode that is larger than this is still sent,
            once nothing else is waiting.
        on_full: What a recording call does when the budget is full. `"block"` waits for room.
            `"raise"` raises `BudgetFull`, and keeps nothing of that call. `"drop"` drops the call's
            data and the rest of its episode, and counts that in `stats`.
        compression: `"zstd"` compresses each field that gains from it, with no loss. `"none"` sends
            all fields as they are.
        close_timeout: How many seconds `close` waits for the collector. It also applies when the
            process exits or gets SIGTERM. None waits for ever.
        part_bytes: An episode of more bytes than this, before compression, is sent in several
            parts. The default is 16 MiB.
        handle_sigterm: Whether SIGTERM closes the client before it ends the process. A program's
            own handler for that signal always takes precedence.
        flush_interval: Send the steps of open episodes at least once in this many seconds. If it is
            None, steps wait for the end of their episode or part.
        lossy: The fields of images to store as video, each with its codec, as in
            `{"obs.front": "h264"}`. The codecs are `"h264"`, `"av1"` and `"jpeg"`, and options may
            follow, as in `"h264?crf=18"`. It needs the `video` extra.

    Raises:
        UsageError: An argument is not valid.
    """

    def episode(
        self,
        *,
        policy_version: int | None = None,
        group_id: str | int | None = None,
        group_size: int | None = None,
        task_id: str | int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Episode:
        """Begin an episode, to record it step by step. Up to 65,536 may be open at once.

        Args:
            policy_version: The version of the policy that acts, such as its number of updates.
            group_id: The name of the episode's group, such as the rollouts of one prompt. An
                integer is stored as text.
            group_size: How many episodes that group will have, so that a learner knows when it is
                complete.
            task_id: The name of the task or prompt. An integer is stored as text.
            metadata: Any other JSON-like values that describe the episode, up to 1 MiB.

        Returns:
            The open episode. Call its `step` for each step, and then its `end`.

        Raises:
            InvalidValue: A label or the metadata cannot be recorded.
        """
        header = labels(policy_version, group_id, group_size, task_id, metadata)
        return Episode(self._session or self._start(), header)

    def vector(
        self,
        num_envs: int,
        *,
        policy_version: int | None = None,
        group_id: str | int | None = None,
        group_size: int | None = None,
        task_id: str | int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Vector:
        """Begin to record many environments that step together, from arrays of `[N, ...]`.

        The labels mean what they do in `episode`. They apply to the episodes of all the
        environments, and you can change them later, as attributes of the vector.

        Args:
            num_envs: The number of environments, N, up to 1,048,576.
            policy_version: The version of the policy that acts.
            group_id: The name of the episodes' group.
            group_size: How many episodes that group will have.
            task_id: The name of the task.
            metadata: JSON-like values for every episode. Each also gets `env_index`, the number of
                its environment.

        Returns:
            The vector. Close it, or use it in a `with` block.
        """
        given = LabelValues(policy_version, group_id, group_size, task_id, metadata)
        return Vector(self._session or self._start(), num_envs, given)

    def publish(
        self,
        steps: Mapping[str, Any],
        final: Mapping[str, Any] | None = None,
        *,
        policy_version: int | None = None,
        group_id: str | int | None = None,
        group_size: int | None = None,
        task_id: str | int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> str:
        """Send a whole episode that you have already gathered.

        ```python
        client.publish({"obs": observations, "action": actions}, final={"obs": last_obs})
        ```

        The labels mean what they do in `episode`.

        Args:
            steps: The fields, by name. Each is an array whose first axis is time, or a list with
                one value for each step. They may be nested in dicts and tuples.
            final: The values that follow the last step, such as the last observation. They have no
                time axis.
            policy_version: The version of the policy that acted.
            group_id: The name of the episode's group.
            group_size: How many episodes that group will have.
            task_id: The name of the task or prompt.
            metadata: Any other JSON-like values that describe the episode.

        Returns:
            The episode's id.

        Raises:
            InvalidValue: A value cannot be recorded, or the fields differ in length. Nothing was
                sent.
            BudgetFull: The budget is full, and `on_full` is `"raise"`.
        """
        header = labels(policy_version, group_id, group_size, task_id, metadata)
        return (self._session or self._start()).publish(steps, final, header)

    def forward(self, trajectory: Trajectory) -> str:
        """Send on a trajectory that you have read, with its own id, actor, labels and annotations.

        Args:
            trajectory: An episode or a part, from `read`, a `Dataset` or a feed.

        Returns:
            Its id.
        """
        return self._forward(trajectory)

    def annotate(
        self, episode: Trajectory | Episode | str, /, *, group_id: Any = None, **values: Any
    ) -> None:
        """Add values to an episode afterwards, such as a judge's score.

        ```python
        client.annotate(trajectory, reward=0.7)
        ```

        Any process may do this, before or after the episode arrives. Readers find the values in the
        episode's `annotations`, where a later value for a key replaces an earlier one.

        Args:
            episode: A trajectory, an episode that is being recorded, or an episode's id.
            group_id: The episode's group. Give it if you pass an id, and that episode has a group,
                so that the values reach the same worker as the episode.
            **values: JSON-like values, up to 1 MiB in one call.

        Raises:
            InvalidValue: There is no value, a value is not JSON-like, or `episode` is not one
                episode.
        """
        self._annotate(episode, group_id, values)

    def flush(self, timeout: float | None = None, *, open_episodes: bool = True) -> None:
        """Wait until the collector has acknowledged everything that was recorded so far.

        It is safe in a signal handler.

        Args:
            timeout: How many seconds to wait. None waits for ever.
            open_episodes: Whether to send the steps of open episodes too. They leave as parts, and
                the episodes stay open.

        Raises:
            FlushTimeout: The time ran out. The client keeps the data, and goes on trying.
            Refused: The collector refused some data since the last flush, or does not accept this
                client's key or password.
        """
        if session := self._session:
            flush_blocking(session, timeout, open_episodes)

    def close(self, timeout: float | None = None) -> None:
        """Store the open episodes as `interrupted`, flush, and disconnect.

        It is safe in a signal handler, and a second call does nothing.

        Args:
            timeout: How many seconds to wait for the collector. None means `close_timeout`.

        Raises:
            FlushTimeout: The time ran out. The client has closed, so the data that was not
                acknowledged may be lost.
            Refused: As in `flush`.
        """
        self._close_blocking(self._close_timeout if timeout is None else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except CollectorError as error:
            if failure is None:
                raise
            report_loss(error)

    def _wait(self, room: Wait) -> None:
        room.block()
