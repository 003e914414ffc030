"""The durable log that every sink is fed from."""
