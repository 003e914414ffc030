import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import collector
from collector.transport.address import Address, redact
from collector.transport.keys import generate, read_public
from tests.support.processes import free_port, free_url, run, wait_for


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_key_file_from_windows_works(keys, encoding):
    line = (keys / "actor.pub").read_text().strip()
    (keys / "saved").write_bytes(f"# café\r\n{line} Zoë\r\n".encode(encoding))
    assert read_public(str(keys / "saved")) == [line.split()[1].encode()]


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
    with pytest.raises(collector.Refused, match="taken off the list"):
        old.close()
    assert served.status()["acknowledged"]["trajectories"] == 2


def reload(served):
    """SIGHUP. Returns the reload's error, or None."""

    def count():
        counts = served.status()["reload"]
        return counts["successes"] + counts["failures"]

    before = count()
    served.process.send_signal(signal.SIGHUP)
    wait_for(lambda: count() > before)
    return served.status()["reload"]["last_error"]


def list_keys(keys, *names, to="server.pub"):
    (keys / to).write_text("".join((keys / f"{name}.pub").read_text() for name in names))


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_a_server_key_changes_under_load_and_nobody_is_refused(serve, keys, scheme, caplog):
    url = free_url() if scheme == "tcp" else f"ipc://@collector-test-{free_port()}"
    hub = serve("arrow:out", url=listening(url, keys))
    edge = serve(connecting(url, keys))
    stopping, flushed = threading.Event(), [[], [], []]

    def act(url, sent):
        with collector.Client(url) as client:
            while not stopping.is_set() and len(sent) < 200_000:
                names = [client.publish({"n": [n]}) for n in range(5)]
                client.flush(60)  # which raises `Refused` on the first false alarm
                sent += names
                time.sleep(0.005)

    def all_go_on():
        goals = [len(sent) + 20 for sent in flushed]
        for actor, sent, goal in zip(actors, flushed, goals, strict=True):
            wait_for(lambda: len(sent) > goal or (actor.done() and actor.result()))  # noqa: B023
        goal = len(flushed[2])
        wait_for(lambda: edge.status()["sinks"][0]["delivered"] >= goal)

    with ThreadPoolExecutor() as pool:
        urls = [connecting(url, keys), connecting(url, keys), edge.url]
        actors = [pool.submit(act, *each) for each in zip(urls, flushed, strict=True)]
        try:
            all_go_on()
            for name in ("second", "third"):
                generate(keys / name)
                list_keys(keys, "server", name)
                (keys / f"{name}.key").replace(keys / "server.key")
                assert reload(hub) is None
                with collector.Client(connecting(url, keys, server=name), close_timeout=10) as new:
                    flushed[0].append(new.publish({"n": [0]}))  # it knows the new key alone
                all_go_on()
                list_keys(keys, name)
            hub.kill()
            hub.start()
            all_go_on()
        finally:
            stopping.set()
    assert [actor.result() for actor in actors] == [None] * 3
    assert (edge.stop(), hub.stop()) == (0, 0)
    stored = [trajectory.id for trajectory in collector.read(hub.folder / "out")]
    assert sorted(stored) == sorted(name for sent in flushed for name in sent)
    assert "handshake" not in caplog.text + edge.log
    assert (keys / "third.pub").read_text().split()[1] in hub.log


def test_a_client_that_missed_the_change_gets_in_once_its_file_is_mended(serve, keys, monkeypatch):
    url = free_url()
    served = serve("null", url=listening(url, keys))
    monkeypatch.chdir(keys)
    with collector.Client(connecting(url, "."), close_timeout=10) as client:
        monkeypatch.chdir("/")
        wait_for(lambda: client.connected)
        (keys / "server.pub").write_text("half a li")
        (keys / "stranger.key").replace(keys / "server.key")
        assert reload(served) is None
        wait_for(lambda: not client.connected, 10)
        client.publish({})
        with pytest.raises(collector.Refused, match=r"server-key is wrong.*server\.pub, line 1"):
            client.flush(60)
        list_keys(keys, "actor", "stranger")
        wait_for(lambda: client.connected)
    assert served.status()["acknowledged"]["trajectories"] == 1


def test_a_server_key_that_left_the_file_is_not_trusted_by_a_waiting_client(keys):
    url = free_url()
    client = collector.Client(connecting(url, keys), close_timeout=0)
    client.publish({})
    with pytest.raises(collector.FlushTimeout, match="nothing is listening"):
        client.flush(0.1)
    list_keys(keys, "stranger")
    with collector.subscribe(listening(url, keys)) as feed:
        with pytest.raises(collector.Refused, match="server-key is wrong"):
            client.flush(10)
        assert feed.get(0) is None
    with pytest.raises(collector.CollectorError):
        client.close()


def test_a_reload_says_why_it_cannot_take_a_secret_key_and_keeps_the_old_one(serve, keys):
    url = free_url()
    served = serve("null", url=listening(url, keys))
    (keys / "server.key").write_text((keys / "stranger.pub").read_text())
    assert "server.key, line 1: not a secret key" in str(reload(served))
    with collector.Client(connecting(url, keys)) as client:
        client.publish({})


@pytest.mark.parametrize("count", [0, 9])
def test_server_key_lists_from_one_to_eight(keys, count):
    made = [generate(keys / f"many-{n}")[1].stem for n in range(count)]
    list_keys(keys, *made)
    with pytest.raises(collector.UsageError, match=f"holds {count} keys, .* from 1 to 8"):
        collector.Client(connecting(free_url(), keys))


@pytest.mark.parametrize("first", ["{} walker", "{} walker ", "{}", "# actors", "# {} revoked"])
@pytest.mark.parametrize("second", ["stranger.pub", "stranger.key"])
def test_a_key_that_cat_joined_to_the_line_before_is_refused(keys, first, second):
    first, second = first.format((keys / "actor.pub").read_text().strip()), keys / second
    (keys / "allowed").write_text(f"\n{first}{second.read_text()}")
    with pytest.raises(collector.UsageError, match="allowed, line 2: a key is joined") as error:
        collector.subscribe(listening(free_url(), keys)).close()
    assert f"column {len(first) + 1};" in str(error.value)
    assert second.read_text().split()[1] not in str(error.value)


@pytest.mark.parametrize(("comment", "warnings"), [("#", 0), ("## ", 0), ("# revoked: ", 1)])
def test_a_key_in_a_comment_is_not_admitted(keys, comment, warnings, caplog):
    (keys / "allowed").write_text(comment + (keys / "actor.pub").read_text())
    with collector.subscribe(listening(url := free_url(), keys)):
        client = collector.Client(connecting(url, keys))
        client.publish({})
        with pytest.raises(collector.Refused, match="does not list"):
            client.close()
    assert caplog.text.count("allowed, line 1: the key after the text") == warnings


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


@pytest.mark.parametrize("between", [",nats://u:p%2C@", ",u:p%2C@", ",nats://"])
def test_a_cluster_may_repeat_its_credentials(between):
    address = Address.parse("nats://u:p%2C@" + between.join("abc"))
    assert address == Address.parse("nats://u:p%2C@a,b,c")


@pytest.mark.parametrize("first", ["", "u:hunter2@", "hunter2@"])
def test_a_cluster_with_several_credentials_is_refused(first):
    with pytest.raises(collector.UsageError, match="nats://USER:PASSWORD@HOST1,HOST2") as error:
        Address.parse(f"nats://{first}a,nats://v:hunter2@b")
    assert "hunter2" not in str(error.value)
