"""Modes that change what ops compute."""
