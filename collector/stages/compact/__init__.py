"""`collector compact`: merges a folder's small files, joins episodes' parts and drops episodes.

commits     which commits become one
parts       where the parts are, and which episodes can be joined
joining     an episode's parts, as few large ones
run         writes the new files, which `formats/folder/replace.py` puts in place
"""
