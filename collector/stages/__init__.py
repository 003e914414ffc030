"""Downstream consumers: shards, the frame cache, tensors and the view."""
