"""The collector itself: ingest, lanes, drain and health."""
