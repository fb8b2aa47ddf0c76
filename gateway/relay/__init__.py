"""The life of a request, from its parsed body to its last byte."""
