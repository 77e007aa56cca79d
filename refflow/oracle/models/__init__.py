"""Compares two implementations of a model layer by layer, to find the first layer that is wrong."""
