"""Every error of ours. A message is one line, and names the actor, field, path or setting."""

from collections.abc import Iterator
from contextlib import contextmanager


class CollectorError(Exception):
    """The base class of every error that this package raises on purpose.

    A command that meets one prints it as one line, and exits with status 1.
    """


class UsageError(CollectorError, ValueError):
    """An argument or a setting is not valid, or a call came too late, such as after `close`.

    It is also a `ValueError`. A command that meets one exits with status 2.
    """


class UnknownKey(UsageError, KeyError):
    """There is no episode, group or field of that name."""

    __str__ = UsageError.__str__  # KeyError's would put the message in quotes


class InvalidValue(UsageError, TypeError):
    """A value cannot be recorded. The call that passed it had no effect.

    It is also a `UsageError` and a `TypeError`.

    Attributes:
        path: The keys that lead to the field at fault, such as `("obs", "front")`. It is empty if
            the fault is not in a field.
    """

    path: tuple[str | int, ...] = ()


class MissingExtra(UsageError, ImportError):
    """An optional dependency is not installed."""


class UnsupportedSystem(UsageError, ImportError):
    """This operating system lacks something that we need."""


class BudgetFull(CollectorError):
    """The client holds `budget_bytes` already, and its `on_full` is `"raise"`.

    The call had no effect, so you may repeat it later.
    """


class FlushTimeout(CollectorError, TimeoutError):
    """The time ran out while some data was still unacknowledged. It is also a `TimeoutError`.

    After `flush`, the client goes on sending that data. After `close`, the data may be lost.
    """


class Refused(CollectorError):
    """The other side refused some data, or the connection, and waiting will not help.

    The message has the reason, such as a wrong key, or a collector that is too old for a field.
    """


class DamagedData(CollectorError):
    """Stored or received bytes differ from what was written, or break their format."""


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
