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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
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
        "arrow:my data;nats://a,b?replicas=3;null;",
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
        ('http = "http://127.0.0.1:9464"', "HOST:PORT or off"),
        ("spool = 3", "needs the path of a folder"),
        ('drain_timeout = "1min"', "a time such as 30"),
        ("spool_limit = " + "9" * 30, "spool_limit is invalid"),
        ("spool_limit = " + "9" * 5000, "not valid TOML"),
        ("sink = '" + "[" * 5000 + "'", "not a JSON list"),
        ('[serve]\nspool = "x"', "top of the file"),
        ("name = ", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (b'name = "\x81"', "UTF-8"),
        ("#" * (1 << 20) + "\n", "too large"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, named):
    with pytest.raises(UsageError, match=f"c.toml.*{named}"):
        from_file(tmp_path, text)


def test_a_bad_value_is_named_as_it_was_given_and_never_shown(tmp_path):
    text, variable = 'Age-Cap = "hunter2"', {"COLLECTOR_AGE_CAP": "hunter2"}
    for flags, environment, named in [
        ({"age_cap": "hunter2"}, variable, "--age-cap"),
        ({}, variable, "COLLECTOR_AGE_CAP"),
        ({}, {}, "c.toml: Age-Cap"),
    ]:
        with pytest.raises(UsageError, match=f"{named} is invalid") as caught:
            from_file(tmp_path, text, flags, environment)
        assert "hunter2" not in str(caught.value)


def test_only_a_likely_typo_among_variables_is_an_error():
    others = ["URL", "TEST_DATA", "PORT", "SERVICE_HOST", "PORT_7776_TCP", "SERVICE_PORT_HTTP"]
    others += ["HTTP_PORT", "HTTP_SERVICE_HOST", "NAMESPACE"]
    assert load({}, {f"COLLECTOR_{name}": "x" for name in others}, None) == Settings()
    misses = {"SPOOLLIMIT": "SPOOL_LIMIT", "DRAIN": "DRAIN_TIMEOUT", "CONFG": "CONFIG"}
    for wrong, right in (misses | {"SPOOL_DIR": "SPOOL", "CONFIG_FILE": "CONFIG"}).items():
        with pytest.raises(UsageError, match=f"_{wrong} .* did you mean COLLECTOR_{right}"):
            load({}, {f"COLLECTOR_{wrong}": "1"}, None)


def test_a_misspelt_sink_does_not_become_part_of_a_folders_name():
    sinks = load({}, {"COLLECTOR_SINK": "arrow:a,cvs:b,nats://c:1,d:2,csv:3"}, None).sink
    assert sinks == ["arrow:a", "cvs:b", "nats://c:1,d:2", "csv:3"]


def test_other_natural_spellings(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text = 'http = false\nspool = "~no-such-user/x"\ndrain_timeout = ".5 S"\nage_cap = "1e2"'
    (tmp_path / "c.toml").write_text(text)
    settings = load({}, {"COLLECTOR_CONFIG": "~/c.toml"}, None)
    assert (settings.http_address, settings.spool) == (None, Path("~no-such-user/x"))
    assert (settings.drain_timeout, settings.age_cap) == (0.5, 100)


def test_the_docs_list_every_setting():
    page = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in page] == []
