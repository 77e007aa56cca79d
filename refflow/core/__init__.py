"""Tensors, and the machinery that turns one definition of an op into everything it offers."""
