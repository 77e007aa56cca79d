"""Computes the true result of a case, and decides how far from it a correct kernel may land."""

from refflow.oracle.bounds.rounding import Profile

__all__ = ["Profile"]
