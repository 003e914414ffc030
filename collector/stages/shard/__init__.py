"""The sharding stage: whole groups, packed into indexed shards.

api       `shard` and `ShardWriter`
settings  what a user may set on a dataset
opening   the lock, and replacing a dataset with `overwrite`
state     which records make a group, and the records that wait for a shard
output    writing the dataset's files from that state
check     `inspect` and `verify`

The files' formats are in `formats/shards/`, and their reader is `dataset/shards.py`.
"""

from collector.stages.shard.api import ShardWriter, shard

__all__ = ["ShardWriter", "shard"]
