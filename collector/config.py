"""The settings of `collector serve`: flags, then `COLLECTOR_*` variables, then a TOML file."""

import codecs
import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from collector.errors import UsageError
from collector.limits import GIB, KIB, MAX_NAME_CHARS, MIB
from collector.text import parse_size, quoted
from collector.transport.address import DEFAULT_URL

_PREFIX = "COLLECTOR_"
_ALIASES = {"sinks": "sink"}
_MAX_FILE_BYTES = MIB
_MAX_ITEMS = 64
_DURATION = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*")
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
# A list in one string splits only before a scheme: NATS addresses hold commas, and paths spaces.
_BETWEEN_URLS = re.compile(r"[\s,]+(?=(?:arrow|csv|tcp|ipc|nats):|null(?:$|[\s,?]))")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it needs a number")
    return value


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else _number(value)


def _seconds(value: Any) -> Any:
    match = _DURATION.fullmatch(value) if isinstance(value, str) else None
    return float(match[1]) * _UNIT_SECONDS[match[2]] if match else _number(value)


def _urls(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.startswith("[") else _BETWEEN_URLS.split(value.strip())


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=10 * 365 * 86_400)]
Urls = Annotated[list[str], BeforeValidator(_urls), Field(min_length=1, max_length=_MAX_ITEMS)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    listen: Urls = Field([DEFAULT_URL], repr=False)
    sink: Urls = Field(["arrow:data/arrow"], repr=False)
    spool: Path = Path("data/spool")
    spool_limit: Annotated[int, BeforeValidator(_size), Field(ge=16 * KIB)] = 8 * GIB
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

    @field_validator("http")
    @classmethod
    def _check_http(cls, value: str) -> str:
        match = re.fullmatch(r"\S+:(\d{1,5})", value, re.ASCII)
        if value != "off" and not (match and 0 < int(match[1]) < 65_536):
            raise ValueError("it needs HOST:PORT or off")
        return value

    @field_validator("spool", mode="before")
    @classmethod
    def _check_spool(cls, value: Any) -> Any:
        if value == "" or "\0" in str(value):
            raise ValueError("it needs the path of a folder")
        return Path(value).expanduser() if isinstance(value, str) else value

    @property
    def http_address(self) -> tuple[str, int] | None:
        host, _, port = self.http.rpartition(":")
        return None if self.http == "off" else (host.strip("[]"), int(port))


def load(flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None) -> Settings:
    """`flags` may hold None for a flag that was not given. Raises `UsageError`."""
    if file is None and environment.get(f"{_PREFIX}CONFIG"):
        file = Path(environment[f"{_PREFIX}CONFIG"])
    given = _from_file(file) if file else {}
    given |= _from_environment(environment)
    given |= {k: (f"--{k.replace('_', '-')}", v) for k, v in flags.items() if v not in (None, [])}
    try:
        return Settings(**{name: value for name, (_, value) in given.items()})
    except ValidationError as error:
        # The value is left out: it may hold a secret.
        first = error.errors(include_input=False)[0]
        reason = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise UsageError(f"{given[str(first['loc'][0])][0]} is invalid: {reason}") from None


def _canonical(key: str) -> str:
    name = key.lower().replace("-", "_")
    return _ALIASES.get(name, name)


def _nearest(name: str, cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, Settings.model_fields, 1, cutoff)), None)


def _from_environment(environment: Mapping[str, str]) -> dict[str, tuple[str, Any]]:
    """Other programs set `COLLECTOR_*` variables too, so only a near miss is an error."""
    given = {}
    for key, value in environment.items():
        if key.startswith(_PREFIX) and value:
            name = _canonical(key.removeprefix(_PREFIX))
            if name in Settings.model_fields:
                given[name] = (key, value)
            elif meant := _nearest(name, 0.75):
                raise UsageError(f"{key} is not a setting: did you mean {_PREFIX}{meant.upper()}?")
    return given


def _from_file(path: Path) -> dict[str, tuple[str, Any]]:
    given: dict[str, tuple[str, Any]] = {}
    for key, value in _read_toml(path).items():
        name = _canonical(key)
        if name not in Settings.model_fields:
            meant = _nearest(name, 0.6)
            hint = f": did you mean {meant}?" if meant else ""
            raise UsageError(f"{path}: {quoted(key)} is not a setting{hint}")
        if name in given:
            raise UsageError(f"{path}: {name} is set twice")
        given[name] = (f"{path}: {key}", value)
    return given


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise UsageError(f"{path} is over {_MAX_FILE_BYTES} bytes: too large for settings")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read the settings {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
