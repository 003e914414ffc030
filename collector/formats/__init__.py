"""The file formats that sinks and stages write."""
