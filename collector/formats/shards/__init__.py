"""The files of a sharded dataset. `docs/shards.md` describes them for other readers.

    manifest.json                           the one file that is replaced; it names all below
    shards/shard_000000.parquet             never changes once the manifest names it
    growing/shard_000001.000007.parquet     the last shard of a running writer, at version 7
    indexes/groups.000007.jsonl             a row for each group, at version 7
    indexes/records.000007.jsonl
    annotations/annotations_000000.000007.parquet    those of shard 0, as they were at version 7
    side/short_000000.parquet               what was set aside, and `side/report.jsonl`

A later version only ever appends, to an index and to the growing shard. So a reader whose files
are gone finds the same rows, at the same places, in the files of the newest manifest. Only
annotations, and the rewards that follow from them, may be newer there.
"""

SCHEMA_VERSION = 2  # the latest, which only the files with a record in parts have
PLAIN_VERSION = 1  # of all other files, so that release 0.1.0 reads them
FORMATS = ("parquet", "jsonl")
