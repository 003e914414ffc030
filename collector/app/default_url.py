"""Makes a URL the default for a while, for this process and for those that it starts."""

import multiprocessing
import os
from typing import Any

from collector.transport.address import URL_VARIABLE

_earlier: dict[str, str | None] = {}  # for each URL in use, the default that it replaced


def begin(url: str) -> None:
    _earlier[url] = os.environ.get(URL_VARIABLE)
    _set(url)
    # Every process of `multiprocessing` is sent a copy of this dict as it starts.
    multiprocessing.current_process()._config[URL_VARIABLE] = _CurrentDefault()  # type: ignore[attr-defined]


def end(url: str) -> None:
    """URLs may end in any order, and none is the default again once it has ended."""
    earlier = _earlier.pop(url)
    for later, replaced in _earlier.copy().items():
        if replaced == url:
            _earlier[later] = earlier
    if os.environ.get(URL_VARIABLE) == url:
        _set(earlier)


def _set(url: str | None) -> None:
    if url is None:
        os.environ.pop(URL_VARIABLE, None)
    else:
        os.environ[URL_VARIABLE] = url


class _CurrentDefault:
    """Gives a new process the default of the moment at which it was started.

    The variable alone would not do. With the start method "forkserver", every child has the
    variables of the moment at which the first one was started.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (os.environ.get(URL_VARIABLE),)


def _adopt(url: str | None) -> _CurrentDefault:
    _set(url)
    return _CurrentDefault()
