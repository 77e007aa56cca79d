"""Talks to the driver: compilation, launches, streams, memory and transfers."""
