"""The one way to an object store: `s3://`, and likewise `gs://` and `az://`.

No error from here holds a key, a token or the endpoint. A server's answer may repeat any of them,
so only its status and its code are shown, and obstore's own error is never chained.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from xxhash import xxh3_64_hexdigest

from collector.display import quoted
from collector.errors import CollectorError, Unavailable, UsageError, needs_extra
from collector.storage.filesystem import Buffer

STORE_SCHEMES = ("s3", "gs", "az")
TIMEOUT_SECONDS = 120.0

_FORMS = "s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX"
_OTHER_STORES = ("s3a", "gcs", "abfs", "abfss", "hf", "http", "https", "file")
_SCHEMES = (*STORE_SCHEMES, *_OTHER_STORES, "tcp", "ipc", "nats")
# A `Path` keeps only one of a URL's two slashes. A space, a quote or `arrow:` may be before it.
_URL = re.compile(
    rf"[^/]{{0,32}}?\b([a-z][a-z0-9+.-]*(?=://)|{'|'.join(_SCHEMES)}):/", re.IGNORECASE
)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}")
_MAX_PREFIX_BYTES = 900  # S3 allows a whole name 1,024
_PAGE = 1000  # objects in one answer to a listing

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")  # the first one wins
_REGIONS = ("AWS_REGION", "AWS_DEFAULT_REGION")
# obstore's names for what we check first. It reads the other `AWS_*` variables itself.
_CHECKED = {
    "access_key_id": _KEYS[:1],
    "secret_access_key": _KEYS[1:],
    "session_token": ("AWS_SESSION_TOKEN",),
    "region": _REGIONS,
    "endpoint": _ENDPOINTS,
}
# Each of these, if all its variables are set, takes the place of keys.
_ROLES = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)


class MissingObject(CollectorError, FileNotFoundError):
    """The bucket is there, and has no object of this name."""


def is_url(place: object) -> bool:
    """Whether a user means a URL of any scheme by this, so that it must not serve as a path."""
    return _URL.match(str(place)) is not None


def scheme_of(url: object) -> str:
    """Of a URL that is not a bucket's, only this may be shown: the rest may hold a secret."""
    return found[1].lower() if (found := _URL.match(str(url))) else ""


def local_path(place: str | os.PathLike[str], name: str) -> Path:
    """The path, with `~` expanded, for the argument `name`, which cannot be a URL."""
    if scheme := scheme_of(os.fspath(place)):
        raise UsageError(f"{name} needs a local path, and not a URL ({scheme}://)")
    return Path(os.path.expanduser(place))


@dataclass(frozen=True)
class BucketUrl:
    """A place in a store. It holds no secret, so `str` is safe to show."""

    scheme: str
    bucket: str
    prefix: str  # as typed, with no slash at either end; it may be empty

    @classmethod
    def parse(cls, url: str) -> "BucketUrl":
        scheme, _, rest = url.partition("://")
        if scheme_of(url) in STORE_SCHEMES and not url.lower().startswith(scheme_of(url)):
            raise UsageError(
                f"the URL of a bucket starts with {scheme_of(url)}://: "
                "remove the space, quote or other text before that"
            )
        if scheme.lower() not in STORE_SCHEMES or not rest:
            raise UsageError(f"the URL of a bucket is {_FORMS}")
        bucket, _, prefix = rest.partition("/")
        if not _BUCKET.fullmatch(bucket) or "?" in prefix:  # not shown: it may hold keys
            raise UsageError(
                f"a URL names only a bucket and a prefix, as in {scheme}://my-bucket/runs/a: "
                "keys and the server's address come from environment variables"
            )
        prefix = prefix.rstrip("/")
        if prefix and (not prefix.isprintable() or {"", ".", ".."} & set(prefix.split("/"))):
            raise UsageError(
                f"the prefix {quoted(prefix)} has //, a . or .. between slashes, "
                "or a character that cannot be printed"
            )
        if len(prefix.encode()) > _MAX_PREFIX_BYTES:
            raise UsageError(f"the prefix {quoted(prefix)} is over {_MAX_PREFIX_BYTES} bytes")
        return cls(scheme.lower(), bucket, prefix)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.prefix}".removesuffix("/")


