"""RelayRL's files, in."""
