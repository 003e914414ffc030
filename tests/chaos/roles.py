"""The actor and the learner of the chaos run: `python -m tests.chaos.roles ROLE JOURNAL URL`.

Each appends to its journal what it can vouch for, so that an audit can follow any kill. Every step
is a function of its episode's number, so that a part can be checked wherever it turns up.
"""

import logging
import random
import signal
import sys
import threading
import time
from functools import partial

import numpy as np

import collector

READY = "ready"
CLOSE_SECONDS = 20
_HUGE_STEPS = 300  # of 4 KiB: more than one NATS message


def steps(number, first, length, width):
    time = np.arange(first, first + length, dtype=np.uint64) + np.uint64(number)
    noise = (time[:, None] * np.uint64(width) + np.arange(width, dtype=np.uint64)) ** np.uint64(7)
    return {"time": time, "obs": noise * np.uint64(0x9E3779B97F4A7C15)}


def is_intact(part):
    want = steps(part.metadata["number"], part.first_step, len(part), part.metadata["width"])
    return all(np.array_equal(column, want[name]) for name, column in part.steps.items())


def describe(part):
    ending = "interrupted" if part.interrupted else "ended" if part.last else "more"
    return (
        f"{part.id} {part.part} {len(part)} {ending} {'intact' if is_intact(part) else 'ALTERED'}"
    )


def actor(note, url):
    """Notes what it has recorded, and each flush. It leaves SIGTERM to the client.

    It publishes whole episodes, and beside them always has one open.
    """
    losses = logging.Handler(logging.ERROR)
    losses.emit = lambda _: note("loss")
    logging.basicConfig(handlers=[losses, logging.StreamHandler()])
    part_bytes = random.choice((2048, 1 << 24))
    client = collector.Client(url, part_bytes=part_bytes, close_timeout=CLOSE_SECONDS)
    stepping = _step_for_ever(client, note)
    next(stepping)
    note(READY)
    while True:
        for _ in range(random.randint(1, 12)):
            note(_publish(client))
        client.flush()
        note("flushed")
        for _ in range(random.randint(1, 10)):
            next(stepping)
            time.sleep(random.uniform(0, 0.05))


def _publish(client):
    number, length, width = random.getrandbits(40), random.randint(1, 60), random.choice((2, 8, 32))
    if random.random() < 0.002:
        length, width = _HUGE_STEPS, 512
    labels = {"number": number, "width": width}
    return f"whole {client.publish(steps(number, 0, length, width), metadata=labels)} {length}"


def _step_for_ever(client, note):
    while True:
        number, length = random.getrandbits(40), random.randint(1, 60)
        episode = client.episode(metadata={"number": number, "width": 2})
        columns = steps(number, 0, length, 2)
        for index in range(length):
            episode.step(time=columns["time"][index], obs=columns["obs"][index])
            note(f"open {episode.id} {index + 1}")
            yield
        note(f"ending {episode.id} {length}")
        note(f"whole {episode.end()} {length}")


def learner(note, url, worker=0, workers=1):
    """Notes a part before it acks it, acks in batches and out of order, and pauses to train."""
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    if url.startswith("nats://"):
        from collector.feed import nats

        # Or the feed would hold all of this small stream, and never be behind when it is purged.
        nats._WAITING_BYTES = nats._PULL_BYTES = 64 * 1024
    with collector.subscribe(url, worker=int(worker), workers=int(workers)) as feed:
        note(READY)
        held, next_pause = [], time.monotonic() + random.uniform(0, 6)
        while not stop.is_set():
            if (part := feed.get(timeout=0.2)) is not None:
                note(describe(part))
                held.append(part)
            if part is None or random.random() < 0.1:
                random.shuffle(held)
                while held:
                    feed.ack(held.pop())
            if time.monotonic() > next_pause:
                time.sleep(random.uniform(0, 3))
                next_pause = time.monotonic() + random.uniform(0, 6)


def main(role, journal, *arguments):
    {"actor": actor, "learner": learner}[role](partial(write_journal, journal), *arguments)


def write_journal(path, line):
    """A kill may cut the write short. The marks let the reader drop just that line."""
    with open(path, "ab", buffering=0) as file:
        file.write(f"\n{line};".encode())


def read_journal(path):
    lines = path.read_text().split("\n") if path.exists() else []
    return [line[:-1].split() for line in lines if line.endswith(";")]


if __name__ == "__main__":
    main(*sys.argv[1:])
