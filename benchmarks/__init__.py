"""Measurements behind docs/performance.md. Run `python3 -m benchmarks --help`."""
