"""The bytes that travel, and the rules of the exchange. Nothing here does I/O."""
