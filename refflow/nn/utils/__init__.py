"""Tools that work on modules and their parameters."""
