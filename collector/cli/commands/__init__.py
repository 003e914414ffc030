"""The commands. Each module has a typer `app`, which `cli/main.py` lists.

Every run imports all of these modules, so a command imports its work only when it runs.
"""
