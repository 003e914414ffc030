"""Calls that all ranks of the process group make together, and that rank 0 answers.

    each rank's request ── gather ──▶ rank 0 ── scatter ──▶ each rank's answer, or one error for all

They use a gloo group of their own. So they need no GPU, never mix with the model's collectives,
and fail at once in every rank when one rank closes that group or dies.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from torch import distributed

from collector.display import printable
from collector.errors import CollectorError, UsageError
from collector.torch.epochs import current_rank

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class _Failure(NamedTuple):
    """An error as text, since an exception may not survive pickling."""

    kind: type[CollectorError]
    message: str


class Ranks:
    """Each call returns in all ranks or raises in all. With no process group, there is one rank."""

    def __init__(self) -> None:
        self.rank, self.count = current_rank() or (0, 1)
        self._group = distributed.new_group(backend="gloo") if self.count > 1 else None

    def call(
        self,
        name: str,
        request: Callable[[], Request],
        answer: Callable[[list[Request]], Sequence[Answer]],
    ) -> Answer:
        """Every rank runs `request`. Rank 0 then runs `answer`, which gives one for each rank."""
        if self.count == 1:
            if (current_rank() or (0, 1))[1] > 1:
                raise UsageError("make the dataset after init_process_group, or ranks repeat data")
            return answer([request()])[0]
        error: Exception | None = None
        try:
            own: Request | _Failure = request()
        except Exception as failed:
            error, own = failed, self._failure(failed)
        calls = self._gather((name, own))
        answers: Sequence[Answer | _Failure] | None = None
        if calls is not None:
            try:
                answers = self._answer_all(calls, answer)
            except Exception as failed:
                error, answers = failed, [self._failure(failed)] * self.count
        result: Answer | _Failure = self._scatter(answers)
        if isinstance(result, _Failure):
            raise error or result.kind(result.message)
        return result

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            with suppress(ValueError):  # the program has destroyed all groups already
                distributed.destroy_process_group(group)

    def _answer_all(
        self, calls: list[tuple[str, Any]], answer: Callable[[list[Any]], Sequence[Answer]]
    ) -> Sequence[Answer | _Failure]:
        first = calls[0][0]
        for rank, (name, request) in enumerate(calls):
            if name != first:
                raise UsageError(
                    f"every rank must make the same calls on the dataset, "
                    f"but rank 0 is in {first} and rank {rank} is in {name}"
                )
            if isinstance(request, _Failure):
                return [request] * self.count
        return answer([request for _, request in calls])

    def _failure(self, error: Exception) -> _Failure:
        kind = UsageError if isinstance(error, UsageError) else CollectorError
        why = str(error) if isinstance(error, CollectorError) else repr(error)
        return _Failure(kind, f"rank {self.rank}: {printable(why, 500)}")

    def _gather(self, own: Any) -> list[Any] | None:
        everyone = [None] * self.count if self.rank == 0 else None
        self._exchange(distributed.gather_object, own, everyone)
        return everyone

    def _scatter(self, answers: Sequence[Any] | None) -> Any:
        own = [None]
        self._exchange(distributed.scatter_object_list, own, answers)
        return own[0]

    def _exchange(self, collective: Callable[..., object], *arguments: Any) -> None:
        why = "an earlier call failed, or it is closed"
        if self._group is not None:
            try:
                collective(*arguments, 0, self._group)
                return
            except RuntimeError as error:
                why = printable(str(error), 300)
        # Outside the handler: its traceback would keep the group open, and the others waiting.
        self.close()
        raise CollectorError(f"another rank has closed the dataset, died or hung ({why})")
