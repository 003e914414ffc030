"""What operators and researchers see: logs, metrics and Rerun."""
