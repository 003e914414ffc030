"""Importing RelayRL's trajectory files."""