def s3_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """obstore's settings from the `AWS_*` variables. Raises `UsageError`, and shows no value."""
    # A value that came from a file, as a Kubernetes secret does, often ends in a line break.
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    settings = {}
    for setting, names in _CHECKED.items():
        if name := next((name for name in names if name in given), None):
            if not re.fullmatch(r"[ -~]+", given[name]):
                raise UsageError(f"{name} has a line break, or a character that is not ASCII")
            # obstore takes this one variable as it stands, whatever our setting says.
            as_used = environment[name] if name == "AWS_ENDPOINT_URL_S3" else given[name]
            if setting == "endpoint" and not _is_endpoint(as_used):
                raise UsageError(f"{name} must be just https://HOST[:PORT] or http://HOST[:PORT]")
            settings[setting] = given[name]
    missing = [name for name in _KEYS if name not in given]
    if len(missing) == 1 or (missing and not _needs_no_keys(given)):
        raise UsageError(
            f"S3 needs keys: set {' and '.join(missing)}; or, to use this EC2 instance's role, "
            "set AWS_EC2_METADATA_DISABLED=false"
        )
    return settings


def server_name() -> str:
    """Tells apart the servers that the variables may name. It is safe to show."""
    endpoints = " ".join(os.environ.get(name, "") for name in _ENDPOINTS)
    return f"server {xxh3_64_hexdigest(os.fsencode(endpoints))}"


def _is_endpoint(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", text)) and (
            urlsplit(text).port != 0
        )
    except ValueError:
        return False


