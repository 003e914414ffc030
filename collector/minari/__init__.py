"""Importing and exporting Minari datasets."""
