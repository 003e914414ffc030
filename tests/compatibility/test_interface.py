"""A program written against a release keeps working."""

from tests.compatibility.interface import PINNED, describe


def test_names_signatures_flags_and_settings_are_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), set(describe())
    assert not pinned - found, "these are gone or changed, which breaks users' programs"
    assert not found - pinned, "these are new: python -m tests.compatibility.interface pins them"


def test_the_http_routes_answer(serve):
    server = serve("null")
    assert {server.get(r)[0] for r in ("/healthz", "/readyz", "/status", "/metrics")} == {200}
    keys = "version name ready state problems acknowledged duplicates refusals spool sinks actors"
    assert server.status().keys() >= set(keys.split())
