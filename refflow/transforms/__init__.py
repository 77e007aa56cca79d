"""Modes that change what ops compute: autocast and `vmap`."""
