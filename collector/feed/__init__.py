"""`subscribe`: live parts for a learner, over ZMQ or NATS."""
