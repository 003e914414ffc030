"""The messages that have no test of their own through a collector or a feed, and key files."""

import zmq
from zmq.utils import z85

import collector
from collector.transport.nats.listener import parse_receipt
from collector.wire.frame import parse_frame
from tests.compatibility.described import describe
from tests.support.processes import free_url


def test_frames_keep_all_their_keys(stored, expected):
    for kind, head in expected["messages"]["frames"].items():
        assert describe(parse_frame((stored / "messages" / kind).read_bytes())[0]) == head


def test_a_receipt(stored, expected):
    receipt = (stored / "messages/receipt").read_bytes()
    assert parse_receipt(receipt) == expected["messages"]["window"] > 0


def test_key_files_of_version_1_let_an_actor_in(tmp_path, serve):
    """They are spelled out here, so that the repository holds no file with a secret key."""
    secret = z85.encode(bytes(range(32)))
    (key := tmp_path / "a.key").write_bytes(b"curve-secret-1 %b a remark\n" % secret)
    (public := tmp_path / "a.pub").write_bytes(b"curve-public-1 %b\n" % zmq.curve_public(secret))
    key.chmod(0o600)
    server = serve("null", url=f"{(url := free_url())}?key={key}&allow={public}")
    with collector.Client(f"{url}?key={key}&server-key={public}") as client:
        client.publish({"t": [0]})
    assert server.status()["acknowledged"]["parts"] == 1
