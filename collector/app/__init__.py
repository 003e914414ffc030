"""The one place that picks concrete parts, and runs them as a process."""
