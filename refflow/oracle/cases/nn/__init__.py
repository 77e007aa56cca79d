"""Cases for the ops of neural networks."""
