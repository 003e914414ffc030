"""The options of a `tcp://` or `ipc://` address.

Import this only where options are parsed: an actor whose URL has none does not load pydantic.
"""

from collector.transport.options import Options


class ZmqChannelOptions(Options):
    key: str | None = None  # the file with this end's secret key
    server_key: str | None = None  # the file or folder with the listener's public keys


class ZmqListenerOptions(Options):
    key: str | None = None  # the file with this end's secret key
    allow: str | None = None  # the file or folder with the public keys that may connect
    insecure: bool = False  # let other machines connect without keys
