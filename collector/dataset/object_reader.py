"""Requests to an object store from any process, also from one that was forked.

obstore has one set of threads for a whole process. A fork has none of them, so its requests hang,
and can make its parent's hang too. Such a process therefore never touches obstore. It starts this
module as a *proxy*: a fresh process, which makes the requests, and ends when its starter does.
"""

import os
import sys
import threading
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any
from weakref import WeakSet

from collector.errors import CollectorError, Unavailable
from collector.processes import start_module
from collector.storage.object_store import BucketUrl, ObjectStore, StoredObject


class ObjectReader:
    """The reading half of an `ObjectStore`. A pickle of it has the URL, and no key."""

    def __init__(self, url: BucketUrl) -> None:
        self.url = url
        self._store: ObjectStore | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectReader, (self.url,)

    def read(self, name: str, offset: int, size: int) -> bytes:
        data: bytes = self._request("read", name, offset, size)
        return data

    def objects(self, folder: str, after: str) -> list[StoredObject]:
        return list(self._request("objects", folder, after))

    def folders(self, folder: str) -> list[str]:
        return list(self._request("folders", folder))

    def _request(self, method: str, *arguments: object) -> Any:
        if _proxy is not None:
            return _proxy.request(self.url, method, arguments)
        if self._store is None:
            self._store = ObjectStore(self.url)
            _stores.add(self._store)
        return getattr(self._store, method)(*arguments)


class _Proxy:
    """The near end. The process starts at the first request, and takes one request at a time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.connection: Connection | None = None

    def request(self, url: BucketUrl, method: str, arguments: tuple[object, ...]) -> Any:
        with self._lock:
            if self.connection is None:
                self.connection, theirs = Pipe()
                with theirs:
                    self._process = start_module(__name__, theirs)
            try:
                self.connection.send((url, method, arguments))
                answer = self.connection.recv()
            except BaseException as error:  # after Ctrl-C too, or the next request gets this answer
                self.connection.close()
                self.connection = None
                self._process.kill()
                self._process.wait()
                if isinstance(error, EOFError | ConnectionError):
                    cause = "the process that made its requests has ended"
                    raise Unavailable(f"cannot read {url}: {cause}") from None
                raise
        if isinstance(answer, CollectorError):
            raise answer
        return answer


_proxy: _Proxy | None = None
_stores: WeakSet[ObjectStore] = WeakSet()
_inherited: list[object] = []  # never freed: they would act on the parent's connections and child


def _after_fork() -> None:
    global _proxy
    if _proxy and _proxy.connection:
        _proxy.connection.close()
    if _proxy or "obstore" in sys.modules:
        _inherited.extend([*_stores, _proxy])
        _proxy = _Proxy()


os.register_at_fork(after_in_child=_after_fork)


def _answer_requests(connection: Connection) -> None:
    reader = cache(ObjectReader)
    with suppress(EOFError, ConnectionError):
        while True:
            url, method, arguments = connection.recv()
            try:
                answer = getattr(reader(url), method)(*arguments)
            except CollectorError as error:
                answer = error
            connection.send(answer)


if __name__ == "__main__":
    _answer_requests(Connection(sys.stdin.fileno()))
