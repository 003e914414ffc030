from collector.cli.formats import examine


def find_damage(path):
    """The damage that `collector verify` would list."""
    return examine(path)[0]
