"""A URL with its options: `tcp://host:7776?key=actor.key`, `ipc:///run/c.sock`, `nats://host`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

from collector.display import quoted
from collector.errors import UsageError

DEFAULT_URL = "tcp://127.0.0.1:7776"
URL_VARIABLE = "COLLECTOR_URL"
PRIVATE_PREFIX = "collector-serve-"  # of the folder in which `collector.serve` has its socket
SCHEMES = ("tcp", "ipc", "nats")
_NATS_PORT = 4222


def default_url() -> str:
    return os.environ.get(URL_VARIABLE) or DEFAULT_URL


def redact(url: str) -> str:
    """A URL, valid or not, without its credentials and options, either of which may be secret."""
    return re.sub(r"(?s)^([A-Za-z]+:/*)?.*@", r"\1", url).partition("?")[0]


def split_options(text: str) -> tuple[str, dict[str, str]]:
    """`a?b=1&c` as `a` and its options. A bare option is "true"; `_` in a name stands for `-`."""
    base, _, query = text.partition("?")
    pairs = (item.partition("=") for item in query.split("&") if item)
    return base, {k.replace("_", "-"): unquote(v) if given else "true" for k, given, v in pairs}


@dataclass(frozen=True)
class Address:
    """`str` and `repr` show neither credentials nor options, so both are safe to log."""

    scheme: str
    servers: tuple[tuple[str, int], ...] = ()  # one for tcp; any number, by commas, for nats
    path: str = ""  # for ipc
    options: Mapping[str, str] = field(default_factory=dict, repr=False)
    user: str | None = field(default=None, repr=False)  # alone, it is a token
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> "Address":
        base, options = split_options(str(url))
        scheme, separator, rest = base.partition("://")
        shown = quoted(redact(str(url)))
        if not separator or scheme not in SCHEMES or not rest:
            raise UsageError(f"{shown} is not tcp://HOST:PORT, ipc://PATH or nats://HOST:PORT")
        if scheme == "ipc":
            return cls(scheme, path=rest, options=options)
        credentials, _, hosts = _with_credentials_once(rest).removesuffix("/").rpartition("@")
        if scheme == "nats" and ",nats://" in credentials:
            raise UsageError(
                f"{shown}: the servers of a cluster share one login, so write it once, as in "
                "nats://USER:PASSWORD@HOST1,HOST2"
            )
        servers = tuple(
            _server(host.removeprefix(f"{scheme}://"), scheme, shown) for host in hosts.split(",")
        )
        if scheme == "tcp" and (credentials or len(servers) > 1):
            raise UsageError(f"{shown}: a tcp address is one HOST:PORT, with no user or password")
        user, _, password = (unquote(piece) or None for piece in credentials.partition(":"))
        return cls(scheme, servers, "", options, user, password)

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        return all(is_loopback(host) for host, _ in self.servers)

    @property
    def private_folder(self) -> str | None:
        """For an address of `collector.serve`, a folder that exists until its collector ends."""
        folder = os.path.dirname(self.path)
        return folder if os.path.basename(folder).startswith(PRIVATE_PREFIX) else None

    def __str__(self) -> str:
        hosts = (f"[{h}]:{port}" if ":" in h else f"{h}:{port}" for h, port in self.servers)
        return f"{self.scheme}://{self.path or ','.join(hosts)}"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_host_name(host: str) -> bool:
    """As opposed to an IP address."""
    try:
        ip_address(host)
    except ValueError:
        return True
    return False


def _with_credentials_once(servers: str) -> str:
    """Other NATS clients repeat them for each server, as in `nats://u:p@a,nats://u:p@b`."""
    credentials, at, hosts = servers.partition("@")
    return credentials + at + re.sub(f",(nats://)?{re.escape(credentials)}@", ",", hosts)


def _server(text: str, scheme: str, shown: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text}")
        port = _NATS_PORT if parts.port is None and scheme == "nats" else parts.port
        if parts.hostname and port and parts.netloc == text:
            return parts.hostname, port
    except ValueError:
        pass
    raise UsageError(f"{shown} needs a host and a port from 1 to 65535")
