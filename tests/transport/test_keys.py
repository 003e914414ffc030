import signal

import pytest

import collector
from collector.transport.address import Address, redact
from collector.transport.keys import generate
from tests.support.processes import free_url, run, wait_for


@pytest.fixture
def keys(tmp_path):
    folder = tmp_path / "keys"
    for name in ("server", "actor", "stranger"):
        generate(folder / name)
    (folder / "allowed").write_text("\ufeff# actors\r\n" + (folder / "actor.pub").read_text())
    return folder


def listening(url, keys):
    return f"{url}?key={keys}/server.key&allow={keys}/allowed"


def connecting(url, keys, name="actor", server="server"):
    return f"{url}?key={keys}/{name}.key&server-key={keys}/{server}.pub"


def test_keygen_guards_the_secret(tmp_path):
    result = run("keygen", tmp_path / "k")
    secret = (tmp_path / "k.key").read_text().split()[1]
    assert result.returncode == 0
    assert secret not in result.stdout
    assert (tmp_path / "k.key").stat().st_mode & 0o077 == 0
    assert run("keygen", tmp_path / "k").returncode == 2
    assert secret in (tmp_path / "k.key").read_text()


def test_only_a_listed_key_stores_anything_and_the_others_are_told_why(serve, keys):
    url, learner = free_url(), free_url()
    served = serve(connecting(learner, keys), url=listening(url, keys))
    for wrong, reason in [
        (url, "needs a key"),
        (connecting(url, keys, "stranger"), "does not list this client's key"),
        (connecting(url, keys, server="stranger"), "server-key is wrong"),
    ]:
        with pytest.raises(collector.Refused, match=reason), collector.Client(wrong) as client:
            client.publish({})
    with collector.Client(connecting(url, keys)) as client:
        name = client.publish({})
    with collector.subscribe(listening(learner, keys)) as feed:
        assert feed.get(60).id == name
    assert served.status()["acknowledged"]["trajectories"] == 1
    shown = served.log + served.get("/status")[1] + served.get("/metrics")[1]
    assert not any(file.read_text().split()[1] in shown for file in keys.glob("*.key"))


def test_reload_admits_new_keys_and_cuts_off_removed_ones(serve, keys):
    url = free_url()
    served = serve("null", url=listening(url, keys))
    old = collector.Client(connecting(url, keys), close_timeout=0)
    with collector.Client(connecting(url, keys, "stranger")) as new:
        new.publish({})
        old.publish({})
        old.flush(60)
        (keys / "allowed").write_text((keys / "stranger.pub").read_text())
        served.process.send_signal(signal.SIGHUP)
        wait_for(lambda: new.connected)
    old.publish({})
    wait_for(lambda: not old.connected)
    with pytest.raises(collector.CollectorError, match="taken off the list"):
        old.close()
    assert served.status()["acknowledged"]["trajectories"] == 2


def test_a_key_of_the_wrong_kind_is_named_and_not_shown(keys):
    with pytest.raises(collector.UsageError, match=r"server\.key, line 1: not a public") as error:
        collector.Client(f"{free_url()}?key={keys}/actor.key&server-key={keys}/server.key")
    assert (keys / "server.key").read_text().split()[1] not in str(error.value)


@pytest.mark.parametrize(
    "url",
    [
        "nats://user:hunter2@host:1",
        "nats://hunter2@a,b?creds=hunter2",
        "nats://user:hunter2?x@host",
        "nats://user:hunter2@host:port",
        "tcp://user:hunter2@host:1",
        "nats:/user:hunter2@host",
        "hunter2:hunter2@host",
    ],
)
def test_no_secret_leaves_an_address(url):
    try:
        shown = f"{Address.parse(url)} {Address.parse(url)!r}"
    except collector.UsageError as error:
        shown = str(error)
    assert "hunter2" not in shown + redact(url)


def test_a_cluster_may_repeat_its_scheme():
    assert Address.parse("nats://a:1,nats://b") == Address.parse("nats://a:1,b:4222")
