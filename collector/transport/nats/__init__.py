"""NATS: frames to a named collector over core subjects, and the JetStream stream's layout."""

from collector.transport.nats.channel import NatsChannel
from collector.transport.nats.listener import NatsListener

__all__ = ["NatsChannel", "NatsListener"]
