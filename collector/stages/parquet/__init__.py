"""`collector export parquet`: one table with a row for each step, for other tools to load.

It reads the episodes twice. `columns.py` finds one type for each field, `rows.py` makes the rows,
and `export.py` writes the files.
"""
