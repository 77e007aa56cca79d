"""Cases for the ops that work element by element."""
