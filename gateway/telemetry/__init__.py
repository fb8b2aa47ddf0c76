"""Spans, metrics and the request record. None of them ever holds prompt or answer text."""
