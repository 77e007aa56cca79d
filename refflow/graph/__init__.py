"""Graphs: code is captured as a list of primitives, improved by passes, and replayed."""
