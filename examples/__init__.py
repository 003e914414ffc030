"""Short programs that use the collector. Run one as `python -m examples.NAME --help`."""
