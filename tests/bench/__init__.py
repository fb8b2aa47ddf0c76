"""Benchmarks, run as `python -m tests.bench.NAME` on Linux. Each prints Markdown, and takes `--quick`."""
