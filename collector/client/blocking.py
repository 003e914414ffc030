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
    """Records an actor's trajectories, and keeps each until the collector has it on disk.

        with collector.Client("tcp://127.0.0.1:7776", actor_id="walker-3") as client:
            episode = client.episode(policy_version=7)
            episode.step(obs=obs, action=action, reward=reward)
            episode.end(obs=last_obs)

    A call copies its arguments and returns; a background thread encodes and sends. The collector
    may start later, or restart. When `budget_bytes` are held, `on_full` decides whether a call
    waits, raises `BudgetFull`, or drops and counts. It is safe from several threads, and after
    a fork. Leaving the block flushes for `close_timeout` seconds, then raises `FlushTimeout`.

    `lossy={"obs.front": "h264"}` stores those fields of images as video. Nothing else is lossy.

    Unless the program handles SIGTERM itself, or `handle_sigterm` is false, that signal closes the
    client before it ends the process. `flush` and `close` are safe in a signal handler.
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
        """Begin an episode. Any number may be open at once."""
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
        """Begin to record that many environments, which step together."""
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
        """Send a whole episode, and return its id. A field is time-major, or a list of steps."""
        header = labels(policy_version, group_id, group_size, task_id, metadata)
        return (self._session or self._start()).publish(steps, final, header)

    def forward(self, trajectory: Trajectory) -> str:
        """Send a trajectory from `read` or `subscribe` on, with its own id, actor and labels."""
        return self._forward(trajectory)

    def annotate(
        self, episode: Trajectory | Episode | str, /, *, group_id: Any = None, **values: Any
    ) -> None:
        """Add JSON-like values to an episode, from any process, before or after it arrives.

            client.annotate(trajectory, reward=0.7)

        They become its `annotations`, in which a later value replaces an earlier one. With an id
        in place of the episode, give its `group_id` too, if it has one.
        """
        self._annotate(episode, group_id, values)

    def flush(self, timeout: float | None = None, *, open_episodes: bool = True) -> None:
        """Return once all that was recorded so far is acknowledged.

        The steps of open episodes leave as early parts, unless `open_episodes` is false.
        Raises `FlushTimeout`, and keeps trying in the background; or `Refused`.
        """
        if session := self._session:
            flush_blocking(session, timeout, open_episodes)

    def close(self, timeout: float | None = None) -> None:
        """Interrupt open episodes, flush for `timeout` or `close_timeout` seconds, and stop."""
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
