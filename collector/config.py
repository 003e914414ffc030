"""The settings of `collector serve`: flags, then `COLLECTOR_*` variables, then a TOML file."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, InitSettingsSource, SettingsConfigDict

from collector.display import quoted
from collector.errors import UsageError
from collector.limits import GIB, KIB, MAX_INTEGER, MAX_NAME_CHARS, MIB
from collector.storage.object_store import local_path
from collector.storage.text import decode_text
from collector.transport.address import DEFAULT_URL
from collector.transport.options import ByteCount, first_fault, not_bool

_PREFIX = "COLLECTOR_"
_ALIASES = {"sinks": "sink"}
_MAX_FILE_BYTES = MIB
_MAX_ITEMS = 64
_DURATION = re.compile(r"\s*((?:\d++\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(ms|s|m|h|d)?\s*")
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
# A list in one string is split only before a scheme, since NATS addresses contain commas and paths
# contain spaces. Any `word:` with no port after it counts as a scheme, so that a misspelt sink is
# refused and does not become part of a folder's name.
_BETWEEN_URLS = re.compile(r"[\s,;]+(?=(?:arrow|csv):|[A-Za-z]+:(?!\d)|null(?:$|[\s,;?]))")
# What Kubernetes sets for each service whose name starts with "collector".
_SET_BY_KUBERNETES = re.compile(r"_(PORT|SERVICE_HOST)(_|$)")


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return not_bool(value)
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


class Settings(BaseSettings):
    """The checked settings, as docs/settings.md lists them. Get them with `load`.

    A new field is a variable and a key of the file at once. Its flag goes in `collector serve`.
    """

    model_config = SettingsConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    listen: Urls = Field([DEFAULT_URL], repr=False)
    sink: Urls = Field(["arrow:data/arrow"], repr=False)
    spool: Path = Path("data/spool")
    spool_limit: Annotated[ByteCount, Field(ge=16 * KIB, le=MAX_INTEGER)] = 8 * GIB
    http: str = "127.0.0.1:9464"
    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)] = "default"
    insecure: bool = False
    drain_timeout: Seconds = 30.0
    forget_after: Annotated[Seconds, Field(gt=0)] = 3 * 86_400.0
    burden_weight: Annotated[float, BeforeValidator(not_bool), Field(ge=0)] = 10_000.0
    age_cap: Seconds = 300.0
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    log_format: Annotated[Literal["text", "json"], BeforeValidator(_lower)] = "text"

    @classmethod
    def settings_customise_sources(cls, settings_cls: Any, *_: Any, **built_in: Any) -> Any:
        """Read the `sources` that `load` passes, and no variable or file besides.

        The built-in readers neither say where a bad value came from nor notice a misspelt variable.
        """
        keywords = built_in["init_settings"]
        return keywords, *keywords.init_kwargs.pop("sources", ())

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
        return local_path(value, "it")

    @property
    def http_address(self) -> tuple[str, int] | None:
        host, _, port = self.http.rpartition(":")
        return None if self.http == "off" else (host.strip("[]"), int(port))


class _SettingsSource(InitSettingsSource):
    """The values from one place, and what the user called each there, for error messages."""

    def __init__(self, given: Mapping[str, tuple[str, Any]]) -> None:
        """`given` has, for each setting, its flag, variable or file key, and its value."""
        super().__init__(Settings, {name: value for name, (_, value) in given.items()})
        self.spellings = {name: spelling for name, (spelling, _) in given.items()}


def load(flags: Mapping[str, Any], environment: Mapping[str, str], file: Path | None) -> Settings:
    """`flags` may hold None for a flag that was not given. Raises `UsageError`."""
    if file is None and environment.get(f"{_PREFIX}CONFIG"):
        file = local_path(environment[f"{_PREFIX}CONFIG"], f"{_PREFIX}CONFIG")
    in_file = _from_file(Path(os.path.expanduser(file))) if file else _SettingsSource({})
    return _check(_from_flags(flags), _from_environment(environment), in_file)


def from_keywords(keywords: Mapping[str, Any], defaults: Mapping[str, Any]) -> Settings:
    """The settings of `collector.serve`, which reads no variable or file. Raises `UsageError`."""
    given = {key: value for key, value in keywords.items() if value is not None}
    return _check(_from_keys(given, "collector.serve"), _from_keys(defaults, "collector.serve"))


def _check(*sources: _SettingsSource) -> Settings:
    """The first source that has a setting wins."""
    try:
        return Settings(sources=sources)  # type: ignore[call-arg]
    except ValidationError as error:
        name, _, reason = first_fault(error)
        spelling = next(each.spellings[name] for each in sources if name in each.spellings)
        raise UsageError(f"{spelling} is invalid: {reason}") from None


def _canonical(key: str) -> str:
    name = key.lower().replace("-", "_")
    return _ALIASES.get(name, name)


def _nearest(name: str, known: Collection[str], cutoff: float) -> str | None:
    """One that is spelt much like `name`, or else one with the same first word."""
    word = name.partition("_")[0]
    related = [other for other in known if other.partition("_")[0] == word]
    close = difflib.get_close_matches(name, known, 1, cutoff)
    return next(iter(close or difflib.get_close_matches(name, related, 1, 0)), None)


def _from_flags(flags: Mapping[str, Any]) -> _SettingsSource:
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    return _SettingsSource({k: (f"--{k.replace('_', '-')}", v) for k, v in given.items()})


def _from_environment(environment: Mapping[str, str]) -> _SettingsSource:
    """Other programs set `COLLECTOR_*` variables too, so only a likely typo is an error."""
    given = {}
    for key, value in environment.items():
        if key.startswith(_PREFIX) and value:
            name = _canonical(key.removeprefix(_PREFIX))
            if name in Settings.model_fields:
                given[name] = (key, value)
            elif name == "config" or _SET_BY_KUBERNETES.search(key):
                continue
            elif meant := _nearest(name, [*Settings.model_fields, "config"], 0.75):
                raise UsageError(f"{key} is not a setting: did you mean {_PREFIX}{meant.upper()}?")
    return _SettingsSource(given)


def _from_file(path: Path) -> _SettingsSource:
    values = _read_toml(path)
    for key, value in values.items():
        if isinstance(value, dict) and _canonical(key) not in Settings.model_fields:
            hint = "settings go at the top of the file, under no [table]"
            raise UsageError(f"{path}: {quoted(key)} is not a setting: {hint}")
    return _from_keys(values, path)


def _from_keys(values: Mapping[str, Any], origin: object) -> _SettingsSource:
    given: dict[str, tuple[str, Any]] = {}
    for key, value in values.items():
        name = _canonical(key)
        if name not in Settings.model_fields:
            meant = _nearest(name, Settings.model_fields, 0.6)
            hint = f": did you mean {meant}?" if meant else ""
            raise UsageError(f"{origin}: {quoted(key)} is not a setting{hint}")
        if name in given:
            raise UsageError(f"{origin}: {name} is set twice")
        given[name] = (f"{origin}: {key}", value)
    return _SettingsSource(given)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the settings {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {_MAX_FILE_BYTES} bytes: too large for settings")
    text = decode_text(data, str(path))
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
