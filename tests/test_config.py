from pathlib import Path

import pytest

from collector import UsageError
from collector.config import Settings, load


def from_file(tmp_path, data, flags=None, environment=None):
    (tmp_path / "c.toml").write_bytes(data.encode() if isinstance(data, str) else data)
    return load(flags or {}, environment or {}, tmp_path / "c.toml")


def test_flags_win_over_variables_and_those_over_the_file(tmp_path):
    text = 'name = "file"\nspool = "file"\ndrain-timeout = 7'
    environment = {"COLLECTOR_NAME": "variable", "COLLECTOR_SPOOL": "variable"}
    settings = from_file(tmp_path, text, {"name": "flag", "spool": None}, environment)
    assert (settings.name, settings.spool, settings.drain_timeout) == ("flag", Path("variable"), 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_works(tmp_path, encoding):
    text = 'sinks = [\r\n"csv:é",\r\n]\r\nspool_limit = "1.5 GB"\r\nforget_after = "2h"\r\n'
    settings = from_file(tmp_path, text.encode(encoding))
    assert (settings.sink, settings.spool_limit) == (["csv:é"], 1_500_000_000)
    assert settings.forget_after == 7200


@pytest.mark.parametrize(
    "value",
    [
        "arrow:my data,nats://a,b?replicas=3, null",
        "arrow:my data nats://a,b?replicas=3 null",
        '["arrow:my data", "nats://a,b?replicas=3", "null"]',
    ],
)
def test_a_variable_holds_a_list(value):
    sinks = load({}, {"COLLECTOR_SINK": value}, None).sink
    assert sinks == ["arrow:my data", "nats://a,b?replicas=3", "null"]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("spool_limt = 1", "did you mean spool_limit"),
        ('spool_limit = "big"', "spool_limit is invalid"),
        ("spool_limit = 1", "spool_limit is invalid"),
        ("drain_timeout = -1", "drain_timeout"),
        ("drain_timeout = nan", "drain_timeout"),
        ("drain_timeout = true", "drain_timeout"),
        ("sink = []", "sink is invalid"),
        ('sink = "null"\nsinks = "null"', "set twice"),
        ('http = "9464"', "HOST:PORT or off"),
        ("name = ", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (b'name = "\xe9"', "UTF-8"),
        ("#" * (1 << 20) + "\n", "too large"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, named):
    with pytest.raises(UsageError, match=f"c.toml.*{named}"):
        from_file(tmp_path, text)


def test_only_a_near_miss_among_variables_is_an_error():
    others = ["URL", "TEST_DATA", "PORT", "SERVICE_HOST", "PORT_7776_TCP", "SERVICE_PORT_HTTP"]
    assert load({}, {f"COLLECTOR_{name}": "x" for name in others}, None) == Settings()
    with pytest.raises(UsageError, match="did you mean COLLECTOR_SPOOL_LIMIT"):
        load({}, {"COLLECTOR_SPOOLLIMIT": "1GiB"}, None)


def test_the_docs_list_every_setting():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in page] == []
