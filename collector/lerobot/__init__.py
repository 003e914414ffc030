"""LeRobot datasets in both directions, read and written without LeRobot.

`importing.py` reads one, with `folder.py` for its files, `columns.py` for its rows and
`video_import.py` for its cameras. `exporting.py` writes one: `survey.py` finds what the episodes
hold, `mapping.py` turns that into features, and `writer.py` writes the files.
"""
