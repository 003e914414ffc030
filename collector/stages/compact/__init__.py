"""`collector compact`: merges a folder's small files, joins episodes' parts and drops episodes.

commits     which commits become one
parts       where the parts are, and which episodes can be joined
joining     an episode's parts, as few large ones
run         rewrites the episodes and the annotations; `formats/folder/replace.py` puts them in place
"""
