"""`tcp://` and `ipc://`: a DEALER that connects, and a ROUTER that binds.

ZMQ's own patterns lose messages across a restart, so these only move frames, and the link protocol
does the rest. ZMTP heartbeats stay off: under backpressure they kill healthy connections.
"""

from collector.transport.zmq.channel import ZmqChannel
from collector.transport.zmq.listener import ZmqListener

__all__ = ["ZmqChannel", "ZmqListener"]
