"""A sender that speaks the protocol by hand, so that it can make mistakes."""

import os

import zmq

from collector.wire.codec import encode
from collector.wire.frame import pack_frame, parse_frame
from tests.support.trajectories import simple


class RawSender:
    def __init__(self, url):
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 60_000
        self.socket.connect(url)
        self.writer = os.urandom(16)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.context.destroy()

    def record(self, seq, **options):
        return encode(simple(seq, **options), self.writer, seq)

    def hello(self):
        self.link = os.urandom(16)
        self.socket.send(pack_frame({"type": "hello", "link": self.link}))
        return self.until(lambda head: head.get("link") == self.link)

    def data(self, prev, *records, counts=None):
        head = {"type": "data", "link": self.link, "prev": prev, "sizes": list(map(len, records))}
        self.socket.send(pack_frame(head | {"counts": counts} if counts else head, records))

    def until(self, wanted):
        """The first reply that is wanted."""
        while not wanted(head := parse_frame(self.socket.recv())[0]):
            pass
        return head

    def settled(self, through):
        return self.until(lambda head: head.get("settled") == [[1, through]])

    def refusal(self):
        return self.until(lambda head: head["type"] == "refusal")
