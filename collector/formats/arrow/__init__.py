"""The Arrow format: a row for each part. Parquet shards have the same columns."""
