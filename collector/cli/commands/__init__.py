"""One module per command. Each has a typer `app`, and imports its work only when it runs."""
