"""Runs an op's cases on a target, in worker processes, and shrinks those that fail."""
