"""Every error of ours. A message is one line, and names the actor, field, path or setting."""

from collections.abc import Iterator
from contextlib import contextmanager


class CollectorError(Exception):
    """The base of all our errors. A command that meets one exits with status 1."""


class UsageError(CollectorError, ValueError):
    """A bad argument or setting. A command that meets one exits with status 2."""


class InvalidValue(UsageError, TypeError):
    """A value that cannot be recorded. The call that passed it had no effect."""

    path: tuple[str | int, ...] = ()  # the keys that lead to the field at fault, if it is a field


class MissingExtra(UsageError, ImportError):
    """An optional dependency is not installed."""


class UnsupportedSystem(UsageError, ImportError):
    """This operating system lacks something that we need."""


class BudgetFull(CollectorError):
    """The client's byte budget is full and `on_full="raise"`. The call had no effect."""


class FlushTimeout(CollectorError, TimeoutError):
    """Some data was still unacknowledged when the time ran out."""


class Refused(CollectorError):
    """The collector refused some data for good."""


class DamagedData(CollectorError):
    """Stored or received bytes are not what their writer wrote."""


class NewerFormat(CollectorError):
    """A later release wrote this data, in a format that this one does not know."""

    def __init__(self, what: object, found: object = None, known: int = 0) -> None:
        detail = f" has format version {found}, and this release reads up to {known}: upgrade it"
        super().__init__(f"{what}{'' if found is None else detail}")


class BadMessage(DamagedData):
    """The peer's mistake. `code` is one of the refusal codes of the wire protocol."""

    def __init__(self, reason: str, code: str = "malformed") -> None:
        super().__init__(reason)
        self.code = code


class Unavailable(CollectorError):
    """A destination cannot take data now, and is expected to recover without anyone's help."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, so that its absence names the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"{error.name} is not installed: run pip install 'rl-collector[{extra}]'"
        ) from error
