"""The client for an actor that runs on asyncio or trio."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

import anyio

from collector.client.base import DISCONNECT_SECONDS, BaseClient, report_loss
from collector.client.budget import Wait
from collector.client.episode import Episode, WarnsOfNewAttributes
from collector.client.values import labels
from collector.client.vector.labels import LabelValues, WithLabels
from collector.client.vector.recorder import Vector
from collector.errors import CollectorError
from collector.trajectory import Trajectory
from collector.transport.foreground import CallerWakeup

# Recording never blocks here: it leaves what it would have waited for, and its caller awaits that.
_room: ContextVar[Wait | None] = ContextVar("room", default=None)


async def _until(wait: Wait, timeout: float | None = None) -> None:
    """`Wait.block`, awaited."""
    over = CallerWakeup()
    try:
        wait.add_done_callback(over.set)
        await over.wait(timeout)
    finally:
        wait.cancel()


async def _wait_for_room() -> None:
    if room := _room.get():
        _room.set(None)
        await _until(room)


class _NeedsAsyncWith:
    """Python's own error for a plain `with` does not say what to write."""

    __slots__ = ()

    if not TYPE_CHECKING:  # or a type checker would allow a plain `with`

        def __enter__(self, *_: object) -> None:
            raise TypeError(
                f"{type(self).__name__} needs `async with`; a plain `with` is for collector.Client"
            )

        __exit__ = __enter__


class AsyncEpisode(WarnsOfNewAttributes, _NeedsAsyncWith):
    """`Episode`, awaited. A call that is cancelled while it waits has recorded its data."""

    id: str
    _episode: Episode

    def __init__(self, episode: Episode) -> None:
        vars(self).update(id=episode.id, _episode=episode)

    @property
    def policy_version(self) -> int | None:
        return self._episode.policy_version

    @policy_version.setter
    def policy_version(self, version: int | None) -> None:
        self._episode.policy_version = version

    def __len__(self) -> int:
        return len(self._episode)

    def __bool__(self) -> bool:
        return True

    async def step(self, /, **fields: Any) -> None:
        self._episode.step(**fields)
        await _wait_for_room()

    async def end(self, /, **final: Any) -> str:
        self._episode.end(**final)
        await _wait_for_room()
        return self.id

    async def interrupt(self, /, **final: Any) -> str:
        self._episode.interrupt(**final)
        await _wait_for_room()
        return self.id

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._episode.__exit__(error)
        await _wait_for_room()


class AsyncVector(WithLabels, _NeedsAsyncWith):
    """`Vector`, awaited. A call that is cancelled while it waits has recorded its data."""

    __slots__ = ("_vector",)

    def __init__(self, vector: Vector) -> None:
        self._vector, self._labels = vector, vector._labels

    @property
    def num_envs(self) -> int:
        return self._vector.num_envs

    async def step(
        self,
        fields: Mapping[str, Any],
        *,
        done: Any,
        final: Mapping[str, Any] | None = None,
        active: Any = None,
    ) -> None:
        self._vector.step(fields, done=done, final=final, active=active)
        await _wait_for_room()

    async def extend(
        self,
        fields: Mapping[str, Any],
        *,
        done: Any,
        final: Mapping[str, Any] | None = None,
        active: Any = None,
    ) -> None:
        self._vector.extend(fields, done=done, final=final, active=active)
        await _wait_for_room()

    async def end_rollout(self, /, **following: Any) -> None:
        self._vector.end_rollout(**following)
        await _wait_for_room()

    async def close(self) -> None:
        self._vector.close()
        await _wait_for_room()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncClient(BaseClient, _NeedsAsyncWith):
    """`Client` for an actor that runs on asyncio or trio. It takes the same arguments.

    ```python
    async with collector.AsyncClient(actor_id="walker-3") as client:
        episode = client.episode(policy_version=7)
        await episode.step(obs=obs, action=action, reward=reward)
        await episode.end(obs=last_obs)
    ```

    Await every call but `episode` and `vector`. While the budget is full, a call waits without
    blocking the event loop. If it is cancelled during that wait, its data has still been recorded.
    An `async with` block that is cancelled still flushes as it is left.
    """

    def episode(
        self,
        *,
        policy_version: int | None = None,
        group_id: str | int | None = None,
        group_size: int | None = None,
        task_id: str | int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncEpisode:
        """As `Client.episode`.

        Returns:
            An episode like `Episode`. Await its `step`, `end` and `interrupt`, and use `async with`
                in place of `with`.
        """
        header = labels(policy_version, group_id, group_size, task_id, metadata)
        return AsyncEpisode(Episode(self._session or self._start(), header))

    def vector(
        self,
        num_envs: int,
        *,
        policy_version: int | None = None,
        group_id: str | int | None = None,
        group_size: int | None = None,
        task_id: str | int | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> AsyncVector:
        """As `Client.vector`.

        Returns:
            A vector like `Vector`. Await its `step`, `extend`, `end_rollout` and `close`, and use
                `async with` in place of `with`.
        """
        given = LabelValues(policy_version, group_id, group_size, task_id, metadata)
        return AsyncVector(Vector(self._session or self._start(), num_envs, given))

    async def publish(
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
        """As `Client.publish`."""
        header = labels(policy_version, group_id, group_size, task_id, metadata)
        id = (self._session or self._start()).publish(steps, final, header)
        await _wait_for_room()
        return id

    async def forward(self, trajectory: Trajectory) -> str:
        """As `Client.forward`."""
        id = self._forward(trajectory)
        await _wait_for_room()
        return id

    async def annotate(
        self, episode: Trajectory | AsyncEpisode | str, /, *, group_id: Any = None, **values: Any
    ) -> None:
        """As `Client.annotate`."""
        self._annotate(episode, group_id, values)
        await _wait_for_room()

    async def flush(self, timeout: float | None = None, *, open_episodes: bool = True) -> None:
        """As `Client.flush`."""
        if session := self._session:
            flushed, check = session.flush(open_episodes)
            await _until(flushed, timeout)
            check(timeout)

    async def close(self, timeout: float | None = None) -> None:
        """As `Client.close`.

        If it is cancelled, the client goes on sending, and the next `close` takes over.
        """
        if session := self._session:
            try:
                if not session.budget.closed:
                    session.stop_recording()
                    await self.flush(self._close_timeout if timeout is None else timeout)
            except CollectorError:
                await _until(self._shut_down(session), DISCONNECT_SECONDS)
                raise
            await _until(self._shut_down(session), DISCONNECT_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            with anyio.CancelScope(shield=True):  # a block that is cancelled still flushes
                await self.close()
        except CollectorError as error:
            if failure is None:
                raise
            report_loss(error)

    def _wait(self, room: Wait) -> None:
        _room.set(room)
