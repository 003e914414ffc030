"""The settings of `collector serve`: flags, then `COLLECTOR_*` variables, then a TOML file."""

import codecs
import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from collector.display import parse_size, quoted
from collector.errors import UsageError
from collector.limits import GIB, KIB, MAX_INTEGER, MAX_NAME_CHARS, MIB
from collector.transport.address import DEFAULT_URL

_PREFIX = "COLLECTOR_"
_ALIASES = {"sinks": "sink"}
_MAX_FILE_BYTES = MIB
_MAX_ITEMS = 64
_DURATION = re.compile(r"\s*((?:\d++\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(ms|s|m|h|d)?\s*")
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
# A list in one string splits only before a scheme: NATS addresses hold commas, and paths spaces.
# Any word counts as one unless a port follows, or a misspelt sink would end up in a folder's name.
_BETWEEN_URLS = re.compile(r"[\s,;]+(?=(?:arrow|csv):|[A-Za-z]+:(?!\d)|null(?:$|[\s,;?]))")
# What Kubernetes sets for each service whose name starts with "collector".
_INJECTED = re.compile(r"_(PORT|SERVICE_HOST)(_|$)")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it needs a number")
    return value


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else _number(value)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return _number(value)
    if not (match := _DURATION.fullmatch(value.lower())):
        raise ValueError("it needs a time such as 30, 500ms, 30s, 5m, 2h or 3d")
    return float(match[1]) * _UNIT_SECONDS[match[2] or "s"]


def _urls(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.strip().rstrip(",;")
    try:
        return json.loads(text) if text.startswith("[") else _BETWEEN_URLS.split(text)
    except (ValueError, RecursionError):
        raise ValueError("it starts with [ and is not a JSON list") from None


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=10 * 365 * 86_400)]
Urls = Annotated[list[str], BeforeValidator(_urls), Field(min_length=1, max_length=_MAX_ITEMS)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    listen: Urls = Field([DEFAULT_URL], repr=False)
    sink: Urls = Field(["arrow:data/arrow"], repr=False)
    spool: Path = Path("data/spool")
    spool_limit: Annotated[int, BeforeValidator(_size), Field(ge=16 * KIB, le=MAX_INTEGER)] = (
        8 * GIB
    )
    http: str = "127.0.0.1:9464"
    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)] = "default"
    insecure: bool = False
    drain_timeout: Seconds = 30.0
    forget_after: Annotated[Seconds, Field(gt=0)] = 3 * 86_400.0
    burden_weight: Annotated[float, BeforeValidator(_number), Field(ge=0)] = 10_000.0
    age_cap: Seconds = 300.0
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_lower)] = "text"

    @field_validator("http", mode="before")
    @classmethod
    def _check_http(cls, value: Any) -> Any:
        if value is False or _lower(value) == "off":
            return "off"
        match = re.fullmatch(r"[^\s/]+:(\d{1,5})", str(value), re.ASCII)
        if not (match and 0 < int(match[1]) < 65_536):
            raise ValueError("it needs HOST:PORT or off")
        return value

    @field_validator("spool", mode="before")
    @classmethod
    def _check_spool(cls, value: Any) -> Any:
        if not isinstance(value, str | Path) or value == "" or "\0" in str(value):
            raise ValueError("it needs the path of a folder")
        return os.path.expanduser(value)

    @property
    def http_address(self) -> tuple[str, int] | None:
        host, _, port = self.http.rpartition(":")
        return None if self.http == "off" else (host.strip("[]"), int(port))


def load(flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None) -> Settings:
    """`flags` may hold None for a flag that was not given. Raises `UsageError`."""
    if file is None and environment.get(f"{_PREFIX}CONFIG"):
        file = Path(environment[f"{_PREFIX}CONFIG"])
    given = _from_file(Path(os.path.expanduser(file))) if file else {}
    given |= _from_environment(environment)
    given |= {k: (f"--{k.replace('_', '-')}", v) for k, v in flags.items() if v not in (None, [])}
    try:
        return Settings(**{name: value for name, (_, value) in given.items()})
    except ValidationError as error:
        # The value is left out: it may hold a secret.
        first = error.errors(include_input=False)[0]
        reason = re.sub("^(Input|Value|String) should", "it should", first["msg"])
        reason = reason.removeprefix("Value error, ").replace(" after validation", "")
        raise UsageError(f"{given[str(first['loc'][0])][0]} is invalid: {reason}") from None


def _canonical(key: str) -> str:
    name = key.lower().replace("-", "_")
    return _ALIASES.get(name, name)


def _nearest(name: str, known: Collection[str], cutoff: float) -> str | None:
    """One that is spelt much like `name`, or else one with the same first word."""
    word = name.partition("_")[0]
    related = [other for other in known if other.partition("_")[0] == word]
    close = difflib.get_close_matches(name, known, 1, cutoff)
    return next(iter(close or difflib.get_close_matches(name, related, 1, 0)), None)


def _from_environment(environment: Mapping[str, str]) -> dict[str, tuple[str, Any]]:
    """Other programs set `COLLECTOR_*` variables too, so only a near miss is an error."""
    given = {}
    for key, value in environment.items():
        if key.startswith(_PREFIX) and value:
            name = _canonical(key.removeprefix(_PREFIX))
            if name in Settings.model_fields:
                given[name] = (key, value)
            elif name == "config" or _INJECTED.search(key):
                continue
            elif meant := _nearest(name, [*Settings.model_fields, "config"], 0.75):
                raise UsageError(f"{key} is not a setting: did you mean {_PREFIX}{meant.upper()}?")
    return given


def _from_file(path: Path) -> dict[str, tuple[str, Any]]:
    given: dict[str, tuple[str, Any]] = {}
    for key, value in _read_toml(path).items():
        name = _canonical(key)
        if name not in Settings.model_fields:
            meant = _nearest(name, Settings.model_fields, 0.6)
            hint = f": did you mean {meant}?" if meant else ""
            if isinstance(value, dict):
                hint = ": settings stand at the top of the file, under no [table]"
            raise UsageError(f"{path}: {quoted(key)} is not a setting{hint}")
        if name in given:
            raise UsageError(f"{path}: {name} is set twice")
        given[name] = (f"{path}: {key}", value)
    return given


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the settings {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {_MAX_FILE_BYTES} bytes: too large for settings")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
