import asyncio
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import collector
from collector import AsyncClient, BudgetFull, Client, FlushTimeout, UsageError
from tests.support.processes import free_url, wait_for

KIB = 1024
NOISE = np.random.default_rng(0).integers(0, 256, (1, 10 * KIB), np.uint8)


def python(code, *args):
    command = [sys.executable, "-c", code, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def stored(served, **options):
    assert served.stop() == 0
    return list(collector.read(served.folder / "out", **options))


def test_it_may_start_before_the_collector(serve):
    url = free_url()
    with Client(url, "early") as client:
        sent = [client.publish({"x": [n]}) for n in range(5)]
        with pytest.raises(FlushTimeout, match=r"'early' has 5 unack.*nothing is listening"):
            client.flush(0.05)
        assert not client.connected
        served = serve("arrow:out", url=url)
    assert [t.id for t in stored(served)] == sent


def test_a_long_episode_leaves_as_numbered_parts(wire):
    episode = wire.client(part_bytes=800).episode(group_id="g")
    for t in range(250):
        episode.step(t=t)
    episode.end(t=250)
    parts = wire.parts()
    assert [(p.part, p.first_step, len(p)) for p in parts] == [
        (0, 0, 100),
        (1, 100, 100),
        (2, 200, 50),
    ]
    assert {(p.id, p.group_id) for p in parts} == {(episode.id, "g")}
    assert [p.final for p in parts] == [{}, {}, {"t": 250}]


def test_open_episodes_that_fill_the_budget_leave_early(serve):
    served = serve("arrow:out")
    with Client(served.url, budget_bytes=100 * KIB) as client:
        episodes = [client.episode() for _ in range(20)]
        for t in range(10):
            for episode in episodes:
                episode.step(t=t, noise=NOISE)
                assert client.stats.held_bytes < 200 * KIB
        for episode in episodes:
            episode.end()
    assert client.stats.held_bytes == 0
    assert [t.steps["t"].tolist() for t in stored(served)] == [list(range(10))] * 20


def test_flush_covers_open_episodes_and_closing_interrupts_them(serve):
    served = serve("arrow:out")
    with Client(served.url) as client:
        episode = client.episode()
        client.episode()  # with no step, it leaves nothing
        episode.step(t=0)
        client.flush(60)
        assert served.status()["acknowledged"]["steps"] == 1
        episode.step(t=1)
    with pytest.raises(UsageError, match="client closed"):
        episode.step(t=2)
    with pytest.raises(UsageError, match="is closed"):
        client.publish({})
    [got] = stored(served)
    assert got.interrupted
    assert got.steps["t"].tolist() == [0, 1]


def test_an_episode_as_a_block_ends_or_interrupts_itself(wire):
    client = wire.client()
    with client.episode() as episode:
        episode.step(t=0)
    with pytest.raises(KeyError), client.episode() as episode:  # noqa: PT012
        episode.step(t=0)
        raise KeyError
    assert [wire.episode().interrupted for _ in range(2)] == [False, True]


def test_a_full_budget_blocks_until_the_collector_comes(serve):
    url = free_url()
    with Client(url, budget_bytes=50 * KIB) as client, ThreadPoolExecutor() as pool:
        publishing = pool.submit(lambda: [client.publish({"x": NOISE}) for _ in range(50)])
        wait_for(lambda: client.stats.held_bytes > 50 * KIB)
        assert not publishing.done()
        assert client.stats.sent == 5
        served = serve("arrow:out", url=url)
        sent = publishing.result(60)
    assert [t.id for t in stored(served)] == sent


@pytest.mark.parametrize("way", ["publish", "step", "final", "vector"])
def test_steps_larger_than_the_budget_and_a_part_leave_one_at_a_time(serve, way):
    url, held = free_url(), []

    def record():
        episode, envs = client.episode(), client.vector(1)
        for _ in range(8):
            if way == "publish":
                client.publish({"x": NOISE})
            elif way == "step":
                episode.step(x=NOISE)
            elif way == "final":
                client.episode().end(x=NOISE)
            else:
                envs.step({"x": NOISE}, done=[True])
            held.append(client.stats.held_bytes)

    with Client(url, budget_bytes=4 * KIB, part_bytes=KIB) as client, ThreadPoolExecutor() as pool:
        recording = pool.submit(record)
        wait_for(lambda: client.stats.sent >= 2)
        serve("null", url=url)
        recording.result(60)
    assert max(held) < 2 * NOISE.nbytes


def test_an_episode_larger_than_the_budget_does_not_wait_for_its_own_parts(serve):
    url = free_url()
    with Client(url, budget_bytes=4 * KIB, part_bytes=KIB) as client:
        client.publish({"x": NOISE.repeat(5, 0)})
        assert (client.stats.sent, client.stats.acknowledged) == (5, 0)
        served = serve("arrow:out", url=url)
    assert [len(t) for t in stored(served)] == [5]


def test_raise_keeps_nothing_of_the_call_that_raised(serve):
    url = free_url()
    with Client(url, budget_bytes=50 * KIB, on_full="raise") as client:
        noise = np.random.default_rng(0).integers(0, 256, (10, 10 * KIB), np.uint8)
        client.publish({"x": noise})  # an empty budget admits anything
        episode = client.episode()
        with pytest.raises(BudgetFull, match=r"50\.0 KiB"):
            episode.step(t=0)
        with pytest.raises(BudgetFull):
            client.publish({"x": NOISE})
        served = serve("arrow:out", url=url)
        client.flush(60)
        episode.step(t=1)
        episode.end()
    assert [len(t) for t in stored(served)] == [10, 1]


def test_drop_counts_what_it_loses_and_marks_the_episode(serve):
    url = free_url()
    with Client(url, budget_bytes=50 * KIB, on_full="drop") as client:
        episode = client.episode()
        for t in range(20):
            episode.step(t=t, noise=NOISE)
        client.publish({"x": NOISE.repeat(3, 0)})
        served = serve("arrow:out", url=url)
        client.flush(60)
        episode.step(t=20, noise=NOISE)  # there is room now, but the episode must have no hole
        episode.end(t=21)
    [got] = stored(served)
    assert got.interrupted
    assert not got.final
    assert got.steps["t"].tolist() == list(range(len(got)))
    assert (client.stats.dropped, client.stats.dropped_steps) == (2, 21 - len(got) + 3)


def test_threads_share_a_client_while_parts_are_cut_under_them(serve):
    served = serve("arrow:out")
    done = threading.Event()

    def act(number):
        for _ in range(10):
            episode = client.episode()
            for t in range(1000):
                episode.step(t=t, who=np.full(3, number))
            episode.end()

    def keep_flushing():
        while not done.is_set():
            client.flush(60)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with Client(served.url, budget_bytes=1 << 20) as client, ThreadPoolExecutor(5) as pool:
        flusher = pool.submit(keep_flushing)
        try:
            list(pool.map(act, range(4)))
        finally:
            done.set()
            sys.setswitchinterval(interval)
        flusher.result()
    episodes = stored(served)
    assert sorted(int(t.steps["who"][-1, 0]) for t in episodes) == sorted([*range(4)] * 10)
    assert all(t.steps["t"].tolist() == list(range(1000)) for t in episodes)
    assert client.stats.held_bytes == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_gets_a_writer_of_its_own_and_flushes_at_its_exit(serve):
    served = serve("arrow:out")

    def child():
        with pytest.raises(UsageError, match="before the fork"):
            episode.step(t=9)
        client.publish({"t": [2]})

    with Client(served.url) as client:
        client.publish({"t": [0]})
        episode = client.episode()
        episode.step(t=1)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        episode.end()
    episodes = stored(served)
    assert sorted(t.steps["t"].tolist() for t in episodes) == [[0], [1], [2]]
    assert len({t.id for t in episodes}) == 3


def test_a_client_that_is_never_closed_flushes_at_exit(serve):
    served = serve("arrow:out")
    code = "import collector, sys; collector.Client(sys.argv[1]).episode().step(x=1)"
    assert python(code, served.url).stderr == ""
    assert [(len(t), t.interrupted) for t in stored(served)] == [(1, True)]


def test_the_flush_at_exit_sends_large_parts_too(serve):
    served = serve("arrow:out")
    code = """
import collector, os, sys
episode = (client := collector.Client(sys.argv[1], close_timeout=20)).episode()
episode.step(x=os.urandom(100_000))
client.flush()
episode.step(x=os.urandom(100_000))
"""
    assert python(code, served.url).stderr == ""
    assert [(len(t), t.interrupted) for t in stored(served)] == [(2, True)]


def test_a_client_that_finds_no_collector_warns_once_and_says_how_to_start_one(serve, caplog):
    url = free_url()
    with Client(url) as client:
        client.publish({})
        wait_for(lambda: url in caplog.text)
        serve("null", url=url)
    (warning,) = [record for record in caplog.records if url in record.getMessage()]
    assert warning.levelname == "WARNING"
    assert "`collector serve`" in warning.getMessage()
    assert "`collector.serve(" in warning.getMessage()


def test_a_client_that_exits_with_data_unacknowledged_says_so():
    code = (
        "import collector, sys; collector.Client(sys.argv[1], 'a', close_timeout=0.1).publish({})"
    )
    assert "'a' has 1 unacknowledged trajectory" in python(code, free_url()).stderr


def test_leaving_the_block_raises_unless_that_would_hide_an_error(caplog):
    with pytest.raises(FlushTimeout), Client(free_url(), close_timeout=0) as client:
        client.publish({})
    with pytest.raises(KeyError), Client(free_url(), close_timeout=0) as client:  # noqa: PT012
        client.publish({})
        raise KeyError
    assert "1 unacknowledged" in caplog.text


def test_an_actor_loads_no_heavy_library(serve):
    code = (
        "import collector, sys\n"
        "with collector.Client(sys.argv[1]) as c: c.publish({'x': [1]})\n"
        "print(*{'pyarrow', 'torch', 'nats', 'av', 'rerun', 'pydantic'} & set(sys.modules))"
    )
    result = python(code, serve("null").url)
    assert (result.returncode, result.stdout, result.stderr) == (0, "\n", "")


def test_the_url_comes_from_the_environment(wire, monkeypatch):
    monkeypatch.setenv("COLLECTOR_URL", wire.url)
    with Client() as client:
        assert client.publish({}) == wire.episode().id


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"url": "localhost:7776"}, "tcp://HOST:PORT"),
        ({"url": "tcp://127.0.0.1"}, "port"),
        ({"url": "tcp://127.0.0.1:9?kee=x"}, "did you mean key"),
        ({"url": "ipc://" + "x" * 108}, "107 bytes"),
        ({"actor_id": ""}, "actor_id"),
        ({"on_full": "wait"}, "on_full"),
        ({"compression": "lz4"}, "compression"),
        ({"budget_bytes": 0}, "budget_bytes"),
        ({"close_timeout": "1"}, "close_timeout"),
        ({"handle_sigterm": "no"}, "handle_sigterm"),
    ],
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(UsageError, match=named):
        Client(**{"url": free_url()} | options)


async def test_the_async_client_waits_without_blocking_its_loop(serve):
    url = free_url()

    async def act():
        episode = client.episode(policy_version=1)
        for t in range(30):
            await episode.step(t=t, noise=NOISE)
        return [await episode.end(t=30), await client.publish({"x": NOISE})]

    async with AsyncClient(url, "async", budget_bytes=50 * KIB) as client:
        acting = asyncio.create_task(act())
        await asyncio.sleep(0)
        assert client.stats.held_bytes > 50 * KIB
        assert not acting.done()
        with pytest.raises(FlushTimeout):
            await client.flush(0.01)
        served = serve("arrow:out", url=url)
        sent = await acting
    assert {t.id: len(t) for t in stored(served)} == dict(zip(sent, (30, 1), strict=True))


def test_a_plain_with_on_what_is_async_says_async_with():
    client = AsyncClient(free_url())
    for thing in (client, client.episode(), client.vector(2)):
        with pytest.raises(TypeError, match=f"{type(thing).__name__} needs `async with`"), thing:
            pass
    with suppress(FlushTimeout):
        asyncio.run(client.close(0))
