"""Benchmarks, run as `python -m bench.NAME` on Linux. Each prints Markdown, and takes `--quick`."""
