"""Cases for the ops that read and write by index."""
