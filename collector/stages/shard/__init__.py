"""The sharding stage: whole groups, packed into indexed shards.

groups    which records make a group, and which are set aside
ledger    the stage's state: held records, the queue of complete groups, sealed shards
describe  the rows of the indexes
output    the dataset's files, written from the ledger
opening   the lock, and replacing a dataset
api       `shard` and `ShardWriter`
check     `inspect` and `verify`
"""

from collector.stages.shard.api import ShardWriter, shard

__all__ = ["ShardWriter", "shard"]
