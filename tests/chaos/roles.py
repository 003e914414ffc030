"""The actor and the learner of the chaos run: `python -m tests.chaos.roles ROLE URL JOURNAL`.

Each appends to its journal what it can vouch for, so that an audit can follow any kill. Every step
is a function of its episode's number, so that a part can be checked wherever it turns up.
"""

import os
import random
import signal
import sys
import threading
import time

import numpy as np

import collector

READY = "ready"
_HUGE_STEPS = 600  # of 4 KiB: more than one NATS message


def steps(number, first, length, width):
    time = np.arange(first, first + length, dtype=np.uint64) + np.uint64(number)
    noise = (time[:, None] * np.uint64(width) + np.arange(width, dtype=np.uint64)) ** np.uint64(7)
    return {"time": time, "obs": noise * np.uint64(0x9E3779B97F4A7C15)}


def is_intact(part):
    want = steps(part.metadata["number"], part.first_step, len(part), part.metadata["width"])
    return all(np.array_equal(column, want[name]) for name, column in part.steps.items())


def describe(part):
    return f"{part.id} {part.part} {len(part)} {'intact' if is_intact(part) else 'ALTERED'}"


def actor(url, note, stop):
    """Notes an episode only once it is acknowledged."""
    with collector.Client(url, part_bytes=random.choice((2048, 1 << 24))) as client:
        note(READY)
        while not stop.is_set():
            sent = [_publish(client) for _ in range(random.randint(1, 12))]
            client.flush()
            note(*sent)
            time.sleep(random.uniform(0, 0.3))


def _publish(client):
    number, length, width = random.getrandbits(40), random.randint(1, 60), random.choice((2, 8))
    if random.random() < 0.001:
        length, width = _HUGE_STEPS, 512
    labels = {"number": number, "width": width}
    return f"{client.publish(steps(number, 0, length, width), metadata=labels)} {length}"


def learner(url, note, stop):
    """Notes a part before it acks it, and acks in batches, out of order."""
    with collector.subscribe(url) as feed:
        note(READY)
        held = []
        while not stop.is_set():
            if (part := feed.get(timeout=0.2)) is not None:
                note(describe(part))
                held.append(part)
            if part is None or random.random() < 0.1:
                random.shuffle(held)
                while held:
                    feed.ack(held.pop())


def main(role, url, journal):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    file = os.open(journal, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(*lines):
        """A kill may cut the write short. The marks let the reader drop just that line."""
        os.write(file, "".join(f"\n{line};" for line in lines).encode())

    {"actor": actor, "learner": learner}[role](url, note, stop)


def read_journal(path):
    lines = path.read_text().split("\n") if path.exists() else []
    return [line[:-1].split() for line in lines if line.endswith(";")]


if __name__ == "__main__":
    main(*sys.argv[1:])
