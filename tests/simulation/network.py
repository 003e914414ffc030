"""Connections that lose, delay, repeat and reorder frames, and break at any moment."""

from xxhash import xxh3_64_intdigest

_RECONNECT_SECONDS = 0.05


class Network:
    def __init__(self, loop, random, note=lambda *event: None):
        self.loop, self.random, self.note = loop, random, note
        self.listeners = {}  # by address
        self.channels = []
        self.heal()

    def heal(self):
        self.loss = self.repeats = self.reordering = 0.0
        self.delay = 0.001
        self.mute = set()  # addresses whose answers are all lost

    def carry(self, connection, process, deliver, frame):
        """A frame that has left may arrive even if its sender has died meanwhile."""
        random = self.random
        self.note("frame", xxh3_64_intdigest(frame))
        if random.random() < self.loss:
            return
        for _ in range(1 + (random.random() < self.repeats)):
            when = self.loop.now + self.delay * random.expovariate(1)
            if random.random() >= self.reordering:
                last = connection.last_arrival
                when = last[process] = max(when, last.get(process, 0))
            process.call_at(when, deliver, frame)

    def cut(self, address=None):
        for channel in list(self.channels):
            if address in (None, channel.address):
                channel.disconnect()


class _Connection:
    def __init__(self, channel, listener):
        self.channel, self.listener = channel, listener
        self.last_arrival = {}


class FakeListener:
    problem = None

    def __init__(self, network, process, address):
        self.network, self.process, self.address = network, process, address
        self.on_frame = None

    def open(self, on_frame):
        self.on_frame = on_frame
        self.network.listeners[self.address] = self
        self.process.on_death.append(self._leave)
        for channel in self.network.channels:
            channel.connect_soon()

    def send(self, peer, frame):
        channel = peer.channel
        if self.on_frame and self.address not in self.network.mute:
            self.network.carry(peer, channel.process, lambda f: channel.receive(peer, f), frame)

    def receive(self, peer, frame):
        if self.on_frame:
            self.on_frame(peer, frame)

    async def close(self):
        self._leave()

    def _leave(self):
        if self.on_frame:
            self.on_frame = None
            del self.network.listeners[self.address]
            self.network.cut(self.address)


class FakeChannel:
    def __init__(self, network, process, address):
        self.network, self.process, self.address = network, process, address
        self._connection = None
        self._open = False

    def open(self, on_frame, on_state):
        self._on_frame, self._on_state, self._open = on_frame, on_state, True
        self.network.channels.append(self)
        self.process.on_death.append(self._leave)
        on_state("nothing is listening there")
        self.connect_soon()

    def connect_soon(self):
        if self._connection is None:
            self._later(self._connect)

    def _later(self, callback, *arguments):
        delay = self.network.random.uniform(0, _RECONNECT_SECONDS)
        self.process.call_at(self.network.loop.now + delay, callback, *arguments)

    def _connect(self):
        listener = self.network.listeners.get(self.address)
        if self._open and listener and self._connection is None:
            self._connection = _Connection(self, listener)
            self._on_state(None)

    def move(self, address):
        """As when a name comes to stand for another host."""
        self.address = address
        self.disconnect()
        self.connect_soon()

    @property
    def peer_address(self):
        return self._connection.listener.address

    def disconnect(self):
        """This end learns of it a little later, and until then still sends and hears."""
        if self._connection:
            self._later(self._notice, self._connection)

    def _notice(self, connection):
        if self._open and connection is self._connection:
            self._connection = None
            self._on_state("the connection broke")
            self.connect_soon()

    def send(self, frame):
        if self._open and (peer := self._connection):
            listener = peer.listener
            self.network.carry(peer, listener.process, lambda f: listener.receive(peer, f), frame)

    def receive(self, connection, frame):
        if self._open and connection is self._connection:
            self._on_frame(frame)

    async def close(self):
        self._leave()

    def _leave(self):
        if self._open:
            self._open = False
            self.network.channels.remove(self)
