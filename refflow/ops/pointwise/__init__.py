"""Ops that compute each element of their result from the matching elements of their operands."""
