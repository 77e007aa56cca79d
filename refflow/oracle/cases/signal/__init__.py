"""Cases for signal processing."""
