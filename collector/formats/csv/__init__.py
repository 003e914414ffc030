"""The CSV format: a row for each step."""
