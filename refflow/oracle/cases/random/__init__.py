"""Cases for the ops that draw random numbers."""
