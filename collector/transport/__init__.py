"""Sockets: ZMQ and NATS, behind the interfaces in `base`."""
