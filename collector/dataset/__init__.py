"""Reading what is stored: a sink's folder, one of its files, or shards."""
