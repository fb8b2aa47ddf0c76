"""Talking to engines: one module for each engine's probes and quirks, and the health of what they serve."""
