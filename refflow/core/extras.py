"""What to tell a user who lacks the packages of one of refflow's extras."""


def remedy(extra: str) -> str:
    """It names the clone, since a package called refflow on an index is not this one."""
    return f'run `pip install ".[{extra}]"` in a clone of refflow'
