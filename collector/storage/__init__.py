"""The ways to the disk that every format shares: files, locks, atomic writes, checksums, text."""