def _needs_no_keys(given: Mapping[str, str]) -> bool:
    """Otherwise obstore would ask a metadata address, and off EC2 the user would see a timeout."""
    return (
        any(all(name in given for name in names) for names in _ROLES)
        or given.get("AWS_SKIP_SIGNATURE", "").lower() == "true"
        or given.get("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
    )


class StoredObject(NamedTuple):
    name: str  # below the store's prefix
    size: int
    put_ms: int  # since 1970, by the server's clock


class ObjectStore:
    """The objects under one prefix. Every call blocks, and any thread may make it.

    Making one sends nothing. A failure that passes by itself is `Unavailable`; any other is a
    `CollectorError`. With `retries`, a request that fails in the first way is sent again.
    """

    def __init__(
        self, url: BucketUrl, *, timeout: float = TIMEOUT_SECONDS, retries: int = 0
    ) -> None:
        """`timeout` is the most seconds for one request, with all its bytes."""
        with needs_extra("s3"):
            from obstore.store import from_url

        self.url, self._timeout = url, timeout
        self._prefix = f"{url.prefix}/" if url.prefix else ""
        settings: Any = s3_settings(os.environ) if url.scheme == "s3" else {}
        client: Any = {"timeout": timedelta(seconds=timeout)}
        if settings.get("endpoint", "").startswith("http://"):
            client["allow_http"] = True
        if url.scheme == "s3" and (path := os.environ.get("AWS_CA_BUNDLE")):
            client["root_certificate"] = _read_certificates(path)
        with self._requesting("use"):
            self._client = from_url(
                f"{url.scheme}://{url.bucket}",
                config=settings,
                client_options=client,
                retry_config={"max_retries": retries},
            )

    def create(self, name: str, data: Buffer) -> bool:
        """Put an object, unless there is one of that name. After an error it may be there.

        False can also mean that another put of this name is under way, and that one may yet fail.
        """
        from obstore.exceptions import AlreadyExistsError

        with self._requesting("write to"):
            try:
                self._client.put(self._prefix + name, data, mode="create")
            except AlreadyExistsError:
                return False
        return True

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes only at the object's end. `offset` must lie before that."""
        if not size:
            return b""
        with self._requesting("read", name):
            return self._client.get_range(self._prefix + name, start=offset, length=size).to_bytes()

    def objects(self, folder: str = "", after: str = "") -> Iterator[StoredObject]:
        """All below a folder, at any depth, whose names sort after the name `after`.

        They are fetched a page at a time, and the server passes over the earlier names.
        """
        offset = self._prefix + after if after else None
        with self._requesting("list"):
            for page in self._client.list(self._prefix + folder, offset=offset, chunk_size=_PAGE):
                for found in page:
                    name = found["path"].removeprefix(self._prefix)
                    put_ms = round(found["last_modified"].timestamp() * 1000)
                    yield StoredObject(name, found["size"], put_ms)

    def folders(self, folder: str = "") -> list[str]:
        """The folders directly in this one, in order, by their names below the store's prefix."""
        with self._requesting("list"):
            found = self._client.list_with_delimiter(self._prefix + folder)["common_prefixes"]
        return sorted(name.removeprefix(self._prefix) for name in found)

    @contextmanager
    def _requesting(self, verb: str, name: str = "") -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A panic in Rust is no `Exception`, and its class cannot be imported.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            kind, reason = _explain(str(error), self._timeout)
            if kind is MissingObject and not name:
                kind, reason = CollectorError, "the server has no such bucket (404)"
            place = f"{self.url}/{name}" if name else self.url
            raise kind(f"cannot {verb} {place}: {reason}") from None


def _read_certificates(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read AWS_CA_BUNDLE, {quoted(path)}: {error.strerror}") from None


_WRONG_REGION = "the bucket is in another region: set AWS_REGION"
_BY_CODE: dict[str, tuple[type[CollectorError], str]] = {
    "NoSuchBucket": (CollectorError, "the server has no such bucket"),
    "InvalidAccessKeyId": (CollectorError, "the server does not know AWS_ACCESS_KEY_ID"),
    "SignatureDoesNotMatch": (CollectorError, "AWS_SECRET_ACCESS_KEY is wrong"),
    "ExpiredToken": (CollectorError, "AWS_SESSION_TOKEN has expired"),
    "RequestTimeTooSkewed": (CollectorError, "this machine's clock differs from the server's"),
    "AuthorizationHeaderMalformed": (CollectorError, _WRONG_REGION),
    "SlowDown": (Unavailable, "the server is throttling requests"),
    "RequestTimeout": (Unavailable, "the server gave up waiting for the data"),
}
_BY_STATUS: dict[int, tuple[type[CollectorError], str]] = {
    401: (CollectorError, "the server refuses the keys"),
    403: (CollectorError, "the keys do not allow it"),
    404: (MissingObject, "it does not exist"),
    408: _BY_CODE["RequestTimeout"],
    429: _BY_CODE["SlowDown"],
    501: (CollectorError, "the server does not support it, as some lack conditional puts"),
    507: (Unavailable, "the server is full"),
}


def _explain(text: str, timeout: float) -> tuple[type[CollectorError], str]:
    """The class and the words for an error of obstore's, which has the cause only in its text."""
    if answer := re.search(r"status code: (\d{3})(?:.*?<Code>(\w{1,64})</Code>)?", text, re.S):
        status, code = int(answer[1]), answer[2] or ""
        other = (Unavailable, "the server failed") if status >= 500 else None
        known = _BY_CODE.get(code) or _BY_STATUS.get(status) or other
        kind, reason = known or (CollectorError, "the server refuses it")
        return kind, f"{reason} ({f'{status} {code}'.strip()})"
    if "redirect without LOCATION" in text:
        return CollectorError, _WRONG_REGION
    if "InvalidCertificate" in text:
        return CollectorError, "the server's certificate is not trusted: set AWS_CA_BUNDLE"
    if "InvalidContentType" in text:
        return CollectorError, "the server does not speak TLS: start its address with http://"
    if "kind: Connect," in text or "ConnectError" in text:
        return Unavailable, "the server cannot be reached"
    if "kind: Timeout," in text:
        return Unavailable, f"the request took over {timeout:g} s"
    if "HttpError" in text:
        return Unavailable, "the connection to the server broke"
    return CollectorError, "a variable is invalid, or the server is not an object store"
